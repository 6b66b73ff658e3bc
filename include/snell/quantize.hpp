// Quantised weights, written with the ordinary tensor ops. See docs/quantization.md.
//
// The compiler knows no quantisation format. A product with `dequantize(weight)` is fast because
// the rules move the scales out of the inner loop, so the full matrix is never stored.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "snell/graph.hpp"
#include "snell/quantization.hpp"

namespace snell {

/// What `--quantize` takes: each format that Snell rounds to, by its name, and "fp8" for FP8_E4M3.
const std::map<std::string, Quantization>& quantization_names();

/// A matrix as a few arrays: "codes", "scales", and what else its format needs. Each has a row for
/// each row of the matrix, so picking or stacking the rows of all of them does that to the matrix.
/// How narrow codes are packed is Snell's own choice, and may change between releases.
struct QuantizedMatrix {
  Quantization format = Quantization::None;
  std::map<std::string, Tensor> parts;
  /// For fp8 and INT2 to INT8: how many neighbours in a row share a scale, if not all. The last may
  /// be fewer. The scales of these formats may be f16, bf16 or f32.
  std::optional<int64_t> block;
};

/// The weights that share one scale. A size that is not set means the whole axis.
struct ScaleTile {
  std::optional<int64_t> rows;
  std::optional<int64_t> columns;
};

/// The width must be a multiple of `width_multiple(format)`. Only fp8 takes a `tile`, and without
/// one it has a scale for each row.
QuantizedMatrix quantize(const Tensor& matrix, Quantization format,
                         const std::optional<ScaleTile>& tile = {});

/// f32 [rows, columns]. There may be several axes of rows.
Tensor dequantize(const QuantizedMatrix& matrix);

/// Reads u8 [rows, bytes in a row], as a GGUF file has it.
QuantizedMatrix from_ggml_blocks(const Tensor& bytes, Quantization format);

/// These read `pairs`, u8 [rows, columns / 2], with the even columns in the low halves of the
/// bytes. MXFP4's `block_scales` are e8m0 bytes, u8 [rows, columns / 32].
QuantizedMatrix from_mxfp4(const Tensor& pairs, const Tensor& block_scales);
/// `block_scales` are e4m3 [rows, columns / 16], and `scale` multiplies them: one, or [rows, 1].
QuantizedMatrix from_nvfp4(const Tensor& pairs, const Tensor& block_scales, const Tensor& scale);

/// The parts that hold `codes`, u8 [rows, columns], in one of INT2 to INT8. A matrix also needs
/// "scales" and u8 "zeros", both [rows, blocks].
std::map<std::string, Tensor> pack_codes(const Tensor& codes, Quantization format);

int64_t width_multiple(Quantization format);

struct PartType {
  DType dtype = DType::U8;
  Dim width;
};
/// The parts of a matrix with so many columns. `scale_type` is for the formats that take a `block`.
std::map<std::string, PartType> part_types(Quantization format, const Dim& columns,
                                           std::optional<int64_t> block = {},
                                           DType scale_type = DType::F32);

}  // namespace snell
