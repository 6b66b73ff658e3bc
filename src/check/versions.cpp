#include "check/versions.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace snell {
namespace {

/// A pseudo-random perturbation of magnitude 0.5 to 1.5, with either sign. Each version uses its
/// own byte of the hash.
double perturbation(Hash hash, int version) {
  const auto byte = static_cast<int8_t>(hash >> 8 * version);
  return byte / 128.0 + std::copysign(0.5, static_cast<double>(byte));
}

/// 1 or -1. Versions 2 and 3 go opposite ways, as do 4 and 5, and 6 and 7.
double side_of(Hash hash, int version) { return ((hash >> version / 2) ^ version) & 1 ? 1 : -1; }

Hash hash_of_value(const Versions& x) { return mix(0, x[0].bits); }

/// Moves versions 2 and up to the ends of the interval in which a correct kernel's value may lie.
Versions stretched(Versions x) {
  const double reach = spread_factor * spread_of(x);
  const Hash hash = hash_of_value(x);
  for (int v = 2; reach > 0 && v < version_count; v++)
    x[v] = Scalar::from_real(x[0].real() + side_of(hash, v) * reach);
  return x;
}

/// If rounding has halved a divisor in some version, it might also make it 0. Version 1 then tries
/// that.
Versions perhaps_zero(Versions x) {
  const auto is_halved = [&](Scalar each) { return each.real() / x[0].real() <= 0.5; };
  if (std::ranges::any_of(x, is_halved)) x[1] = Scalar::from_real(0);
  return x;
}

void split_close_comparison(Op op, const Versions& a, const Versions& b, Versions& result) {
  Versions gap;
  for (int v = 0; v < version_count; v++) gap[v] = Scalar::from_real(a[v].real() - b[v].real());
  const double reach = spread_factor * spread_of(gap);
  if (!(reach > 0 && std::abs(gap[0].real()) <= reach)) return;
  const Hash hash = hash_of(op, a[0].bits, b[0].bits);
  for (int v = 2; v < version_count; v++) result[v] = {side_of(hash, v) > 0};
}

}  // namespace

double spread_of(const Versions& x) {
  double spread = 0;
  for (const Scalar each : x) {
    if (!std::isfinite(each.real())) return NAN;
    spread = std::max(spread, std::abs(each.real() - x[0].real()));
  }
  return spread;
}

bool all_equal(const Versions& x) { return std::ranges::count(x, x[0]) == version_count; }

Versions all_versions(Scalar value) {
  Versions x;
  x.fill(value);
  return x;
}

Rounding rounding_of(DType type) {
  switch (type) {
    case DType::E4M3:
      return {0x1p-4, 0x1p-9, 448};
    case DType::E5M2:
      return {0x1p-3, 0x1p-16, 57344};
    case DType::F16:
      return {0x1p-11, 0x1p-24, 65504};
    case DType::BF16:
      return {0x1p-8, 0x1p-133, 0x1.fep127};
    case DType::F32:
      return {0x1p-24, 0x1p-149, FLT_MAX};
    default:
      // In f64 the reference itself is rounded, so two correct results may differ by more than one
      // rounding.
      return {0x1p-51, 0x1p-1074, DBL_MAX};
  }
}

bool Rounding::is_exact(double x) const {
  const double size = std::abs(x);
  const auto lost_bits = static_cast<int64_t>(unit * 0x1p53) - 1;
  if (size == 0 || !std::isfinite(size)) return true;
  // Whether an f64 result was rounded cannot be seen from an f64.
  return unit >= 0x1p-24 && (Scalar::from_real(x).bits & lost_bits) == 0 && size <= largest &&
         2 * unit * size >= smallest;
}

void Rounding::disturb(Versions& x, bool may_be_exact) const {
  const Hash hash = hash_of_value(x);
  for (int v = 1; v < version_count; v++) {
    const double old = x[v].real();
    double size = std::abs(old);
    if (size == 0 || !std::isfinite(size) || (may_be_exact && is_exact(old))) continue;
    size = v == 1 && size < smallest ? 0 : size + perturbation(hash, v) * (unit * size + smallest);
    x[v] = Scalar::from_real(std::copysign(size > largest ? INFINITY : std::max(size, 0.0), old));
  }
}

Versions apply_to_versions(Op op, DType result, DType operand, const Versions* x, size_t count) {
  std::array<Versions, 3> operands;
  std::copy_n(x, count, operands.begin());
  const bool compares = op == Op::LessThan || op == Op::Equal;
  const bool widens = op == Op::Cast && is_float(result) && size_of(result) > size_of(operand);
  if (is_float(operand)) {
    if (op == Op::Div || op == Op::Recip || op == Op::Rsqrt || op == Op::Log2)
      operands[count - 1] = perhaps_zero(x[count - 1]);
    // The accuracy of a sine or a cosine is limited by the range reduction of its argument.
    if (op == Op::Sin || op == Op::Cos) rounding_of(operand).disturb(operands[0], false);
    if (!info(op).continuous && !compares && !widens) operands[0] = stretched(x[0]);
  }
  Versions y;
  for (int v = 0; v < version_count; v++) {
    const Scalar values[] = {operands[0][v], operands[count > 1][v], operands[count - 1][v]};
    y[v] = apply(op, result, operand, std::span(values, count));
  }
  if (compares && is_float(operand)) split_close_comparison(op, x[0], x[1], y);
  // A cast of a float that the integer type cannot hold may give any value.
  if (op == Op::Cast && is_float(operand) && is_integer(result) &&
      to_double(result, y[0]) != std::trunc(x[0][0].real())) {
    y[2] = identity(Op::Max, result);
    y[3] = fit(result, {~y[2].bits});
  }
  return y;
}

void UnorderedSum::count_term(double term, double times) {
  size_ += times * std::abs(term);
  count_ += term == 0 ? 0 : times;
  order_ = 31 * order_ + Scalar::from_real(term).bits;
}

void UnorderedSum::add(const Versions& term, double times) {
  for (int v = 0; v < version_count; v++) recent_[v] += times * term[v].real();
  count_term(term[0].real(), times);
}

void UnorderedSum::add(double exact_term, double times) {
  recent_exact_ += times * exact_term;
  count_term(exact_term, times);
}

void UnorderedSum::end_block() {
  for (int v = 0; v < version_count; v++) earlier_[v] += recent_[v] + recent_exact_;
  recent_ = {};
  recent_exact_ = 0;
}

Versions UnorderedSum::finish(const Rounding& rounding, double error, double bias) const {
  Versions sum = all_versions(Scalar::from_real(earlier_[0]));
  const Hash hash = hash_of(order_, sum[0].bits);
  const double reach = std::isfinite(size_) ? error * size_ + bias * std::abs(earlier_[0]) : 0;
  // Terms of one sign never add up to the other sign.
  const double least = std::abs(earlier_[0]) > 0.99 * size_ ? -0.99 * size_ : -INFINITY;
  for (int v = 1; v < version_count; v++) {
    const double move = std::max(perturbation(hash, v) * reach, least);
    sum[v] = Scalar::from_real(earlier_[v] + (earlier_[0] < 0 ? -move : move));
  }
  // In some order of the terms, a partial sum would overflow.
  if (size_ > rounding.largest && std::isfinite(size_))
    sum[2] = Scalar::from_real(std::copysign(INFINITY, earlier_[0]));
  return sum;
}

}  // namespace snell
