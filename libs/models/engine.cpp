#include "engine.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <future>
#include <ranges>
#include <set>
#include <utility>

#include "snell/distributed.hpp"
#include "snell/ops.hpp"

namespace snell::models {
namespace {

/// The columns of decode's input, which has a row for each token.
enum StepColumn { TokenColumn, PositionColumn, PlaceColumn, ChosenColumn, TableColumn };

/// On a GPU, the kernels that suit a context or a prompt this short are far from those that suit a
/// long one. So each has a program of its own.
constexpr int64_t short_reach = 1024;
constexpr int64_t short_chunk = 256;
/// Beside a longer run, a second pass over the weights costs little.
constexpr int64_t longest_mixed = 512;
constexpr int64_t typical_rows = 64;  ///< Of a mixed step.

std::vector<int64_t> decode_sizes(int64_t max_batch, bool speculates) {
  std::set<int64_t> sizes = {max_batch};
  for (uint64_t size = 1; std::cmp_less(size, max_batch);
       size += size < 128 ? size : std::bit_floor(size) / 2)
    sizes.insert(static_cast<int64_t>(size));
  for (const int64_t size : {(most_drafts + 1) / 2, most_drafts + 1}) {
    if (speculates && size > max_batch) sizes.insert(size);
  }
  return {sizes.begin(), sizes.end()};
}

Buffer padded(std::span<const int32_t> values, const std::vector<int64_t>& shape) {
  const Buffer buffer(DType::I32, shape);
  std::ranges::copy(values, static_cast<int32_t*>(buffer.data()));
  return buffer;
}

Buffer number(int64_t x) { return Buffer(std::vector{static_cast<int32_t>(x)}, {}); }

/// i32 [rows, 2]
Buffer slots_of(std::span<const Cursor> cursors, int64_t rows) {
  std::vector<int32_t> slots;
  for (const Cursor& cursor : cursors)
    slots.insert(slots.end(), {cursor.slots.from, cursor.slots.to});
  slots.resize(2 * rows);
  return {slots, {rows, 2}};
}

}  // namespace

Buffer first_rows(const Buffer& buffer, int64_t count, const Device& device) {
  std::vector<int64_t> shape = buffer.shape();
  shape[0] = count;
  return Buffer::wrap(buffer.dtype(), shape, buffer.data(), device);
}

/// A prompt's last page is computed in full, which costs a CPU more than a longer table does.
int64_t Engine::page_size_on(const Device& device) { return device.is_cpu() ? 16 : 64; }

Engine::Engine(const LoadedModel& model, EngineSetup setup)
    : model_(model),
      setup_(std::move(setup)),
      sizes_(decode_sizes(setup_.max_batch, model.speculates)),
      // A whole cache that is only cut from is never touched, and on the host takes no memory.
      memory_(model.config, model.dtype, model.context, setup_.shards ? Device("cpu", 1) : device_,
              (setup_.pages + 1) * page_size_, model.cache_dtype,
              StatePool::slots_for(setup_.max_batch)),
      followers_(is_led() && distributed::World().rank() == 0) {
  using enum ProgramKey::Kind;
  const int64_t context = pages_for(model.context) * page_size_;
  const int64_t longest = longest_prefill(model.config, device_, !setup_.is_private);
  longest_prefill_ = {Prefill, std::min(longest, context)};
  scoring_ = {Scoring, std::min(short_chunk, chunk())};
  for (const ProgramKey& key : {longest_prefill_, scoring_}) programs_[key];
  for (const int64_t size : sizes_) programs_[{Decode, size, context}];
  if (can_run_ahead() && !setup_.is_private && setup_.max_batch > 1 &&
      !model.config.is_recurrent()) {
    mixed_ = {Mixed, std::min(longest_mixed, chunk()), context};
    programs_[mixed_];
  }
  if (!on_gpu_) return;
  programs_[{Prefill, scoring_chunk()}];
  programs_[{Decode, 1, std::min(short_reach, context)}];
}

int64_t Engine::typical_tokens(const ProgramKey& prefill) const {
  return on_gpu_ ? prefill.tokens : std::min(short_chunk, prefill.tokens);
}

const ProgramKey& Engine::decode_key(int64_t rows, int64_t position) const {
  const int64_t reach = std::clamp<int64_t>(position + 1, 1, model_.context);
  return programs_.lower_bound({ProgramKey::Decode, rows, reach})->first;
}

Graph Engine::graph_of(const ProgramKey& key) const {
  return key.kind == ProgramKey::Decode || key == mixed_ ? decode_graph(key) : prefill_graph(key);
}

int64_t Engine::table_for(int64_t pages) const {
  return std::min((pages + table_step() - 1) / table_step() * table_step(),
                  pages_for(model_.context));
}

Graph Engine::prefill_graph(const ProgramKey& key) const {
  Graph graph;
  const Dim pages =
      graph.symbol("pages", 1, key.tokens / page_size_, typical_tokens(key) / page_size_);
  Tensor targets = graph.input("targets", {pages}, DType::I32);
  if (setup_.shards) {
    // A cache that is split must have one shape in all graphs, so it is written by tokens, as in
    // decode.
    targets = flatten(unsqueeze(targets, 1) * page_size_ + arange(graph, page_size_, DType::I32));
  }
  const Tensor tokens = graph.input("tokens", {pages * page_size_}, DType::I32);
  // An operand may be packed in full, so the table is not much longer than the sequence.
  const Dim reach = graph.symbol("reach", 1, pages_for(model_.context), table_for(1));
  const Tensor table = graph.input("table", {1, reach}, DType::I32);
  const Tensor positions =
      graph.input("position", {}, DType::I32) + arange(graph, tokens.size(0), DType::I32);
  Paging paging{page_size_, table, targets};
  if (model_.config.is_recurrent()) {
    paging.slots = graph.input("slots", {1, 2}, DType::I32);
    paging.count = graph.input("count", {}, DType::I32);
  }
  const Tensor logits = decoder(model_.config, model_.weights, memory_, tokens, positions, paging);
  if (key.kind == ProgramKey::Scoring) graph.output("logits", logits);
  return graph;
}

Buffers Engine::prefill_inputs(const Cursor& cursor) const {
  const int64_t pages = pages_for(std::ssize(cursor.tokens));
  const int64_t used = cursor.position / page_size_ + pages;
  Buffers inputs = {
      {"targets", padded(cursor.pages.subspan(cursor.position / page_size_, pages), {pages})},
      {"tokens", padded(marked(cursor.tokens, cursor.is_long), {pages * page_size_})},
      {"table", padded(cursor.pages.first(used), {1, table_for(used)})},
      {"position", number(cursor.position)}};
  if (!model_.config.is_recurrent()) return inputs;
  inputs["slots"] = slots_of({&cursor, 1}, 1);
  inputs["count"] = number(std::ssize(cursor.tokens));
  return inputs;
}

Graph Engine::decode_graph(const ProgramKey& key) const {
  Graph graph;
  const int64_t pages = key.reach / page_size_;
  const Dim rows =
      key == mixed_ ? graph.symbol("rows", 2, sizes_.back(), std::min(sizes_.back(), typical_rows))
                    : Dim(key.tokens);
  const Tensor step = graph.input("step", {rows, TableColumn + pages}, DType::I32);
  const auto column = [&](int64_t which) { return select(step, 1, which); };
  Paging paging{page_size_, narrow(step, 1, int{TableColumn}, pages), column(PlaceColumn)};
  if (model_.config.is_recurrent())
    paging.slots = graph.input("slots", {key.tokens, 2}, DType::I32);
  Tensor tokens = column(TokenColumn);
  if (can_run_ahead()) {
    // A sampler that meets logits that are not finite may leave any number.
    const auto within = [](const Tensor& x, int64_t end) { return clamp(x, 0, end - 1); };
    const Tensor sampled = index_select(graph.state("chosen", chosen_), 0,
                                        within(column(ChosenColumn), sizes_.back()));
    tokens = where(column(ChosenColumn) < 0, tokens, within(sampled, model_.config.vocabulary));
  }
  Tensor positions = column(PositionColumn);
  if (key == mixed_) {
    const int64_t most = key.tokens / page_size_;
    const Dim length =
        graph.symbol("pages", 1, most, std::min(most, short_chunk / page_size_)) * page_size_;
    const Tensor start = graph.input("position", {}, DType::I32);
    tokens = cat({tokens, graph.input("tokens", {length}, DType::I32)}, 0);
    positions = cat({positions, start + arange(graph, length, DType::I32)}, 0);
    paging.targets = cat({paging.targets, graph.input("places", {length}, DType::I32)}, 0);
    paging.run_table =
        graph.input("table", {1, graph.symbol("reach", 1, pages, table_for(1))}, DType::I32);
  }
  graph.output("logits",
               decoder(model_.config, model_.weights, memory_, tokens, positions, paging));
  return graph;
}

Buffers Engine::run_inputs(const Cursor& run) const {
  const int64_t end = run.position + std::ssize(run.tokens), used = pages_for(end);
  const int64_t length = pages_for(std::ssize(run.tokens)) * page_size_;
  std::vector<int32_t> places;
  for (int64_t at = run.position; at < end; at++)
    places.push_back(
        static_cast<int32_t>(run.pages[at / page_size_] * page_size_ + at % page_size_));
  return {{"tokens", padded(marked(run.tokens, run.is_long), {length})},
          {"places", padded(places, {length})},
          {"table", padded(run.pages.first(used), {1, table_for(used)})},
          {"position", number(run.position)}};
}

Buffers Engine::decode_inputs(std::span<const Cursor> cursors, const ProgramKey& key) const {
  const int64_t width = TableColumn + key.reach / page_size_;
  const Buffer step(DType::I32, {key.tokens, width});
  auto* row = static_cast<int32_t*>(step.data());
  for (const auto& [tokens, position, pages, is_long, chosen_row, slots] : cursors) {
    const int64_t last = position / page_size_;
    row[TokenColumn] = chosen_row ? 0 : marked(tokens[0], is_long);
    row[ChosenColumn] = chosen_row.value_or(-1);
    row[PositionColumn] = static_cast<int32_t>(position);
    row[PlaceColumn] = static_cast<int32_t>(pages[last] * page_size_ + position % page_size_);
    std::ranges::copy(pages.first(last + 1), row + TableColumn);
    row += width;
  }
  if (!model_.config.is_recurrent()) return {{"step", step}};
  return {{"step", step}, {"slots", slots_of(cursors, key.tokens)}};
}

Buffers Engine::example_inputs(const ProgramKey& key, int64_t position) const {
  // Each row has pages of its own, as far as the cache goes.
  const int64_t longest = pages_for(model_.context);
  std::vector<int32_t> pages(sizes_.back() * longest);
  for (size_t i = 0; i < pages.size(); i++) pages[i] = static_cast<int32_t>(i % setup_.pages + 1);
  std::vector<int32_t> tokens(key.tokens);
  for (size_t i = 0; i < tokens.size(); i++) tokens[i] = i % model_.config.vocabulary;
  if (key == mixed_) {
    Buffers inputs = example_inputs(
        decode_key(std::min<int64_t>(sizes_.back(), typical_rows), position), position);
    inputs.merge(
        run_inputs({std::span(tokens).first(std::min(key.tokens, short_chunk)), 0, pages}));
    return inputs;
  }
  if (key.kind != ProgramKey::Decode)
    return prefill_inputs({std::span(tokens).first(typical_tokens(key)), 0, pages});

  position = std::clamp<int64_t>(position, 0, model_.context - 1);
  if (key != decode_key(key.tokens, position)) position = std::min(key.reach, model_.context) / 2;
  std::vector<Cursor> cursors;
  for (int64_t row = 0; row < key.tokens; row++) {
    cursors.push_back({std::span(tokens).subspan(row), position,
                       std::span(pages).subspan(row * pages_for(position + 1))});
  }
  return decode_inputs(cursors, key);
}

void Engine::choose_split(std::chrono::duration<double> search) {
  if (!setup_.shards || !setup_.shards->plans().empty()) return;
  constexpr double prompt_per_answer = 2;
  // The estimate does not know how much of a long cache the masks hide.
  const int64_t reach = std::min(short_reach, pages_for(model_.context) * page_size_);
  const int64_t prompt = typical_tokens(longest_prefill_);
  CompileOptions options = model_.options;
  options.search = search;
  setup_.shards->choose({{graph_of({ProgramKey::Decode, setup_.max_batch, reach}), 1, "decode"},
                         {graph_of(longest_prefill_), prompt_per_answer * setup_.max_batch / prompt,
                          fmt::format("prefill of {}", prompt)}},
                        options);
}

void Engine::build(const Order& order, const OnProgress& on_progress) {
  choose_split();
  CompileOptions options = model_.options;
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
  distributed::Shards* const shards = setup_.shards.get();
  if (!is_led() || order.program != scoring_) {
    program = shards ? shards->compile(graph, options) : snell::compile(graph, options);
    return;
  }
  // The split left no room for scoring in particular, and a model can serve without it.
  try {
    program = shards->compile(graph, options);
  } catch (const OutOfMemory& error) {
    why_no_scoring_ = error.what();
  }
  why_no_scoring_ = std::ranges::max(distributed::World().gather(why_no_scoring_));
}

void Engine::build_on_all_ranks(const Order& order, const OnProgress& on_progress) {
  followers_.lead(order, [&] { build(order, on_progress); });
}

void Engine::compile() {
  // Ranks must take the graphs in one order, and on one thread. So followers cannot put scoring
  // off.
  const std::launch policy = setup_.shards ? std::launch::deferred : std::launch::async;
  std::vector<std::future<void>> threads;
  for (const auto& entry : programs_) {
    if ((entry.first == scoring_ && (!is_led() || !why_no_scoring_.empty())) || entry.second)
      continue;
    threads.push_back(std::async(policy, [&] {
      build_on_all_ranks({Order::Compile, entry.first});
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
}

void Engine::compile_scoring() {
  if (!is_led()) build({Order::Compile, scoring_});
  require_scoring();
}

void Engine::require_scoring() const {
  if (why_no_scoring_.empty()) return;
  throw OutOfMemory("the ranks have too little memory for prompt_logprobs: " + why_no_scoring_);
}

bool Engine::search(const ModelSearch& search) {
  // Most tokens come from a full batch, or from one client who is alone.
  std::vector<std::pair<ProgramKey, double>> shares = {
      {decode_key(setup_.max_batch, search.position), 6}, {longest_prefill_, 3}};
  if (setup_.is_private && programs_.at(scoring_)) shares.insert(shares.begin(), {scoring_, 12});
  const auto add = [&](const ProgramKey& key, double share) {
    if (key != scoring_ && std::ranges::count(shares | std::views::keys, key) == 0)
      shares.emplace_back(key, share);
  };
  add(decode_key(1, search.position), 2);
  for (const ProgramKey& key : programs_ | std::views::keys | std::views::reverse) add(key, 1);
  double shares_left = 0, seconds_left = search.budget.count();
  for (const auto& [key, share] : shares) shares_left += share;

  // A search that is much shorter would time hardly any kernel, so the last programs may get none.
  const double least_seconds = std::min(6.0, seconds_left / 2);
  bool wanted = true;
  for (const auto& [key, share] : shares) {
    const double seconds = std::max(seconds_left * share / shares_left, least_seconds);
    if (!wanted || seconds > seconds_left + least_seconds / 2) break;
    const char* name = key.kind == ProgramKey::Decode ? "decode" : "prefill";
    build_on_all_ranks(
        {Order::Compile, key, example_inputs(key, search.position),
         std::min(seconds, seconds_left)},
        [&](const SearchProgress& progress) {
          return wanted = wanted && (!search.on_progress || search.on_progress(name, progress));
        });
    seconds_left -= seconds;
    shares_left -= share;
  }
  return wanted;
}

ModelReport Engine::report(int64_t position, bool measure) const {
  const auto report_on = [&](const ProgramKey& key) {
    const Program& program = programs_.at(key);
    return measure ? program.measure(example_inputs(key, position)) : program.report();
  };
  return {report_on(decode_key(setup_.max_batch, position)), report_on(longest_prefill_)};
}

std::string Engine::decode_fingerprint() const {
  std::string text = device_.description();
  for (const auto& [key, program] : programs_) {
    if (key.kind != ProgramKey::Decode) continue;
    for (const KernelReport& kernel : program.report().kernels)
      text += fmt::format("\n{} {} {}", kernel.count, kernel.name, kernel.schedule);
  }
  return text;
}

std::function<Buffers()> Engine::start(const Order& order) const {
  const ProgramKey& key = order.program;
  Buffers outputs;
  const bool decodes = key.kind == ProgramKey::Decode || key == mixed_;
  if (decodes) outputs["logits"] = first_rows(logits_, order.inputs.at("step").shape()[0], device_);
  if (key.kind == ProgramKey::Scoring) {
    outputs["logits"] = first_rows(prompt_logits_, order.inputs.at("tokens").numel(), device_);
  }
  if (decodes && can_run_ahead()) return programs_.at(key).start(order.inputs, outputs);
  return [results = programs_.at(key).run(order.inputs, outputs)] { return results; };
}

ModelOutput Engine::start_on_all_ranks(const Order& order, int64_t rows, int64_t run_tokens) {
  const ProgramKey& key = order.program;
  if (!programs_.at(key)) build_on_all_ranks({Order::Compile, key});
  std::function<Buffers()> results;
  followers_.lead(order, [&] { results = start(order); });
  const int64_t padded_rows = run_tokens > 0 ? order.inputs.at("step").shape()[0] : rows;
  const Buffer& logits = key == scoring_ ? prompt_logits_ : logits_;
  return {key.kind == ProgramKey::Prefill ? Buffer() : first_rows(logits, rows, device_), [=] {
            std::vector<int32_t> clamped = results().at("clamped").values<int32_t>();
            clamped.erase(clamped.begin() + rows, clamped.begin() + padded_rows);
            clamped.resize(rows + run_tokens);
            return clamped;
          }};
}

ModelOutput Engine::prefill(const Cursor& cursor, bool with_logits) {
  if (with_logits) require_scoring();
  const int64_t count = std::ssize(cursor.tokens);
  const ProgramKey& key =
      with_logits ? scoring_ : programs_.lower_bound({ProgramKey::Prefill, count})->first;
  return start_on_all_ranks({Order::Run, key, prefill_inputs(cursor)}, count);
}

ModelOutput Engine::decode(std::span<const Cursor> cursors, const std::optional<Cursor>& run) {
  const int64_t count = std::ssize(cursors);
  const ProgramKey& key =
      decode_key(run ? std::max<int64_t>(count, 2) : count, cursors[0].position);
  Buffers inputs = decode_inputs(cursors, key);
  if (!run) return start_on_all_ranks({Order::Run, key, inputs}, count);
  inputs.merge(run_inputs(*run));
  return start_on_all_ranks({Order::Run, mixed_, inputs}, count, std::ssize(run->tokens));
}

void Engine::follow() {
  follow_orders([this](const Order& order) {
    if (order.action == Order::Compile) return build(order);
    start(order);
  });
}

}  // namespace snell::models
