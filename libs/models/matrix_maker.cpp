#include "matrix_maker.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "panels.hpp"

namespace snell::models {
namespace {

using enum Quantization;

bool is_fp8(Quantization format) { return format == FP8_E4M3 || format == FP8_E5M2; }

bool is_aligned(std::span<const std::byte> bytes, DType type) {
  return reinterpret_cast<uintptr_t>(bytes.data()) % size_of(type) == 0;
}

/// The shape with the last two axes exchanged.
std::vector<int64_t> transposed(std::vector<int64_t> shape) {
  std::swap(shape.end()[-2], shape.back());
  return shape;
}

/// Each matrix in it, a band of rows at a time, so that both sides stay in the cache.
StoredWeight transposed(StoredWeight weight) {
  constexpr int64_t band = 32;
  const size_t size = size_of(weight.values.dtype);
  const std::span<const std::byte> from = weight.values.bytes;
  const auto to = std::make_shared<std::vector<std::byte>>(from.size());
  const int64_t height = weight.values.shape.end()[-2], width = weight.columns;
  for (int64_t start = 0; start < weight.rows * width; start += height * width) {
    for (int64_t first = 0; first < height; first += band) {
      for (int64_t column = 0; column < width; column++) {
        for (int64_t row = first; row < std::min(first + band, height); row++) {
          std::memcpy(&(*to)[(start + column * height + row) * size],
                      &from[(start + row * width + column) * size], size);
        }
      }
    }
  }
  weight.rows = weight.rows / height * width;
  weight.columns = height;
  weight.values.shape = transposed(weight.values.shape);
  weight.values.bytes = *to;
  weight.values.owner = to;
  return weight;
}

/// i32 [matrices, columns]. None if every matrix keeps its columns in their own order.
std::optional<Buffer> column_orders(std::span<const StoredWeight> stacked) {
  if (std::ranges::all_of(stacked, [](const StoredWeight& stored) { return stored.order.empty(); }))
    return std::nullopt;
  std::vector<int32_t> orders;
  for (const StoredWeight& stored : stacked) {
    for (int32_t column = 0; column < stored.columns; column++)
      orders.push_back(stored.order.empty() ? column : stored.order[column]);
  }
  return Buffer(orders, {std::ssize(stacked), stacked.front().columns});
}

}  // namespace

std::optional<std::string> MatrixMaker::verbatim_part(const StoredWeight& stored,
                                                      Quantization format, DType dtype) {
  if (is_fp8(stored.format)) return "codes";
  if (format == None && stored.dtype() == dtype) return "values";
  return std::nullopt;
}

Buffer MatrixMaker::stored_rows(const StoredTensor& tensor, int64_t rows, int64_t first,
                                int64_t count) {
  const size_t row_bytes = tensor.bytes.size() / rows;
  const auto bytes = tensor.bytes.subspan(first * row_bytes, count * row_bytes);
  const std::vector shape = {count, static_cast<int64_t>(row_bytes / size_of(tensor.dtype))};
  if (is_aligned(bytes, tensor.dtype)) {
    return Buffer::wrap(tensor.dtype, shape, bytes.data(), tensor.owner);
  }
  Buffer copy(tensor.dtype, shape);
  copy.write(bytes.data(), bytes.size());
  return copy;
}

Buffer MatrixMaker::window(const Buffer& matrix, int64_t first, int64_t count,
                           const Device& device) {
  const int64_t width = matrix.shape()[1];
  const auto* start =
      static_cast<std::byte*>(matrix.data()) + first * width * size_of(matrix.dtype());
  return Buffer::wrap(matrix.dtype(), {count, width}, start, device,
                      std::make_shared<Buffer>(matrix));
}

/// The shape and format of a Weight, before it has memory.
struct MatrixMaker::Outline {
  int64_t rows = 0;
  int64_t columns = 0;
  Quantization format = None;
  std::optional<int64_t> block;
  DType scale_type = DType::F32;
  /// The name of the part that is used straight from the mapped file, if any, and its tensor there.
  std::optional<std::string> shared;
  StoredTensor file;

  /// The parts that need memory of their own.
  std::map<std::string, PartType> own_parts(DType dtype) const {
    std::map<std::string, PartType> parts = {{"values", {dtype, columns}}};
    if (format != None) parts = part_types(format, columns, block, scale_type);
    if (shared) parts.erase(*shared);
    return parts;
  }

  double bytes(DType dtype) const {
    double row = 0;
    for (const auto& [name, part] : own_parts(dtype)) row += part.width.max() * size_of(part.dtype);
    return row * rows;
  }
};

MatrixMaker::Outline MatrixMaker::outline(const std::vector<int64_t>& shape,
                                          Quantization wanted) const {
  return {shape.size() == 3 ? shape[0] * shape[1] : shape[0], shape.back(),
          fitting_format(wanted, shape.back())};
}

MatrixMaker::Outline MatrixMaker::outline(std::span<const StoredWeight> stacked,
                                          Quantization wanted) const {
  const StoredWeight& first = stacked.front();
  Outline result{0, first.columns, first.format, first.block(), first.scale_type()};
  if (first.format == None) result.format = fitting_format(wanted, first.columns);
  for (const StoredWeight& stored : stacked) {
    result.rows += stored.rows;
    if (stored.format != first.format || stored.columns != first.columns ||
        stored.block() != result.block || stored.scale_type() != result.scale_type) {
      throw Error(fmt::format("{}: tensor '{}' is not stored in the same way as '{}'",
                              stored.values.file.string(), stored.name, first.name));
    }
  }
  if (stacked.size() == 1 && Buffer().is_on(device_) &&
      is_aligned(first.values.bytes, first.values.dtype)) {
    result.shared = verbatim_part(first, result.format, dtype_);
    result.file = first.values;
  }
  return result;
}

double MatrixMaker::bytes_needed(std::span<const StoredWeight> stacked, Quantization wanted) const {
  Outline all = outline(stacked, wanted);
  if (shards_) all.shared.reset();
  return all.bytes(dtype_);
}

double MatrixMaker::bytes_needed(const std::vector<int64_t>& shape, Quantization wanted) const {
  return outline(shape, wanted).bytes(dtype_);
}

Weight MatrixMaker::described(const Outline& outline) const {
  Weight weight;
  weight.format_ = outline.format;
  weight.block_ = outline.block;
  weight.in_panels_ = takes_panels(outline);
  return weight;
}

Weight MatrixMaker::allocate(const Outline& outline) const {
  Weight weight = described(outline);
  for (const auto& [name, part] : outline.own_parts(dtype_)) {
    weight.parts_[name] = Buffer(part.dtype, {outline.rows, part.width.max()}, device_);
  }
  if (outline.shared) {
    weight.parts_[*outline.shared] = stored_rows(outline.file, outline.rows, 0, outline.rows);
  }
  return weight;
}

Weight MatrixMaker::make(const Outline& outline, const Recipe& recipe) const {
  if (!shards_ || outline.shared) return recipe(*this, {0, outline.rows});
  Weight weight = described(outline);
  // A recipe makes all parts at once, but a rank asks for one at a time. The rest are kept here.
  const auto waiting = std::make_shared<std::pair<Rows, Buffers>>();
  for (const auto& [name, part] : outline.own_parts(dtype_)) {
    const auto load = [maker = *this, recipe, waiting, name = name](int64_t first, int64_t count) {
      const Rows rows{first, first + count};
      if (waiting->first != rows || !waiting->second.contains(name))
        *waiting = {rows, recipe(maker, rows).parts_};
      return window(waiting->second.extract(name).mapped(), first, count, maker.device_);
    };
    weight.parts_[name] = shards_->defer(part.dtype, {outline.rows, part.width.max()}, load);
  }
  return weight;
}

Weight MatrixMaker::load(std::span<const StoredWeight> stacked, Quantization wanted) {
  Weight weight =
      make(outline(stacked, wanted),
           [kept = std::vector(stacked.begin(), stacked.end()), wanted](
               MatrixMaker maker, Rows rows) { return maker.load_rows(kept, wanted, rows); });
  if (const auto orders = column_orders(stacked)) weight.orders_ = orders->to(device_);
  return weight;
}

Weight MatrixMaker::load_transposed(const StoredWeight& stored, Quantization wanted) {
  return make(outline(transposed(stored.values.shape), wanted), [=](MatrixMaker maker, Rows rows) {
    return maker.load_rows(std::vector{transposed(stored)}, wanted, rows);
  });
}

Weight MatrixMaker::load_rows(std::span<const StoredWeight> stacked, Quantization wanted,
                              Rows rows) {
  Weight weight = allocate(outline(stacked, wanted));
  int64_t first_row = 0;
  for (const StoredWeight& stored : stacked) {
    const Rows own{std::max<int64_t>(rows.first - first_row, 0),
                   std::min(rows.end - first_row, stored.rows)};
    if (own.first < own.end) fill(stored, weight, first_row, own);
    first_row += stored.rows;
  }
  return arranged(std::move(weight), rows);
}

/// Panels suit a CPU's dot-product instructions, which are used for integer codes in a model that
/// computes in a 16-bit type. Codebooks' entries are read along a row instead.
bool MatrixMaker::takes_panels(const Outline& outline) const {
  const bool has_codebook = outline.format >= IQ1_S && outline.format <= IQ3_S;
  return for_cpu_ && size_of(dtype_) == 2 && outline.format != None && !is_fp8(outline.format) &&
         !has_codebook && outline.rows % panel_rows == 0;
}

Weight MatrixMaker::arranged(Weight weight, Rows rows) const {
  for (const auto& [name, part] : weight.in_panels_ ? weight.parts_ : Buffers())
    arrange_in_panels(window(part, rows.first, rows.end - rows.first, device_), panel_run(name));
  return weight;
}

Weight MatrixMaker::random(const std::vector<int64_t>& shape, Quantization wanted) {
  const Outline all = outline(shape, wanted);
  const auto range = static_cast<float>(std::sqrt(12.0 / all.columns));
  const int64_t step = rows_at_once(all.columns);
  const int64_t seed = std::exchange(next_seed_, next_seed_ + (all.rows + step - 1) / step);
  return make(all, [=](MatrixMaker maker, Rows rows) {
    Weight weight = maker.allocate(all);
    for (int64_t row = rows.first / step * step; row < rows.end; row += step) {
      const int64_t count = std::min(step, all.rows - row);
      maker.run({Job::Source::Random, all.format},
                {{"seed", Buffer(std::vector{seed + row / step}, {})},
                 {"range", Buffer(std::vector{range}, {})},
                 {"sizes", Buffer(DType::U8, {count, all.columns, 0})}},
                weight, row, count);
    }
    return maker.arranged(std::move(weight), rows);
  });
}

}  // namespace snell::models
