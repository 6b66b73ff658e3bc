#include "rules.hpp"

#include <numbers>

#include "snell/ops.hpp"

namespace snell::autograd {
namespace {

using std::numbers::ln2, std::numbers::inv_sqrtpi, std::numbers::sqrt2;

/// The half type that a tensor's values were widened from, if they were.
std::optional<DType> widened_from(const Tensor& x) {
  const Origin origin = primitive_of(x);
  if (origin.op == "view") return widened_from(origin.operands[0]);
  const DType type = origin.op == "cast" ? origin.operands[0].dtype() : x.dtype();
  return is_float(type) && size_of(type) == 2 ? std::optional(type) : std::nullopt;
}

Tensor spread_back(const Use& u, const Tensor& reduced) {
  return expand(unsqueeze(reduced, u.origin.axis), u.x().shape());
}

/// The gradient of a product of halves is a half, as in PyTorch. So the products that it goes into
/// may run on matrix instructions too.
Tensor through_sum(const Use& u) {
  const Origin terms = primitive_of(u.x());
  const auto half = terms.op == "mul" ? widened_from(terms.operands[0]) : std::nullopt;
  const bool rounds = half && half == widened_from(terms.operands[1]) && half != widened_from(u.g);
  return spread_back(u, rounds ? to(widen(to(u.g, *half)), u.g.dtype()) : u.g);
}

/// Equal values share it.
Tensor through_maximum(const Use& u) {
  const Tensor wins = u.x() == spread_back(u, u.y);
  return where(wins, spread_back(u, u.g / sum(wins, u.origin.axis)), 0);
}

Tensor sums_from_the_end(const Tensor& x, int axis) {
  return flip(cumsum(flip(x, axis), axis), axis);
}

/// The gradient of a running product along the last axis, in n log n and with no division. Each
/// element gets the product of those before it, times the sum s[i] = g[i] + x[i + 1] · s[i + 1].
Tensor running_product_slopes(const Tensor& x, const Tensor& g) {
  constexpr int64_t longest = int64_t{1} << 40;
  const Dim length = x.size(-1);
  const auto later = [&](const Tensor& y, int64_t distance) {
    return narrow(pad(y, {0, distance}), -1, distance, length);
  };
  Tensor sums = g, factors = later(x, 1);
  for (int64_t distance = 1; distance < std::min(length.max(), longest); distance *= 2) {
    sums = sums + factors * later(sums, distance);
    factors = factors * later(factors, distance);
  }
  return cumprod(narrow(pad(x, {1, 0}, 1), -1, 0, length), -1) * sums;
}

/// Past a row's first zero nothing matters, and that zero cannot be divided by. Later zeros do
/// matter to higher derivatives, so those take the slower form.
Tensor through_running_product(const Use& u) {
  const int axis = u.origin.axis;
  const Tensor is_zero = u.x() == 0, is_first = is_zero & (cumsum(is_zero, axis) == 1);
  const Tensor without = cumprod(where(is_first, 1, u.x()), axis);
  const Tensor slopes = running_product_slopes(movedim(u.x(), axis, -1), movedim(u.g, axis, -1));
  return same_as(movedim(slopes, -1, axis),
                 where(is_first, sums_from_the_end(u.g * without, axis),
                       sums_from_the_end(u.g * u.y, axis) / where(is_zero, 1, u.x())));
}

Tensor places_along(const Tensor& x, int axis) {
  Shape shape(x.dim(), 1);
  shape[axis] = x.size(axis);
  return expand(reshape(arange(x.graph(), x.size(axis)), shape), x.shape());
}

Tensor through_gather(const Use& u) {
  const Tensor& index = u.operand(1);
  const int axis = u.origin.axis;
  // One element from each row needs no scatter, and so nothing has to be stored.
  if (index.size(axis) == 1 && index.shape() == sum(u.x(), axis, true).shape())
    return where(places_along(u.x(), axis) == to(index, DType::I64), u.g, 0);
  return scatter_add(zeros_like(u.x()), axis, index, u.g);
}

/// Of several writes to one place, only the last counts.
Tensor through_overwrite(const Use& u) {
  const Tensor& index = u.operand(1);
  const int axis = u.origin.axis;
  if (u.which == 0) return scatter(u.g, axis, index, 0);
  const Tensor turns = places_along(index, axis);
  const Tensor last = scatter(zeros(u.g.graph(), u.g.shape(), DType::I64), axis, index, turns);
  return where(gather(last, axis, index) == turns, gather(u.g, axis, index), 0);
}

/// For each place of a scatter, how many of the values that meet there pass the test. The test is
/// also given the result that each value goes into.
template <class Test>
Tensor count_at_places(const Use& u, const Test& passes) {
  const Tensor &index = u.operand(1), results = gather(u.y, u.origin.axis, index);
  return scatter_add(to(passes(u.operand(0), u.y), DType::I32), u.origin.axis, index,
                     to(passes(u.operand(2), results), DType::I32));
}

/// For each element of the scatter's operand, the element of `y` at its place.
Tensor at_own_place(const Use& u, const Tensor& y) {
  return u.which == 0 ? y : gather(y, u.origin.axis, u.operand(1));
}

/// Equal values share it.
Tensor through_scattered_maximum(const Use& u) {
  const Tensor winners = count_at_places(u, std::equal_to<>());
  return where(u.x() == at_own_place(u, u.y), at_own_place(u, u.g / clamp(winners, 1)), 0);
}

/// Each factor gets the product of the others. A zero cannot be divided by, so zeros are counted.
Tensor through_scattered_product(const Use& u) {
  const auto nonzero = [](const Tensor& x) { return where(x == 0, 1, x); };
  const Tensor zeros = count_at_places(u, [](const Tensor& x, const Tensor&) { return x == 0; });
  const Tensor product = scatter_reduce(nonzero(u.operand(0)), u.origin.axis, u.operand(1),
                                        nonzero(u.operand(2)), "prod");
  // One other zero is a factor too, so that the gradient of this gradient is right.
  const auto only_zeros = [](const Tensor& x) { return where(x == 0, x, 0); };
  const Tensor sum_of_zeros =
      scatter_add(only_zeros(u.operand(0)), u.origin.axis, u.operand(1), only_zeros(u.operand(2)));
  const Tensor other_zeros = at_own_place(u, zeros) - to(u.x() == 0, DType::I32);
  const Tensor rest = at_own_place(u, u.g * product) / nonzero(u.x());
  const Tensor other_zero = at_own_place(u, sum_of_zeros) - only_zeros(u.x());
  // With more, this gradient and its own are 0. The next would need each pair of those zeros, so
  // it is made NaN: this power is 0 and has a slope of 0, but no second derivative.
  const Tensor more_zeros = pow(where(other_zeros > 1, other_zero, 1), 1.5);
  return same_as(rest * where(other_zeros == 1, other_zero, more_zeros),
                 where(other_zeros == 0, rest, 0));
}

Tensor through_power(const Use& u) {
  const Tensor &base = u.operand(0), &exponent = u.operand(1);
  if (u.which == 0) return u.g * where(exponent == 0, 0, exponent * pow(base, exponent - 1));
  return u.g * where((base == 0) & (exponent >= 0), 0, u.y * log(base));
}

Tensor bell(const Tensor& x) { return exp(-(x * x)) * inv_sqrtpi; }

// clang-format off
#define RULE(expression) []([[maybe_unused]] const Use& u) -> Tensor { return expression; }
const std::map<std::string, Rule>& rules() {
  static const std::map<std::string, Rule> all = {
      // Scalar functions.
      {"log2",   RULE(u.g / (u.x() * ln2))},
      {"exp2",   RULE(u.g * u.y * ln2)},
      {"sin",    RULE(u.g * cos(u.x()))},
      {"cos",    RULE(-u.g * sin(u.x()))},
      {"tanh",   RULE(u.g * (1 - u.y * u.y))},
      {"sqrt",   RULE(u.g / (2 * u.y))},
      {"rsqrt",  RULE(u.g * (-0.5 * u.y * u.y * u.y))},
      {"recip",  RULE(-u.g * (u.y * u.y))},
      {"add",    RULE(u.g)},
      {"mul",    RULE(u.g * u.operand(1 - u.which))},
      {"div",    RULE(u.which == 0 ? u.g / u.operand(1) : -u.g * u.y / u.x())},
      {"mod",    RULE(u.which == 0 ? u.g : -u.g * round((u.operand(0) - u.y) / u.x()))},
      {"select", RULE(u.which == 1 ? where(u.operand(0), u.g, 0) : where(u.operand(0), 0, u.g))},
      {"cast",   RULE(to(widen(u.g), u.x().dtype()))},
      {"max",    RULE(where(u.x() < u.operand(1 - u.which), 0,
                            where(u.operand(0) == u.operand(1), u.g * 0.5, u.g)))},
      // The other primitives.
      {"view",        RULE(sum_to_source(u.y, u.g))},
      {"reduce add",  through_sum},
      {"reduce max",  through_maximum},
      {"scan add",    RULE(sums_from_the_end(u.g, u.origin.axis))},
      {"scan mul",    through_running_product},
      {"scan max",    RULE(scatter_add(zeros_like(u.g), u.origin.axis,
                                       cummax(u.x(), u.origin.axis).indices, u.g))},
      {"gather",      through_gather},
      {"scatter add", RULE(at_own_place(u, u.g))},
      {"scatter mul", through_scattered_product},
      {"scatter max", through_scattered_maximum},
      {"scatter set", through_overwrite},
      // Named ops. Their primitives would overflow, lose digits, or choose otherwise at a kink.
      {"same",      RULE(u.g)},
      {"relu",      RULE(where(u.y > 0, u.g, 0))},
      {"clamp_min", RULE(where(u.which == 0 ? u.x() >= u.operand(1) : u.x() > u.operand(0), u.g, 0))},
      {"clamp_max", RULE(where(u.which == 0 ? u.x() <= u.operand(1) : u.x() < u.operand(0), u.g, 0))},
      {"pow",       through_power},
      {"expm1",     RULE(u.g * exp(u.x()))},
      {"log1p",     RULE(u.g / (1 + u.x()))},
      {"logaddexp", RULE(u.g * sigmoid(where((u.operand(0) == u.operand(1)) & isinf(u.x()), 0,
                                             u.x() - u.operand(1 - u.which))))},
      {"hypot",     RULE(u.g * (u.x() / u.y))},
      {"atan2",     RULE(u.g * (u.which == 0 ? u.operand(1) : -u.operand(0)) /
                         (square(u.operand(0)) + square(u.operand(1))))},
      {"sinh",      RULE(u.g * cosh(u.x()))},
      {"cosh",      RULE(u.g * sinh(u.x()))},
      {"asinh",     RULE(u.g * rsqrt(u.x() * u.x() + 1))},
      {"acosh",     RULE(u.g * rsqrt((u.x() - 1) * (u.x() + 1)))},
      {"atanh",     RULE(u.g / ((1 - u.x()) * (1 + u.x())))},
      {"erf",       RULE(u.g * 2 * bell(u.x()))},
      {"erfc",      RULE(u.g * -2 * bell(u.x()))},
      {"erfinv",    RULE(u.g / (2 * bell(u.y)))},
      {"lgamma",    RULE(u.g * digamma(u.x()))},
      {"sigmoid",   RULE(u.g * (u.y * (1 - u.y)))},
      {"normal_cdf", RULE(u.g * (bell(u.x() / sqrt2) / sqrt2))},
      {"softmax",   RULE(u.y * (u.g - u.sum_of_g_times_y(u.origin.axis)))},
  };
  return all;
}
#undef RULE
// clang-format on

}  // namespace

const Rule* find_rule(const std::string& op) {
  const auto found = rules().find(op);
  return found == rules().end() ? nullptr : &found->second;
}

}  // namespace snell::autograd
