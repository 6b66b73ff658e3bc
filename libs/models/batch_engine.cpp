#include "batch_engine.hpp"

#include <algorithm>
#include <future>
#include <numeric>
#include <ranges>

#include "snell/ops.hpp"

namespace snell::models {
namespace {

/// The columns of decode's input, which has a row for each sequence.
enum StepColumn { TokenColumn, PositionColumn, PlaceColumn, TableColumn };

}  // namespace

Buffer first_rows(const Buffer& matrix, int64_t count, const Device& device) {
  return Buffer::wrap(matrix.dtype(), {count, matrix.shape()[1]}, matrix.data(), device);
}

/// A prompt's last page is computed in full, which costs a CPU more than a longer table does.
int64_t BatchEngine::page_size_on(const Device& device) { return device.is_cpu() ? 16 : 64; }

BatchEngine::BatchEngine(const LoadedModel& model, int64_t max_batch, int64_t pages)
    : model_(model),
      memory_(model.config, model.dtype, model.context, device_, (pages + 1) * page_size_),
      logits_(DType::F32, {max_batch, model.config.vocabulary}, device_) {
  const int64_t context = pages_for(model.context) * page_size_;
  // Every running sequence waits for a chunk, so it is no longer than it takes to be efficient.
  prefills_[std::min<int64_t>(on_gpu_ ? 2048 : 128, context)];
  if (on_gpu_) prefills_[std::min<int64_t>(256, context)];
  for (int64_t batch = 1; batch < max_batch; batch *= 4) decodes_[{batch, context}];
  decodes_[{max_batch, context}];
  if (on_gpu_) decodes_[{1, std::min<int64_t>(1024, context)}];
}

Graph BatchEngine::prefill_graph(int64_t chunk, bool with_logits) const {
  Graph graph;
  const Dim pages = graph.symbol("pages", 1, chunk / page_size_, chunk / page_size_);
  const Tensor targets = graph.input("targets", {pages}, DType::I32);
  const Tensor tokens = graph.input("tokens", {pages * page_size_}, DType::I32);
  // An operand may be packed in full, so the table is not much longer than the sequence.
  const int64_t longest = pages_for(model_.context);
  const Dim reach = graph.symbol("reach", 1, longest, std::min(longest, table_step()));
  const Tensor table = graph.input("table", {1, reach}, DType::I32);
  const Tensor positions =
      graph.input("position", {}, DType::I32) + arange(graph, tokens.size(0), DType::I32);
  const Tensor logits = decoder(model_.config, model_.weights, memory_, tokens, positions,
                                {page_size_, table, targets});
  if (with_logits) graph.output("logits", logits);
  return graph;
}

Buffers BatchEngine::prefill_inputs(const Cursor& cursor) const {
  const auto padded = [](std::span<const int32_t> values, const std::vector<int64_t>& shape) {
    const Buffer buffer(DType::I32, shape);
    std::ranges::copy(values, static_cast<int32_t*>(buffer.data()));
    return buffer;
  };
  const int64_t pages = pages_for(std::ssize(cursor.tokens));
  const int64_t used = cursor.position / page_size_ + pages;
  const int64_t reach =
      std::min((used + table_step() - 1) / table_step() * table_step(), pages_for(model_.context));
  return {{"targets", padded(cursor.pages.subspan(cursor.position / page_size_, pages), {pages})},
          {"tokens", padded(marked(cursor.tokens, cursor.is_long), {pages * page_size_})},
          {"table", padded(cursor.pages.first(used), {1, reach})},
          {"position", Buffer(std::vector{static_cast<int32_t>(cursor.position)}, {})}};
}

Graph BatchEngine::decode_graph(DecodeSize size) const {
  Graph graph;
  const int64_t pages = size.second / page_size_;
  const Tensor step = graph.input("step", {size.first, TableColumn + pages}, DType::I32);
  const auto column = [&](int64_t which) { return select(step, 1, which); };
  const Paging paging{page_size_, narrow(step, 1, int{TableColumn}, pages), column(PlaceColumn)};
  graph.output("logits", decoder(model_.config, model_.weights, memory_, column(TokenColumn),
                                 column(PositionColumn), paging));
  return graph;
}

Buffers BatchEngine::decode_inputs(std::span<const Cursor> cursors, DecodeSize size) const {
  const int64_t width = TableColumn + size.second / page_size_;
  const Buffer step(DType::I32, {size.first, width});
  auto* row = static_cast<int32_t*>(step.data());
  for (const auto& [tokens, position, pages, is_long] : cursors) {
    const int64_t last = position / page_size_;
    row[TokenColumn] = marked(tokens[0], is_long);
    row[PositionColumn] = static_cast<int32_t>(position);
    row[PlaceColumn] = static_cast<int32_t>(pages[last] * page_size_ + position % page_size_);
    std::ranges::copy(pages.first(last + 1), row + TableColumn);
    row += width;
  }
  return {{"step", step}};
}

ModelReport BatchEngine::compile(const ModelSearch& wanted) {
  std::vector<std::future<void>> threads;
  const auto start = [&](Program& program, const auto& graph) {
    if (program) return;
    threads.push_back(std::async(std::launch::async, [this, &program, graph] {
      program = snell::compile(graph(), model_.options);
    }));
  };
  for (auto& entry : decodes_) start(entry.second, [&] { return decode_graph(entry.first); });
  for (auto& entry : prefills_) start(entry.second, [&] { return prefill_graph(entry.first); });
  for (std::future<void>& thread : threads) thread.get();
  if (wanted.budget.count() > 0) return search(wanted);
  return {decodes_.rbegin()->second.report(), prefills_.rbegin()->second.report()};
}

void BatchEngine::compile_scoring() {
  prompt_logits_ = Buffer(DType::F32, {scoring_chunk(), model_.config.vocabulary}, device_);
  scoring_ = snell::compile(prefill_graph(scoring_chunk(), /*with_logits=*/true), model_.options);
}

ModelReport BatchEngine::search(const ModelSearch& search) {
  bool wanted = true;
  const auto improve = [&](std::string_view name, Program& program, const Graph& graph,
                           Buffers examples) {
    CompileOptions options = model_.options;
    options.search = search.budget / (decodes_.size() + prefills_.size());
    options.examples = std::move(examples);
    options.on_progress = [&](const SearchProgress& progress) {
      return wanted = wanted && (!search.on_progress || search.on_progress(name, progress));
    };
    if (wanted) program = snell::compile(graph, options);
  };

  // Each sequence has pages of its own, as far as the cache goes.
  const int64_t capacity = memory_.cache[0].keys.shape()[1] / page_size_;
  const int64_t longest = pages_for(model_.context);
  std::vector<int32_t> pages(logits_.shape()[0] * longest);
  for (size_t i = 0; i < pages.size(); i++) pages[i] = static_cast<int32_t>(i % capacity);
  std::vector<int32_t> tokens(std::max(chunk(), logits_.shape()[0]));
  for (size_t i = 0; i < tokens.size(); i++) tokens[i] = i % model_.config.vocabulary;

  // The fullest batch first: most tokens come from it, and a search may be interrupted.
  for (auto& [size, program] : decodes_ | std::views::reverse) {
    const bool is_for_long = size.first == 1 && size != decodes_.begin()->first;
    const int64_t position = std::clamp<int64_t>(is_for_long ? size.second / 2 : search.position, 0,
                                                 std::min(size.second, model_.context) - 1);
    std::vector<Cursor> cursors;
    for (int64_t row = 0; row < size.first; row++) {
      cursors.push_back({std::span(tokens).subspan(row), position,
                         std::span(pages).subspan(row * pages_for(position + 1))});
    }
    improve("decode", program, decode_graph(size), decode_inputs(cursors, size));
  }
  for (auto& [size, program] : prefills_) {
    improve("prefill", program, prefill_graph(size),
            prefill_inputs({std::span(tokens).first(size), 0, std::span(pages).first(longest)}));
  }
  return {decodes_.rbegin()->second.report(), prefills_.rbegin()->second.report()};
}

ModelOutput BatchEngine::run(const Program& program, const Buffers& inputs, const Buffer* logits,
                             int64_t padded_rows, int64_t rows) const {
  Buffers outputs;
  if (logits) outputs["logits"] = first_rows(*logits, padded_rows, device_);
  std::vector<int32_t> clamped = program.run(inputs, outputs).at("clamped").values<int32_t>();
  clamped.resize(rows);
  return {logits ? first_rows(*logits, rows, device_) : Buffer(), std::move(clamped)};
}

ModelOutput BatchEngine::prefill(const Cursor& cursor, bool with_logits) {
  const int64_t count = std::ssize(cursor.tokens);
  return run(with_logits ? scoring_ : prefills_.lower_bound(count)->second, prefill_inputs(cursor),
             with_logits ? &prompt_logits_ : nullptr, pages_for(count) * page_size_, count);
}

ModelOutput BatchEngine::decode(std::span<const Cursor> cursors) {
  const int64_t count = std::ssize(cursors);
  const auto& [size, program] = *decodes_.lower_bound({count, cursors[0].position + 1});
  return run(program, decode_inputs(cursors, size), &logits_, size.first, count);
}

}  // namespace snell::models
