#include "matrix_maker.hpp"

#include <cmath>

#include "snell/ops.hpp"

namespace snell::models {

double WeightFormat::bytes(const std::vector<int64_t>& shape) const {
  double count = 1;
  for (const int64_t size : shape) count *= static_cast<double>(size);
  if (quantizes(shape)) return count + count / q8_0_block * size_of(DType::F16);
  return count * size_of(dtype);
}

Weight MatrixMaker::convert(const Buffer& matrix) {
  if (format_.keeps(matrix.dtype(), matrix.shape())) return {matrix.to(device_)};
  return make(matrix.dtype(), matrix.shape(), {{"matrix", matrix}});
}

Weight MatrixMaker::random(const std::vector<int64_t>& shape) {
  const auto range = static_cast<float>(std::sqrt(12.0 / shape[1]));
  return make(std::nullopt, shape,
              {{"seed", Buffer(std::vector{next_seed_++}, {})},
               {"range", Buffer(std::vector{range}, {})},
               {"sizes", Buffer(DType::U8, {shape[0], shape[1], 0})}});
}

Graph MatrixMaker::build(const Job& job) const {
  const auto [source, quantizes] = job;
  constexpr int64_t typical = 2048;
  const int64_t block = quantizes ? q8_0_block : 1;
  Graph graph;
  const Dim rows = graph.symbol("rows", 1, INT32_MAX, typical);
  const Dim columns = graph.symbol("blocks", 1, INT32_MAX / block, typical / block) * block;

  Tensor matrix;
  if (source) {
    matrix = graph.input("matrix", {rows, columns}, *source);
  } else {
    // Symbols are read off the inputs' shapes. This input has the shape, and no elements.
    graph.input("sizes", {rows, columns, 0}, DType::U8);
    const Tensor seed = graph.input("seed", {}, DType::I64);
    matrix = (rand({rows, columns}, seed, zeros_like(seed)) - 0.5) * graph.input("range", {});
  }
  if (quantizes) {
    const QuantizedMatrix quantized = quantize_q8_0(matrix);
    graph.output("values", quantized.values);
    graph.output("scales", quantized.scales);
  } else {
    graph.output("values", to(matrix, format_.dtype));
  }
  return graph;
}

Weight MatrixMaker::make(std::optional<DType> source, const std::vector<int64_t>& shape,
                         const Buffers& inputs) {
  const bool quantizes = format_.quantizes(shape);
  const Job job{source, quantizes};
  if (!programs_.contains(job)) programs_.emplace(job, compile(build(job), {.device = device_}));

  Weight weight{Buffer(quantizes ? DType::I8 : format_.dtype, shape, device_)};
  Buffers outputs{{"values", weight.values}};
  if (quantizes) {
    weight.scales = Buffer(DType::F16, {shape[0], shape[1] / q8_0_block}, device_);
    outputs["scales"] = *weight.scales;
  }
  programs_.at(job).run(inputs, outputs);
  return weight;
}

}  // namespace snell::models
