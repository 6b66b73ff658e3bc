// The one representation that every format has, and the table row that describes a format.
//
//   weight = scale * sub_scale * (value(code) - zero) - minimum * sub_minimum
//
// A format may lack the sub-scale, the zero point and the minimum.
#pragma once

#include <array>
#include <optional>

#include "codebooks.hpp"
#include "snell/quantize.hpp"

namespace snell::quant {

/// Values that are not evenly spaced, by their code.
using Table = std::array<int8_t, 16>;

/// How a small number is held.
struct Coding {
  /// U8 is packed in bit planes, and counts up from `lowest` unless it has a table. I8 and the
  /// 8-bit floats are their own values.
  DType type = DType::U8;
  int bits = 8;
  int lowest = 0;
  int highest = 0;
  const Table* table = nullptr;
  /// If it is not 0, the number n stands for (n + 1/2) * step.
  float step = 0;

  bool is_packed() const { return type == DType::U8; }
};

struct Format {
  Quantization name = Quantization::None;
  Coding codes;
  /// F16, F32, or U8 for a power of two.
  DType scale = DType::F16;
  /// The weights that share a scale and a minimum. None is a whole row.
  std::optional<int64_t> span;
  std::optional<Coding> sub_scales;
  int64_t sub_span = 0;
  bool has_minimum = false;
  bool has_zero = false;
  /// With one, a code chooses one of its entries, and may have up to 12 bits.
  const Codebook* codebook = nullptr;

  /// Whether each matrix has its own size of block and type of scales.
  bool takes_block() const { return has_zero || is_float(codes.type); }

  /// A row is a whole number of these.
  int64_t unit() const;
  /// The weights that share all but their codes.
  std::optional<int64_t> block() const { return sub_scales ? sub_span : span; }
  /// The blocks in a span.
  std::optional<int64_t> blocks() const {
    return span && sub_scales ? std::optional(*span / sub_span) : std::nullopt;
  }
};

/// `op` is the name to give in an error. The last two are as for part_types().
Format find_format(std::string_view op, Quantization name, std::optional<int64_t> block = {},
                   DType scale_type = DType::F32);
/// Whether quantize() can make it.
constexpr bool can_round_to(Quantization name) { return name < Quantization::Q4_K_M; }

/// A matrix's numbers, one to an element. Those that its format lacks are undefined.
struct Fields {
  Tensor codes, scales, minimums, sub_scales, sub_minimums;
  /// Beside a codebook: the bits of a code above its low byte, and a byte for each eight signs.
  Tensor high_codes, signs;
};

QuantizedMatrix assemble(const Format& format, const Fields& fields);

/// Runs of `width` bytes. Byte j of a run holds its numbers j, j + width, and so on, from the low
/// bits up. Files use the same scheme as Snell does, with other widths.
struct Plane {
  int bits = 0;
  int64_t width = 0;
};
/// u8 [..., bytes] to u8 [..., numbers].
Tensor unpack(const Tensor& bytes, Plane plane);

/// What unpacked codes, and what scales, stand for. Both give f32.
Tensor code_values(const Tensor& codes, const Coding& coding);
Tensor scale_values(const Tensor& scales);

/// [..., n] to [..., blocks, size], where no size means n. The last block is filled with zeros.
Tensor to_blocks(const Tensor& x, std::optional<int64_t> size);
/// Back to [..., n].
Tensor from_blocks(const Tensor& blocks, const Dim& n);
/// Each scale times those of `sub_values` that lie in its span.
Tensor block_values(const Format& format, const Tensor& scales, const Tensor& sub_values);

}  // namespace snell::quant
