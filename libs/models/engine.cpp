#include "engine.hpp"

#include <algorithm>
#include <numeric>

#include "snell/ops.hpp"

namespace snell::models {
namespace {

constexpr int64_t longest_chunk = 512;
constexpr int64_t typical_chunk = 256;

template <class T>
void store(const Buffer& scalar, T value) {
  scalar.write(&value, sizeof value);
}

Buffers prefill_inputs(std::span<const int32_t> tokens) {
  return {{"tokens", Buffer::wrap(DType::I32, {std::ssize(tokens)}, tokens.data())}};
}

}  // namespace

Engine::Engine(Config config, Weights weights, DType dtype, int64_t context, Device device)
    : config_(std::move(config)),
      weights_(std::move(weights)),
      context_(context),
      device_(std::move(device)),
      memory_(config_, dtype, context_, device_) {}

int64_t Engine::chunk() const { return std::min(longest_chunk, context_); }

Graph Engine::prefill_graph() const {
  Graph graph;
  const Dim count = graph.symbol("tokens", 1, chunk(), std::min(typical_chunk, chunk()));
  const Tensor tokens = graph.input("tokens", {count}, DType::I32);
  decoder(config_, weights_, memory_, tokens, graph.state("position", position_));
  return graph;
}

Graph Engine::decode_graph() const {
  Graph graph;
  const Tensor token = graph.state("token", token_);
  const Tensor position = graph.state("position", position_);
  const Tensor logits = select(decoder(config_, weights_, memory_, token, position), 0, 0);
  // The position differs at every step, so it serves as the generator's counter.
  const SamplingTensors values{graph.state("temperature", temperature_),
                               graph.state("top_k", top_k_), graph.state("top_p", top_p_),
                               rand(logits.shape(), graph.state("seed", seed_), position)};
  const Tensor next = unsqueeze(sample(logits, filters_, values), 0);
  graph.update(token, next);
  graph.update(position, position + 1);
  graph.output("token", next);
  return graph;
}

Graph Engine::logits_graph() const {
  Graph graph;
  const Tensor token = graph.state("token", token_);
  const Tensor position = graph.state("position", position_);
  graph.output("logits", select(decoder(config_, weights_, memory_, token, position), 0, 0));
  return graph;
}

const Program& Engine::prefill_program() {
  if (!prefill_) prefill_ = compile(prefill_graph(), {.device = device_});
  return *prefill_;
}

const Program& Engine::decode_program() {
  auto found = decode_.find(filters_);
  if (found == decode_.end()) {
    found = decode_.emplace(filters_, compile(decode_graph(), {.device = device_})).first;
  }
  return found->second;
}

ModelReport Engine::search(const ModelSearch& search) {
  constexpr double decode_share = 0.75;  // most of a conversation's time goes there
  bool wanted = true;
  const auto options = [&](std::string_view program, double share) {
    CompileOptions result{.search = search.budget * share, .device = device_};
    result.on_progress = [&, program](const SearchProgress& progress) {
      wanted = wanted && (!search.on_progress || search.on_progress(program, progress));
      return wanted;
    };
    return result;
  };
  cached_.clear();

  ModelReport report;
  store(position_, static_cast<int32_t>(std::clamp<int64_t>(search.position, 0, context_ - 1)));
  decode_.insert_or_assign(filters_, compile(decode_graph(), options("decode", decode_share)));
  report.decode = decode_program().report();
  if (!wanted) return report;

  std::vector<int32_t> tokens(std::min(typical_chunk, chunk()));
  std::iota(tokens.begin(), tokens.end(), 0);
  for (int32_t& id : tokens) id %= config_.vocabulary;
  CompileOptions for_prefill = options("prefill", 1 - decode_share);
  for_prefill.examples = prefill_inputs(tokens);
  store(position_, int32_t{0});
  prefill_ = compile(prefill_graph(), for_prefill);
  report.prefill = prefill_->report();
  return report;
}

int64_t Engine::prefill(std::span<const int32_t> prompt) {
  const std::span<const int32_t> known = prompt.first(prompt.size() - 1);
  const auto differs = std::mismatch(cached_.begin(), cached_.end(), known.begin(), known.end());
  cached_.erase(differs.first, cached_.end());
  const int64_t missing = std::ssize(known) - std::ssize(cached_);

  while (cached_.size() < known.size()) {
    const std::span<const int32_t> rest = known.subspan(cached_.size());
    const std::span<const int32_t> run = rest.first(std::min<size_t>(rest.size(), chunk()));
    store(position_, static_cast<int32_t>(cached_.size()));
    prefill_program().run(prefill_inputs(run));
    cached_.insert(cached_.end(), run.begin(), run.end());
  }
  pending_ = prompt.back();
  store(token_, pending_);
  store(position_, static_cast<int32_t>(cached_.size()));
  return missing;
}

void Engine::set_sampling(const Sampling& sampling, uint64_t seed) {
  filters_ = sampling.filters;
  store(seed_, seed);
  store(temperature_, sampling.temperature);
  store(top_k_, sampling.top_k);
  store(top_p_, sampling.top_p);
}

int32_t Engine::decode() {
  decode_program().run({}, sampled_);
  cached_.push_back(pending_);
  pending_ = *static_cast<const int32_t*>(sampled_.begin()->second.data());
  return pending_;
}

std::vector<float> Engine::logits() {
  if (!logits_) logits_ = compile(logits_graph(), {.device = device_});
  return logits_->run().at("logits").values<float>();
}

}  // namespace snell::models
