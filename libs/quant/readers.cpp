// Reading the layouts that files have into Snell's own.
#include <fmt/core.h>

#include "formats.hpp"
#include "snell/error.hpp"
#include "snell/ops.hpp"

namespace snell {
namespace {

using namespace quant;
using enum DType;
using enum Quantization;

/// Rows of ggml's blocks. Each method gives [rows, blocks, n], from a byte of the block onwards.
class Blocks {
 public:
  Blocks(const Tensor& bytes, Quantization format, int64_t size)
      : weights_(width_multiple(format)) {
    if (bytes.dtype() != U8 || bytes.dim() != 2 || bytes.size(1) % size != 0) {
      throw Error(fmt::format("from_ggml_blocks: {} needs u8[rows, a multiple of {}], not {}{}",
                              name_of(format), size, name_of(bytes.dtype()),
                              to_string(bytes.shape())));
    }
    blocks_ = to_blocks(bytes, size);
  }

  Tensor bytes(int at, int64_t count) const { return narrow(blocks_, 2, at, count); }
  Tensor signed_bytes(int at, int64_t count) const { return bitcast(bytes(at, count), I8); }
  Tensor half(int at) const {
    return bitcast(to(bytes(at, 1), U16) | (to(bytes(at + 1, 1), U16) << 8), F16);
  }
  Tensor numbers(int at, int64_t count, Plane plane) const {
    return unpack(bytes(at, count * plane.bits / 8), plane);
  }
  /// Some bits of every weight.
  Tensor codes(int at, Plane plane) const { return numbers(at, weights_, plane); }

  /// Q4_K's eight sub-scales (0) or sub-minimums (1). The first four have the low 6 bits of a byte.
  /// The others have its top 2 bits, above half of one of the last four bytes.
  Tensor six_bits(int at, int which) const {
    const Tensor own = bytes(at + 4 * which, 4);
    const Tensor shared = (bytes(at + 8, 4) >> (4 * which)) & 15;
    return to(cat({own & 63, shared | ((own >> 6) << 4)}, 2), I8);
  }

 private:
  int64_t weights_;
  Tensor blocks_;
};

struct Layout {
  Quantization format;
  int64_t bytes;
  /// The codes, scales, minimums, sub-scales and sub-minimums.
  Fields (*read)(const Blocks&);
};

// clang-format off
constexpr Layout layouts[] = {
    {Q8_0, 34, [](const Blocks& b) -> Fields { return {b.signed_bytes(2, 32), b.half(0)}; }},
    {Q4_0, 18, [](const Blocks& b) -> Fields { return {b.codes(2, {4, 16}), b.half(0)}; }},
    {Q4_1, 20, [](const Blocks& b) -> Fields {
       return {b.codes(4, {4, 16}), b.half(0), -b.half(2)}; }},
    {Q5_0, 22, [](const Blocks& b) -> Fields {
       return {b.codes(6, {4, 16}) | b.codes(2, {1, 1}) << 4, b.half(0)}; }},
    {Q5_1, 24, [](const Blocks& b) -> Fields {
       return {b.codes(8, {4, 16}) | b.codes(4, {1, 1}) << 4, b.half(0), -b.half(2)}; }},
    {Q2_K, 84, [](const Blocks& b) -> Fields {
       return {b.codes(16, {2, 32}), b.half(80), b.half(82),
               b.bytes(0, 16) & 15, b.bytes(0, 16) >> 4}; }},
    {Q3_K, 110, [](const Blocks& b) -> Fields {
       return {b.codes(32, {2, 32}) | b.codes(0, {1, 32}) << 2, b.half(108), {},
               b.numbers(96, 16, {4, 8}) | b.numbers(104, 16, {2, 4}) << 4}; }},
    {Q4_K, 144, [](const Blocks& b) -> Fields {
       return {b.codes(16, {4, 32}), b.half(0), b.half(2), b.six_bits(4, 0), b.six_bits(4, 1)}; }},
    {Q5_K, 176, [](const Blocks& b) -> Fields {
       return {b.codes(48, {4, 32}) | b.codes(16, {1, 32}) << 4, b.half(0), b.half(2),
               b.six_bits(4, 0), b.six_bits(4, 1)}; }},
    {Q6_K, 210, [](const Blocks& b) -> Fields {
       return {b.codes(0, {4, 64}) | b.codes(128, {2, 32}) << 4, b.half(208), {},
               b.signed_bytes(192, 16)}; }},
    {IQ4_NL, 18, [](const Blocks& b) -> Fields { return {b.codes(2, {4, 16}), b.half(0)}; }},
    {IQ4_XS, 136, [](const Blocks& b) -> Fields {
       return {b.codes(8, {4, 16}), b.half(0), {},
               to(b.numbers(4, 8, {4, 1}) | b.numbers(2, 8, {2, 1}) << 4, I8) - 32}; }},
    {MXFP4, 17, [](const Blocks& b) -> Fields { return {b.codes(1, {4, 16}), b.bytes(0, 1)}; }},
};
// clang-format on

/// The codes in `pairs`, if `block_scales` has one of `type` for each block of them.
Tensor fp4_codes(std::string_view op, const Format& format, const Tensor& pairs,
                 const Tensor& block_scales, DType type) {
  const int64_t block = format.block().value_or(1);
  if (pairs.dtype() != U8 || pairs.dim() != 2 || pairs.size(1) * 2 % format.unit() != 0 ||
      block_scales.dtype() != type ||
      block_scales.shape() != Shape{pairs.size(0), pairs.size(1) * 2 / block}) {
    throw Error(fmt::format(
        "{}: needs u8[rows, columns / 2] and {}[rows, columns / {}], with columns a multiple of "
        "{}, not {}{} and {}{}",
        op, name_of(type), block, format.unit(), name_of(pairs.dtype()), to_string(pairs.shape()),
        name_of(block_scales.dtype()), to_string(block_scales.shape())));
  }
  return unpack(pairs, {4, 1});
}

}  // namespace

QuantizedMatrix from_ggml_blocks(const Tensor& bytes, Quantization format) {
  for (const Layout& layout : layouts) {
    if (layout.format != format) continue;
    Fields fields = layout.read(Blocks(bytes, format, layout.bytes));
    auto& [codes, scales, minimums, sub_scales, sub_minimums] = fields;
    for (Tensor* field : {&codes, &scales, &minimums, &sub_scales, &sub_minimums}) {
      if (field->defined()) *field = flatten(*field, 1);
    }
    return assemble(find_format("from_ggml_blocks", format), fields);
  }
  throw Error(fmt::format("from_ggml_blocks: there is no layout for {}", name_of(format)));
}

QuantizedMatrix from_mxfp4(const Tensor& pairs, const Tensor& block_scales) {
  const Format format = find_format("from_mxfp4", MXFP4);
  return assemble(format, {fp4_codes("from_mxfp4", format, pairs, block_scales, U8), block_scales});
}

QuantizedMatrix from_nvfp4(const Tensor& pairs, const Tensor& block_scales, const Tensor& scale) {
  const Format format = find_format("from_nvfp4", NVFP4);
  const Tensor codes = fp4_codes("from_nvfp4", format, pairs, block_scales, E4M3);
  return assemble(format, {.codes = codes,
                           .scales = expand(to(scale, F32) * 0.5, {pairs.size(0), 1}),
                           .sub_scales = block_scales});
}

}  // namespace snell
