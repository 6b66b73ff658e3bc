#include "formats.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "snell/error.hpp"

namespace snell {
namespace quant {
namespace {

using enum DType;
using enum Quantization;

constexpr Coding planes(int bits, int lowest) {
  return {U8, bits, lowest, lowest + (1 << bits) - 1};
}
constexpr Coding bytes(int lowest, int highest) { return {I8, 8, lowest, highest}; }
constexpr Coding floats(DType type, int largest) { return {type, 8, -largest, largest}; }
constexpr Coding lookup(const Table& table) {
  return {U8, 4, std::ranges::min(table), std::ranges::max(table), &table};
}

constexpr Format with_codebook(Quantization name, const Codebook& book, int bits, int64_t sub_span,
                               float step) {
  Coding sub_scales = planes(4, 0);
  sub_scales.step = step;
  return {name, planes(bits, 0), F16, 256, sub_scales, sub_span, false, false, &book};
}
constexpr Format with_zero(Quantization name, int bits) {
  return {.name = name, .codes = planes(bits, 0), .scale = F32, .has_zero = true};
}

constexpr Table iq4 = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
/// Doubled, to make them integers. The scales are halved to match.
constexpr Table e2m1 = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// Sub-scales take a whole byte each where that adds under 3% to a matrix.
// clang-format off
constexpr Format formats[] = {
    //         codes                scale span  sub-scales         span minimum
    {Q8_0,     bytes(-127, 127),    F16,  32},
    {Q4_0,     planes(4, -8),       F16,  32},
    {Q4_1,     planes(4, 0),        F16,  32,   {},                0,   true},
    {Q5_0,     planes(5, -16),      F16,  32},
    {Q5_1,     planes(5, 0),        F16,  32,   {},                0,   true},
    {Q2_K,     planes(2, 0),        F16,  256,  planes(4, 0),      16,  true},
    {Q3_K,     planes(3, -4),       F16,  256,  planes(6, -32),    16},
    {Q4_K,     planes(4, 0),        F16,  256,  bytes(0, 63),      32,  true},
    {Q5_K,     planes(5, 0),        F16,  256,  bytes(0, 63),      32,  true},
    {Q6_K,     planes(6, -32),      F16,  256,  bytes(-128, 127),  16},
    {IQ4_NL,   lookup(iq4),         F16,  32},
    {IQ4_XS,   lookup(iq4),         F16,  256,  bytes(-32, 31),    32},
    {MXFP4,    lookup(e2m1),        U8,   32},
    {NVFP4,    lookup(e2m1),        F32,  {},   floats(E4M3, 448), 16},
    {FP8_E4M3, floats(E4M3, 448),   F32,  {}},
    {FP8_E5M2, floats(E5M2, 57344), F32,  {}},
    // TQ1_0 has five codes to a byte in a file, in base 3, which dot instructions cannot read.
    {TQ1_0,    planes(2, -1),       F16,  256},
    {TQ2_0,    planes(2, -1),       F16,  256},
    //                                   bits, and the span and step of the sub-scales
    with_codebook(IQ1_S,   iq1_book,     12, 32, 0.25),
    with_codebook(IQ1_M,   iq1_book,     12, 16, 0.25),
    with_codebook(IQ2_XXS, iq2_xxs_book, 8,  32, 0.25),
    with_codebook(IQ2_XS,  iq2_xs_book,  9,  16, 0.25),
    with_codebook(IQ2_S,   iq2_s_book,   10, 16, 0.25),
    with_codebook(IQ3_XXS, iq3_xxs_book, 8,  32, 0.5),
    with_codebook(IQ3_S,   iq3_s_book,   9,  32, 2),
    with_zero(INT2, 2), with_zero(INT3, 3), with_zero(INT4, 4), with_zero(INT8, 8),
};
// clang-format on

}  // namespace

int64_t Format::unit() const {
  constexpr int64_t shortest_run = 32;
  if (is_float(codes.type)) return 1;
  return has_zero ? shortest_run : span.value_or(shortest_run);
}

Format find_format(std::string_view op, Quantization name, std::optional<int64_t> block,
                   DType scale_type) {
  const auto* row = std::ranges::find(formats, name, &Format::name);
  if (row == std::end(formats)) {
    throw Error(fmt::format("{}: {} is not the format of a matrix", op, name_of(name)));
  }
  Format format = *row;
  if (format.takes_block() && (scale_type == F16 || scale_type == BF16)) format.scale = scale_type;
  if (!block) return format;
  if (!format.takes_block() || *block < 1 || *block > INT32_MAX) {
    throw Error(fmt::format("{}: {} cannot have blocks of {}", op, name_of(name), *block));
  }
  format.span = block;
  return format;
}

}  // namespace quant

const std::map<std::string, Quantization>& quantization_names() {
  static const auto names = [] {
    std::map<std::string, Quantization> all = {{"fp8", Quantization::FP8_E4M3}};
    all.emplace(name_of(Quantization::Q4_K_M), Quantization::Q4_K_M);
    for (const quant::Format& format : quant::formats) {
      if (quant::can_round_to(format.name)) all.emplace(name_of(format.name), format.name);
    }
    return all;
  }();
  return names;
}

int64_t width_multiple(Quantization format) {
  return quant::find_format("width_multiple", format).unit();
}

}  // namespace snell
