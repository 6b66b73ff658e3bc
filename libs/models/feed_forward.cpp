#include "feed_forward.hpp"

#include <cmath>

#include "routing.hpp"
#include "snell/ops.hpp"

namespace snell::models {
namespace {

using enum Part;

Tensor gated_mlp(PartOps& parts, const Tensor& x, Part gate, Part up, Part down) {
  return nn::GatedMLP{parts.projection(gate), parts.projection(up), parts.projection(down),
                      parts.activation()}(x);
}

Tensor dense_mlp(PartOps& parts, const Tensor& x) {
  if (parts.has(Gate)) return gated_mlp(parts, x, Gate, Up, Down);
  if (!parts.has(GateUp))
    return nn::MLP{parts.projection(Up), parts.projection(Down), parts.activation()}(x);
  const int64_t width = parts.layer().mlp_width;
  const auto halves = parts.projections(GateUp, {width, width});
  return nn::GatedMLP{halves[0], halves[1], parts.projection(Down), parts.activation()}(x);
}

/// The gate's values, and then those that it multiplies.
std::vector<Tensor> expert_halves(PartOps& parts, const Tensor& blocks, const Tensor& ids) {
  if (!parts.has(ExpertGateUp))
    return {parts.project(blocks, ids, ExpertGate), parts.project(blocks, ids, ExpertUp)};
  const Tensor both = parts.project(blocks, ids, ExpertGateUp);
  if (!parts.config.storage.experts_interleaved) return chunk(both, 2, -1);
  const Tensor pairs = unflatten(both, -1, {-1, 2});
  return {select(pairs, -1, 0), select(pairs, -1, 1)};
}

Tensor clamped_gate(const Tensor& gate, const Tensor& up, const GateLimit& limit) {
  const Tensor capped = minimum(gate, limit.most);
  return capped * sigmoid(capped * limit.slope) * (clamp(up, -limit.most, limit.most) + 1);
}

Tensor routed_experts(PartOps& parts, const Tensor& x, const Tensor& scores) {
  const auto if_present = [&](Part part) {
    return parts.has(part) ? parts.vector(part) : Tensor();
  };
  const ExpertConfig& config = parts.config.experts;
  const Routing routing(scores, config, if_present(ChoiceBias), if_present(ExpertScales));
  const auto halves = expert_halves(parts, routing.dispatch(x), routing.experts());
  const Tensor hidden = config.gate_limit ? clamped_gate(halves[0], halves[1], *config.gate_limit)
                                          : parts.activation()(halves[0]) * halves[1];
  return routing.combine(parts.project(hidden, routing.experts(), ExpertDown));
}

/// The experts and the router each norm `x` in their own way.
Tensor experts_beside_mlp(PartOps& parts, const Tensor& x) {
  const Tensor for_router = parts.norm(x, RouterNorm) * (1 / std::sqrt(parts.config.width));
  const Tensor scores = parts.project(for_router, Router);
  return parts.norm(routed_experts(parts, parts.norm(x, ExpertsNorm), scores), AfterExpertsNorm);
}

}  // namespace

Tensor feed_forward(PartOps& parts, const Tensor& x) {
  const Tensor normed = parts.norm(x, MlpNorm);
  if (!parts.has(Router)) return dense_mlp(parts, normed);
  if (parts.has(Down)) {
    const Tensor dense = parts.norm(dense_mlp(parts, normed), AfterDenseNorm);
    return dense + experts_beside_mlp(parts, x);
  }
  const Tensor routed = routed_experts(parts, normed, parts.project(normed, Router));
  if (!parts.has(SharedDown)) return routed;
  const Tensor shared = gated_mlp(parts, normed, SharedGate, SharedUp, SharedDown);
  if (!parts.has(SharedShare)) return routed + shared;
  return routed + shared * sigmoid(sum(normed * parts.vector(SharedShare), 1, true));
}

}  // namespace snell::models
