#include <fmt/core.h>

#include "snell/error.hpp"
#include "snell/ops.hpp"
#include "snell/quantize.hpp"

namespace snell {
namespace {

/// f32 [rows, blocks, 32]
Tensor blocks_of(const Tensor& matrix, std::string_view op) {
  if (matrix.dim() != 2 || matrix.size(1) % q8_0_block != 0) {
    throw Error(fmt::format("{}: {} is not a matrix whose width is a multiple of {}", op,
                            to_string(matrix.shape()), q8_0_block));
  }
  return unflatten(to(matrix, DType::F32), 1, {matrix.size(1) / q8_0_block, q8_0_block});
}

}  // namespace

QuantizedMatrix quantize_q8_0(const Tensor& matrix) {
  constexpr double negligible = 1e-30;  // 0 in f16, and its reciprocal is still finite
  const Tensor blocks = blocks_of(matrix, "quantize_q8_0");
  const Tensor scales = amax(abs(blocks), 2) / 127;
  const Tensor steps = blocks * unsqueeze(where(scales > negligible, reciprocal(scales), 0), 2);
  // The cast truncates, so ties go away from zero, as they do in ggml.
  const Tensor values = to(where(steps < 0, steps - 0.5, steps + 0.5), DType::I8);
  return {reshape(values, matrix.shape()), to(scales, DType::F16)};
}

Tensor dequantize(const QuantizedMatrix& matrix) {
  const Tensor blocks = blocks_of(matrix.values, "dequantize");
  if (matrix.scales.shape() != Shape{blocks.size(0), blocks.size(1)}) {
    throw Error(fmt::format("dequantize: the scales {} are not one for each {} of the values {}",
                            to_string(matrix.scales.shape()), q8_0_block,
                            to_string(matrix.values.shape())));
  }
  return reshape(blocks * unsqueeze(to(matrix.scales, DType::F32), 2), matrix.values.shape());
}

}  // namespace snell
