// Casting, quantising and making up weight matrices, on the device that will hold them.
//
// Each of these is a small program with symbols for its sizes, so that one compilation serves all
// the matrices of every model.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "snell/program.hpp"
#include "snell/quantize.hpp"

namespace snell::models {

struct Weight {
  Buffer values;
  std::optional<Buffer> scales;  ///< If it is quantised.
};

/// How weights are held.
struct WeightFormat {
  DType dtype = DType::F32;
  Quantization quantization = Quantization::None;

  /// Only matrices whose rows are whole blocks are quantised.
  bool quantizes(const std::vector<int64_t>& shape) const {
    return quantization == Quantization::Q8_0 && shape.size() == 2 && shape[1] % q8_0_block == 0;
  }
  /// Whether a tensor is in this format already.
  bool keeps(DType stored, const std::vector<int64_t>& shape) const {
    return stored == dtype && !quantizes(shape);
  }
  double bytes(const std::vector<int64_t>& shape) const;
};

class MatrixMaker {
 public:
  MatrixMaker(WeightFormat format, Device device) : format_(format), device_(std::move(device)) {}

  /// Shares `matrix` if it has the format and is on the device.
  Weight convert(const Buffer& matrix);
  /// Uniform values, scaled so that a product keeps the size of its input. Each call gives others.
  Weight random(const std::vector<int64_t>& shape);

 private:
  /// The type that a program reads, or none if it makes values up; and whether it quantises.
  using Job = std::pair<std::optional<DType>, bool>;

  Graph build(const Job& job) const;
  Weight make(std::optional<DType> source, const std::vector<int64_t>& shape,
              const Buffers& inputs);

  WeightFormat format_;
  Device device_;
  std::map<Job, Program> programs_;
  int64_t next_seed_ = 0;
};

}  // namespace snell::models
