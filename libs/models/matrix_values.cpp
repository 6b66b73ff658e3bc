// Writes the values of a matrix: copies them, or casts, quantises or generates them on the device.
//
// Each conversion is a small program with symbols for its sizes, so that one compilation serves all
// the matrices of every model. It is run on some rows at a time, which bounds its memory.
#include "matrix_maker.hpp"
#include "snell/ops.hpp"

namespace snell::models {

using enum Quantization;

int64_t MatrixMaker::rows_at_once(int64_t columns) {
  constexpr int64_t weights = 1 << 24;
  constexpr int64_t multiple = 16;  // Keeps the first row of every run aligned for a GPU.
  return std::max<int64_t>(weights / columns / multiple, 1) * multiple;
}

int64_t MatrixMaker::Job::unit() const {
  constexpr int64_t nvfp4_in_ggml = 64;
  if (source == Source::Blocks && format == NVFP4) return nvfp4_in_ggml;
  return format == None ? 1 : width_multiple(format);
}

void MatrixMaker::fill(const StoredWeight& stored, const Weight& weight, int64_t first_row,
                       Rows wanted) {
  const auto copy = [&](const std::string& name, const void* all_rows, size_t bytes) {
    const int64_t count = wanted.end - wanted.first;
    const size_t row_bytes = bytes / stored.rows;
    const auto* from = static_cast<const std::byte*>(all_rows) + wanted.first * row_bytes;
    const Buffer rows = window(weight.parts_.at(name), first_row + wanted.first, count, device_);
    if (rows.data() != from) rows.write(from, count * row_bytes);
  };
  const Buffers by_block = stored.parts_by_block();
  if (!stored.block_scales) {
    for (const auto& [name, part] : by_block) copy(name, part.data(), part.bytes());
  }
  if (const auto part = verbatim_part(stored, weight.format_, dtype_))
    return copy(*part, stored.values.bytes.data(), stored.values.bytes.size());

  using enum Job::Source;
  if (stored.integers) {
    Weight codes = weight;
    for (const auto& [name, part] : by_block) codes.parts_.erase(name);
    const Job job{Integers, stored.format, DType::U8, width_multiple(stored.format)};
    const int64_t step = rows_at_once(stored.columns);
    for (int64_t row = wanted.first; row < wanted.end; row += step) {
      const int64_t count = std::min(step, wanted.end - row);
      run(job, {{"values", stored.integers->read(row, count, stored.columns, stored.order)}}, codes,
          first_row + row, count);
    }
    return;
  }

  const Job::Source source = stored.block_scales ? Pairs : stored.format == None ? Floats : Blocks;
  Job job{source, weight.format_, stored.values.dtype};
  const auto elements = static_cast<int64_t>(stored.values.bytes.size() / size_of(job.dtype));
  job.unit_width = elements / stored.rows / (stored.columns / job.unit());
  // NVFP4 has one scale for the whole matrix, so it must see all the rows in one run.
  const bool at_once = source == Floats && weight.format_ == NVFP4;
  const int64_t step = at_once ? stored.rows : rows_at_once(stored.columns);
  if (at_once) wanted = {0, stored.rows};
  for (int64_t row = wanted.first; row < wanted.end; row += step) {
    const int64_t count = std::min(step, wanted.end - row);
    Buffers inputs = {{"values", stored_rows(stored.values, stored.rows, row, count)}};
    if (stored.block_scales) {
      inputs["block_scales"] = stored_rows(*stored.block_scales, stored.rows, row, count);
    }
    if (stored.scales) {
      const auto* scales = static_cast<const float*>(by_block.at("scales").data());
      inputs["scale"] = Buffer::wrap(DType::F32, {count, 1}, scales + row);
    }
    run(job, inputs, weight, first_row + row, count);
  }
}

Graph MatrixMaker::build(const Job& job) const {
  using enum Job::Source;
  constexpr int64_t typical = 2048;
  const int64_t unit = job.unit();
  Graph graph;
  const Dim rows = graph.symbol("rows", 1, INT32_MAX, typical);
  const Dim units = graph.symbol("units", 1, INT32_MAX / unit, typical / unit);
  const Dim columns = units * unit;

  Tensor values;
  if (job.source == Random) {
    // A program takes its symbols from its inputs' shapes, so this empty input carries the sizes.
    graph.input("sizes", {rows, columns, 0}, DType::U8);
    const Tensor seed = graph.input("seed", {}, DType::I64);
    values = (rand({rows, columns}, seed, zeros_like(seed)) - 0.5) * graph.input("range", {});
  } else {
    values = graph.input("values", {rows, units * job.unit_width}, job.dtype);
  }

  QuantizedMatrix made;
  if (job.source == Blocks) {
    made = from_ggml_blocks(values, job.format);
  } else if (job.source == Integers) {
    made.parts = pack_codes(values, job.format);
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
