// shrink: where a comparison with the axis turns every body into its identity, that part of the
// range need not run. The bodies keep their masks, so the bounds are only ever a hint.
#include <algorithm>
#include <cmath>

#include "algebra/rewrites.hpp"

namespace snell {
namespace {

/// The term, simplified for `condition` having the value `truth`. Here 0·x is 0 and −∞ + x is −∞,
/// even if x is NaN.
Term assuming(const Term& term, const Term& condition, bool truth) {
  return rewrite(term, [&](const Term& t, Rewriter& self) {
    if (same(t, condition)) return number(DType::Bool, truth);
    if (t->kind != Kind::Map) return t;
    Term inner = self.descend(t);
    for (const Term& x : inner->operands) {
      const bool absorbs =
          ((is_map(inner, Op::Mul) || is_map(inner, Op::And)) && is_number(x, 0)) ||
          (is_map(inner, Op::Div) && is_number(x, 0) && x == inner->operands[0]) ||
          (is_map(inner, Op::Add) && is_number(x, -INFINITY)) ||
          (is_map(inner, Op::Or) && x->type == DType::Bool && is_number(x, 1));
      if (absorbs) return x;
    }
    return inner;
  });
}

/// The position on the axis at which `low < high` flips, and its value before that position.
std::optional<std::pair<Term, bool>> edge_of(const Term& low, const Term& high, const Expr& axis) {
  const auto left = slope(low, axis);
  const auto right = slope(high, axis);
  if (!left || !right || std::abs(*left - *right) != 1 || low->height + high->height > 0)
    return std::nullopt;
  const bool holds_early = *left > *right;
  const auto at_start = [&](const Term& side) {
    Term value = cast(DType::I64, substitute(side, {{id_of(axis), 0}}));
    if (side->type != DType::I64 || value->kind == Kind::Index) return value;
    // Clamped so that the difference of the two sides cannot overflow.
    constexpr double far = 0x1p61;
    const Term most = number(DType::I64, far);
    return map(Op::Max, {map(Op::Select, {map(Op::LessThan, {value, most}), value, most}),
                         number(DType::I64, -far)});
  };

  const Term behind = map(Op::Mul, {number(DType::I64, -1), at_start(holds_early ? low : high)});
  const Term gap = map(Op::Add, {at_start(holds_early ? high : low), behind});
  return std::pair(holds_early ? gap : map(Op::Add, {gap, index_term(1)}), holds_early);
}

/// The term as an index expression, if it is only arithmetic on indices and is sure to fit its
/// type.
std::optional<Expr> exact_index(const Term& term) {
  constexpr int64_t small = int64_t{1} << 40;
  if (term->kind == Kind::Index) return term->index[0];
  std::optional<Expr> result;
  if (term->kind == Kind::Literal && term->value.bits > -small && term->value.bits < small)
    result = term->value.bits;
  if (is_map(term, Op::Cast) || is_map(term, Op::Add) || is_map(term, Op::Mul)) {
    const auto a = exact_index(term->operands.front()), b = exact_index(term->operands.back());
    if (a && b) result = term->op == Op::Cast ? *a : term->op == Op::Add ? *a + *b : *a * *b;
  }
  const bool fits_i32 = result && result->min() >= INT32_MIN && result->max() <= INT32_MAX;
  return term->type == DType::I64 || (term->type == DType::I32 && fits_i32) ? result : std::nullopt;
}

/// Whether one side of a comparison passes the end of its type's range somewhere along the axis.
Term wraps(const Term& side, const Expr& axis) {
  const int64_t step = slope(side, axis).value_or(0);
  if (step == 0 || exact_index(side)) return number(DType::Bool, 0);
  const auto at = [&](const Expr& place) {
    return cast(DType::I64, substitute(side, {{id_of(axis), place}}));
  };
  const Term from = at(0), to = at(extent_of(axis) - 1);
  return step > 0 ? map(Op::LessThan, {to, from}) : map(Op::LessThan, {from, to});
}

/// Skips the part of the range where `low < high` has the value `truth`.
void skip(Loop& loop, const Term& low, const Term& high, bool truth) {
  // Each operand of a maximum gives a bound of its own, so |i − j| < n bounds both ends.
  if (const Term& side = truth ? high : low; is_map(side, Op::Max)) {
    for (const Term& x : side->operands) skip(loop, truth ? low : x, truth ? x : high, truth);
  }
  const auto found = edge_of(low, high, loop.axis);
  if (!found) return;
  const bool skips_start = truth == found->second;
  const Term edge =
      map(Op::Select, {map(Op::Or, {wraps(low, loop.axis), wraps(high, loop.axis)}),
                       index_term(skips_start ? 0 : extent_of(loop.axis)), found->first});
  if (skips_start) {
    loop.begin = map(Op::Max, {loop.begin, edge});
  } else {
    loop.end = map(Op::Select, {map(Op::LessThan, {edge, loop.end}), edge, loop.end});
  }
}

void shrink(Loop& loop, const Term& comparison) {
  const std::vector<Term>& sides = comparison->operands;
  for (const bool truth : {false, true}) {
    if (is_integer(sides[0]->type) && masks_every_body(loop, comparison, truth))
      skip(loop, sides[0], sides[1], truth);
  }
}

}  // namespace

std::vector<Term> comparisons(const Loop& loop) {
  std::vector<Term> found;
  walk(group(loop.members), [&](const Term& part) {
    if (is_map(part, Op::LessThan) && depends_on(part, loop.axis) && !part->stateful)
      found.push_back(part);
    return part->kind != Kind::Fold;
  });
  return found;
}

bool masks_every_body(const Loop& loop, const Term& condition, bool truth) {
  return std::ranges::all_of(loop.members, [&](const Term& member) {
    const Term body = assuming(member->operands[0], condition, truth);
    return member->op == Op::Add
               ? is_number(body, 0)
               : same(body, literal(body->type, identity(member->op, body->type)));
  });
}

/// Σ Select(c, 0, f)·g → Select(c, 0, Σ f·g), where c does not depend on the axis.
std::vector<Term> hoist_select(const Term& member, const MembersOf&) {
  const auto sum = as_plain(member, fresh_id(member));
  if (!sum || sum->op != Op::Add) return {};
  for (const Term& part : factors(sum->body)) {
    if (!is_map(part, Op::Select) || depends_on(part->operands[0], sum->axis)) continue;
    for (const int zero : {1, 2}) {
      if (!is_number(part->operands[zero], 0) || !depends_on(part, sum->axis)) continue;
      std::vector<Term> choice = part->operands;
      choice[3 - zero] = fold(Op::Add, sum->axis, replace(sum->body, part, choice[3 - zero]));
      return {map(Op::Select, choice)};
    }
  }
  return {};
}

std::map<Hash, bool> end_masks(const Loop& loop) {
  std::map<Hash, bool> masks;
  for (const Term& comparison : loop.bounded() ? comparisons(loop) : std::vector<Term>()) {
    const auto edge = edge_of(comparison->operands[0], comparison->operands[1], loop.axis);
    for (Term end = loop.end; edge && is_map(end, Op::Select); end = end->operands[2]) {
      if (same(end->operands[1], edge->first)) masks[comparison->hash] = edge->second;
    }
  }
  return masks;
}

Term shrink_folds(const Term& root) {
  return rewrite(root, [](const Term& t, Rewriter& self) {
    if (t->height == 0) return t;
    Term inner = self.descend(t);
    if (t->kind != Kind::Fold) return inner;
    Loop loop = open(inner, fresh_id(inner));
    for (const Term& comparison : comparisons(loop)) shrink(loop, comparison);
    return close(loop);
  });
}

}  // namespace snell
