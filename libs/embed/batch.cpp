#include "embed/batch.hpp"

#include <algorithm>
#include <utility>

namespace snell::embed {

BatchLimits BatchLimits::of(const Device& device) {
  return device.is_cpu() ? BatchLimits{1024, 16} : BatchLimits{16384, 2048};
}

Batch Batch::add_to(ModelGraph& model, BatchLimits limits, int64_t max_tokens) {
  // A plan for short texts stores attention's scores, which is faster. Those of a long text would
  // take gigabytes, so a model that takes long texts is planned for one.
  const int64_t length = std::min<int64_t>(max_tokens, max_tokens <= 1024 ? 64 : 4096);
  const auto most_texts = static_cast<int64_t>(limits.tokens);
  const int64_t rows = std::max<int64_t>(most_texts / length, 1);
  EmbeddingInput typical;
  typical.ids.resize(length);
  model.options.examples = values(std::vector(rows, &std::as_const(typical)));

  Graph& graph = model.graph;
  const Dim texts = graph.symbol("texts", 1, most_texts, rows);
  const Dim tokens = graph.symbol("tokens", 1, max_tokens, length);
  return {graph.input("ids", {texts, tokens}, DType::I32),
          graph.input("types", {texts, tokens}, DType::I32),
          graph.input("lengths", {texts, 1}, DType::I32),
          graph.input("unpooled", {texts, 1}, DType::I32)};
}

Buffers Batch::values(std::span<const EmbeddingInput* const> inputs) {
  std::vector<int32_t> lengths, unpooled;
  for (const EmbeddingInput* input : inputs) {
    lengths.push_back(static_cast<int32_t>(input->ids.size()));
    unpooled.push_back(static_cast<int32_t>(input->unpooled));
  }
  const int64_t texts = std::ssize(inputs), tokens = std::ranges::max(lengths);
  std::vector<int32_t> ids(texts * tokens), types(texts * tokens);
  for (int64_t row = 0; row < texts; row++) {
    std::ranges::copy(inputs[row]->ids, &ids[row * tokens]);
    std::ranges::copy(inputs[row]->types, &types[row * tokens]);
  }
  return {{"ids", Buffer(ids, {texts, tokens})},
          {"types", Buffer(types, {texts, tokens})},
          {"lengths", Buffer(lengths, {texts, 1})},
          {"unpooled", Buffer(unpooled, {texts, 1})}};
}

}  // namespace snell::embed
