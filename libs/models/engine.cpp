#include "engine.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <future>
#include <numeric>
#include <utility>

#include "snell/distributed.hpp"
#include "snell/ops.hpp"

namespace snell::models {
namespace {

constexpr int64_t short_chunk = 256;
constexpr int64_t long_chunk_on_cpu = 512;
constexpr int64_t long_chunk_on_gpu = 2048;
constexpr int64_t short_reach = 1024;

/// The entry for the least size that is at least `size`, else the last.
template <class Map>
auto& fitting(Map& by_size, int64_t size) {
  return *by_size.lower_bound(std::min(size, by_size.rbegin()->first));
}

template <class T>
void store(const Buffer& scalar, T value) {
  scalar.write(&value, sizeof value);
}

bool has_nan(const std::vector<float>& values) {
  return std::ranges::any_of(values, [](float value) { return std::isnan(value); });
}

bool penalises_answer(const GenerationConfig& settings) {
  return settings.presence_penalty != 0 || settings.frequency_penalty != 0;
}

void store_table(const Buffer& table, const std::vector<float>& values) {
  table.write(values.data(), table.bytes());
}

Buffer wrap(std::span<const int32_t> ids) {
  return Buffer::wrap(DType::I32, {std::ssize(ids)}, ids.data());
}

}  // namespace

Engine::Engine(Config config, Weights weights, DType dtype, int64_t context, CompileOptions options,
               std::shared_ptr<distributed::Shards> shards)
    : config_(std::move(config)),
      weights_(std::move(weights)),
      context_(context),
      options_(std::move(options)),
      shards_(std::move(shards)),
      // A whole cache that is only cut from is never touched, and on the host takes no memory.
      memory_(config_, dtype, context_, shards_ ? Device("cpu", 1) : device_) {
  prefills_[std::min(on_gpu_ ? long_chunk_on_gpu : long_chunk_on_cpu, context_)];
  if (on_gpu_) prefills_[std::min(short_chunk, context_)];
}

int64_t Engine::typical_tokens(int64_t chunk) const {
  return on_gpu_ ? chunk : std::min(short_chunk, chunk);
}

Engine::Programs& Engine::decodes() {
  Programs& programs = decodes_[variant_];
  programs[context_];
  if (on_gpu_) programs[std::min(short_reach, context_)];
  return programs;
}

Tensor Engine::prefill_logits(Graph& graph, int64_t chunk) const {
  const Dim count = graph.symbol("tokens", 1, chunk, typical_tokens(chunk));
  const Tensor tokens = graph.input("tokens", {count}, DType::I32);
  return decoder(config_, weights_, memory_, tokens, graph.state("position", position_), context_);
}

Graph Engine::prefill_graph(int64_t chunk) const {
  Graph graph;
  prefill_logits(graph, chunk);
  return graph;
}

Graph Engine::scoring_graph(int64_t chunk) const {
  Graph graph;
  const Tensor logits = prefill_logits(graph, chunk);
  const Tensor next = graph.input("next", {logits.size(0)}, DType::I32);
  graph.output("scores", -cross_entropy(logits, next, "none"));
  return graph;
}

Buffers Engine::decode_inputs() const {
  Buffers inputs;
  // State may be cut into shards, which a write from the host would not reach.
  if (shards_ && variant_.has_tables) inputs = {{"biases", biases_}, {"counts", counts_}};
  if (variant_.has_mask) inputs["mask"] = mask_;
  return inputs;
}

Tensor Engine::apply_tables(const Tensor& logits, const Tensor& token) const {
  Graph graph = logits.graph();
  const auto table = [&](const char* name, const Buffer& data) {
    return decode_inputs().contains(name) ? graph.input(name, logits.shape())
                                          : graph.state(name, data);
  };
  const Tensor before = table("counts", counts_);
  const Tensor counts = index_add(before, 0, token, ones(graph, {1}));
  graph.update(before, counts);
  Penalties penalties{graph.state("repetition_penalty", repetition_penalty_)};
  if (const GenerationConfig& own = config_.generation; penalises_answer(own)) {
    penalties.presence = full(graph, {}, own.presence_penalty);
    penalties.frequency = full(graph, {}, own.frequency_penalty);
  }
  return penalised(logits, {table("biases", biases_), counts}, penalties);
}

Graph Engine::decode_graph(int64_t reach) const {
  Graph graph;
  const Tensor token = graph.state("token", token_);
  const Tensor position = graph.state("position", position_);
  Tensor logits = select(decoder(config_, weights_, memory_, token, position, reach), 0, 0);
  if (variant_.has_tables) logits = apply_tables(logits, token);
  if (variant_.has_mask) {
    logits = masked(logits, graph.input("mask", {mask_words(config_.vocabulary)}, DType::I32));
  }
  // The position differs at every step, so it serves as the generator's counter.
  const SamplingTensors values{graph.state("temperature", temperature_),
                               graph.state("top_k", top_k_), graph.state("top_p", top_p_),
                               variant_.filters.min_p ? graph.state("min_p", min_p_) : Tensor(),
                               rand(logits.shape(), graph.state("seed", seed_), position)};
  const Tensor next = unsqueeze(sample(logits, variant_.filters, values), 0);
  graph.update(token, next);
  graph.update(position, position + 1);
  graph.output("token", checked(logits, next));
  return graph;
}

Graph Engine::logits_graph() const {
  Graph graph;
  const Tensor token = graph.state("token", token_);
  const Tensor position = graph.state("position", position_);
  graph.output("logits",
               select(decoder(config_, weights_, memory_, token, position, context_), 0, 0));
  return graph;
}

std::vector<ModelGraph> Engine::graphs() const {
  std::vector<ModelGraph> list = {{"decode", {}, options_}, {"prefill", {}, options_}};
  const int64_t chunk = prefills_.rbegin()->first;
  for (auto& [name, graph, options] : list) {
    const bool decodes = name == "decode";
    const Dim count = decodes ? 1 : graph.symbol("tokens", 1, chunk, typical_tokens(chunk));
    Tensor tokens = graph.input("tokens", {count}, DType::I32);
    const Tensor position = graph.input("position", {}, DType::I32);
    if (const std::optional<int64_t> limit = memory_.longest_short; limit && !decodes)
      tokens = where(graph.input("length", {}, DType::I32) > *limit, -1 - tokens, tokens);
    const Tensor logits = decoder(config_, weights_, memory_, tokens, position, context_);
    if (!decodes) continue;
    graph.output("logits", select(logits, 0, 0));
    const auto typical = static_cast<int32_t>(std::min(ModelSearch().position, context_ - 1));
    options.examples = {{"position", Buffer(std::vector{typical}, {})}};
  }
  return list;
}

void Engine::choose_split(std::chrono::duration<double> search) {
  if (!shards_ || !shards_->plans().empty()) return;
  CompileOptions options = options_;
  options.search = search;
  // The estimate does not know how much of a long cache the masks hide.
  const int64_t chunk = prefills_.rbegin()->first, reach = std::min(short_reach, context_);
  Graph prefill;
  decoder(config_, weights_, memory_, prefill.input("tokens", {chunk}, DType::I32),
          zeros(prefill, {}, DType::I32), std::max(chunk, reach));
  constexpr double prompt_per_answer = 2;
  shards_->choose({{decode_graph(reach), 1, "decode"},
                   {prefill, prompt_per_answer / chunk, fmt::format("prefill of {}", chunk)}},
                  options);
}

Program Engine::build(const Graph& graph, const CompileOptions& options) {
  choose_split(options.search);
  return shards_ ? shards_->compile(graph, options) : snell::compile(graph, options);
}

void Engine::compile(bool decoding) {
  std::vector<std::future<void>> threads;
  // Ranks must take the graphs in one order.
  const std::launch policy = shards_ ? std::launch::deferred : std::launch::async;
  const auto start = [&](Programs& programs, Graph (Engine::*graph_of)(int64_t) const) {
    for (auto& entry : programs) {
      if (entry.second) continue;
      threads.push_back(std::async(policy, [this, &entry, graph_of] {
        entry.second = build((this->*graph_of)(entry.first), options_);
      }));
    }
  };
  if (decoding) start(decodes(), &Engine::decode_graph);
  start(prefills_, &Engine::prefill_graph);
  for (std::future<void>& thread : threads) thread.get();
}

ModelReport Engine::report(int64_t position) {
  return {fitting(decodes(), position + 1).second.report(), prefills_.rbegin()->second.report()};
}

ModelReport Engine::measure(int64_t position) {
  cached_.clear();
  const auto& [reach, decode] = fitting(decodes(), position + 1);
  store(position_, static_cast<int32_t>(std::clamp<int64_t>(position, 0, reach - 1)));
  Report of_decode = decode.measure();
  store(position_, int32_t{0});
  return {std::move(of_decode), prefills_.rbegin()->second.measure()};
}

ModelReport Engine::search(const ModelSearch& search) {
  constexpr double decode_share = 0.7;  // most of a conversation's time goes there
  constexpr double main_share = 0.75;   // the other program of a pair has much in common with it
  bool wanted = true;
  const auto options = [&](std::string_view name, double share, const Programs& programs,
                           bool is_main) {
    if (programs.size() > 1) share *= is_main ? main_share : 1 - main_share;
    CompileOptions result = options_;
    result.search = search.budget * share;
    result.on_progress = [&, name](const SearchProgress& progress) {
      wanted = wanted && (!search.on_progress || search.on_progress(name, progress));
      return wanted;
    };
    return result;
  };
  cached_.clear();

  ModelReport report;
  const int64_t main_reach = fitting(decodes(), search.position + 1).first;
  for (const bool is_main : {true, false}) {
    for (auto& [reach, program] : decodes()) {
      if (is_main != (reach == main_reach) || !wanted) continue;
      store(position_,
            static_cast<int32_t>(is_main ? std::clamp<int64_t>(search.position, 0, reach - 1)
                                         : reach / 2));
      program = build(decode_graph(reach), options("decode", decode_share, decodes(), is_main));
      if (is_main) report.decode = program.report();
    }
  }
  store(position_, int32_t{0});
  for (auto& [chunk, program] : prefills_) {
    if (!wanted) break;
    std::vector<int32_t> tokens(typical_tokens(chunk));
    std::iota(tokens.begin(), tokens.end(), 0);
    for (int32_t& id : tokens) id %= config_.vocabulary;
    CompileOptions for_prefill =
        options("prefill", 1 - decode_share, prefills_, chunk == prefills_.rbegin()->first);
    for_prefill.examples = {{"tokens", wrap(tokens)}};
    program = build(prefill_graph(chunk), for_prefill);
    report.prefill = program.report();
  }
  return report;
}

int64_t Engine::prefill(std::span<const int32_t> prompt) {
  next_step_ = nullptr;
  const bool is_long = memory_.is_long(std::ssize(prompt));
  if (std::exchange(cached_as_long_, is_long) != is_long) cached_.clear();
  const std::span<const int32_t> known = prompt.first(prompt.size() - 1);
  const auto differs = std::mismatch(cached_.begin(), cached_.end(), known.begin(), known.end());
  cached_.erase(differs.first, cached_.end());
  const int64_t missing = std::ssize(known) - std::ssize(cached_);

  while (cached_.size() < known.size()) {
    const std::span<const int32_t> rest = known.subspan(cached_.size());
    const auto& [chunk, program] = fitting(prefills_, std::ssize(rest));
    const std::span<const int32_t> run = rest.first(std::min<size_t>(rest.size(), chunk));
    store(position_, static_cast<int32_t>(cached_.size()));
    program.run({{"tokens", wrap(marked(run, is_long))}});
    cached_.insert(cached_.end(), run.begin(), run.end());
  }
  pending_ = prompt.back();
  store(token_, pending_);
  store(position_, static_cast<int32_t>(cached_.size()));
  return missing;
}

void Engine::set_sampling(const Sampling& sampling, const AnswerRules& rules, uint64_t seed,
                          bool has_mask) {
  variant_ = {sampling.filters,
              rules.has_biases() || sampling.repetition_penalty != 1 ||
                  penalises_answer(config_.generation),
              has_mask};
  store(seed_, seed);
  store(temperature_, sampling.temperature);
  store(top_k_, sampling.top_k);
  store(top_p_, sampling.top_p);
  store(min_p_, sampling.min_p);
  store(repetition_penalty_, sampling.repetition_penalty);
}

bool Engine::recompute_if_long() {
  const int64_t length = std::ssize(cached_) + 1;
  if (memory_.is_long(length) && !cached_as_long_) {
    std::vector<int32_t> all = cached_;
    all.push_back(pending_);
    prefill(all);
  }
  return memory_.is_long(length + 1) == cached_as_long_;
}

void Engine::start_answer(AnswerRules& rules, std::span<const int32_t> prompt) {
  if (!variant_.has_tables) return;
  store_table(biases_, rules.biases(prompt));
  std::vector<float> counts = rules.counts(prompt);
  counts[prompt.back()] -= 1;  // The first step counts it, though it is no part of the answer.
  store_table(counts_, counts);
}

int32_t Engine::decode(AnswerRules& rules, bool may_go_on) {
  may_go_on = recompute_if_long() && may_go_on && !variant_.has_mask;
  const auto start = [&](int64_t reach) -> std::function<Buffers()> {
    const Program& program = fitting(decodes(), reach).second;
    if (decode_inputs().empty()) return program.start();
    return [program, inputs = decode_inputs()] { return program.run(inputs); };
  };
  cached_.push_back(pending_);
  const int64_t reach = std::ssize(cached_);
  try {
    if (const auto biases = rules.changed_biases(cached_)) store_table(biases_, *biases);
    const std::function<Buffers()> step = next_step_ ? std::move(next_step_) : start(reach);
    const bool runs_ahead = may_go_on && reach < context_ && !rules.may_change_at(reach + 1);
    next_step_ = runs_ahead ? start(reach + 1) : nullptr;
    pending_ = step().at("token").values<int32_t>()[0];
  } catch (...) {
    cached_.pop_back();
    throw;
  }
  if (pending_ >= 0) return pending_;
  wipe_cache();
  throw Error(not_finite);
}

void Engine::wipe_cache() {
  next_step_ = nullptr;
  cached_.clear();
  const std::vector<std::byte> zeros(shards_ ? 0 : memory_.cache[0].keys.bytes());
  for (const auto& [keys, values] : memory_.cache) {
    for (const Buffer& state : {keys, values})
      shards_ ? shards_->clear(state) : state.write(zeros.data(), zeros.size());
  }
}

std::vector<float> Engine::logits() {
  if (!logits_) logits_ = build(logits_graph(), options_);
  std::vector<float> values = logits_.run().at("logits").values<float>();
  if (has_nan(values)) wipe_cache();
  return values;
}

std::vector<float> Engine::log_likelihoods(std::span<const int32_t> ids) {
  const int64_t chunk = prefills_.rbegin()->first;
  if (!scoring_) scoring_ = build(scoring_graph(chunk), options_);
  cached_.clear();
  const bool is_long = memory_.is_long(std::ssize(ids));
  std::vector<float> scores;
  while (ids.size() > 1) {
    const size_t count = std::min<size_t>(ids.size() - 1, chunk);
    store(position_, static_cast<int32_t>(scores.size()));
    const Buffers results = scoring_.run({{"tokens", wrap(marked(ids.first(count), is_long))},
                                          {"next", wrap(ids.subspan(1, count))}});
    for (const float score : results.at("scores").values<float>()) scores.push_back(score);
    ids = ids.subspan(count);
  }
  if (!has_nan(scores)) return scores;
  wipe_cache();
  throw Error(not_finite);
}

}  // namespace snell::models
