// Rounding a matrix to a format: each block's range sets its scale, and each weight then takes the
// nearest code.
#include <fmt/core.h>

#include <cmath>

#include "formats.hpp"
#include "snell/error.hpp"
#include "snell/ops.hpp"

namespace snell {
namespace {

using namespace quant;
using enum DType;

/// The compiler may skip a plain cast to a narrow float, but not one whose bits are looked at.
Tensor rounded(const Tensor& x, DType type) {
  if (type == F32) return x;
  return bitcast(bitcast(to(x, type), type == F16 ? U16 : U8), type);
}

/// x / scale, and 0 where the scale is 0.
Tensor divided(const Tensor& x, const Tensor& scale) { return where(scale == 0, 0, x / scale); }

/// Of two entries that are as near, the one with the even code if `ties_to_even`, else the first.
Tensor nearest_entry(const Tensor& x, const Table& table, bool ties_to_even) {
  std::map<int, int> codes;
  for (int code = 0; code < std::ssize(table); code++) codes.emplace(table[code], code);
  Tensor nearest = full(x.graph(), x.shape(), codes.begin()->second, I32);
  for (auto below = codes.begin(), above = std::next(below); above != codes.end();
       below = above++) {
    const float middle = static_cast<float>(below->first + above->first) / 2;
    const bool tie_goes_up = ties_to_even ? above->second % 2 == 0 : above->second < below->second;
    const float limit = tie_goes_up ? std::nextafter(middle, -INFINITY) : middle;
    nearest = where(x > limit, above->second, nearest);
  }
  return to(nearest, U8);
}

/// The code whose value is nearest to `x`. Ties go as in ggml, or beside f32 scales as in IEEE 754.
Tensor nearest_code(const Tensor& x, const Coding& coding, const Format& format) {
  if (coding.table) return nearest_entry(x, *coding.table, format.scale == F32);
  const Tensor inside = clamp(x, coding.lowest, coding.highest);
  if (is_float(coding.type)) return rounded(inside, coding.type);
  // A cast truncates.
  if (coding.is_packed()) return to(inside + (0.5 - coding.lowest), U8);
  const float half = std::nextafter(0.5f, 0.0f);  // With 0.5 itself, this number would round to 1.
  return to(where(inside < 0, inside - half, inside + half), I8);
}

/// The scale at which each block's largest weight takes the largest code.
Tensor symmetric_scales(const Tensor& blocks, const Coding& codes) {
  if (codes.lowest == -codes.highest) return amax(abs(blocks), -1) / codes.highest;
  // The codes reach further below 0, so the sign of the scale turns the largest weight that way.
  const Tensor largest = gather(blocks, -1, argmax(abs(blocks), -1, true));
  return squeeze(largest, -1) / codes.lowest;
}

/// Gives each tile of so many rows the largest of its scales.
Tensor shared_by_rows(const Tensor& scales, std::optional<int64_t> rows) {
  if (rows == 1) return scales;
  const Tensor tiles = to_blocks(transpose(scales, 0, 1), rows);
  const Tensor largest = expand(amax(tiles, -1, true), tiles.shape());
  return transpose(from_blocks(largest, scales.size(0)), 0, 1);
}

/// The scales or the minimums of the blocks: as they are stored, and as the codes are fitted to.
struct Rounded {
  Tensor whole, sub, used;
};

Rounded round_scales(const Tensor& ideal, const Format& format, std::optional<int64_t> rows) {
  // ggml fits the codes to a scale that it has not yet rounded.
  if (!format.sub_scales) {
    const Tensor shared = shared_by_rows(ideal, rows);
    return {rounded(shared, format.scale), {}, shared};
  }
  const Coding& coding = *format.sub_scales;
  const Tensor spans = to_blocks(ideal, format.blocks());
  const Tensor whole =
      rounded(shared_by_rows(amax(abs(spans), -1) / coding.highest, rows), format.scale);
  const Tensor steps = flatten(divided(spans, unsqueeze(scale_values(whole), -1)), -2);
  const Tensor sub = nearest_code(steps, coding, format);
  return {whole, sub, block_values(format, whole, code_values(sub, coding))};
}

/// The power of two that gives each block's largest weight the exponent of the largest code.
Rounded power_of_two_scales(const Tensor& blocks, const Coding& codes) {
  const Tensor exponent = bitcast(amax(abs(blocks), -1), I32) >> 23;
  const Tensor whole = to(maximum(exponent + 1 - std::ilogb(codes.highest), 0), U8);
  return {whole, {}, scale_values(whole)};
}

Fields fit(const Tensor& matrix, const Format& format, std::optional<int64_t> rows) {
  Tensor blocks = to_blocks(to(matrix, F32), format.block());
  Rounded scales;
  Rounded minimums;
  if (format.has_minimum) {
    // A sub-minimum has no sign.
    const Tensor least = format.sub_scales ? minimum(amin(blocks, -1), 0) : amin(blocks, -1);
    scales = round_scales((amax(blocks, -1) - least) / format.codes.highest, format, rows);
    minimums = round_scales(-least, format, rows);
    blocks = blocks + unsqueeze(minimums.used, -1);
  } else if (format.scale == U8) {
    scales = power_of_two_scales(blocks, format.codes);
  } else {
    scales = round_scales(symmetric_scales(blocks, format.codes), format, rows);
  }

  // ggml multiplies by a reciprocal, and the libraries of the other formats divide.
  constexpr double negligible = 1e-30;  // 0 in f16, and its reciprocal is still finite
  const Tensor scale = unsqueeze(scales.used, -1);
  const Tensor steps = format.scale == F16
                           ? blocks * where(abs(scale) > negligible, reciprocal(scale), 0)
                           : divided(blocks, scale);
  const Tensor codes = from_blocks(nearest_code(steps, format.codes, format), matrix.size(1));
  return {codes, scales.whole, minimums.whole, scales.sub, minimums.sub};
}

}  // namespace

QuantizedMatrix quantize(const Tensor& matrix, Quantization format,
                         const std::optional<ScaleTile>& tile) {
  const std::optional<int64_t> block = tile ? tile->columns : std::nullopt;
  const Format row = find_format("quantize", format, block);
  if (!can_round_to(format)) {
    throw Error(fmt::format("quantize: Snell reads {}, but cannot round to it", name_of(format)));
  }
  if (matrix.dim() != 2 || matrix.size(1) % row.unit() != 0) {
    throw Error(fmt::format("quantize: {} needs a matrix whose width is a multiple of {}, not {}",
                            name_of(format), row.unit(), to_string(matrix.shape())));
  }
  std::optional<int64_t> rows = 1;
  if (row.sub_scales && !row.span) rows.reset();
  if (tile) {
    rows = tile->rows;
    if (!is_float(row.codes.type)) {
      throw Error(
          fmt::format("quantize: {} has its own blocks, and takes no tile", name_of(format)));
    }
    if (rows && (*rows < 1 || *rows > INT32_MAX)) {
      throw Error(fmt::format("quantize: a tile cannot have {} rows", *rows));
    }
  }
  QuantizedMatrix result = assemble(row, fit(matrix, row, rows));
  result.block = block;
  return result;
}

}  // namespace snell
