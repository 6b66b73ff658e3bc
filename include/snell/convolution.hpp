// Convolutions over one to three axes, with PyTorch's layouts and meanings.
#pragma once

#include <optional>
#include <vector>

#include "snell/graph.hpp"

namespace snell {

/// A list has one entry for each spatial axis, or one for all of them.
struct ConvolutionOptions {
  std::vector<int64_t> stride = {1};
  std::vector<int64_t> padding = {0};  ///< Zeros, on both sides.
  std::vector<int64_t> dilation = {1};
  bool transposed = false;
  std::vector<int64_t> output_padding = {0};  ///< If it is transposed.
  int64_t groups = 1;
  /// Whether f32 operands may be rounded to TF32. Empty: as `CompileOptions::tf32` says.
  std::optional<bool> tf32;
};

/// `x` is [batch, in, ...], and may lack the batch. `weight` is [out, in / groups, ...], or
/// [in, out / groups, ...] if it is transposed. `bias` may be undefined.
Tensor convolution(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                   const ConvolutionOptions& options = {});
/// The same, for a known number of spatial axes.
Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              const ConvolutionOptions& options = {});
Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              const ConvolutionOptions& options = {});
Tensor conv3d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              const ConvolutionOptions& options = {});

}  // namespace snell
