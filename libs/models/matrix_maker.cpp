#include "matrix_maker.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "panels.hpp"
#include "snell/ops.hpp"

namespace snell::models {
namespace {

using enum Quantization;

/// The rows that one run of a program takes.
int64_t rows_at_once(int64_t columns) {
  constexpr int64_t weights = 1 << 24;
  constexpr int64_t multiple = 16;  // which keeps every part's rows aligned for a GPU
  return std::max<int64_t>(weights / columns / multiple, 1) * multiple;
}

/// `wanted`, or what llama.cpp falls back to if the rows are not whole blocks of it.
Quantization fitting(Quantization wanted, int64_t columns) {
  if (wanted == None || columns % width_multiple(wanted) == 0) return wanted;
  constexpr std::pair<Quantization, Quantization> fallbacks[] = {
      {Q2_K, IQ4_NL}, {Q3_K, IQ4_NL}, {IQ4_XS, IQ4_NL}, {Q4_K, Q5_0}, {Q5_K, Q5_1}, {Q6_K, Q8_0}};
  for (const auto& [format, fallback] : fallbacks) {
    if (format == wanted) return fitting(fallback, columns);
  }
  return None;
}

bool is_fp8(Quantization format) { return format == FP8_E4M3 || format == FP8_E5M2; }

/// In a panel, a word of codes lies in each lane.
int64_t run_of(const std::string& part) { return part.starts_with("codes") ? 4 : 1; }

/// The part that the stored values are as they stand, if any.
std::optional<std::string> verbatim_part(const StoredWeight& stored, Quantization format,
                                         DType dtype) {
  if (is_fp8(stored.format)) return "codes";
  if (format == None && stored.dtype() == dtype) return "values";
  return std::nullopt;
}

bool is_aligned(std::span<const std::byte> bytes, DType type) {
  return reinterpret_cast<uintptr_t>(bytes.data()) % size_of(type) == 0;
}

/// Some of the `rows` that a tensor holds, as a matrix on the host.
Buffer stored_rows(const StoredTensor& tensor, int64_t rows, int64_t first, int64_t count) {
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

/// Some rows of a matrix, in place.
Buffer window(const Buffer& matrix, int64_t first, int64_t count, const Device& device) {
  const int64_t width = matrix.shape()[1];
  const auto* start =
      static_cast<std::byte*>(matrix.data()) + first * width * size_of(matrix.dtype());
  return Buffer::wrap(matrix.dtype(), {count, width}, start, device,
                      std::make_shared<Buffer>(matrix));
}

StoredWeight transposed(StoredWeight weight) {
  const size_t size = size_of(weight.values.dtype);
  const std::span<const std::byte> from = weight.values.bytes;
  const auto to = std::make_shared<std::vector<std::byte>>(from.size());
  for (int64_t row = 0; row < weight.rows; row++) {
    for (int64_t column = 0; column < weight.columns; column++) {
      std::memcpy(&(*to)[(column * weight.rows + row) * size],
                  &from[(row * weight.columns + column) * size], size);
    }
  }
  std::swap(weight.rows, weight.columns);
  weight.values.shape = {weight.rows, weight.columns};
  weight.values.bytes = *to;
  weight.values.owner = to;
  return weight;
}

}  // namespace

Tensor Weight::values(Graph graph, const std::function<Tensor(const Tensor&)>& pick,
                      std::optional<int64_t> stack) const {
  const auto picked = [&](const std::string& name) {
    const Buffer& part = parts_.at(name);
    if (in_panels_) return pick(from_panels(graph, part, run_of(name), stack));
    if (!stack) return pick(graph.constant(part));
    const std::vector shape = {*stack, part.shape()[0] / *stack, part.shape()[1]};
    const auto owner = std::make_shared<Buffer>(part);
    const std::optional<Device> gpu = part.device();
    return pick(graph.constant(gpu ? Buffer::wrap(part.dtype(), shape, part.data(), *gpu, owner)
                                   : Buffer::wrap(part.dtype(), shape, part.data(), owner)));
  };
  if (format_ == None) return picked("values");
  QuantizedMatrix matrix{format_, {}, block_};
  for (const auto& [name, part] : parts_) matrix.parts[name] = picked(name);
  return dequantize(matrix);
}

Tensor Weight::matrix(Graph& graph, DType compute) const {
  return to(values(graph, std::identity()), compute);
}

Tensor Weight::rows(const Tensor& ids) const {
  const auto pick = [&](const Tensor& part) { return embedding(ids, part); };
  return to(values(ids.graph(), pick), DType::F32);
}

Tensor Weight::matrices(const Tensor& ids, int64_t count, DType compute) const {
  const auto pick = [&](const Tensor& part) { return index_select(part, 0, ids); };
  return to(values(ids.graph(), pick, count), compute);
}

double Weight::bytes() const {
  double total = 0;
  for (const auto& [name, part] : parts_) total += static_cast<double>(part.bytes());
  return total;
}

Quantization format_for(Quantization asked, Role role, int64_t layer, int64_t layers) {
  if (role == Role::Head && (asked == Q2_K || asked == Q3_K || asked == Q4_K_M)) return Q6_K;
  if (asked != Q4_K_M) return asked;
  if (role == Role::QueryKeyValue) return Q5_K;
  // The first and the last eighth of the layers, and every third one between.
  const int64_t eighth = layers / 8;
  const bool favoured = layer < eighth || layer >= 7 * layers / 8 || (layer - eighth) % 3 == 2;
  return favoured && (role == Role::Value || role == Role::Down) ? Q6_K : Q4_K;
}

/// A Weight before it has memory.
struct MatrixMaker::Outline {
  int64_t rows = 0;
  int64_t columns = 0;
  Quantization format = None;
  std::optional<int64_t> block;
  /// The part that stays in its file, if any, and the tensor that it is.
  std::optional<std::string> shared;
  StoredTensor file;

  /// The others.
  std::map<std::string, PartType> own_parts(DType dtype) const {
    std::map<std::string, PartType> parts = {{"values", {dtype, columns}}};
    if (format != None) parts = part_types(format, columns, block);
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
          fitting(wanted, shape.back())};
}

MatrixMaker::Outline MatrixMaker::outline(std::span<const StoredWeight> stacked,
                                          Quantization wanted) const {
  const auto block_of = [](const StoredWeight& stored) {
    return stored.scales ? stored.scales->tile_columns : std::nullopt;
  };
  const StoredWeight& first = stacked.front();
  Outline result{0, first.columns, first.format, block_of(first)};
  if (first.format == None) result.format = fitting(wanted, first.columns);
  for (const StoredWeight& stored : stacked) {
    result.rows += stored.rows;
    if (stored.format != first.format || stored.columns != first.columns ||
        block_of(stored) != result.block) {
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

Weight MatrixMaker::allocate(const Outline& outline) const {
  Weight weight;
  weight.format_ = outline.format;
  weight.block_ = outline.block;
  weight.in_panels_ = takes_panels(outline);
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
  Weight weight;
  weight.format_ = outline.format;
  weight.block_ = outline.block;
  weight.in_panels_ = takes_panels(outline);
  // The parts are made together, and each waits here until it is asked for.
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
  return make(outline(stacked, wanted),
              [kept = std::vector(stacked.begin(), stacked.end()), wanted](
                  MatrixMaker maker, Rows rows) { return maker.load_rows(kept, wanted, rows); });
}

Weight MatrixMaker::load_transposed(const StoredWeight& stored, Quantization wanted) {
  return make(outline({stored.columns, stored.rows}, wanted), [=](MatrixMaker maker, Rows rows) {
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

/// Panels suit a CPU's dot instructions, which take integer codes beside halves.
bool MatrixMaker::takes_panels(const Outline& outline) const {
  return for_cpu_ && size_of(dtype_) == 2 && outline.format != None && !is_fp8(outline.format) &&
         outline.rows % panel_rows == 0;
}

Weight MatrixMaker::arranged(Weight weight, Rows rows) const {
  for (const auto& [name, part] : weight.in_panels_ ? weight.parts_ : Buffers())
    arrange_in_panels(window(part, rows.first, rows.end - rows.first, device_), run_of(name));
  return weight;
}

void MatrixMaker::fill(const StoredWeight& stored, const Weight& weight, int64_t first_row,
                       Rows wanted) {
  const std::vector<float> scales = stored.scales_by_row();
  if (const auto part = verbatim_part(stored, weight.format_, dtype_)) {
    const auto copy = [&](const std::string& name, std::span<const std::byte> bytes) {
      const int64_t count = wanted.end - wanted.first;
      const size_t row_bytes = bytes.size() / stored.rows;
      bytes = bytes.subspan(wanted.first * row_bytes, count * row_bytes);
      const Buffer rows = window(weight.parts_.at(name), first_row + wanted.first, count, device_);
      if (rows.data() != bytes.data()) rows.write(bytes.data(), bytes.size());
    };
    copy(*part, stored.values.bytes);
    if (stored.scales) copy("scales", std::as_bytes(std::span(scales)));
    return;
  }

  using enum Job::Source;
  const Job::Source source = stored.block_scales ? Pairs : stored.format == None ? Floats : Blocks;
  const int64_t unit = weight.format_ == None ? 1 : width_multiple(weight.format_);
  const auto elements =
      static_cast<int64_t>(stored.values.bytes.size() / size_of(stored.values.dtype));
  const Job job{source, weight.format_, stored.values.dtype,
                elements / stored.rows / (stored.columns / unit)};
  // NVFP4's scale comes from all the rows.
  const bool at_once = source == Floats && weight.format_ == NVFP4;
  const int64_t step = at_once ? stored.rows : rows_at_once(stored.columns);
  if (at_once) wanted = {0, stored.rows};
  for (int64_t row = wanted.first; row < wanted.end; row += step) {
    const int64_t count = std::min(step, wanted.end - row);
    Buffers inputs = {{"values", stored_rows(stored.values, stored.rows, row, count)}};
    if (stored.block_scales) {
      inputs["block_scales"] = stored_rows(*stored.block_scales, stored.rows, row, count);
    }
    if (stored.scales) inputs["scale"] = Buffer::wrap(DType::F32, {count, 1}, &scales[row]);
    run(job, inputs, weight, first_row + row, count);
  }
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

Graph MatrixMaker::build(const Job& job) const {
  using enum Job::Source;
  constexpr int64_t typical = 2048;
  const int64_t unit = job.format == None ? 1 : width_multiple(job.format);
  Graph graph;
  const Dim rows = graph.symbol("rows", 1, INT32_MAX, typical);
  const Dim units = graph.symbol("units", 1, INT32_MAX / unit, typical / unit);
  const Dim columns = units * unit;

  Tensor values;
  if (job.source == Random) {
    // Symbols are read off the inputs' shapes. This input has the shape, and no elements.
    graph.input("sizes", {rows, columns, 0}, DType::U8);
    const Tensor seed = graph.input("seed", {}, DType::I64);
    values = (rand({rows, columns}, seed, zeros_like(seed)) - 0.5) * graph.input("range", {});
  } else {
    values = graph.input("values", {rows, units * job.unit_width}, job.dtype);
  }

  QuantizedMatrix made;
  if (job.source == Blocks) {
    made = from_ggml_blocks(values, job.format);
  } else if (job.source == Pairs && job.format == MXFP4) {
    made = from_mxfp4(values, graph.input("block_scales", {rows, columns / 32}, DType::U8));
  } else if (job.source == Pairs) {
    const Tensor block_scales = graph.input("block_scales", {rows, columns / 16}, DType::E4M3);
    made = from_nvfp4(values, block_scales, graph.input("scale", {rows, 1}));
  } else if (job.format != None) {
    made = quantize(values, job.format);
  } else {
    made.parts["values"] = to(values, dtype_);
  }
  for (const auto& [name, part] : made.parts) graph.output(name, part);
  return graph;
}

void MatrixMaker::run(const Job& job, const Buffers& inputs, const Weight& weight,
                      int64_t first_row, int64_t rows) {
  if (!programs_->contains(job)) programs_->emplace(job, compile(build(job), {.device = device_}));
  Buffers outputs;
  for (const auto& [name, part] : weight.parts_)
    outputs[name] = window(part, first_row, rows, device_);
  programs_->at(job).run(inputs, outputs);
}

}  // namespace snell::models
