// How a matrix's numbers lie in its parts, and what they stand for.
#include <fmt/core.h>

#include <algorithm>

#include "formats.hpp"
#include "snell/error.hpp"
#include "snell/ops.hpp"

namespace snell {
namespace quant {

using enum DType;

Tensor to_blocks(const Tensor& x, std::optional<int64_t> size) {
  if (!size) return unsqueeze(x, -2);
  const Dim count = (x.size(-1) + *size - 1) / *size;
  const Dim lacking = count * *size - x.size(-1);
  return unflatten(lacking == 0 ? x : pad(x, {0, lacking}), -1, {count, *size});
}

Tensor from_blocks(const Tensor& blocks, const Dim& n) {
  const Tensor flat = flatten(blocks, -2);
  return flat.size(-1) == n ? flat : narrow(flat, -1, 0, n);
}

Tensor unpack(const Tensor& bytes, Plane plane) {
  const Tensor runs = unflatten(bytes, -1, {bytes.size(-1) / plane.width, 1, plane.width});
  const Tensor shifts = unsqueeze(arange(bytes.graph(), 0, 8, plane.bits, U8), 1);
  return flatten((runs >> shifts) & ((1 << plane.bits) - 1), -3);
}

namespace {

/// The inverse of unpack(), for the low bits of `numbers`.
Tensor pack(const Tensor& numbers, Plane plane) {
  const int fields = 8 / plane.bits;
  const Tensor runs = unflatten(numbers & ((1 << plane.bits) - 1), -1,
                                {numbers.size(-1) / (fields * plane.width), fields, plane.width});
  Tensor bytes = select(runs, -2, 0);
  for (int field = 1; field < fields; field++) {
    bytes = bytes | (select(runs, -2, field) << (field * plane.bits));
  }
  return flatten(bytes, -2);
}

/// Where the codes, the sub-scales or the sub-minimums are held: 5 bits are planes of 4 and 1.
class Place {
 public:
  /// A run does not cross from one group of `count` numbers into the next.
  Place(std::string name, const Coding& coding, int64_t count)
      : name_(std::move(name)), coding_(coding) {
    constexpr int64_t widest = 16;
    for (const int bits : {4, 2, 1}) {
      if (!coding.is_packed() || (coding.bits & bits) == 0) continue;
      planes_.push_back({bits, std::min(widest, count * bits / 8)});
    }
  }

  void describe(const Dim& count, std::map<std::string, PartType>& types) const {
    if (planes_.empty()) types[name_] = {coding_.type, count};
    for (size_t i = 0; i < planes_.size(); i++) types[part(i)] = {U8, count * planes_[i].bits / 8};
  }

  void store(Tensor numbers, QuantizedMatrix& matrix) const {
    if (planes_.empty()) matrix.parts[name_] = numbers;
    for (size_t i = 0; i < planes_.size(); i++) {
      if (i > 0) numbers = numbers >> planes_[i - 1].bits;
      matrix.parts[part(i)] = pack(numbers, planes_[i]);
    }
  }

  Tensor numbers(const QuantizedMatrix& matrix) const {
    Tensor numbers = matrix.parts.at(name_);
    int low_bits = 0;
    for (size_t i = 0; i < planes_.size(); low_bits += planes_[i++].bits) {
      const Tensor plane = unpack(matrix.parts.at(part(i)), planes_[i]);
      numbers = i == 0 ? plane : numbers | (plane << low_bits);
    }
    return numbers;
  }

  Tensor values(const QuantizedMatrix& matrix) const {
    return code_values(numbers(matrix), coding_);
  }

 private:
  std::string part(size_t plane) const {
    return plane == 0 ? name_ : fmt::format("{}_{}bit", name_, planes_[plane].bits);
  }

  std::string name_;
  Coding coding_;
  std::vector<Plane> planes_;
};

Place codes_of(const Format& format) {
  if (format.codebook) return {"codes", {.bits = 8}, format.unit()};
  // Both halves of a byte are looked up at once if they are in one block.
  return {"codes", format.codes, format.codes.table ? format.block().value_or(1) : format.unit()};
}

/// The bits above the low byte of a codebook's codes.
std::optional<Place> high_codes_of(const Format& format) {
  if (format.codes.bits <= 8) return std::nullopt;
  const int bits = format.codes.bits - 8;
  return Place("codes_high", {.bits = bits}, 8 / bits);
}

/// i8 [256, 8]: -1 for each bit of a byte that is set, and 1 for the others.
Buffer sign_table() {
  std::vector<int8_t> signs;
  for (int byte = 0; byte < 256; byte++) {
    for (int bit = 0; bit < 8; bit++) signs.push_back(((byte >> bit) & 1) != 0 ? -1 : 1);
  }
  return Buffer(signs, {256, 8});
}

/// f32 [..., columns]. Each lookup gives a row of eight, which a CPU reads with one vector load.
/// So two entries of four weights are the sum of two such rows.
Tensor codebook_values(const Format& format, const QuantizedMatrix& matrix) {
  const Codebook& book = *format.codebook;
  Tensor codes = to(matrix.parts.at("codes"), U32);
  if (const auto high = high_codes_of(format))
    codes = codes | (to(high->numbers(matrix), U32) << 8);
  const auto look_up = [](const Tensor& ids, const Buffer& table) {
    // An index that is clamped is not checked on every run.
    return embedding(minimum(ids, table.shape()[0] - 1), ids.graph().constant(table));
  };
  codes = unflatten(codes, -1, {codes.size(-1) * book.width / 8, 8 / book.width});
  if (!book.has_signs) {
    const int top = format.codes.bits - 1;
    const Tensor entries = look_up(squeeze(codes, -1) & ((1 << top) - 1), book.table(0));
    return flatten(to(entries, F32) + (1 - 2 * to(codes >> top, F32)), -2);
  }
  Tensor entries = look_up(select(codes, -1, 0), book.table(0));
  if (book.width == 4) entries = entries + look_up(select(codes, -1, 1), book.table(4));
  const Tensor signs = look_up(to(matrix.parts.at("signs"), U32), sign_table());
  return flatten(to(entries, F32) * to(signs, F32), -2);
}

/// `name` is "scales" or "minimums".
std::optional<Place> sub_place(const Format& format, const std::string& name) {
  if (!format.sub_scales) return std::nullopt;
  return Place("sub_" + name, *format.sub_scales, format.unit() / format.sub_span);
}

std::map<std::string, PartType> types_of(std::string_view op, const Format& format,
                                         const Dim& columns) {
  if (columns % format.unit() != 0) {
    throw Error(fmt::format("{}: {} needs a width that is a multiple of {}, not {}", op,
                            name_of(format.name), format.unit(), columns.str()));
  }
  std::map<std::string, PartType> types;
  const Dim codes = format.codebook ? columns / format.codebook->width : columns;
  codes_of(format).describe(codes, types);
  if (const auto high = high_codes_of(format)) high->describe(codes, types);
  if (format.codebook && format.codebook->has_signs) types["signs"] = {U8, columns / 8};
  const auto add = [&](const std::string& name) {
    types[name] = {format.scale, format.span ? (columns + *format.span - 1) / *format.span : 1};
    if (const auto sub = sub_place(format, name)) sub->describe(columns / format.sub_span, types);
  };
  add("scales");
  if (format.has_minimum) add("minimums");
  if (format.has_zero) types["zeros"] = {U8, types.at("scales").width};
  return types;
}

/// The shape of the matrix, if its parts suit its format and each other.
Shape checked_shape(const Format& format, const QuantizedMatrix& matrix) {
  const auto part = [&](const std::string& name) {
    const auto found = matrix.parts.find(name);
    if (found == matrix.parts.end() || !found->second.defined() || found->second.dim() == 0) {
      throw Error(fmt::format("dequantize: {} needs an array '{}'", name_of(format.name), name));
    }
    return found->second;
  };
  Shape shape = part("codes").shape();
  const int64_t unit = format.unit();
  shape.back() = shape.back() * unit / types_of("dequantize", format, unit).at("codes").width;
  for (const auto& [name, type] : types_of("dequantize", format, shape.back())) {
    Shape expected = shape;
    expected.back() = type.width;
    const Tensor given = part(name);
    if (given.dtype() == type.dtype && given.shape() == expected) continue;
    throw Error(fmt::format("dequantize: the {} of {}{} must be {}{}, not {}{}", name,
                            name_of(format.name), to_string(shape), name_of(type.dtype),
                            to_string(expected), name_of(given.dtype()), to_string(given.shape())));
  }
  return shape;
}

}  // namespace

Tensor code_values(const Tensor& codes, const Coding& coding) {
  if (coding.table) {
    // Entries that plainly have seven bits take fewer instructions to look up.
    const bool is_short = coding.highest - coding.lowest <= INT8_MAX;
    std::vector<int8_t> values;
    for (const int8_t entry : *coding.table)
      values.push_back(static_cast<int8_t>(is_short ? entry - coding.lowest : entry));
    const Tensor table = codes.graph().constant(Buffer(values, {std::ssize(values), 1}));
    const Tensor found = squeeze(embedding(codes, table), -1);
    return to(is_short ? to(to(found, U8) & INT8_MAX, I8) + coding.lowest : found, F32);
  }
  if (coding.step != 0) return (to(codes, F32) + 0.5) * coding.step;
  const bool has_offset = coding.is_packed() && coding.lowest != 0;
  return to(has_offset ? to(codes, I8) + coding.lowest : codes, F32);
}

Tensor scale_values(const Tensor& scales) {
  if (scales.dtype() != U8) return to(scales, F32);
  // 2^(e - 128), which is half of what e8m0 means. The second form is for the two subnormals.
  const Tensor e = to(scales, I32);
  return bitcast(maximum((e - 1) << 23, (e + 1) << 21), F32);
}

Tensor block_values(const Format& format, const Tensor& scales, const Tensor& sub_values) {
  return flatten(to_blocks(sub_values, format.blocks()) * unsqueeze(scale_values(scales), -1), -2);
}

QuantizedMatrix assemble(const Format& format, const Fields& fields) {
  QuantizedMatrix matrix{format.name};
  codes_of(format).store(fields.codes, matrix);
  if (const auto high = high_codes_of(format)) high->store(fields.high_codes, matrix);
  if (fields.signs.defined()) matrix.parts["signs"] = fields.signs;
  const auto add = [&](const std::string& name, const Tensor& whole, const Tensor& sub_codes) {
    matrix.parts[name] = whole;
    if (const auto sub = sub_place(format, name)) sub->store(sub_codes, matrix);
  };
  add("scales", fields.scales, fields.sub_scales);
  if (format.has_minimum) add("minimums", fields.minimums, fields.sub_minimums);
  return matrix;
}

}  // namespace quant

std::map<std::string, PartType> part_types(Quantization format, const Dim& columns,
                                           std::optional<int64_t> block, DType scale_type) {
  return quant::types_of("part_types", quant::find_format("part_types", format, block, scale_type),
                         columns);
}

std::map<std::string, Tensor> pack_codes(const Tensor& codes, Quantization format) {
  const quant::Format row = quant::find_format("pack_codes", format);
  if (!row.has_zero || codes.dtype() != DType::U8 || codes.dim() != 2 ||
      codes.size(1) % row.unit() != 0) {
    throw Error(fmt::format(
        "pack_codes: needs one of int2 to int8, and u8[rows, a multiple of 32], not {} and {}{}",
        name_of(format), name_of(codes.dtype()), to_string(codes.shape())));
  }
  QuantizedMatrix matrix;
  quant::codes_of(row).store(codes, matrix);
  return matrix.parts;
}

Tensor dequantize(const QuantizedMatrix& matrix) {
  using namespace quant;
  const auto scales = matrix.parts.find("scales");
  const bool has_scales = scales != matrix.parts.end() && scales->second.defined();
  const Format format = find_format("dequantize", matrix.format, matrix.block,
                                    has_scales ? scales->second.dtype() : F32);
  const Shape shape = checked_shape(format, matrix);
  const auto of_blocks = [&](const std::string& name) {
    const Tensor& whole = matrix.parts.at(name);
    const auto sub = sub_place(format, name);
    return unsqueeze(sub ? block_values(format, whole, sub->values(matrix)) : scale_values(whole),
                     -1);
  };
  const Tensor values =
      format.codebook ? codebook_values(format, matrix) : codes_of(format).values(matrix);
  Tensor blocks = to_blocks(values, format.block());
  if (format.has_zero) blocks = blocks - unsqueeze(to(matrix.parts.at("zeros"), F32), -1);
  blocks = blocks * of_blocks("scales");
  if (format.has_minimum) blocks = blocks - of_blocks("minimums");
  return from_blocks(blocks, shape.back());
}

}  // namespace snell
