#include "recurrent_layer.hpp"

#include <fmt/core.h>

#include <cmath>

#include "delta_rule.hpp"
#include "snell/ops.hpp"

namespace snell::models {
namespace {

using enum DType;
using enum Part;

/// Each is [tokens, features].
struct Projected {
  Tensor channels;  ///< The queries, the keys and the values, before the convolution.
  Tensor gates, rates, decays;
};

class RecurrentLayer {
 public:
  RecurrentLayer(PartOps& parts, const ContextMemory& memory, const Placement& placement)
      : parts_(parts), memory_(memory.recurrent[parts.layer_number]), at_(placement) {}

  Tensor operator()(const Tensor& x) {
    const Projected projected = project(x);
    const Labelling own(parts_.graph,
                        {"delta_rule", fmt::format("layers.{}", parts_.layer_number)});
    const Tensor mixed = mix(inputs_of(convolve(projected.channels), projected));
    const Tensor normed = rms_norm(mixed, {sizes_.value_features}, parts_.vector(RecurrentNorm),
                                   parts_.config.norm_epsilon);
    return parts_.project(flatten(normed, 1) * silu(projected.gates), RecurrentOutput);
  }

 private:
  /// Whether each token is of a sequence of its own.
  bool is_step() const { return parts_.tokens == (at_.paging ? at_.paging->tables.size(0) : 1); }
  /// i32 []: the tokens of a run that are no padding.
  Tensor count() const {
    if (at_.paging && at_.paging->count.defined())
      return clamp(at_.paging->count, 0, parts_.tokens);
    return full(parts_.graph, {}, parts_.tokens, I32);
  }

  /// A matrix that holds several projections has them side by side for each head of the keys.
  std::vector<Tensor> by_key_head(const Tensor& x, Part part, const Shape& widths) {
    std::vector<Tensor> all =
        split_with_sizes(unflatten(parts_.project(x, part), 1, {sizes_.key_heads, -1}), widths, 2);
    for (Tensor& each : all) each = flatten(each, 1);
    return all;
  }

  Projected project(const Tensor& x) {
    const int64_t group = sizes_.value_heads / sizes_.key_heads;
    Projected made;
    if (parts_.has(RecurrentInputsGate)) {
      const int64_t keys = sizes_.key_features, values = group * sizes_.value_features;
      const auto all = by_key_head(x, RecurrentInputsGate, {keys, keys, values, values});
      made = {cat({all[0], all[1], all[2]}, 1), all[3]};
    } else {
      made = {parts_.project(x, RecurrentInputs), parts_.project(x, RecurrentGate)};
    }
    const std::vector<Tensor> pair =
        parts_.has(RateDecay) ? by_key_head(x, RateDecay, {group, group})
                              : std::vector{parts_.project(x, Rate), parts_.project(x, Decay)};
    const Tensor stored = parts_.vector(DecayScale);
    const Tensor scale = parts_.config.storage.decay_scales_are_logs ? -exp(stored) : stored;
    made.rates = sigmoid(pair[0]);
    made.decays = scale * softplus(pair[1] + parts_.vector(DecayBias));
    return made;
  }

  /// i32 [sequences]. An index that is clamped is not checked on every run.
  Tensor slots(int64_t column) const {
    if (!at_.paging) return zeros(parts_.graph, {1}, I32);
    return clamp(select(at_.paging->slots, 1, column), 0, memory_.matrices.shape()[0] - 1);
  }

  /// Gives `change` each sequence's state, [sequences, ...], and keeps what it returns.
  void update(const char* name, const Buffer& buffer, const nn::Module& change) {
    const Tensor all =
        parts_.graph.state(fmt::format("layer.{}.{}", parts_.layer_number, name), buffer);
    Shape column(all.dim(), 1);
    column[0] = -1;
    const Tensor first =
        reshape(is_step() ? at_.positions : narrow(at_.positions, 0, 0, 1), column);
    // At a sequence's start, the slot still holds another's.
    const Tensor before = where(first == 0, 0, index_select(all, 0, slots(0)));
    parts_.graph.update(all, index_copy(all, 0, slots(1), change(before)));
  }

  Tensor convolve(const Tensor& channels) {
    const int64_t taps = sizes_.taps;
    Tensor extended;  // [sequences, earlier tokens and new ones, channels]
    update("recent", memory_.recent, [&](const Tensor& earlier) {
      extended = cat({earlier, unsqueeze(channels, is_step() ? 1 : 0)}, 1);
      if (is_step()) return narrow(extended, 1, 1, taps - 1);
      return index_select(extended, 1, count() + arange(parts_.graph, taps - 1, I32));
    });
    const Tensor weights = unflatten(parts_.vector(Convolution), 0, {-1, taps});
    const Dim length = extended.size(1) - (taps - 1);
    Tensor total = narrow(extended, 1, 0, length) * select(weights, 1, 0);
    for (int64_t tap = 1; tap < taps; tap++)
      total = total + narrow(extended, 1, tap, length) * select(weights, 1, tap);
    return parts_.activation()(flatten(total, 0, 1));
  }

  /// Each is [tokens, value heads, features].
  DeltaInputs inputs_of(const Tensor& channels, const Projected& projected) const {
    const auto [key_heads, value_heads, key_features, value_features, taps] = sizes_;
    const int64_t keys = key_heads * key_features, group = value_heads / key_heads;
    const auto all = split_with_sizes(channels, {keys, keys, value_heads * value_features}, 1);
    const auto of_length_1 = [&](const Tensor& x) {
      constexpr double epsilon = 1e-6;
      const Tensor heads = unflatten(x, 1, {sizes_.key_heads, -1});
      const Tensor unit = heads * rsqrt(sum(square(heads), 2, true) + epsilon);
      return parts_.config.storage.tiles_key_heads ? tile(unit, {1, group, 1})
                                                   : repeat_interleave(unit, group, 1);
    };
    return {of_length_1(all[0]) * (1 / std::sqrt(key_features)), of_length_1(all[1]),
            unflatten(all[2], 1, {value_heads, -1}), unsqueeze(projected.rates, 2),
            unsqueeze(projected.decays, 2)};
  }

  Tensor mix(const DeltaInputs& inputs) {
    DeltaResult result;
    update("matrices", memory_.matrices, [&](const Tensor& state) {
      result = is_step() ? delta_step(inputs, state) : run(inputs, squeeze(state, 0));
      return result.state;
    });
    return result.mixed;
  }

  DeltaResult run(const DeltaInputs& inputs, const Tensor& state) const {
    const Tensor is_real = unsqueeze(arange(parts_.graph, parts_.tokens, I32), 1) < count();
    const auto by_head = [&](const Tensor& x) { return where(is_real, transpose(x, 0, 1), 0); };
    const auto& [queries, keys, values, rates, decays] = inputs;
    const DeltaResult result = delta_run(
        {by_head(queries), by_head(keys), by_head(values), by_head(rates), by_head(decays)}, state);
    return {transpose(result.mixed, 0, 1), unsqueeze(result.state, 0)};
  }

  PartOps& parts_;
  const ContextMemory::Recurrent& memory_;
  const Placement& at_;
  RecurrenceConfig sizes_ = parts_.config.recurrence;
};

}  // namespace

Tensor recurrent_layer(PartOps& parts, const ContextMemory& memory, const Placement& placement,
                       const Tensor& x) {
  if (!placement.has_cache) throw Error("a model with recurrent layers cannot embed texts");
  return RecurrentLayer(parts, memory, placement)(x);
}

}  // namespace snell::models
