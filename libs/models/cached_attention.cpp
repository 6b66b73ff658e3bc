#include "cached_attention.hpp"

#include <fmt/core.h>

#include <cmath>

#include "snell/ops.hpp"

namespace snell::models {

using enum DType;

nn::CustomCache CachedAttention::cache() {
  return {std::bind_front(&CachedAttention::add_keys, this),
          std::bind_front(&CachedAttention::add_values, this),
          std::bind_front(&CachedAttention::attend, this)};
}

Tensor CachedAttention::clamped() const {
  Tensor most;
  for (const auto& [shape, largest] : largest_stored_) {
    const Tensor own = flatten(amax(largest, {0, 3}));
    most = most.defined() ? maximum(most, own) : own;
  }
  return most >= greatest_finite(memory_.cache_dtype);
}

Tensor CachedAttention::add_keys(const Tensor& rows) {
  if (const std::optional<int64_t> owner = parts_.layer().cache_of) return by_layer_[*owner].keys;
  const int64_t layer = parts_.layer_number;
  return by_layer_[layer].keys = append("keys", memory_.cache[layer].keys, rows);
}

Tensor CachedAttention::add_values(const Tensor& rows) {
  if (const std::optional<int64_t> owner = parts_.layer().cache_of) return by_layer_[*owner].values;
  auto& [keys, values] = by_layer_[parts_.layer_number];
  const int64_t latent = parts_.config.latent.features;
  return values = latent > 0 ? narrow(keys, -1, 0, latent)
                             : append("values", memory_.cache[parts_.layer_number].values, rows);
}

Tensor CachedAttention::append(const char* name, const Buffer& cache, const Tensor& rows) {
  if (!at_.has_cache) return to(rows, parts_.dtype);
  const std::string state = fmt::format("layer.{}.{}", parts_.layer_number, name);
  if (at_.paging) return append_to_pages(state, cache, rows);
  const Tensor all = nn::write_to_cache(parts_.graph.state(state, cache), at_.positions, rows);
  return narrow(all, 1, 0, at_.reach);
}

Tensor CachedAttention::append_to_pages(const std::string& name, const Buffer& cache,
                                        const Tensor& rows) {
  const int64_t page = at_.paging->page_size;
  const Tensor& targets = at_.paging->targets;
  const int64_t heads = cache.shape()[0], size = cache.shape()[2];
  // A scatter takes its indices in turn, so a prompt is written by pages and not by tokens.
  const int64_t run = targets.size(0) == rows.size(1) ? 1 : page;
  const std::vector<int64_t> shape = {heads, cache.shape()[1] / run, run, size};
  const std::optional<Device> gpu = cache.device();
  const Tensor before =
      parts_.graph.state(name, gpu ? Buffer::wrap(cache.dtype(), shape, cache.data(), *gpu)
                                   : Buffer::wrap(cache.dtype(), shape, cache.data()));
  // A masked NaN may still count, and would reach whichever sequence has its page next.
  // So it is clamped as an overflow is, and `clamped` reports both.
  const double most = greatest_finite(cache.dtype());
  const Tensor finite = to(clamp(where(isnan(rows), most, rows), -most, most), cache.dtype());
  const Tensor after = index_copy(before, 1, targets, unflatten(finite, 1, {targets.size(0), run}));
  parts_.graph.update(before, after);
  // Read back from the cache, so that one kernel checks all layers and the others are unchanged.
  const Tensor stored = abs(to(index_select(after, 1, targets), F32));
  Tensor& largest = largest_stored_[{heads, size}];
  largest = largest.defined() ? maximum(largest, stored) : stored;
  return reshape(after, {heads, -1, page, size});
}

Tensor CachedAttention::within_reach(const Tensor& cached, const Group& group) const {
  if (!group.tables.defined()) return cached;
  // An index that is clamped is not checked on every run.
  const Tensor own = minimum(to(group.tables, U32), cached.size(1) - 1);
  return to(flatten(index_select(cached, 1, flatten(own)), 1, 2), parts_.dtype);
}

Tensor CachedAttention::seen(const Group& group) const {
  const auto places = [&] { return arange(parts_.graph, group.reach, I32); };
  const Tensor queries = unsqueeze(at_.has_cache ? group.positions : places(), 1);
  const std::optional<int64_t> window = parts_.layer().window;
  const bool slides = window.value_or(group.reach.max()) < group.reach.max();
  return nn::causal_mask(queries, places(), slides ? window : std::nullopt);
}

Tensor CachedAttention::grown(const Tensor& queries) const {
  if (!parts_.config.score_growth) return queries;
  const auto [rate, period] = *parts_.config.score_growth;
  return queries * unsqueeze(1 + rate * log(1 + to(floor_divide(at_.positions, period), F32)), 1);
}

Tensor CachedAttention::attend(const Tensor& heads, const nn::KeysValues& cached) {
  const Labelling own(parts_.graph, {"attention", fmt::format("layers.{}", parts_.layer_number)});
  const Tensor queries = grown(heads), tables = at_.paging ? at_.paging->tables : Tensor();
  if (!at_.is_mixed()) return attend_group(queries, cached, {at_.positions, at_.reach, tables});
  const Tensor& run_table = at_.paging->run_table;
  const Shape sizes = {tables.size(0), at_.positions.size(0) - tables.size(0)};
  const auto asking = split_with_sizes(queries, sizes, 1);
  // Written as a count from its start, a run's mask shows the compiler what it can skip.
  const Tensor run =
      select(narrow(at_.positions, 0, sizes[0], 1), 0, 0) + arange(parts_.graph, sizes[1], I32);
  return cat(
      {attend_group(asking[0], cached, {narrow(at_.positions, 0, 0, sizes[0]), at_.reach, tables}),
       attend_group(asking[1], cached,
                    {run, run_table.size(1) * at_.paging->page_size, run_table})},
      0);
}

/// Unlike scaled_dot_product_attention, it multiplies in the model's type, may cap the scores and
/// may have sinks.
Tensor CachedAttention::attend_group(const Tensor& heads, const nn::KeysValues& cached,
                                     const Group& group) {
  const Tensor keys = within_reach(cached.keys, group), values = within_reach(cached.values, group);
  const LayerConfig& layer = parts_.layer();
  const Shape groups = {layer.kv_heads, parts_.config.heads / layer.kv_heads};
  const Tensor queries = unflatten(heads, 0, groups);

  // In a batch, the rows that share their keys are a sequence's heads, and not a head's tokens.
  const auto rows = [&](const Tensor& y) { return group.is_batch() ? transpose(y, 1, 2) : y; };
  const auto by_text = [&](const Tensor& y) {
    return at_.has_cache ? y : unflatten(y, 2, {-1, group.reach});
  };
  const auto shared = [&](const Tensor& y) {
    return group.is_batch() ? unflatten(y, 1, {group.positions.size(0), group.reach})
                            : by_text(unsqueeze(y, 1));
  };
  const Tensor scores = soft_cap(product(by_text(rows(queries)), shared(keys)) * layer.score_scale,
                                 parts_.config.score_cap);
  const Tensor masked =
      where(group.is_batch() ? unsqueeze(seen(group), 1) : seen(group), scores, -INFINITY);
  const Tensor shares = softmax(masked, -1);
  Tensor mixed = flatten(rows(product(shares, transpose(shared(values), -2, -1))), 2, -2);
  if (parts_.has(Part::Sinks)) {
    // The keys together keep this much, and the sink takes the rest.
    const Tensor sinks = reshape(parts_.vector(Part::Sinks), {groups[0], groups[1], 1, 1});
    mixed = mixed * sigmoid(flatten(rows(logsumexp(masked, -1, true)), 2, -2) - sinks);
  }
  return flatten(permute(mixed, {2, 0, 1, 3}), 1);
}

}  // namespace snell::models
