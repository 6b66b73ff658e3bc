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

  /// `count` little-endian numbers of `size` bytes each, as u32.
  Tensor words(int at, int64_t count, int size) const {
    const Tensor all = to(unflatten(bytes(at, count * size), 2, {count, size}), U32);
    Tensor words = select(all, 3, 0);
    for (int i = 1; i < size; i++) words = words | (select(all, 3, i) << (8 * i));
    return words;
  }

  /// TQ1_0's codes. Each of `count` bytes is a fraction of 256 with so many digits in base 3.
  Tensor ternary(int at, int64_t count, int digits) const {
    std::vector<Tensor> all;
    Tensor fraction = to(bytes(at, count), I32);
    for (int i = 0; i < digits; i++) {
      all.push_back(to((fraction * 3) >> 8, U8));
      fraction = (fraction * 3) & 255;
    }
    return cat(all, 2);
  }

 private:
  int64_t weights_;
  Tensor blocks_;
};

/// The first four fields of `bits` bits in each word, from the low bits up, as u8.
Tensor four_fields(const Tensor& words, int bits) {
  const Tensor shifts = arange(words.graph(), 0, 4 * bits, bits, U32);
  return flatten(to((unsqueeze(words, -1) >> shifts) & ((1 << bits) - 1), U8), -2);
}

/// Seven signs are stored, and the eighth makes the number of negative weights even.
Tensor eight_signs(const Tensor& seven) {
  Tensor parity = seven;
  for (const int shift : {4, 2, 1}) parity = parity ^ (parity >> shift);
  return seven | ((parity & 1) << 7);
}

/// IQ2_XXS and IQ3_XXS have a word for each 32 weights: four times seven signs, then a sub-scale.
Fields with_signs_and_scale(const Tensor& codes, const Tensor& scale, const Tensor& words) {
  return {.codes = codes,
          .scales = scale,
          .sub_scales = to(words >> 28, U8),
          .signs = eight_signs(four_fields(words, 7))};
}

Fields read_iq2_xxs(const Blocks& b) {
  const Tensor pairs = unflatten(b.words(2, 16, 4), 2, {8, 2});
  return with_signs_and_scale(four_fields(select(pairs, 3, 0), 8), b.half(0), select(pairs, 3, 1));
}

Fields read_iq2_xs(const Blocks& b) {
  const Tensor words = b.words(2, 32, 2);
  return {.codes = to(words & 255, U8),
          .scales = b.half(0),
          .sub_scales = b.numbers(66, 16, {4, 1}),
          .high_codes = to((words >> 8) & 1, U8),
          .signs = eight_signs(to(words >> 9, U8))};
}

/// A word has three bits of each of four codes, a sub-scale, and a top bit for all four.
Fields read_iq1_s(const Blocks& b) {
  const Tensor words = b.words(34, 8, 2);
  const Tensor top = repeat_interleave(to(words >> 15, U8), 4, 2);
  return {.codes = b.bytes(2, 32),
          .scales = b.half(0),
          .sub_scales = to((words >> 12) & 7, U8),
          .high_codes = four_fields(words, 3) | (top << 3)};
}

/// Each of the last four words has four sub-scales, and above them a quarter of the scale's bits.
Fields read_iq1_m(const Blocks& b) {
  const Tensor words = b.words(48, 4, 2);
  Tensor scale = narrow(words, 2, 0, 1) >> 12;
  for (int i = 1; i < 4; i++) scale = scale | ((narrow(words, 2, i, 1) >> 12) << (4 * i));
  return {.codes = b.bytes(0, 32),
          .scales = bitcast(to(scale, U16), F16),
          .sub_scales = four_fields(words, 3),
          .high_codes = b.numbers(32, 32, {4, 1})};
}

/// Its sub-scales have no sign, and what is NaN in e4m3 means 0.
Fields read_nvfp4(const Blocks& b) {
  const Tensor bytes = b.bytes(0, 4);
  return {.codes = b.numbers(4, 64, {4, 8}),
          .scales = full(bytes.graph(), {bytes.size(0), 1, 1}, 0.5, F32),
          .sub_scales = bitcast(where(bytes == 127, 0, bytes & 127), E4M3)};
}

struct Layout {
  Quantization format;
  int64_t bytes;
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
    {NVFP4, 36, read_nvfp4},
    {TQ1_0, 54, [](const Blocks& b) -> Fields {
       return {cat({b.ternary(0, 32, 5), b.ternary(32, 16, 5), b.ternary(48, 4, 4)}, 2),
               b.half(52)}; }},
    {TQ2_0, 66, [](const Blocks& b) -> Fields { return {b.codes(0, {2, 32}), b.half(64)}; }},
    {IQ1_S, 50, read_iq1_s},
    {IQ1_M, 56, read_iq1_m},
    {IQ2_XXS, 66, read_iq2_xxs},
    {IQ2_XS, 74, read_iq2_xs},
    {IQ2_S, 82, [](const Blocks& b) -> Fields {
       return {.codes = b.bytes(2, 32), .scales = b.half(0),
               .sub_scales = b.numbers(74, 16, {4, 1}), .high_codes = b.numbers(66, 32, {2, 1}),
               .signs = b.bytes(34, 32)}; }},
    {IQ3_XXS, 98, [](const Blocks& b) {
       return with_signs_and_scale(b.bytes(2, 64), b.half(0), b.words(66, 8, 4)); }},
    {IQ3_S, 110, [](const Blocks& b) -> Fields {
       return {.codes = b.bytes(2, 64), .scales = b.half(0),
               .sub_scales = b.numbers(106, 8, {4, 1}), .high_codes = b.numbers(66, 64, {1, 1}),
               .signs = b.bytes(74, 32)}; }},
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
    auto& [codes, scales, minimums, sub_scales, sub_minimums, high_codes, signs] = fields;
    for (Tensor* field :
         {&codes, &scales, &minimums, &sub_scales, &sub_minimums, &high_codes, &signs}) {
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
