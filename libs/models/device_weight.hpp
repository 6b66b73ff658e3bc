// A weight matrix on its device, perhaps quantised, and how a graph reads it. MatrixMaker makes it.
#pragma once

#include <functional>

#include "snell/quantize.hpp"

namespace snell::models {

class Weight {
 public:
  /// [rows, columns], dequantised in the graph. A half type for `compute` permits matrix
  /// instructions, but does not oblige a kernel to round the values to that type.
  Tensor matrix(Graph& graph, DType compute) const;
  /// f32 [ids..., columns]. It reads only those rows.
  Tensor rows(const Tensor& ids) const;

  /// The two sides of a product with the transposed matrix. A matrix may be held with its columns
  /// in another order. Then `input` is put in that order too, which is far less work than putting
  /// the matrix back, as matrix() does.
  struct Factors {
    Tensor input, matrix;
  };
  Factors factors(const Tensor& x, DType compute) const;
  /// The same for `x` [ids, n, columns] and the matrices [ids, rows / count, columns]: treats the
  /// rows as `count` stacked matrices, and reads only those that `ids` names.
  Factors factors(const Tensor& x, const Tensor& ids, int64_t count, DType compute) const;

  double bytes() const;
  Quantization format() const { return format_; }

 private:
  friend class MatrixMaker;
  /// Applies `pick` to each part (codes, scales and so on), and dequantises the result. `stack` is
  /// the number of stacked matrices. Each part then gets a leading axis of that size, so that the
  /// rows of each matrix can be split among ranks.
  Tensor values(Graph graph, const std::function<Tensor(const Tensor&)>& pick,
                std::optional<int64_t> stack = {}) const;

  Quantization format_ = Quantization::None;
  std::optional<int64_t> block_;
  Buffers parts_;
  /// i32 [matrices, columns]: which column each of those held is. None if each is in its place.
  std::optional<Buffer> orders_;
  bool in_panels_ = false;
};

}  // namespace snell::models
