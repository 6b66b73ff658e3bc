// Elementwise arithmetic.
#include <cmath>

#include "ops/promotion.hpp"

namespace snell {
using namespace ops;
namespace {

Operands prepare_numbers(Name op, const TensorLike& a, const TensorLike& b) {
  const Operands x = prepare(op, a, b);
  if (x.result == DType::Bool) fail("{}: needs numbers, not {}", op, describe(x.a));
  return x;
}

/// Whether an integer node's form shows that no element is zero. That covers numbers, sizes,
/// `clamp(x, 1)` and `where(x == 0, 1, x)`.
bool is_never_zero(const GraphData& graph, int id) {
  using namespace primitive;
  const Node& node = graph.nodes[id];
  const auto operand = [&](int i) -> const Node& { return graph.nodes[node.operands[i]]; };
  const auto is = [](const Node& x, Op op) { return x.as<Map>() && x.as<Map>()->op == op; };
  const auto is_positive = [](const Node& x) {
    return x.as<Literal>() && x.as<Literal>()->value.bits > 0;
  };
  if (const auto* literal = node.as<Literal>()) return literal->value.bits != 0;
  if (const auto* iota = node.as<Iota>()) return iota->value.min() > 0 && size_of(node.type) >= 4;
  const bool rearranges = node.as<View>() && node.as<View>()->guards.empty();
  const bool widens = is(node, Op::Cast) && !is_float(operand(0).type) &&
                      size_of(node.type) >= size_of(operand(0).type);
  if (rearranges || widens) return is_never_zero(graph, node.operands[0]);
  if (is(node, Op::Max)) return is_positive(operand(0)) || is_positive(operand(1));
  if (!is(node, Op::Select) || !is(operand(0), Op::Equal)) return false;
  const auto* compared = graph.nodes[operand(0).operands[1]].as<Literal>();
  return compared && compared->value.bits == 0 && operand(0).operands[0] == node.operands[2] &&
         is_never_zero(graph, node.operands[1]);
}

/// Prepares the operands of a division. For integers, adds a run-time check that the divisor is not
/// zero, unless that is known.
Operands prepare_division(Name op, const TensorLike& a, const TensorLike& b) {
  const Operands x = prepare_numbers(op, a, b);
  Graph graph = x.b.graph();
  if (is_float(x.result) || is_never_zero(GraphAccess::data(graph), GraphAccess::node(graph, x.b)))
    return x;
  // The divisor is tested before it is broadcast. If the result is empty, nothing is divided.
  const auto* given = std::get_if<Tensor>(&b.value);
  Tensor fine = (given ? as_type(*given, x.result) : x.b) != 0;
  if (const Dim count = numel(x.b.shape()); count.min() < 1)
    fine = fine | (iota(graph, {}, count, DType::I64) == 0);
  graph.require(fine, fmt::format("{}: integer division by zero", op));
  return x;
}

Tensor negative(const Tensor& x) { return map(Op::Mul, {literal_like(x, -1), x}); }

/// True where truncating division, whose remainder is `rest`, gave a quotient above the floor.
Tensor rounded_up(const Tensor& rest, const Tensor& divisor) {
  return (rest != 0) & ((rest < 0) ^ (divisor < 0));
}

/// Whether a number is above (`side` is 1) or below (-1) every integer of `type`. It would wrap.
bool lies_beyond(const TensorLike& bound, DType type, int side) {
  const auto* number = std::get_if<int64_t>(&bound.value);
  if (!number || !is_integer(type) || size_of(type) == 8) return false;
  const int64_t end = int64_t{1} << (8 * size_of(type) - (is_signed(type) ? 1 : 0));
  return side > 0 ? *number >= end : *number < (is_signed(type) ? -end : 0);
}

Tensor floored_quotient(const Operands& x) {
  const Tensor quotient = map(Op::Div, {x.a, x.b});
  if (!is_signed(x.result)) return quotient;
  const Tensor rest = map(Op::Mod, {x.a, x.b});
  const Tensor excess = as_type(rounded_up(rest, x.b), rest.dtype());
  if (!is_float(x.result)) return quotient - excess;
  // floor(a / b) would be wrong where the division rounds up to a whole number.
  const Tensor whole = round((x.a - rest) / x.b) - excess;
  return as_type(where(x.b == 0, quotient, where(whole == 0, copysign(0, quotient), whole)),
                 x.result);
}

Tensor power_by_squaring(const Tensor& base, int64_t exponent) {
  if (exponent == 0) return ones_like(base);
  if (exponent == 1) return base;
  const Tensor root = power_by_squaring(base, exponent / 2);
  return exponent % 2 == 0 ? root * root : root * root * base;
}

/// For the lowest `bits` of an integer exponent.
Tensor power_by_bits(const Tensor& base, const Tensor& exponent, int bits) {
  Tensor result = ones_like(base);
  Tensor squared = base;
  for (int bit = 0; bit < bits; bit++) {
    result = where(as_type((exponent >> bit) & 1, DType::Bool), result * squared, result);
    squared = squared * squared;
  }
  return result;
}

Tensor integer_power(const Tensor& base, const Tensor& exponent) {
  const Tensor result = power_by_bits(base, exponent, 8 * static_cast<int>(size_of(base.dtype())));
  // Only the powers of 1 and -1 have whole reciprocals, and those are the powers themselves.
  return where((exponent < 0) & (abs(base) != 1), 0, result);
}

/// With the special cases of C's pow.
Tensor real_power(const Tensor& base, const Tensor& exponent) {
  const Tensor size = abs(base);
  // A small whole part of the exponent is multiplied out, so that 5 ^ 2 is exactly 25.
  const Tensor whole = where(abs(exponent) < 64, trunc(exponent), 0);
  const Tensor product = power_by_bits(size, as_type(abs(whole), DType::I32), 6);
  const Tensor rest = where(whole == exponent, 1, exp2((exponent - whole) * log2(size)));
  const Tensor magnitude = where(whole < 0, rest / product, rest * product);
  const Tensor odd = abs(fmod(exponent, 2)) == 1;
  const Tensor has_sign = signbit(base);
  const Tensor undefined = (base < 0) & (size < infinity) & (floor(exponent) != exponent);
  const Tensor one = (exponent == 0) | (base == 1) | ((size == 1) & (abs(exponent) == infinity));
  return where(one, 1, where(undefined, NAN, where(has_sign & odd, -magnitude, magnitude)));
}

std::optional<double> as_number(const TensorLike& x) {
  if (const auto* real = std::get_if<double>(&x.value)) return *real;
  if (const auto* integer = std::get_if<int64_t>(&x.value)) return static_cast<double>(*integer);
  return std::nullopt;
}

Tensor power(const Tensor& base, const Tensor& exponent, std::optional<double> known) {
  const bool real = is_float(base.dtype());
  if (!real && known && *known < 0)
    fail("pow: cannot raise {} to the power {}", describe(base), *known);
  if (known && *known == std::trunc(*known) && std::abs(*known) <= 64) {
    const Tensor product = power_by_squaring(base, static_cast<int64_t>(std::abs(*known)));
    return *known < 0 ? reciprocal(product) : product;
  }
  if (known == 0.5) return sqrt(base);
  if (known == -0.5) return rsqrt(base);
  return real ? named("pow", {base, exponent}, real_power(base, exponent))
              : integer_power(base, exponent);
}

Tensor greater_of(const Tensor& a, const Tensor& b) { return map(Op::Max, {a, b}); }

Tensor lesser_of(const Tensor& a, const Tensor& b) {
  return is_float(a.dtype()) ? -greater_of(-a, -b) : where(a < b, a, b);
}

/// The bits of a float, as a signed integer.
Tensor bits_of(const Tensor& x) {
  return bitcast(widen(x), x.dtype() == DType::F64 ? DType::I64 : DType::I32);
}

Tensor passing_over_nan(const Tensor& a, const Tensor& b, const Tensor& otherwise) {
  return is_float(a.dtype()) ? where(isnan(a), b, where(isnan(b), a, otherwise)) : otherwise;
}

}  // namespace

Tensor operator+(const TensorLike& a, const TensorLike& b) {
  const Operands x = prepare("add", a, b);
  return as_type(map(x.result == DType::Bool ? Op::Or : Op::Add, {x.a, x.b}), x.result);
}

Tensor operator-(const TensorLike& a, const TensorLike& b) {
  const Operands x = prepare_numbers("sub", a, b);
  return as_type(map(Op::Add, {x.a, negative(x.b)}), x.result);
}

Tensor operator*(const TensorLike& a, const TensorLike& b) {
  const Operands x = prepare("mul", a, b);
  return as_type(map(x.result == DType::Bool ? Op::And : Op::Mul, {x.a, x.b}), x.result);
}

Tensor operator/(const TensorLike& a, const TensorLike& b) {
  const Operands x = prepare("div", a, b, true);
  return as_type(map(Op::Div, {x.a, x.b}), x.result);
}

Tensor operator%(const TensorLike& a, const TensorLike& b) { return remainder(a, b); }
Tensor operator-(const Tensor& x) { return neg(x); }

Tensor neg(const Tensor& x) {
  if (x.dtype() == DType::Bool) fail("neg: needs numbers, not {}", describe(x));
  return negative(x);
}

Tensor abs(const Tensor& x) {
  if (!is_signed(x.dtype())) return x;
  const Tensor size = greater_of(x, -x);
  // The greater of 0 and -0 may be either.
  return is_float(x.dtype()) ? where(x == 0, 0, size) : size;
}

Tensor sign(const Tensor& x) {
  return x.dtype() == DType::Bool ? x : as_type(x > 0, x.dtype()) - as_type(x < 0, x.dtype());
}

Tensor signbit(const Tensor& x) { return (is_float(x.dtype()) ? bits_of(x) : x) < 0; }

Tensor copysign(const TensorLike& size, const TensorLike& sign) {
  const Operands x = prepare("copysign", size, sign, true);
  const Tensor bits = bits_of(x.a);
  const int64_t sign_bit = identity(Op::Max, bits.dtype()).bits;
  const Tensor result = bitcast((bits & ~sign_bit) | (bits_of(x.b) & sign_bit), x.a.dtype());
  return as_type(same_as(abs(x.a) * where(bits_of(x.b) < 0, -1, ones_like(x.a)), result), x.result);
}

Tensor square(const Tensor& x) { return pow(x, 2); }

Tensor floor_divide(const TensorLike& a, const TensorLike& b) {
  return floored_quotient(prepare_division("floor_divide", a, b));
}

Tensor ops::rounded_div(const TensorLike& a, const TensorLike& b, bool down) {
  const Operands x = prepare_division("div", a, b);
  if (down) return floored_quotient(x);
  return is_float(x.result) ? trunc(a / b) : map(Op::Div, {x.a, x.b});
}

Tensor remainder(const TensorLike& a, const TensorLike& b) {
  const Operands x = prepare_division("remainder", a, b);
  const Tensor rest = map(Op::Mod, {x.a, x.b});
  if (!is_signed(x.result)) return rest;
  return as_type(where(rounded_up(rest, x.b), rest + x.b, rest), x.result);
}

Tensor fmod(const TensorLike& a, const TensorLike& b) {
  const Operands x = prepare_division("fmod", a, b);
  return as_type(map(Op::Mod, {x.a, x.b}), x.result);
}

Tensor pow(const TensorLike& base, const TensorLike& exponent) {
  const Operands x = prepare_numbers("pow", base, exponent);
  const auto* size = std::get_if<Dim>(&exponent.value);
  if (size && size->min() < 0 && !is_float(x.result)) {
    x.a.graph().require(iota(x.a.graph(), {}, *size, DType::I64) >= 0,
                        "pow: cannot raise integers to a negative power");
  }
  return as_type(power(x.a, x.b, as_number(exponent)), x.result);
}

Tensor maximum(const TensorLike& a, const TensorLike& b) {
  const Common common("maximum", {a, b});
  return greater_of(common(a), common(b));
}

Tensor minimum(const TensorLike& a, const TensorLike& b) {
  const Common common("minimum", {a, b});
  return lesser_of(common(a), common(b));
}

Tensor fmax(const TensorLike& a, const TensorLike& b) {
  const Common common("fmax", {a, b});
  return same_as(where((common(a) >= b) | isnan(common(b)), a, b),
                 passing_over_nan(common(a), common(b), maximum(a, b)));
}

Tensor fmin(const TensorLike& a, const TensorLike& b) {
  const Common common("fmin", {a, b});
  return same_as(where((common(a) <= b) | isnan(common(b)), a, b),
                 passing_over_nan(common(a), common(b), minimum(a, b)));
}

Tensor clamp(const Tensor& x, const std::optional<TensorLike>& min,
             const std::optional<TensorLike>& max) {
  if (!min && !max) fail("clamp: needs a least or a greatest value for {}", describe(x));
  const Common common("clamp", {x, min.value_or(x), max.value_or(x)});
  Tensor result = common(x);
  if (min && !lies_beyond(*min, common.type, -1))
    result = named("clamp_min", {result, common(*min)}, greater_of(result, common(*min)));
  if (max && !lies_beyond(*max, common.type, 1))
    result = named("clamp_max", {result, common(*max)}, lesser_of(result, common(*max)));
  return result;
}

Tensor floor(const Tensor& x) { return is_float(x.dtype()) ? map(Op::Floor, {x}) : x; }
Tensor ceil(const Tensor& x) { return is_float(x.dtype()) ? -floor(-x) : x; }
Tensor round(const Tensor& x) { return is_float(x.dtype()) ? map(Op::Round, {x}) : x; }

Tensor trunc(const Tensor& x) { return is_float(x.dtype()) ? where(x < 0, ceil(x), floor(x)) : x; }

Tensor frac(const Tensor& x) {
  require_float("frac", x);
  return x - trunc(x);
}

Tensor lerp(const Tensor& start, const Tensor& end, const TensorLike& weight) {
  require_float("lerp", start);
  const Common common("lerp", {start, end, weight});
  const DType type = working_type(common.type);
  const Tensor a = common.as(start, type), b = common.as(end, type), w = common.as(weight, type);
  // Going from the nearer end makes both ends exact.
  return as_type(where(abs(w) < 0.5, a + w * (b - a), b - (b - a) * (1 - w)), common.type);
}

Tensor nan_to_num(const Tensor& x, double nan, std::optional<double> posinf,
                  std::optional<double> neginf) {
  if (!is_float(x.dtype())) return x;
  const double greatest = x.dtype() == DType::E4M3   ? 448
                          : x.dtype() == DType::E5M2 ? 57344
                          : x.dtype() == DType::F16  ? 0x1.ffcp15
                          : x.dtype() == DType::BF16 ? 0x1.fep127
                          : x.dtype() == DType::F32  ? std::numeric_limits<float>::max()
                                                     : std::numeric_limits<double>::max();
  const Tensor bounded = where(x == infinity, posinf.value_or(greatest),
                               where(x == -infinity, neginf.value_or(-greatest), x));
  return where(isnan(x), nan, bounded);
}

}  // namespace snell
