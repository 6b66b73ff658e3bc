#include "routing.hpp"

#include <algorithm>
#include <bit>

#include "snell/ops.hpp"

namespace snell::models {

using enum DType;

Routing::Routing(const Tensor& scores, const ExpertConfig& config) {
  const auto [best, choices] = topk(scores, config.chosen);
  shares_ = config.renormalised ? softmax(best, 1) : exp(best - logsumexp(scores, 1, true));
  experts_ = flatten(to(choices, I32));
  if (scores.size(0) != 1) group(experts_, config.count);
}

void Routing::group(const Tensor& choices, int64_t count) {
  const Graph graph = choices.graph();
  const Dim length = choices.size(0);
  // Tall blocks read a matrix less often, and short ones waste less on padding.
  const auto half_load = static_cast<uint64_t>(length.max() / count / 2);
  const auto height = std::clamp<int64_t>(static_cast<int64_t>(std::bit_floor(half_load)), 16, 64);
  const Dim blocks = min(length, length / height + count);

  const Tensor hits = to(unsqueeze(arange(graph, count, I32), 1) == choices, I32);
  const Tensor so_far = cumsum(hits, 1, I32);
  const Tensor used = floor_divide(select(so_far, 1, length - 1) + (height - 1), height);
  const Tensor ends = cumsum(used, 0, I32);
  const Tensor places = index_select((ends - used) * height, 0, choices) +
                        select(gather(so_far, 0, unsqueeze(choices, 0)), 0, 0) - 1;

  // Padding repeats the first token, and spare blocks the last expert. Nothing reads their results.
  const Tensor owners = floor_divide(arange(graph, length, I32), shares_.size(1));
  tokens_ = unflatten(scatter(zeros(graph, {blocks * height}, I32), 0, places, owners), 0,
                      {blocks, height});
  places_ = reshape(places, shares_.shape());
  const Tensor passed = ends <= unsqueeze(arange(graph, blocks, I32), 1);
  experts_ = to(minimum(sum(passed, 1), count - 1), I32);
}

Tensor Routing::dispatch(const Tensor& x) const {
  return tokens_.defined() ? embedding(tokens_, x) : expand(x, {experts_.size(0), 1, x.size(1)});
}

Tensor Routing::combine(const Tensor& blocks) const {
  const Tensor results =
      places_.defined() ? embedding(places_, flatten(blocks, 0, 1)) : transpose(blocks, 0, 1);
  return sum(results * unsqueeze(shares_, 2), 1);
}

}  // namespace snell::models
