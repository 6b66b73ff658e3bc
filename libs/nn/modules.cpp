// The modules that are one op, or a few.
#include "snell/nn.hpp"

namespace snell::nn {
namespace {

Tensor like(const Tensor& x, const Tensor& parameter) {
  return parameter.defined() ? to(parameter, x.dtype()) : parameter;
}

}  // namespace

Tensor Linear::operator()(const Tensor& x) const {
  return linear(x, like(x, weight), like(x, bias));
}

Tensor Embedding::operator()(const Tensor& ids) const { return embedding(ids, weight); }

Tensor RMSNorm::operator()(const Tensor& x) const { return rms_norm(x, {x.size(-1)}, weight, eps); }

Tensor LayerNorm::operator()(const Tensor& x) const {
  return layer_norm(x, {x.size(-1)}, weight, bias, eps);
}

Tensor GatedMLP::operator()(const Tensor& x) const {
  const Tensor opening = activation(gate(x));
  return down(opening * up(x));
}

}  // namespace snell::nn
