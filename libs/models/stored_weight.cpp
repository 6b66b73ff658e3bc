#include "stored_weight.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace snell::models {
namespace {

Buffer scales_as(const ScaleGrid& grid, DType type) {
  const StoredTensor& stored = grid.stored;
  Buffer aligned(stored.dtype, stored.shape);
  aligned.write(stored.bytes.data(), stored.bytes.size());
  if (stored.dtype == type && !grid.divides) return aligned;
  std::vector<double> values = aligned.to_doubles();
  for (double& value : values) {
    if (stored.dtype == DType::U8) value = std::exp2(value - 127);
    if (grid.divides) value = 1 / value;
  }
  return Buffer::from_doubles(type, stored.shape, values);
}

}  // namespace

std::optional<DType> StoredWeight::dtype() const {
  return format == Quantization::None ? std::optional(values.dtype) : std::nullopt;
}

std::optional<int64_t> StoredWeight::block() const {
  if (!scales || !scales->tile_columns) return std::nullopt;
  // Dot instructions need a row of whole blocks, so smaller ones repeat the scales if that is
  // cheap.
  constexpr int64_t shortest = 32;
  const int64_t common = std::gcd(*scales->tile_columns, columns);
  return common >= shortest ? common : scales->tile_columns;
}

DType StoredWeight::scale_type() const {
  if (!scales || block_scales || size_of(scales->stored.dtype) > 2) return DType::F32;
  return scales->stored.dtype == DType::F16 ? DType::F16 : DType::BF16;
}

Buffers StoredWeight::parts_by_block() const {
  if (!scales) return {};
  const ScaleGrid& grid = *scales;
  const int64_t tile_columns = grid.tile_columns.value_or(columns);
  const int64_t block_columns = block().value_or(columns);
  const int64_t down = (grid.matrix_rows + grid.tile_rows - 1) / grid.tile_rows;
  const int64_t across = (columns + tile_columns - 1) / tile_columns;
  std::vector<int64_t> tile_of_block;
  for (int64_t column = 0; column < columns; column += block_columns)
    tile_of_block.push_back(column / tile_columns);

  const auto spread = [&](const Buffer& by_tile, bool is_transposed) {
    Buffer by_block(by_tile.dtype(), {rows, std::ssize(tile_of_block)});
    const size_t size = size_of(by_tile.dtype());
    const auto* from = static_cast<const std::byte*>(by_tile.data());
    auto* to = static_cast<std::byte*>(by_block.data());
    for (int64_t row = 0; row < rows; row++) {
      const int64_t y = row / grid.matrix_rows * down + row % grid.matrix_rows / grid.tile_rows;
      for (const int64_t x : tile_of_block)
        to = std::copy_n(from + (is_transposed ? x * down + y : y * across + x) * size, size, to);
    }
    return by_block;
  };
  Buffers parts = {{"scales", spread(scales_as(grid, scale_type()), grid.is_transposed)}};
  if (!integers) return parts;
  const int middle = 1 << (integers->bits - 1);
  const Buffer by_tile = zeros
                             ? zeros->read(0, down, across)
                             : Buffer(std::vector<uint8_t>(down * across, middle), {down, across});
  if (std::ranges::max(by_tile.values<uint8_t>()) >= 2 * middle) {
    throw Error(fmt::format("{}: a zero point of '{}' does not fit in {} bits",
                            values.file.string(), name, integers->bits));
  }
  parts["zeros"] = spread(by_tile, false);
  return parts;
}

}  // namespace snell::models
