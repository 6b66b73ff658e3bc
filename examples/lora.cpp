// A Llama learns a text by LoRA: its own weights stay constants, and each query and value
// projection gains two thin matrices that train. FOLDER gets them, as an adapter that PEFT loads.
//
//   example_lora HuggingFaceTB/SmolLM2-135M-Instruct notes.txt my-adapter 30
#include <cmath>
#include <cstdio>
#include <fstream>
#include <random>
#include <snell/nn.hpp>
#include <snell/tokenizer.hpp>
#include <snell/training.hpp>

#include "llama.hpp"

using namespace snell;

namespace {

constexpr int64_t rank = 8, context = 64;

/// Adds B·A to the weight. B starts at zero, so training starts from the model as it is.
void adapt(nn::Linear& layer, const nn::Parameters& p, Trainer& trainer) {
  const int64_t out = *layer.weight.size(0).constant(), in = *layer.weight.size(1).constant();
  const std::string prefix = "base_model.model." + p.name("lora_");
  std::seed_seq seed(prefix.begin(), prefix.end());
  std::mt19937 random(seed);
  std::vector<float> values(rank * in);
  for (float& value : values)
    value =
        std::uniform_real_distribution<float>(-1, 1)(random) / std::sqrt(static_cast<float>(in));
  const Tensor down = trainer.parameter(prefix + "A.weight", Buffer(values, {rank, in}));
  const Tensor up = trainer.parameter(prefix + "B.weight", Buffer(DType::F32, {out, rank}));
  layer.weight = layer.weight + matmul(up, down);
}

Tensor llama(const nn::Parameters& p, const nn::Config& config, const Tensor& ids,
             Trainer& trainer) {
  const nn::Parameters layers = p / "model" / "layers";
  std::vector<nn::TransformerBlock> blocks = llama_blocks(ids.graph(), layers, config);
  const int64_t width = config["hidden_size"].size(), words = config["vocab_size"].size();
  const double eps = config["rms_norm_eps"].number();
  const nn::Embedding embed(p / "model" / "embed_tokens", words, width);
  Tensor x = embed(ids);
  for (int64_t i = 0; nn::TransformerBlock & block : blocks) {
    const nn::Parameters attention = layers / i++ / "self_attn";
    adapt(block.attention.query, attention / "q_proj", trainer);
    adapt(block.attention.value, attention / "v_proj", trainer);
    x = block(x, {.is_causal = true});
  }
  const bool tied = config["tie_word_embeddings"].flag(false);
  return linear(nn::RMSNorm(p / "model" / "norm", width, eps)(x),
                tied ? embed.weight : p.get("lm_head.weight", {words, width}));
}

void save_adapter(const std::filesystem::path& folder, const TrainingState& state,
                  const Tensors& parameters) {
  std::map<std::string, StoredTensor> adapter;
  for (const auto& [name, parameter] : parameters) {
    const auto values =
        std::make_shared<std::vector<float>>(state.buffers().at(name).values<float>());
    adapter[name] = {DType::F32, state.buffers().at(name).shape(),
                     std::as_bytes(std::span(*values)), values};
  }
  write_safetensors(folder / "adapter_model.safetensors", adapter);
  std::ofstream config(folder / "adapter_config.json");
  config
      << R"({"peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"], "r": )"
      << rank << R"(, "lora_alpha": )" << rank << "}\n";
  if (!config.flush()) throw Error("cannot write to " + folder.string());
}

}  // namespace

int main(int argc, char** argv) try {
  const int64_t steps = argc == 5 ? std::strtoll(argv[4], nullptr, 10) : 30;
  if (argc < 4 || argc > 5 || steps < 1) {
    std::fputs("usage: example_lora MODEL TEXT_FILE FOLDER [STEPS]\n", stderr);
    return 2;
  }
  const std::filesystem::path model = fetch_model(argv[1], ModelFiles::All);
  const std::vector<int32_t> ids = Tokenizer(model).encode(read_text_file(argv[2]));
  const int64_t length = std::min(context, std::ssize(ids) - 1);
  if (length < 1) throw Error(std::string(argv[2]) + " needs at least two tokens");
  std::filesystem::create_directories(argv[3]);

  Graph graph;
  const TrainingState state;
  Trainer trainer(graph, state);
  const Tensor text = graph.constant(Buffer(ids, {std::ssize(ids)}));
  const Tensor places =
      trainer.step() % ((std::ssize(ids) - 1) / length) * length + arange(graph, length);
  const Tensor logits =
      llama({graph, Checkpoint(model), DType::F32}, nn::Config(model / "config.json"),
            index_select(text, 0, places), trainer);
  const Tensor loss = cross_entropy(logits, index_select(text, 0, places + 1));
  trainer.adamw(grad(loss, trainer.parameters()), 1e-3);
  graph.output("loss", loss);

  const Program step = compile(graph, {.device = state.device()});
  for (int i = 1; i <= steps; i++)
    std::printf("step %d: loss %.5f\n", i, step.run({}).at("loss").to_doubles()[0]);
  save_adapter(argv[3], state, trainer.parameters());
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
