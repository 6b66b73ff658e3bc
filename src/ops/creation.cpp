// Tensors made from nothing, random numbers, and changes of type.
#include <numbers>

#include "ops/promotion.hpp"

namespace snell {
using namespace ops;
namespace {

/// SplitMix64's output function.
Tensor scramble(Tensor x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

/// Element i is output i of a SplitMix64 generator that starts from a hash of the two keys.
Tensor random_bits(Name op, const Shape& shape, const Tensor& seed, const Tensor& counter) {
  require_sizes(op, shape);
  const auto word = [&](Name role, const Tensor& x) {
    if (!is_integer(x.dtype()) || numel(x.shape()) != 1)
      fail("{}: the {} must be one integer, not {}", op, role, describe(x));
    return to(reshape(x, {}), DType::U64);
  };
  constexpr uint64_t step = 0x9e3779b97f4a7c15;
  const Tensor start = scramble(scramble(word("seed", seed) + step) + word("counter", counter));
  const Tensor position =
      iota(seed.graph(), shape, flatten(make_axes(shape), shape) + 1, DType::U64);
  return scramble(position * step + start);
}

/// The middle of one of 2^23 equal parts of (0, 1), which f32 holds exactly.
Tensor uniform(const Tensor& bits, int lowest_bit) {
  const Tensor part = to(bits >> lowest_bit, DType::I32) & 0x7fffff;
  return (to(part, DType::F32) + 0.5) * 0x1p-23;
}

}  // namespace

Tensor full(const Graph& graph, const Shape& shape, const TensorLike& value,
            std::optional<DType> type) {
  return filled("full", graph, shape, value, type.value_or(own_type(value)));
}

Tensor zeros(const Graph& graph, const Shape& shape, DType type) {
  return filled("zeros", graph, shape, 0, type);
}

Tensor ones(const Graph& graph, const Shape& shape, DType type) {
  return filled("ones", graph, shape, 1, type);
}

Tensor full_like(const Tensor& x, const TensorLike& value) {
  return filled("full_like", x.graph(), x.shape(), value, x.dtype());
}

Tensor zeros_like(const Tensor& x) { return literal_like(x, 0); }
Tensor ones_like(const Tensor& x) { return literal_like(x, 1); }

Tensor arange(const Graph& graph, const Dim& end, DType type) {
  return arange(graph, 0, end, 1, type);
}

Tensor arange(const Graph& graph, const Dim& start, const Dim& end, int64_t step, DType type) {
  const Dim span = step > 0 ? end - start : start - end;
  if (step == 0 || !at_most(0, span))
    fail("arange: cannot go from {} to {} in steps of {}", start.str(), end.str(), step);
  const Dim count = max(ceil_div(span, std::abs(step)), 0);
  return iota(graph, {count}, start + make_axis(0, count) * step, type);
}

Tensor rand(const Shape& shape, const Tensor& seed, const Tensor& counter) {
  return uniform(random_bits("rand", shape, seed, counter), 41);
}

Tensor randn(const Shape& shape, const Tensor& seed, const Tensor& counter) {
  const Tensor bits = random_bits("randn", shape, seed, counter);
  return sqrt(log(uniform(bits, 41)) * -2) * cos(uniform(bits, 0) * (2 * std::numbers::pi));
}

Tensor to(const Tensor& x, DType type) {
  if (x.dtype() == type) return x;
  return add_node(x.graph(), primitive::Map{Op::Cast}, type, x.shape(), {x});
}

Tensor bitcast(const Tensor& x, DType type) {
  if (x.dtype() == type) return x;
  if (size_of(x.dtype()) != size_of(type) || type == DType::Bool)
    fail("bitcast: cannot read {} as {}", describe(x), name_of(type));
  return add_node(x.graph(), primitive::Map{Op::Bitcast}, type, x.shape(), {x});
}

Tensor detach(const Tensor& x) {
  return add_node(x.graph(), primitive::Detach{}, x.dtype(), x.shape(), {x});
}

}  // namespace snell
