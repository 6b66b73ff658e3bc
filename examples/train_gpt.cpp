// A small GPT learns a text file byte by byte. One run of one program draws a batch, takes the
// gradients and updates the weights. FOLDER gets the loss curve and a checkpoint to go on from.
//
//   example_train_gpt README.md my-gpt 500
#include <cmath>
#include <cstdio>
#include <fstream>
#include <random>
#include <snell/nn.hpp>
#include <snell/training.hpp>

using namespace snell;

namespace {

constexpr int64_t layers = 2, width = 64, heads = 4, context = 64, batch = 16;

Buffer initial(const std::string& name, const std::vector<int64_t>& shape) {
  std::seed_seq seed(name.begin(), name.end());
  std::mt19937 random(seed);
  std::vector<float> values(Buffer(DType::U8, shape).numel(), name.ends_with("weight") ? 1 : 0);
  for (float& value : values)
    value = shape.size() == 2 ? std::normal_distribution<float>(0, 0.02)(random) : value;
  return {values, shape};
}

Tensor gpt(const nn::Parameters& p, const Tensor& bytes, Trainer& trainer) {
  const nn::Embedding embed(p / "bytes", 256, width);
  Tensor x = embed(bytes) + p.get("positions", {context, width});
  x = dropout(x, 0.05, full(x.graph(), {}, 1), trainer.step());
  for (int64_t i = 0; i < layers; i++) {
    x = nn::TransformerBlock::encoder(
        p / "blocks" / i, width, heads,
        {.feedforward = 4 * width, .activation = nn::GELU(), .norm_first = true})(
        x, {.is_causal = true});
  }
  return linear(nn::LayerNorm(p / "norm", width)(x), embed.weight);
}

Program compile_step(const std::string& text, const TrainingState& state) {
  Graph graph;
  Trainer trainer(graph, state);
  // The masters are f32. A GPU computes in bf16.
  const DType type = state.device().name() == "cpu" ? DType::F32 : DType::BF16;
  const nn::Parameters p([&](const std::string& name, const std::vector<int64_t>& shape) {
    return to(trainer.parameter(name, initial(name, shape)), type);
  });
  const Tensor all =
      graph.constant(Buffer(std::vector<uint8_t>(text.begin(), text.end()), {std::ssize(text)}));
  const Tensor starts =
      randint(0, std::ssize(text) - context, {batch, 1}, full(graph, {}, 0), trainer.step());
  const Tensor places = starts + arange(graph, context);
  const Tensor logits = to(gpt(p, index(all, {places}), trainer), DType::F32);
  const Tensor loss = cross_entropy(flatten(logits, 0, 1), flatten(index(all, {places + 1})));
  trainer.adamw(clip_grad_norm(grad(loss, trainer.parameters()), 1), graph.input("rate", {}));
  graph.output("loss", loss);
  return compile(graph, {.device = state.device()});
}

void draw(const std::filesystem::path& file, const std::vector<float>& losses, int64_t first) {
  std::ofstream svg(file);
  svg << "<svg xmlns='http://www.w3.org/2000/svg' viewBox='-40 -20 700 350' font-size='12' "
         "style='background:white'><text y='-8'>loss, in nats per byte</text><text y='320'>step "
      << first << "</text><text x='640' y='320' text-anchor='end'>" << first + std::ssize(losses)
      << "</text>";
  for (int nats = 0; nats <= 6; nats++)
    svg << "<g transform='translate(0 " << 300 - 50 * nats
        << ")'><path d='M0 0H640' stroke='#ddd'/><text x='-16' y='4'>" << nats << "</text></g>";
  svg << "<polyline fill='none' stroke='#26c' points='";
  for (size_t i = 0; i < losses.size(); i++)
    svg << 640 * (i + 1) / losses.size() << ',' << 300 - 50 * losses[i] << ' ';
  if (!(svg << "'/></svg>\n" << std::flush)) throw Error("cannot write " + file.string());
}

}  // namespace

int main(int argc, char** argv) try {
  const int64_t steps = argc == 4 ? std::strtoll(argv[3], nullptr, 10) : 500;
  if (argc < 3 || argc > 4 || steps < 1) {
    std::fputs("usage: example_train_gpt TEXT_FILE FOLDER [STEPS]\n", stderr);
    return 2;
  }
  const std::string text = read_text_file(argv[1]);
  if (std::ssize(text) <= context) throw Error(std::string(argv[1]) + " needs more than 64 bytes");
  const std::filesystem::path folder = argv[2], checkpoint = folder / "state.safetensors";
  std::filesystem::create_directories(folder);

  const TrainingState state;
  const Program step = compile_step(text, state);
  if (std::filesystem::exists(checkpoint)) state.load(checkpoint);
  const int64_t first = state.buffers().at("optimizer.step").values<int64_t>()[0];
  std::vector<float> losses;
  for (int64_t now = first + 1; now <= first + steps; now++) {
    // It rises for 50 steps, and then falls slowly.
    const double progress = static_cast<double>(now) / 50;
    const Buffer rate =
        Buffer::from_doubles(DType::F32, {}, {6e-3 * std::min(progress, std::pow(progress, -0.3))});
    losses.push_back(step.run({{"rate", rate}}).at("loss").values<float>()[0]);
    if (now % 50 != 0 && now != first + steps) continue;
    std::printf("step %s: loss %.6f\n", std::to_string(now).c_str(), losses.back());
    state.save(checkpoint);
    draw(folder / "loss.svg", losses, first);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
