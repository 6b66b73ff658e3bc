// A model's decoder on the reference interpreter, which spares a test the compiling of kernels.
#pragma once

#include <span>

#include "models/decoder.hpp"
#include "models/loaded_model.hpp"
#include "snell/language_model.hpp"
#include "snell/ops.hpp"

namespace snell::models {

/// The same as below, from pages in reverse order. The last step is the second row of a batch.
/// Where it can, it is mixed with a run that makes the keys and values before it again.
inline std::vector<float> paged_logits(const Config& config, const Weights& weights, DType dtype,
                                       int64_t context, std::span<const int32_t> ids) {
  constexpr int page = 3;
  const int last = static_cast<int>(ids.size()) - 1;
  const int pages = last / page + 1;
  const ContextMemory memory(config, dtype, context, Device("cpu", 1), (pages + 1) * page, {},
                             /*slots=*/3);
  std::vector<int32_t> table, positions, padded = marked(ids.first(last), memory.is_long(last + 1));
  for (int i = pages; i > 0; i--) table.push_back(i);
  for (int i = 0; i < pages * page; i++) positions.push_back(i);
  padded.resize(positions.size());

  using List = const std::vector<int32_t>&;
  const auto step = [&](List tokens, List at, List tables, List targets, List slots,
                        List run = {}) {
    Graph graph;
    const auto list = [&](List x) { return graph.constant(Buffer(x, {std::ssize(x)})); };
    const Paging paging{page,
                        reshape(list(tables), {-1, pages}),
                        list(targets),
                        reshape(list(slots), {-1, 2}),
                        reshape(list({last}), {}),
                        run.empty() ? Tensor() : reshape(list(run), {1, pages})};
    const Tensor logits = decoder(config, weights, memory, list(tokens), list(at), paging);
    graph.output("logits", select(logits, 0, -1));
    return interpret(graph, {}).at("logits").values<float>();
  };
  step(padded, positions, table, table, {0, 2});
  std::vector<int32_t> tables(pages), tokens = {0, ids.back()}, at = {0, last};
  std::vector<int32_t> targets = {0, page + last % page};
  tables.insert(tables.end(), table.begin(), table.end());
  if (config.is_recurrent() || last < 2) return step(tokens, at, tables, targets, {0, 0, 2, 1});
  for (const int place : {last - 2, last - 1}) {
    tokens.push_back(padded[place]);
    at.push_back(place);
    targets.push_back(table[place / page] * page + place % page);
  }
  return step(tokens, at, tables, targets, {0, 0}, table);
}

/// The logits that follow `ids`, of which the last takes a step of its own, as in decoding.
inline std::vector<float> interpreted_logits(const std::filesystem::path& model,
                                             std::span<const int32_t> ids,
                                             const ModelOptions& options = {},
                                             bool is_paged = false) {
  const WeightSource source = Origin(model.string(), options).weights(options);
  const Config& config = source.config();
  const Device device("cpu", 1);
  const DType dtype = options.dtype.value_or(DType::F32);
  const Weights weights = source.load({dtype, options.quantize}, device);
  const int64_t context = options.context.value_or(std::ssize(ids));
  if (is_paged) return paged_logits(config, weights, dtype, context, ids);
  const ContextMemory memory(config, dtype, context, device);

  const auto step = [&](size_t position, size_t count) {
    const std::vector<int32_t> run =
        marked(ids.subspan(position, count), memory.is_long(std::ssize(ids)));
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
