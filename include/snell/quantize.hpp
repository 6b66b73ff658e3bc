// Quantised weights, written with the ordinary tensor ops.
//
// The compiler knows no quantisation format. A product with `dequantize(weight)` is fast because
// the rules move the scales out of the inner loop, so the full matrix is never stored.
#pragma once

#include <cstdint>

#include "snell/graph.hpp"
#include "snell/quantization.hpp"

namespace snell {

/// How many neighbours in a row share one scale in Q8_0.
inline constexpr int64_t q8_0_block = 32;

/// A matrix in ggml's Q8_0, with the values and the scales held apart.
struct QuantizedMatrix {
  Tensor values;  ///< i8 [rows, columns]
  Tensor scales;  ///< f16 [rows, columns / 32]: each block's largest magnitude over 127.
};

/// Rounds as ggml does. The width must be a multiple of 32.
QuantizedMatrix quantize_q8_0(const Tensor& matrix);

/// f32 [rows, columns]
Tensor dequantize(const QuantizedMatrix& matrix);

}  // namespace snell
