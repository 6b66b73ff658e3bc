#include "batch_engine.hpp"

#include <algorithm>
#include <future>
#include <numeric>
#include <ranges>

#include "snell/distributed.hpp"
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

BatchEngine::BatchEngine(const LoadedModel& model, int64_t max_batch, int64_t pages,
                         std::shared_ptr<distributed::Shards> shards)
    : model_(model),
      shards_(std::move(shards)),
      // A whole cache that is only cut from is never touched, and on the host takes no memory.
      memory_(model.config, model.dtype, model.context, shards_ ? Device("cpu", 1) : device_,
              (pages + 1) * page_size_),
      logits_(DType::F32, {max_batch, model.config.vocabulary}, device_),
      followers_(shards_ && distributed::World().rank() == 0) {
  using enum ProgramKey::Kind;
  const int64_t context = pages_for(model.context) * page_size_;
  fullest_decode_ = {Decode, max_batch, context};
  // Every running sequence waits for a chunk, so it is no longer than it takes to be efficient.
  longest_prefill_ = {Prefill, std::min<int64_t>(on_gpu_ ? 2048 : 128, context)};
  scoring_ = {Scoring, std::min<int64_t>(256, chunk())};
  for (const ProgramKey& key : {fullest_decode_, longest_prefill_, scoring_}) programs_[key];
  for (int64_t batch = 1; batch < max_batch; batch *= 4) programs_[{Decode, batch, context}];
  if (!on_gpu_) return;
  programs_[{Prefill, scoring_chunk()}];
  programs_[{Decode, 1, std::min<int64_t>(1024, context)}];
}

Graph BatchEngine::graph_of(const ProgramKey& key) const {
  return key.kind == ProgramKey::Decode ? decode_graph(key) : prefill_graph(key);
}

Graph BatchEngine::prefill_graph(const ProgramKey& key) const {
  Graph graph;
  const Dim pages = graph.symbol("pages", 1, key.tokens / page_size_, key.tokens / page_size_);
  Tensor targets = graph.input("targets", {pages}, DType::I32);
  if (shards_) {
    // A cache that is split must have one shape in all graphs, so it is written by tokens, as in
    // decode.
    targets = flatten(unsqueeze(targets, 1) * page_size_ + arange(graph, page_size_, DType::I32));
  }
  const Tensor tokens = graph.input("tokens", {pages * page_size_}, DType::I32);
  // An operand may be packed in full, so the table is not much longer than the sequence.
  const int64_t longest = pages_for(model_.context);
  const Dim reach = graph.symbol("reach", 1, longest, std::min(longest, table_step()));
  const Tensor table = graph.input("table", {1, reach}, DType::I32);
  const Tensor positions =
      graph.input("position", {}, DType::I32) + arange(graph, tokens.size(0), DType::I32);
  const Tensor logits = decoder(model_.config, model_.weights, memory_, tokens, positions,
                                {page_size_, table, targets});
  if (key.kind == ProgramKey::Scoring) graph.output("logits", logits);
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

Graph BatchEngine::decode_graph(const ProgramKey& key) const {
  Graph graph;
  const int64_t pages = key.reach / page_size_;
  const Tensor step = graph.input("step", {key.tokens, TableColumn + pages}, DType::I32);
  const auto column = [&](int64_t which) { return select(step, 1, which); };
  const Paging paging{page_size_, narrow(step, 1, int{TableColumn}, pages), column(PlaceColumn)};
  graph.output("logits", decoder(model_.config, model_.weights, memory_, column(TokenColumn),
                                 column(PositionColumn), paging));
  return graph;
}

Buffers BatchEngine::decode_inputs(std::span<const Cursor> cursors, const ProgramKey& key) const {
  const int64_t width = TableColumn + key.reach / page_size_;
  const Buffer step(DType::I32, {key.tokens, width});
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

void BatchEngine::build(const Order& order, const OnProgress& on_progress) {
  CompileOptions options = model_.options;
  if (shards_ && shards_->plans().empty()) {
    constexpr double prompt_per_answer = 2;
    const double prefills_per_decode = prompt_per_answer * fullest_decode_.tokens / chunk();
    shards_->choose({{graph_of(fullest_decode_), 1, "decode"},
                     {graph_of(longest_prefill_), prefills_per_decode, "prefill"}},
                    options);
  }
  if (order.search_seconds > 0) {
    options.search = std::chrono::duration<double>(order.search_seconds);
    options.examples = order.inputs;
    options.on_progress = on_progress;
  }
  if (order.program == scoring_) {
    prompt_logits_ = Buffer(DType::F32, {scoring_chunk(), model_.config.vocabulary}, device_);
  }
  const Graph graph = graph_of(order.program);
  Program& program = programs_.at(order.program);
  if (!shards_ || order.program != scoring_) {
    program = shards_ ? shards_->compile(graph, options) : snell::compile(graph, options);
    return;
  }
  // The split left no room for scoring in particular, and a model can serve without it.
  try {
    program = shards_->compile(graph, options);
  } catch (const OutOfMemory& error) {
    why_no_scoring_ = error.what();
  }
  why_no_scoring_ = std::ranges::max(distributed::World().gather(why_no_scoring_));
}

void BatchEngine::build_on_all_ranks(const Order& order, const OnProgress& on_progress) {
  followers_.lead(order, [&] { build(order, on_progress); });
}

ModelReport BatchEngine::compile(const ModelSearch& wanted) {
  // Ranks must take the graphs in one order, and on one thread. So they cannot put scoring off.
  const std::launch policy = shards_ ? std::launch::deferred : std::launch::async;
  std::vector<std::future<void>> threads;
  for (const auto& entry : programs_) {
    if (entry.second || (entry.first == scoring_ && (!shards_ || !why_no_scoring_.empty())))
      continue;
    threads.push_back(std::async(policy, [&] {
      build_on_all_ranks({Order::Compile, entry.first});
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
  if (wanted.budget.count() > 0) search(wanted);
  return {programs_.at(fullest_decode_).report(), programs_.at(longest_prefill_).report()};
}

void BatchEngine::compile_scoring() {
  if (!shards_) build({Order::Compile, scoring_});
  require_scoring();
}

void BatchEngine::require_scoring() const {
  if (why_no_scoring_.empty()) return;
  throw OutOfMemory("the ranks have too little memory for prompt_logprobs: " + why_no_scoring_);
}

void BatchEngine::search(const ModelSearch& search) {
  bool wanted = true;
  const double seconds = search.budget.count() / (programs_.size() - 1);  // Scoring has no share.
  const auto improve = [&](std::string_view name, const ProgramKey& key, Buffers examples) {
    if (!wanted) return;
    build_on_all_ranks(
        {Order::Compile, key, std::move(examples), seconds}, [&](const SearchProgress& progress) {
          return wanted = wanted && (!search.on_progress || search.on_progress(name, progress));
        });
  };

  // Each sequence has pages of its own, as far as the cache goes.
  const int64_t capacity = memory_.cache[0].keys.shape()[1] / page_size_;
  const int64_t longest = pages_for(model_.context);
  std::vector<int32_t> pages(logits_.shape()[0] * longest);
  for (size_t i = 0; i < pages.size(); i++) pages[i] = static_cast<int32_t>(i % capacity);
  std::vector<int32_t> tokens(std::max(chunk(), logits_.shape()[0]));
  for (size_t i = 0; i < tokens.size(); i++) tokens[i] = i % model_.config.vocabulary;

  // The fullest batch first: most tokens come from it, and a search may be interrupted.
  for (const ProgramKey& key : programs_ | std::views::keys | std::views::reverse) {
    if (key.kind != ProgramKey::Decode) continue;
    const bool is_for_long = key.tokens == 1 && key != programs_.begin()->first;
    const int64_t position = std::clamp<int64_t>(is_for_long ? key.reach / 2 : search.position, 0,
                                                 std::min(key.reach, model_.context) - 1);
    std::vector<Cursor> cursors;
    for (int64_t row = 0; row < key.tokens; row++) {
      cursors.push_back({std::span(tokens).subspan(row), position,
                         std::span(pages).subspan(row * pages_for(position + 1))});
    }
    improve("decode", key, decode_inputs(cursors, key));
  }
  for (const ProgramKey& key : programs_ | std::views::keys) {
    if (key.kind != ProgramKey::Prefill) continue;
    improve(
        "prefill", key,
        prefill_inputs({std::span(tokens).first(key.tokens), 0, std::span(pages).first(longest)}));
  }
}

ModelOutput BatchEngine::run(const Order& order) const {
  const ProgramKey& key = order.program;
  Buffers outputs;
  if (key.kind == ProgramKey::Decode) outputs["logits"] = first_rows(logits_, key.tokens, device_);
  if (key.kind == ProgramKey::Scoring) {
    outputs["logits"] = first_rows(prompt_logits_, order.inputs.at("tokens").numel(), device_);
  }
  const Buffers results = programs_.at(key).run(order.inputs, outputs);
  return {outputs["logits"], results.at("clamped").values<int32_t>()};
}

ModelOutput BatchEngine::run_on_all_ranks(const Order& order, int64_t rows) {
  ModelOutput output;
  followers_.lead(order, [&] { output = run(order); });
  output.clamped.resize(rows);
  if (order.program.kind != ProgramKey::Prefill)
    output.logits = first_rows(output.logits, rows, device_);
  return output;
}

ModelOutput BatchEngine::prefill(const Cursor& cursor, bool with_logits) {
  if (with_logits) require_scoring();
  const int64_t count = std::ssize(cursor.tokens);
  const ProgramKey& key =
      with_logits ? scoring_ : programs_.lower_bound({ProgramKey::Prefill, count})->first;
  return run_on_all_ranks({Order::Run, key, prefill_inputs(cursor)}, count);
}

ModelOutput BatchEngine::decode(std::span<const Cursor> cursors) {
  const int64_t count = std::ssize(cursors);
  const ProgramKey& key =
      programs_.lower_bound({ProgramKey::Decode, count, cursors[0].position + 1})->first;
  return run_on_all_ranks({Order::Run, key, decode_inputs(cursors, key)}, count);
}

void BatchEngine::follow() {
  follow_orders([this](const Order& order) {
    if (order.action == Order::Compile) return build(order);
    run(order);
  });
}

}  // namespace snell::models
