#include "routing.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "snell/ops.hpp"

namespace snell::models {

using enum DType;

namespace {

ValuesAndIndices choose_by_softmax(const Tensor& scores, const ExpertConfig& config) {
  const auto [best, choices] = topk(scores, config.chosen);
  return {config.renormalised ? softmax(best, 1) : exp(best - logsumexp(scores, 1, true)), choices};
}

/// A group is as good as its two best experts together.
Tensor within_best_groups(const Tensor& merits, const ExpertConfig& config) {
  if (config.chosen_groups == config.groups) return merits;
  const Tensor groups = unflatten(merits, 1, {config.groups, -1});
  const Tensor best = topk(sum(topk(groups, 2).values, 2), config.chosen_groups).indices;
  const Tensor numbers = unsqueeze(arange(merits.graph(), config.groups), 1);
  return flatten(where(any(unsqueeze(best, 1) == numbers, 2, true), groups, -INFINITY), 1);
}

ValuesAndIndices choose_by_sigmoid(const Tensor& scores, const ExpertConfig& config,
                                   const Tensor& bias) {
  const Tensor all = sigmoid(scores);
  const Tensor choices = topk(within_best_groups(all + bias, config), config.chosen).indices;
  const Tensor shares = gather(all, 1, choices);
  constexpr double tiny = 1e-20;
  return {config.renormalised ? shares / (sum(shares, 1, true) + tiny) : shares, choices};
}

}  // namespace

Routing::Routing(const Tensor& scores, const ExpertConfig& config, const Tensor& choice_bias,
                 const Tensor& scales) {
  const auto [shares, choices] = choice_bias.defined()
                                     ? choose_by_sigmoid(scores, config, choice_bias)
                                     : choose_by_softmax(scores, config);
  const Tensor list = flatten(to(choices, I32));
  shares_ = config.scale == 1 ? shares : shares * config.scale;
  if (scales.defined()) shares_ = shares_ * reshape(index_select(scales, 0, list), shares.shape());
  // Few choices seldom meet, so grouping them would save less reading than it takes time.
  experts_ = 2 * list.size(0).max() <= config.count ? list : group(list, config.count);
}

Tensor Routing::group(const Tensor& choices, int64_t count) {
  const Graph graph = choices.graph();
  const Dim length = choices.size(0);
  // Tall blocks read a matrix less often, and short ones waste less on padding.
  const auto half_load = static_cast<uint64_t>(length.max() / count / 2);
  const auto height = std::clamp<int64_t>(static_cast<int64_t>(std::bit_floor(half_load)), 16, 64);
  const Dim blocks = min(length, length / height + count);

  // The tables are small, so each is made by counting, which needs no scan, sort or scatter.
  const auto index = [&](const Dim& end) { return arange(graph, end, I32); };
  const auto down = [](const Tensor& x) { return unsqueeze(x, 1); };
  const auto total = [](const Tensor& x) { return to(sum(x, 1), I32); };
  const Tensor used = floor_divide(total(down(index(count)) == choices) + (height - 1), height);
  const Tensor starts = total(where(index(count) < down(index(count)), used, 0));
  const Tensor ranks = total((choices == down(choices)) & (index(length) < down(index(length))));
  const Tensor places = index_select(starts, 0, choices) * height + ranks;
  places_ = reshape(places, shares_.shape());
  // Rows that no choice has take the first token, and nothing reads their results.
  const Tensor owners = amax(where(places == down(index(blocks * height)), index(length), 0), 1);
  tokens_ = unflatten(floor_divide(owners, shares_.size(1)), 0, {blocks, height});
  return total(starts <= down(index(blocks))) - 1;
}

Tensor Routing::dispatch(const Tensor& x) const {
  if (tokens_.defined()) return embedding(tokens_, x);
  return unsqueeze(flatten(expand(unsqueeze(x, 1), {x.size(0), shares_.size(1), x.size(1)}), 0, 1),
                   1);
}

Tensor Routing::combine(const Tensor& blocks) const {
  const Tensor results = places_.defined() ? embedding(places_, flatten(blocks, 0, 1))
                                           : unflatten(squeeze(blocks, 1), 0, shares_.shape());
  return sum(results * unsqueeze(shares_, 2), 1);
}

}  // namespace snell::models
