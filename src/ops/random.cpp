// Random numbers. An element is a hash of its position and two keys, so a draw needs no state.
#include <numbers>

#include "ops/primitives.hpp"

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
    return as_type(reshape(x, {}), DType::U64);
  };
  constexpr uint64_t step = 0x9e3779b97f4a7c15;
  const Tensor start = scramble(scramble(word("seed", seed) + step) + word("counter", counter));
  const Tensor position =
      iota(seed.graph(), shape, flatten(make_axes(shape), shape) + 1, DType::U64);
  return scramble(position * step + start);
}

/// The middle of one of 2^23 equal parts of (0, 1), which f32 holds exactly.
Tensor uniform(const Tensor& bits, int lowest_bit) {
  const Tensor part = as_type(bits >> lowest_bit, DType::I32) & 0x7fffff;
  return (as_type(part, DType::F32) + 0.5) * 0x1p-23;
}

}  // namespace

Tensor rand(const Shape& shape, const Tensor& seed, const Tensor& counter) {
  return uniform(random_bits("rand", shape, seed, counter), 41);
}

Tensor randn(const Shape& shape, const Tensor& seed, const Tensor& counter) {
  const Tensor bits = random_bits("randn", shape, seed, counter);
  return sqrt(log(uniform(bits, 41)) * -2) * cos(uniform(bits, 0) * (2 * std::numbers::pi));
}

Tensor randint(int64_t low, int64_t high, const Shape& shape, const Tensor& seed,
               const Tensor& counter) {
  if (low >= high) fail("randint: no number is at least {} and less than {}", low, high);
  const uint64_t count = static_cast<uint64_t>(high) - static_cast<uint64_t>(low);
  return as_type(random_bits("randint", shape, seed, counter) % count, DType::I64) + low;
}

Tensor randperm(const Dim& count, const Tensor& seed, const Tensor& counter) {
  return argsort(random_bits("randperm", {count}, seed, counter));
}

Tensor bernoulli(const Tensor& probabilities, const Tensor& seed, const Tensor& counter) {
  require_float("bernoulli", probabilities);
  const Tensor drawn = uniform(random_bits("bernoulli", probabilities.shape(), seed, counter), 41);
  return as_type(drawn < probabilities, probabilities.dtype());
}

Tensor dropout(const Tensor& x, double p, const Tensor& seed, const Tensor& counter) {
  require_float("dropout", x);
  if (!(p >= 0 && p <= 1)) fail("dropout: {} is not a probability", p);
  const Tensor kept = uniform(random_bits("dropout", x.shape(), seed, counter), 41) > p;
  return x * kept * (p < 1 ? 1 / (1 - p) : 0);
}

}  // namespace snell
