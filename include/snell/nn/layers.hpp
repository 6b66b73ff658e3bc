// The modules that are one op, or a few. Each is made from tensors, or from a scope of parameters
// and the arguments of its namesake in torch.nn.
#pragma once

#include <functional>
#include <vector>

#include "snell/convolution.hpp"
#include "snell/nn/parameters.hpp"
#include "snell/ops.hpp"

namespace snell::nn {

/// Any module or op that takes one tensor.
using Module = std::function<Tensor(const Tensor&)>;

struct Linear {
  explicit Linear(Tensor weight, Tensor bias = {});
  Linear(const Parameters& p, int64_t in, int64_t out, bool has_bias = true);
  /// One that calls `product` and has no tensors of its own, as for quantised weights.
  static Linear custom(Module product);
  Tensor operator()(const Tensor& x) const;

  Tensor weight;  ///< [out, in]
  Tensor bias;    ///< [out], optional

 private:
  Module product_;
};

struct Embedding {
  explicit Embedding(Tensor weight);
  Embedding(const Parameters& p, int64_t vocabulary, int64_t size);
  /// The result has the weight's type.
  Tensor operator()(const Tensor& ids) const;

  Tensor weight;  ///< [vocabulary, size]
};

/// Conv1d to Conv3d, by the number of sizes in `kernel`, and with `options` their transposes.
struct Conv {
  explicit Conv(Tensor weight, Tensor bias = {}, ConvolutionOptions options = {});
  Conv(const Parameters& p, int64_t in, int64_t out, const std::vector<int64_t>& kernel,
       const ConvolutionOptions& options = {}, bool has_bias = true);
  Tensor operator()(const Tensor& x) const;

  Tensor weight;
  Tensor bias;  ///< Optional.
  ConvolutionOptions options;
};

/// Over the last axis.
struct RMSNorm {
  explicit RMSNorm(Tensor weight = {}, double eps = 1e-6);
  RMSNorm(const Parameters& p, int64_t size, double eps = 1e-6);
  Tensor operator()(const Tensor& x) const;

  Tensor weight;  ///< Optional.
  double eps;
};

/// Over the last axis.
struct LayerNorm {
  explicit LayerNorm(Tensor weight = {}, Tensor bias = {}, double eps = 1e-5);
  LayerNorm(const Parameters& p, int64_t size, double eps = 1e-5, bool has_bias = true);
  Tensor operator()(const Tensor& x) const;

  Tensor weight, bias;  ///< Optional.
  double eps;
};

/// Of [batch, channels, ...], with the running statistics, as after PyTorch's eval().
struct BatchNorm {
  BatchNorm(Tensor mean, Tensor var, Tensor weight = {}, Tensor bias = {}, double eps = 1e-5);
  BatchNorm(const Parameters& p, int64_t channels, double eps = 1e-5);
  Tensor operator()(const Tensor& x) const;

  Tensor mean, var;
  Tensor weight, bias;  ///< Optional.
  double eps;
};

/// Of [batch, channels, ...].
struct GroupNorm {
  explicit GroupNorm(int64_t groups, Tensor weight = {}, Tensor bias = {}, double eps = 1e-5);
  GroupNorm(const Parameters& p, int64_t groups, int64_t channels, double eps = 1e-5);
  Tensor operator()(const Tensor& x) const;

  int64_t groups;
  Tensor weight, bias;  ///< Optional.
  double eps;
};

/// gelu() and gelu(x, "tanh") as modules.
struct GELU {
  bool tanh = false;

  Tensor operator()(const Tensor& x) const;
};

/// down(activation(up(x)))
struct MLP {
  Linear up, down;
  Module activation = GELU();

  Tensor operator()(const Tensor& x) const;
};

/// down(activation(gate(x)) * up(x))
struct GatedMLP {
  Linear gate, up, down;
  Module activation = silu;

  Tensor operator()(const Tensor& x) const;
};

}  // namespace snell::nn
