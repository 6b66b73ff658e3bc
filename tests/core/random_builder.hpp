// A random graph under construction: the values so far, and what is known about each.
#pragma once

#include "dice.hpp"
#include "random_graph.hpp"
#include "snell/ops.hpp"

struct RandomValue {
  snell::Tensor tensor;
  /// No element is larger.
  double bound = 0;
  /// If not 0, every fair evaluation gives the same elements, and they are multiples of this.
  double grid = 0;

  bool exact() const { return grid > 0; }
  snell::DType type() const { return tensor.dtype(); }
  /// The same elements, moved about.
  RandomValue moved(const snell::Tensor& result) const { return {result, bound, grid}; }
};

/// The result of arithmetic, which stays exact only if its type holds every value that may arise.
RandomValue computed(const snell::Tensor& tensor, double bound, double grid);
/// Scales a float down to at most 4 in size, so that nothing made from it overflows f16.
RandomValue tamed(const RandomValue& x);
/// `x` is exact, unless both types are floats.
RandomValue converted(const RandomValue& x, snell::DType type);

class RandomBuilder {
 public:
  /// The most elements in a value, and the most terms in a contraction.
  static constexpr int64_t max_elements = 6000;
  static constexpr int64_t max_terms = 80000;

  RandomBuilder(uint64_t seed, std::optional<snell::Device> device);
  RandomGraph build();

  snell::Graph& graph() { return result_.graph; }
  /// The greatest value that a draw gives to `size`.
  int64_t largest(const snell::Dim& size) const;

  /// A constant or a symbolic size, which a draw keeps within `limit`.
  snell::Dim size(int64_t limit);
  snell::DType any_type();
  snell::DType float_type();

  /// A new input or constant.
  RandomValue fresh(const snell::Shape& shape, snell::DType type);
  /// A value of this shape and type: an earlier one if there is one, or a new one.
  RandomValue other(const snell::Shape& shape, snell::DType type);
  /// The same for some shape that broadcasts to `shape`.
  RandomValue partner(snell::Shape shape, snell::DType type);
  /// Integers below `limit`, which is at least 1.
  snell::Tensor indices(const snell::Shape& shape, const snell::Dim& limit);
  /// `shape` is constant.
  RandomValue state(const snell::Shape& shape, snell::DType type);
  /// Offers a value to later ops. It becomes an output if none takes it.
  void keep(const RandomValue& value);

  Dice dice;

 private:
  snell::Tensor input(const RandomData& data);
  RandomValue take(size_t index);
  void bind_symbols();

  std::optional<snell::Device> device_;
  RandomGraph result_;
  std::vector<snell::Dim> symbols_;
  std::vector<RandomValue> values_;
  std::vector<bool> taken_;
};

/// Applies some op to `x`. Gives nothing if the op that it chose does not suit `x`.
std::optional<RandomValue> random_op(RandomBuilder& builder, const RandomValue& x);
