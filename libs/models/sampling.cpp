#include "sampling.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "snell/ops.hpp"

namespace snell::models {
namespace {

constexpr double least_setting = 1e-20;

/// Beyond these bounds the choice no longer changes, and f32 would overflow.
float bounded_setting(double x) {
  return static_cast<float>(std::clamp(x, least_setting, 1 / least_setting));
}

/// What each row has one of, with an axis at `axis` to broadcast along. A lone row needs none.
Tensor per_row(const Tensor& x, int axis = -1, int lone_dim = 0) {
  return x.dim() == lone_dim ? x : unsqueeze(x, axis);
}

/// Integers in the order of the floats that they come from.
Tensor sort_keys(const Tensor& logits) {
  const Tensor bits = bitcast(logits, DType::I32);
  return where(bits < 0, bits ^ INT32_MAX, bits);
}

/// The greatest threshold at which the keys that reach it still weigh `target` together. Each round
/// tries every value of the threshold's next four bits, which needs no sort and is exact.
Tensor threshold(const Tensor& keys, const Tensor& weights, const Tensor& target) {
  constexpr int bits_per_round = 4;
  constexpr int ways = 1 << bits_per_round;
  Graph graph = keys.graph();
  // What differs from round to round is data, not literals, so the rounds share their kernels.
  Tensor found = graph.constant(Buffer(std::vector{INT32_MIN}, {}));
  for (int shift = 32 - bits_per_round; shift >= 0; shift -= bits_per_round) {
    std::vector<int32_t> digits;
    for (uint32_t way = 0; way < ways; way++) digits.push_back(static_cast<int32_t>(way << shift));
    const Tensor tried = per_row(found) ^ graph.constant(Buffer(digits, {ways}));
    const Tensor reached =
        sum(where(per_row(keys, 1, 1) >= unsqueeze(tried, -1), per_row(weights, 1, 1), 0), -1);
    found = amax(where(reached >= per_row(target), tried, per_row(found)), -1);
  }
  return per_row(found);
}

/// The tokens that have passed the filters so far, and the distribution over them.
class Candidates {
 public:
  Candidates(const Tensor& logits, const Tensor& temperature)
      : logits_(logits),
        // A greedy row of a batch has a temperature of 0.
        log_weights_((logits - per_row(amax(logits, -1))) /
                     per_row(maximum(temperature, least_setting))),
        kept_(full(logits.graph(), logits.shape(), true)) {}

  const Tensor& kept() const { return kept_; }

  void keep_top_k(const Tensor& count) {
    const Tensor keys = sort_keys(logits_);
    keep(keys >= threshold(keys, ones_like(logits_), count));
  }

  /// The fewest tokens, from the highest `rank` down, that have this share of the probability.
  void keep_share(const Tensor& rank, const Tensor& share) {
    const Tensor keys = sort_keys(rank), weights = this->weights();
    keep(keys >= threshold(keys, weights, share * sum(weights, -1)));
  }

  /// Those that are at least `ratio` times as likely as the likeliest token.
  void keep_near_likeliest(const Tensor& ratio) { keep(log_weights_ >= per_row(log(ratio))); }

  /// A token's surprise is as far from the entropy as its logit is from the mean logit.
  void keep_typical(const Tensor& share) {
    keep_share(-abs(logits_ - per_row(mean_of(logits_))), share);
  }

  /// Those that have at least this probability, and the likeliest in any case.
  void keep_as_likely_as(const Tensor& probability) {
    const Tensor best = amax(where(kept_, logits_, -INFINITY), -1);
    const Tensor weights = this->weights();
    keep((weights >= per_row(probability * sum(weights, -1))) | (logits_ >= per_row(best)));
  }

  Tensor entropy() const { return log(sum(weights(), -1)) - mean_of(log_weights_); }

 private:
  void keep(const Tensor& passing) { kept_ = logical_and(kept_, passing); }
  /// In proportion to the probabilities.
  Tensor weights() const { return where(kept_, exp(log_weights_), 0); }
  Tensor mean_of(const Tensor& x) const {
    const Tensor weights = this->weights();
    return sum(where(weights > 0, weights * x, 0), -1) / sum(weights, -1);
  }

  Tensor logits_;
  Tensor log_weights_;
  Tensor kept_;
};

void raise_refusal(const std::string& refusal) {
  if (!refusal.empty()) throw Error(refusal);
}

float resolve_penalty(const SamplingOptions& options, const GenerationConfig& defaults) {
  if (!options.repetition_penalty) raise_refusal(defaults.refusals.with_own_penalty);
  const double penalty = options.repetition_penalty.value_or(defaults.repetition_penalty);
  if (!(penalty > 0 && std::isfinite(penalty))) {
    throw Error(fmt::format("repetition_penalty is {}, but must be above 0", penalty));
  }
  return bounded_setting(penalty);
}

}  // namespace

Sampling resolve_sampling(const SamplingOptions& options, const Config& config) {
  const GenerationConfig& defaults = config.generation;
  raise_refusal(defaults.refusals.always);
  const Sampling greedy{.repetition_penalty = resolve_penalty(options, defaults)};
  const bool is_asked_for =
      options.temperature || options.top_k || options.top_p || options.min_p.value_or(0) != 0;
  if (!defaults.do_sample && !is_asked_for) return greedy;
  const double temperature = options.temperature.value_or(defaults.temperature);
  const int64_t top_k = options.top_k.value_or(defaults.top_k);
  const double top_p = options.top_p.value_or(defaults.top_p);
  const double min_p = options.min_p.value_or(defaults.min_p);
  if (!(temperature >= 0 && std::isfinite(temperature))) {
    throw Error(fmt::format("the temperature is {}, but must be 0 or more", temperature));
  }
  if (top_k < 0) throw Error(fmt::format("top_k is {}, but must be 0 or more", top_k));
  for (const auto& [name, share] : {std::pair{"top_p", top_p}, {"min_p", min_p}}) {
    if (share >= 0 && share <= 1) continue;
    throw Error(fmt::format("{} is {}, but must be from 0 to 1", name, share));
  }
  if (temperature == 0 || top_k == 1 || top_p == 0) return greedy;
  raise_refusal(defaults.refusals.when_sampling);
  return {.filters = {true, top_k > 0 && top_k < config.vocabulary, top_p<1, min_p> 0,
                      defaults.typical_p, defaults.epsilon_cutoff, defaults.eta_cutoff},
          .temperature = bounded_setting(temperature),
          .top_k = static_cast<float>(top_k),
          .top_p = bounded_setting(top_p),
          .min_p = static_cast<float>(min_p),
          .repetition_penalty = greedy.repetition_penalty};
}

uint64_t fresh_seed() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>()(source);
}

Tensor penalised(const Tensor& logits, const TokenHistory& history, const Penalties& penalties) {
  const Tensor biased = logits + history.biases;
  const Tensor factor = per_row(penalties.repetition);
  const Tensor scores =
      where(history.counts > 0, where(biased < 0, biased * factor, biased / factor), biased);
  const Tensor in_answer = floor(history.counts);
  return scores - where(in_answer > 0,
                        per_row(penalties.presence) + per_row(penalties.frequency) * in_answer, 0);
}

Tensor masked(const Tensor& logits, const Tensor& masks) {
  constexpr double least_logit = -1e30;
  const Tensor bits = (unsqueeze(masks, -1) >> arange(logits.graph(), 32, DType::I32)) & 1;
  const Tensor is_allowed = narrow(flatten(bits, -2), -1, 0, logits.size(-1)) != 0;
  return where(is_allowed, where(logits == -INFINITY, least_logit, logits), -INFINITY);
}

Tensor kept_tokens(const Tensor& logits, const Filters& filters, const SamplingTensors& values) {
  const auto scalar = [&](double value) { return full(logits.graph(), {}, value, DType::F32); };
  Candidates candidates(logits, values.temperature);
  if (filters.top_k) candidates.keep_top_k(values.top_k);
  if (filters.top_p) candidates.keep_share(logits, values.top_p);
  if (filters.min_p) candidates.keep_near_likeliest(values.min_p);
  if (filters.typical_p < 1) candidates.keep_typical(scalar(bounded_setting(filters.typical_p)));
  if (filters.epsilon_cutoff > 0) candidates.keep_as_likely_as(scalar(filters.epsilon_cutoff));
  if (const double eta = filters.eta_cutoff; eta > 0) {
    candidates.keep_as_likely_as(minimum(exp(-candidates.entropy()) * std::sqrt(eta), eta));
  }
  return candidates.kept();
}

Tensor sample(const Tensor& logits, const Filters& filters, const SamplingTensors& values) {
  Tensor scores = logits;
  // The largest logit after adding Gumbel noise is a draw from their softmax.
  if (filters.temperature)
    scores = scores - per_row(values.temperature) * log(-log(values.uniform));
  if (filters.drop_tokens()) {
    // A NaN or an overflow must be chosen, for `checked` to see it.
    const Tensor is_broken = isnan(logits) | (logits == INFINITY);
    scores = where(kept_tokens(logits, filters, values) | is_broken, scores, -INFINITY);
  }
  return to(argmax(scores, -1), DType::I32);
}

Tensor checked(const Tensor& logits, const Tensor& ids) {
  const Tensor inside = clamp(ids, 0, logits.size(-1).max() - 1);
  return where(isfinite(gather(logits, -1, inside)), ids, -1);
}

}  // namespace snell::models
