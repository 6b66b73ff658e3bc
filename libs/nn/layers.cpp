// The modules that are one op, or a few.
#include "snell/nn/layers.hpp"

namespace snell::nn {
namespace {

Tensor like(const Tensor& x, const Tensor& parameter) {
  return parameter.defined() ? to(parameter, x.dtype()) : parameter;
}

std::vector<int64_t> weight_shape(int64_t in, int64_t out, std::vector<int64_t> kernel,
                                  const ConvolutionOptions& options) {
  if (options.groups < 1 || in % options.groups != 0 || out % options.groups != 0) {
    throw Error("Conv: " + std::to_string(options.groups) + " groups do not divide " +
                std::to_string(in) + " and " + std::to_string(out) + " channels");
  }
  if (options.transposed) std::swap(in, out);
  kernel.insert(kernel.begin(), {out, in / options.groups});
  return kernel;
}

}  // namespace

Linear::Linear(Tensor weight, Tensor bias) : weight(std::move(weight)), bias(std::move(bias)) {}

Linear::Linear(const Parameters& p, int64_t in, int64_t out, bool has_bias)
    : Linear{p.get("weight", {out, in}), has_bias ? p.get("bias", {out}) : Tensor()} {}

Linear Linear::custom(Module product) {
  Linear result{Tensor()};
  result.product_ = std::move(product);
  return result;
}

Tensor Linear::operator()(const Tensor& x) const {
  return product_ ? product_(x) : linear(x, like(x, weight), like(x, bias));
}

Embedding::Embedding(Tensor weight) : weight(std::move(weight)) {}

Embedding::Embedding(const Parameters& p, int64_t vocabulary, int64_t size)
    : weight(p.get("weight", {vocabulary, size})) {}

Tensor Embedding::operator()(const Tensor& ids) const { return embedding(ids, weight); }

Conv::Conv(Tensor weight, Tensor bias, ConvolutionOptions options)
    : weight(std::move(weight)), bias(std::move(bias)), options(std::move(options)) {}

Conv::Conv(const Parameters& p, int64_t in, int64_t out, const std::vector<int64_t>& kernel,
           const ConvolutionOptions& options, bool has_bias)
    : Conv{p.get("weight", weight_shape(in, out, kernel, options)),
           has_bias ? p.get("bias", {out}) : Tensor(), options} {}

Tensor Conv::operator()(const Tensor& x) const {
  return convolution(x, like(x, weight), like(x, bias), options);
}

RMSNorm::RMSNorm(Tensor weight, double eps) : weight(std::move(weight)), eps(eps) {}

RMSNorm::RMSNorm(const Parameters& p, int64_t size, double eps)
    : RMSNorm(p.get("weight", {size}), eps) {}

Tensor RMSNorm::operator()(const Tensor& x) const { return rms_norm(x, {x.size(-1)}, weight, eps); }

LayerNorm::LayerNorm(Tensor weight, Tensor bias, double eps)
    : weight(std::move(weight)), bias(std::move(bias)), eps(eps) {}

LayerNorm::LayerNorm(const Parameters& p, int64_t size, double eps, bool has_bias)
    : LayerNorm{p.get("weight", {size}), has_bias ? p.get("bias", {size}) : Tensor(), eps} {}

Tensor LayerNorm::operator()(const Tensor& x) const {
  return layer_norm(x, {x.size(-1)}, weight, bias, eps);
}

BatchNorm::BatchNorm(Tensor mean, Tensor var, Tensor weight, Tensor bias, double eps)
    : mean(std::move(mean)),
      var(std::move(var)),
      weight(std::move(weight)),
      bias(std::move(bias)),
      eps(eps) {}

BatchNorm::BatchNorm(const Parameters& p, int64_t channels, double eps)
    : BatchNorm{p.get("running_mean", {channels}), p.get("running_var", {channels}),
                p.get("weight", {channels}), p.get("bias", {channels}), eps} {}

Tensor BatchNorm::operator()(const Tensor& x) const {
  return batch_norm(x, mean, var, weight, bias, eps);
}

GroupNorm::GroupNorm(int64_t groups, Tensor weight, Tensor bias, double eps)
    : groups(groups), weight(std::move(weight)), bias(std::move(bias)), eps(eps) {}

GroupNorm::GroupNorm(const Parameters& p, int64_t groups, int64_t channels, double eps)
    : GroupNorm{groups, p.get("weight", {channels}), p.get("bias", {channels}), eps} {}

Tensor GroupNorm::operator()(const Tensor& x) const {
  return group_norm(x, groups, weight, bias, eps);
}

Tensor GELU::operator()(const Tensor& x) const { return gelu(x, tanh ? "tanh" : "none"); }

Tensor MLP::operator()(const Tensor& x) const { return down(activation(up(x))); }

Tensor GatedMLP::operator()(const Tensor& x) const {
  const Tensor raised = up(x);
  return down(activation(gate(x)) * raised);
}

}  // namespace snell::nn
