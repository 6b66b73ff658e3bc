// train_steps transformer|convnet adamw|sgd FOLDER STEPS trains from FOLDER/model.safetensors on
// FOLDER/batches.safetensors. It prints each loss, and writes FOLDER/gradients.safetensors: those
// of the first step.
#include <cstdio>

#include "snell/nn.hpp"
#include "snell/training.hpp"

using namespace snell;

namespace {

Buffer buffer_of(const StoredTensor& stored) {
  return Buffer::wrap(stored.dtype, stored.shape, stored.bytes.data(), stored.owner);
}

Tensor transformer(const nn::Parameters& p, const Tensor& ids) {
  Tensor x = nn::Embedding(p / "embedding", 20, 16)(ids);
  const nn::TransformerOptions options{
      .feedforward = 32, .activation = nn::GELU(), .norm_first = true};
  x = nn::TransformerBlock::encoder(p / "block", 16, 2, options)(x, {.is_causal = true});
  return transpose(nn::Linear(p / "head", 16, 20)(x), 1, 2);
}

Tensor convnet(const nn::Parameters& p, const Tensor& images) {
  Tensor x = nn::Conv(p / "0", 3, 8, {3, 3}, {.padding = {1}}, false)(images);
  x = batch_norm(x, {}, {}, (p / "1").get("weight", {8}), (p / "1").get("bias", {8}));
  x = nn::Conv(p / "4", 8, 8, {3, 3}, {.stride = {2}, .padding = {1}})(max_pool(relu(x), {2, 2}));
  return nn::Linear(p / "8", 8, 5)(mean(relu(x), {2, 3}));
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 5) return 2;
  const std::string model = argv[1], optimizer = argv[2];
  const std::filesystem::path folder = argv[3];
  const Checkpoint weights(folder), batches(folder / "batches.safetensors");
  Graph graph;
  Trainer trainer(graph, TrainingState());
  const nn::Parameters p([&](const std::string& name, const std::vector<int64_t>& shape) {
    return trainer.parameter(name, buffer_of(weights.get(name, shape)));
  });
  const auto batch = [&](const char* name) {
    const Tensor all = graph.constant(buffer_of(batches.get(name)));
    return select(index_select(all, 0, trainer.step() % all.size(0)), 0, 0);
  };
  const Tensor logits = (model == "convnet" ? convnet : transformer)(p, batch("inputs"));
  const Tensor loss = cross_entropy(logits, batch("targets"));
  const Tensors gradients = grad(loss, trainer.parameters());
  const Tensor rate = graph.input("rate", {});
  if (optimizer == "adamw")
    trainer.adamw(clip_grad_norm(gradients, 0.5), rate, {.weight_decay = 0.1});
  if (optimizer == "sgd") trainer.sgd(gradients, rate, {0.9, 0.01, true});
  for (const auto& [name, gradient] : gradients) graph.output(name, gradient);
  graph.output("loss", loss);

  const Program program = compile(graph);
  for (int step = 0; step < std::stoi(argv[4]); step++) {
    const Buffers results =
        program.run({{"rate", Buffer::from_doubles(DType::F32, {}, {0.01 / (1 + step / 50.0)})}});
    std::printf("%.7f\n", results.at("loss").to_doubles()[0]);
    if (step > 0) continue;
    const TrainingState first;
    for (const auto& [name, result] : results) first.buffer(name, result);
    first.save(folder / "gradients.safetensors");
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
