#include "own_loop_graphs.hpp"

#include <algorithm>

#include "snell/ops.hpp"

namespace snell::models {

std::vector<ModelGraph> own_loop_graphs(const LoadedModel& model, const ContextMemory& memory) {
  const bool on_cpu = model.options.device.value().is_cpu();
  const int64_t chunk =
      std::min(longest_prefill(model.config, *model.options.device, false), model.context);
  const int64_t typical_chunk = on_cpu ? std::min<int64_t>(256, chunk) : chunk;
  std::vector<ModelGraph> list = {{"decode", {}, model.options}, {"prefill", {}, model.options}};
  for (auto& [name, graph, options] : list) {
    const bool decodes = name == "decode";
    const Dim count = decodes ? 1 : graph.symbol("tokens", 1, chunk, typical_chunk);
    Tensor tokens = graph.input("tokens", {count}, DType::I32);
    const Tensor position = graph.input("position", {}, DType::I32);
    if (const std::optional<int64_t> limit = memory.longest_short; limit && !decodes)
      tokens = where(graph.input("length", {}, DType::I32) > *limit, -1 - tokens, tokens);
    const Tensor logits =
        decoder(model.config, model.weights, memory, tokens, position, model.context);
    if (!decodes) continue;
    graph.output("logits", select(logits, 0, 0));
    const auto typical = static_cast<int32_t>(std::min(ModelSearch().position, model.context - 1));
    options.examples = {{"position", Buffer(std::vector{typical}, {})}};
  }
  return list;
}

}  // namespace snell::models
