// The rules that move a factor out of a sum. People divide before they sum in order to stay within
// the range of floats, so a factor moves only if the sizes of the others prove that safe.
#include <algorithm>
#include <cmath>

#include "algebra/rewrites.hpp"

namespace snell {
namespace {

/// Bounds on log2|x|, for the values of x that are finite and not 0.
struct Magnitudes {
  double least = -INFINITY, most = INFINITY;

  bool within(double bits) const { return least >= -bits && most <= bits; }
  Magnitudes times(const Magnitudes& other) const {
    return {least + other.least, most + other.most};
  }
  Magnitudes inverse() const { return {-most, -least}; }
  Magnitudes or_else(const Magnitudes& other) const {
    return {std::min(least, other.least), std::max(most, other.most)};
  }
};

Magnitudes magnitudes_of(const Term& term, int depth = 0) {
  constexpr int deepest = 8;
  if (term->kind == Kind::Literal) {
    const double bits = std::log2(std::abs(to_double(term->type, term->value)));
    return std::isfinite(bits) ? Magnitudes{bits, bits} : Magnitudes{0, 0};
  }
  if (!is_float(term->type)) return {0, 8.0 * static_cast<double>(size_of(term->type))};
  if (term->type == DType::E4M3) return {-9, 9};
  if (term->type == DType::F16 || term->type == DType::E5M2) return {-24, 16};
  if (term->kind != Kind::Map || depth == deepest) return {};
  const auto of = [&](int i) { return magnitudes_of(term->operands[i], depth + 1); };
  switch (term->op) {
    case Op::Cast:
      return of(0);
    case Op::Mul:
      return of(0).times(of(1));
    case Op::Div:
      return of(0).times(of(1).inverse());
    case Op::Recip:
      return of(0).inverse();
    case Op::Add:
      return of(0).or_else(of(1)).times({0, 1});
    case Op::Max:
      return of(0).or_else(of(1));
    case Op::Select:
      return of(1).or_else(of(2));
    default:
      return {};
  }
}

std::optional<Plain> as_sum(const Term& term, int axis_id) {
  auto plain = as_plain(term, axis_id);
  return plain && plain->op == Op::Add && extent_of(plain->axis).min() >= 1 ? plain : std::nullopt;
}

/// Whether the term is exp2(k·(v − max v)), perhaps masked: at most 1, and 1 somewhere on the axis.
bool is_shifted_exponential(const Term& term, const Expr& axis, const MembersOf& members_of) {
  Term inside = term;
  while (is_map(inside, Op::Select))
    inside = inside->operands[is_number(inside->operands[1], 0) ? 2 : 1];
  return is_map(inside, Op::Exp2) && !repair_scale(fold(Op::Add, axis, term), members_of).empty();
}

/// Whether multiplying by the term keeps a value about as far from overflow and underflow as it
/// was. That holds for small integers, f16, shifted exponentials, and products of a few of them.
bool is_bounded(const Term& term, const Expr& axis, const MembersOf& members_of) {
  constexpr double most_bits = 40;
  return magnitudes_of(term).within(most_bits) || is_shifted_exponential(term, axis, members_of);
}

/// A factor of a sum's body that is the same all along the axis.
struct Scale {
  Term value;
  bool divides = false;
  Term rest;  ///< The body without it, grouped as it was.
  /// The other factors, in the order in which the body as written multiplies the scale by them.
  std::vector<Term> other_factors;
};

/// The scales in a term. The term itself must depend on the axis.
std::vector<Scale> scales_in(const Term& term, const Expr& axis, int depth = 0) {
  constexpr int deepest = 6;  // Repeated squaring would otherwise unfold without bound.
  const bool divides = is_map(term, Op::Div) && is_float(term->type);
  if ((!divides && !is_map(term, Op::Mul)) || depth == deepest) return {};
  std::vector<Scale> scales;
  for (const int side : {0, 1}) {
    const Term &own = term->operands[side], &other = term->operands[1 - side];
    if (!depends_on(own, axis)) {
      if (!divides || side == 1) scales.push_back({own, divides, other, {other}});
      continue;
    }
    if (divides && side == 1) continue;
    for (Scale& scale : scales_in(own, axis, depth + 1)) {
      std::vector<Term> operands = term->operands;
      operands[side] = scale.rest;
      scale.rest = map(term->op, operands);
      scale.other_factors.push_back(other);
      scales.push_back(std::move(scale));
    }
  }
  return scales;
}

/// Whether the scale is one over a sum of n shifted exponentials, and so lies between 1 / n and 1.
bool is_one_over_exponentials(const Scale& scale, const MembersOf& members_of) {
  const bool inverts = is_map(scale.value, Op::Recip);
  const Term& total = inverts ? scale.value->operands[0] : scale.value;
  return inverts != scale.divides && total->kind == Kind::Read &&
         std::ranges::any_of(members_of(total), [&](const Term& seen) {
           const auto sum = as_sum(seen, fresh_id(seen));
           return sum && is_shifted_exponential(sum->body, sum->axis, members_of);
         });
}

bool can_leave_sum(const Scale& scale, const Expr& axis, const MembersOf& members_of) {
  /// A constant this near to 1 changes the range no more than adding in another order may.
  constexpr double harmless_bits = 5;
  if (!is_float(scale.value->type)) return true;
  const auto is_unbounded = [&](const Term& term) { return !is_bounded(term, axis, members_of); };
  // With at most one unbounded factor, the unscaled terms are about as large as that factor.
  if (!is_unbounded(scale.other_factors[0]) &&
      std::ranges::count_if(scale.other_factors, is_unbounded) <= 1)
    return true;
  if (is_one_over_exponentials(scale, members_of)) return true;
  const auto is_reused = [&](const Term& factor) {
    return depends_on(factor, axis) && factor->axes.size() < scale.rest->axes.size();
  };
  return scale.value->kind == Kind::Literal && magnitudes_of(scale.value).within(harmless_bits) &&
         is_map(scale.rest, Op::Mul) && std::ranges::any_of(scale.rest->operands, is_reused);
}

Term sum_without_scales(const Term& body, const Expr& axis, const MembersOf& members_of) {
  for (const Scale& scale : scales_in(body, axis)) {
    if (!can_leave_sum(scale, axis, members_of)) continue;
    const Term sum = sum_without_scales(scale.rest, axis, members_of);
    if (!scale.divides) return map(Op::Mul, {scale.value, sum});
    // A divisor between 1 and n has a safe reciprocal. Any other divisor's might overflow.
    return is_one_over_exponentials(scale, members_of)
               ? map(Op::Mul, {map(Op::Recip, {scale.value}), sum})
               : map(Op::Div, {sum, scale.value});
  }
  return fold(Op::Add, axis, body);
}

}  // namespace

/// Σ c·f → c·Σ f, where c does not depend on the axis and the sum is not empty (∞·0 is not 0).
std::vector<Term> factor_scales(const Term& member, const MembersOf& members_of) {
  const auto sum = as_sum(member, fresh_id(member));
  if (!sum) return {};
  const Term result =
      depends_on(sum->body, sum->axis)
          ? sum_without_scales(sum->body, sum->axis, members_of)
          : map(Op::Mul, {sum->body, fold(Op::Add, sum->axis, number(member->type, 1))});
  return same(result, member) ? std::vector<Term>() : std::vector{result};
}

/// Σ_j (Σ_k a·b)·c → Σ_k a·(Σ_j b·c), where a does not depend on j and that saves work. The new
/// sums may be far larger than the old ones, and then cancel. So floats are summed in f64, and must
/// save more work to pay for that.
std::vector<Term> exchange_sums(const Term& member, const MembersOf& members_of) {
  const auto outer = as_sum(member, fresh_id(member));
  if (!outer || member->type == DType::F64) return {};
  const bool widens = is_float(member->type);
  const DType type = widens ? DType::F64 : member->type;
  std::vector<Term> results;
  const std::vector<Term> parts = factors(outer->body);
  for (size_t i = 0; i < parts.size(); i++) {
    if (parts[i]->kind != Kind::Read || !depends_on(parts[i], outer->axis)) continue;
    for (const Term& seen : members_of(parts[i])) {
      const auto inner = as_sum(seen, id_of(outer->axis) + 1);
      if (!inner) continue;
      std::vector<Term> a, b_and_c;
      for (const Term& part : factors(inner->body))
        (depends_on(part, outer->axis) ? b_and_c : a).push_back(part);
      if (!depends_on(group(a), inner->axis)) continue;
      b_and_c.insert(b_and_c.end(), parts.begin(), parts.begin() + static_cast<ptrdiff_t>(i));
      b_and_c.insert(b_and_c.end(), parts.begin() + static_cast<ptrdiff_t>(i) + 1, parts.end());
      for (std::vector<Term>* list : {&a, &b_and_c}) {
        for (Term& part : *list) part = cast(type, part);
      }
      const Term new_inner = product(type, b_and_c);
      const Term new_outer =
          map(Op::Mul, {product(type, a), fold(Op::Add, outer->axis, new_inner)});
      const double before = volume(inner->body) + volume(outer->body);
      if ((widens ? 8 : 1.5) * (volume(new_inner) + volume(new_outer)) > before) continue;
      results.push_back(cast(member->type, fold(Op::Add, inner->axis, new_outer)));
    }
  }
  return results;
}

}  // namespace snell
