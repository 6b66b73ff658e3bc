#include "sampling.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "snell/ops.hpp"

namespace snell::models {
namespace {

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

}  // namespace

Sampling resolve_sampling(const SamplingOptions& options, const Config& config) {
  const GenerationConfig& defaults = config.generation;
  if (!defaults.do_sample && !options.temperature && !options.top_k && !options.top_p) return {};
  const double temperature = options.temperature.value_or(defaults.temperature);
  const int64_t top_k = options.top_k.value_or(defaults.top_k);
  const double top_p = options.top_p.value_or(defaults.top_p);
  if (!(temperature >= 0 && std::isfinite(temperature))) {
    throw Error(fmt::format("the temperature is {}, but must be 0 or more", temperature));
  }
  if (top_k < 0) throw Error(fmt::format("top_k is {}, but must be 0 or more", top_k));
  if (!(top_p >= 0 && top_p <= 1)) {
    throw Error(fmt::format("top_p is {}, but must be from 0 to 1", top_p));
  }
  if (temperature == 0 || top_k == 1 || top_p == 0) return {};
  // Beyond these bounds the choice no longer changes, and f32 would overflow.
  const auto bounded = [](double x) { return static_cast<float>(std::clamp(x, 1e-20, 1e20)); };
  return {.filters = {true, top_k > 0 && top_k < config.vocabulary, top_p < 1},
          .temperature = bounded(temperature),
          .top_k = static_cast<float>(top_k),
          .top_p = bounded(top_p)};
}

uint64_t fresh_seed() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>()(source);
}

Tensor kept_tokens(const Tensor& logits, const Filters& filters, const SamplingTensors& values) {
  const Tensor keys = sort_keys(logits);
  Tensor kept = full(logits.graph(), logits.shape(), true);
  if (filters.top_k) kept = keys >= threshold(keys, ones_like(logits), values.top_k);
  if (filters.top_p) {
    const Tensor weights =
        where(kept, exp((logits - per_row(amax(logits, -1))) / per_row(values.temperature)), 0);
    kept = logical_and(kept, keys >= threshold(keys, weights, values.top_p * sum(weights, -1)));
  }
  return kept;
}

Tensor sample(const Tensor& logits, const Filters& filters, const SamplingTensors& values) {
  Tensor scores = logits;
  // The largest logit after adding Gumbel noise is a draw from their softmax.
  if (filters.temperature)
    scores = scores - per_row(values.temperature) * log(-log(values.uniform));
  if (filters.top_k || filters.top_p) {
    scores = where(kept_tokens(logits, filters, values), scores, -INFINITY);
  }
  return to(argmax(scores, -1), DType::I32);
}

Tensor checked(const Tensor& logits, const Tensor& ids) {
  const Tensor inside = clamp(ids, 0, logits.size(-1).max() - 1);
  return where(isfinite(gather(logits, -1, inside)), ids, -1);
}

}  // namespace snell::models
