// A model's decoder on the reference interpreter, which spares a test the compiling of kernels.
#pragma once

#include <span>

#include "models/decoder.hpp"
#include "snell/gguf.hpp"
#include "snell/language_model.hpp"

namespace snell::models {

/// The logits that follow `ids`, of which the last takes a step of its own, as in decoding.
inline std::vector<float> interpreted_logits(const std::filesystem::path& model,
                                             std::span<const int32_t> ids,
                                             const ModelOptions& options = {}) {
  std::optional<Gguf> gguf;
  if (model.extension() == ".gguf") gguf.emplace(model);
  const Config config = gguf ? read_config(*gguf) : read_config(model);
  std::optional<Checkpoint> checkpoint;
  if (!options.random_weights) checkpoint = gguf ? gguf->tensors() : Checkpoint(model);
  const Device device("cpu", 1);
  const DType dtype = options.dtype.value_or(DType::F32);
  const Weights weights = WeightSource(config, checkpoint).load({dtype, options.quantize}, device);
  const ContextMemory memory(config, dtype, options.context.value_or(std::ssize(ids)), device);

  const auto step = [&](size_t position, size_t count) {
    const std::span<const int32_t> run = ids.subspan(position, count);
    const Buffer start(std::vector{static_cast<int32_t>(position)}, {});
    Graph graph;
    const Tensor tokens = graph.constant(Buffer::wrap(DType::I32, {std::ssize(run)}, run.data()));
    graph.output("logits",
                 decoder(config, weights, memory, tokens, graph.constant(start), std::ssize(ids)));
    return interpret(graph, {}).at("logits").values<float>();
  };
  if (ids.size() > 1) step(0, ids.size() - 1);
  return step(ids.size() - 1, 1);
}

}  // namespace snell::models
