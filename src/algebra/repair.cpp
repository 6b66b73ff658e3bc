// The repair rules turn two passes into one, as online softmax does. One fold, the follower, needs
// the final value a of another, its leader. It runs in the leader's loop instead, on a's value so
// far. Whenever a changes to a′, the repair h(b, a, a′) corrects the follower's accumulator b.
#include <algorithm>
#include <cfloat>
#include <cmath>

#include "algebra/rewrites.hpp"

namespace snell {
namespace {

Term minus(const Term& a, const Term& b) {
  return map(Op::Add, {a, map(Op::Mul, {number(b->type, -1), b})});
}

/// A fold whose final value the follower reads, and that runs over the follower's range.
struct Leader {
  Term read;
  Term member;  ///< Opened on the same axis.
};

std::vector<Leader> leaders(const Plain& follower, Op op, const MembersOf& members_of) {
  std::vector<Leader> found;
  if (extent_of(follower.axis).min() < 1) return found;
  walk(follower.body, [&](const Term& t) {
    if (t->kind != Kind::Read || depends_on(t, follower.axis)) return true;
    for (const Term& seen : members_of(t)) {
      const auto plain = as_plain(seen, id_of(follower.axis));
      if (plain && plain->op == op && plain->axis == follower.axis)
        found.push_back({t, member(op, plain->body)});
    }
    return false;
  });
  return found;
}

/// The one exponential that depends on `a`, if the term is a multiple of it. If a Select masks the
/// exponential, `unmasked` receives `v`, simplified for the elements that the mask keeps.
Term exponential_in(const Term& term, const Term& a, const Term& v, Term& unmasked) {
  if (is_map(term, Op::Exp2)) return term;
  const std::vector<Term>& x = term->operands;
  if (term->kind != Kind::Map ||
      std::count_if(x.begin(), x.end(), [&](const Term& t) { return contains(t, a); }) != 1)
    return nullptr;
  for (size_t i = 0; i < x.size(); i++) {
    if (!contains(x[i], a)) continue;
    const bool selects = term->op == Op::Select && i > 0 && is_number(x[3 - i], 0);
    if (selects) unmasked = replace(unmasked ? unmasked : v, x[0], number(DType::Bool, i == 1));
    if (selects || term->op == Op::Mul || (term->op == Op::Div && i == 0))
      return exponential_in(x[i], a, v, unmasked);
  }
  return nullptr;
}

/// A sum of terms with constant weights.
using Linear = std::map<Hash, std::pair<Term, double>>;

void add_linear(Linear& sum, const Term& term, double weight, int depth = 0) {
  const auto constant = [&](int i) { return term->operands[i]->kind == Kind::Literal; };
  const auto add = [&](int i, double by) {
    add_linear(sum, term->operands[i], weight * by, depth + 1);
  };
  const auto value = [&](int i) { return term->operands[i]->value.real(); };
  if (term->kind == Kind::Map && depth < 12) {
    if (term->op == Op::Add) return add(0, 1), add(1, 1);
    if (term->op == Op::Mul && constant(0)) return add(1, value(0));
    if (term->op == Op::Mul && constant(1)) return add(0, value(1));
    if (term->op == Op::Div && constant(1)) return add(0, 1 / value(1));
  }
  sum.try_emplace(term->hash, term, 0).first->second.second += weight;
}

/// Whether `shift` is `a`, perhaps clamped from below or with its infinities replaced. A shift that
/// fell as `a` rose would make the repair overflow.
bool tracks_maximum(const Term& shift, const Term& a) {
  double last = -INFINITY;
  for (const double x : {double{-FLT_MAX}, -1e30, -100.0, -1.0, 0.0, 1.0, 100.0, 1e30}) {
    const Term given = number(a->type, x);
    const Term value = replace(shift, a, given);
    if (value->kind != Kind::Literal || (x >= 0 && !same(value, given))) return false;
    if (!(value->value.real() >= std::max(last, given->value.real()))) return false;
    last = value->value.real();
  }
  return true;
}

/// Matches exponent = k·(v − shift) + c, where c does not depend on the axis and k > 0, so that the
/// exponent is bounded above. Returns k and the shift.
std::optional<std::pair<double, Term>> match_exponent(const Term& exponent, const Term& v,
                                                      const Term& a, const Expr& axis) {
  Linear sum;
  add_linear(sum, exponent, 1);
  const auto shift = std::find_if(
      sum.begin(), sum.end(), [&](const auto& entry) { return contains(entry.second.first, a); });
  if (shift == sum.end()) return std::nullopt;
  const std::pair result(-shift->second.second, shift->second.first);
  if (!(result.first > 0) || !tracks_maximum(result.second, a)) return std::nullopt;
  sum.erase(shift);
  add_linear(sum, v, -result.first);
  for (const auto& [key, entry] : sum) {
    const bool cancels = std::abs(entry.second) <= 1e-9 * result.first;
    if (contains(entry.first, a) || (depends_on(entry.first, axis) && !cancels))
      return std::nullopt;
  }
  return result;
}

/// Σ_j C(p, j)·moments[j]·shift^(p − j), by Horner's rule so that empty moments stay 0.
Term shifted(std::span<const Term> moments, const Term& shift) {
  const size_t power = moments.size() - 1;
  Term total = moments[0];
  double binomial = 1;
  for (size_t j = 1; j <= power; j++) {
    binomial *= static_cast<double>(power - j + 1) / static_cast<double>(j);
    total = map(Op::Add, {map(Op::Mul, {total, shift}),
                          map(Op::Mul, {number(shift->type, binomial), moments[j]})});
  }
  return total;
}

/// Whether the condition is x = a, or is x = a or x is NaN.
bool marks_greatest(const Term& condition, const Term& x, const Term& a) {
  const auto is_equal = [&](const Term& t) {
    return same(t, map(Op::Equal, {x, a})) || same(t, map(Op::Equal, {a, x}));
  };
  const auto is_nan = [&](const Term& t) {
    const Term ordered = map(Op::Equal, {x, x});
    return is_number(replace(t, ordered, number(DType::Bool, 1)), 0);
  };
  const std::vector<Term>& c = condition->operands;
  return is_equal(condition) || (is_map(condition, Op::Or) && ((is_equal(c[0]) && is_nan(c[1])) ||
                                                               (is_equal(c[1]) && is_nan(c[0]))));
}

}  // namespace

/// Σ u·exp2(k·(v − a)) with a = max v:  h = b·exp2(k·(a − a′)).
std::vector<Term> repair_scale(const Term& term, const MembersOf& members_of) {
  const auto sum = as_plain(term, fresh_id(term));
  if (!sum || sum->op != Op::Add || !is_float(term->type)) return {};
  for (const Leader& leader : leaders(*sum, Op::Max, members_of)) {
    const Term& v = leader.member->operands[0];
    Term unmasked;
    const Term scale = exponential_in(sum->body, leader.read, v, unmasked);
    if (!scale || leader.read->type != term->type) continue;
    auto match = match_exponent(scale->operands[0], v, leader.read, sum->axis);
    if (!match && unmasked)
      match = match_exponent(scale->operands[0], unmasked, leader.read, sum->axis);
    if (!match) continue;
    const Term& shift = match->second;
    const Term zero = number(term->type, 0);
    const auto shift_at = [&](const Term& a) { return replace(shift, leader.read, a); };
    const auto is_empty = [&](const Term& a) {
      return map(Op::Equal, {a, number(term->type, -INFINITY)});
    };
    // While every v is −∞ the terms must be 0, not NaN.
    const Term running = shift_at(state_of(Kind::Running, leader.member, sum->axis));
    const Term now = map(Op::Select, {is_empty(running), zero, running});
    const Term previous = state_of(Kind::Previous, leader.member, sum->axis);
    const Term before = same(shift, leader.read)
                            ? previous
                            : map(Op::Select, {is_empty(previous), previous, shift_at(previous)});
    const Term body = replace(sum->body, shift, now);
    const Term decay =
        map(Op::Exp2, {map(Op::Mul, {minus(before, now), number(term->type, match->first)})});
    const Term repair =
        map(Op::Mul, {state_of(Kind::Previous, member(Op::Add, body), sum->axis), decay});
    const Term both = close(Loop(sum->axis, {leader.member, member(Op::Add, body, repair)}));
    if (unmasked) return {pick(both, 1)};
    return {map(Op::Select,
                {is_empty(shift_at(pick(both, 0))), number(term->type, NAN), pick(both, 1)})};
  }
  return {};
}

/// Σ u·(x − a)^p with a made from a sum:  carry the moments about the mean so far, which needs a
/// count, and shift them as it moves. Centring on the partial Σx/N would cancel catastrophically.
/// So would centring on elements of little weight, which is why u may only be a mask of 0 and 1.
std::vector<Term> repair_moments(const Term& term, const MembersOf& members_of) {
  const auto sum = as_plain(term, fresh_id(term));
  if (!sum || sum->op != Op::Add || !is_float(term->type)) return {};
  const auto is_mask = [](const Term& weight) {
    return is_map(weight, Op::Cast) && weight->operands[0]->type == DType::Bool;
  };
  for (const Leader& leader : leaders(*sum, Op::Add, members_of)) {
    std::vector<Term> weights, centred;
    for (const Term& part : factors(sum->body))
      (contains(part, leader.read) ? centred : weights).push_back(part);
    if (centred.size() < 2 || centred.size() > 4 || !is_map(centred[0], Op::Add) ||
        !std::ranges::all_of(weights, is_mask))
      continue;
    Term x = centred[0]->operands[0];
    Term offset = centred[0]->operands[1];
    if (contains(x, leader.read)) std::swap(x, offset);
    if (contains(x, leader.read) || depends_on(offset, sum->axis)) continue;
    if (!std::ranges::all_of(centred, [&](const Term& part) { return same(part, centred[0]); }))
      continue;

    Term body = product(term->type, weights);
    const Term total = member(Op::Add, map(Op::Mul, {body, x}));
    const Term count = member(Op::Add, body);
    const auto mean = [&](const Term& sum_of_x, const Term& n) {
      return map(Op::Mul, {sum_of_x, map(Op::Recip, {map(Op::Max, {n, number(term->type, 1)})})});
    };
    const auto mean_at = [&](Kind kind) {
      return mean(state_of(kind, total, sum->axis), state_of(kind, count, sum->axis));
    };
    Loop loop(sum->axis, {total, count});
    std::vector<Term> moments = {state_of(Kind::Previous, count, sum->axis)};
    while (moments.size() <= centred.size()) {
      body = map(Op::Mul, {body, minus(x, mean_at(Kind::Running))});
      moments.push_back(state_of(Kind::Previous, member(Op::Add, body), sum->axis));
      loop.members.push_back(member(
          Op::Add, body, shifted(moments, minus(mean_at(Kind::Previous), mean_at(Kind::Running)))));
    }
    const Term all = close(loop);
    for (int k = 0; k < std::ssize(moments); k++) moments[k] = pick(all, 1 + k);
    // If the leader is some other sum, this fold no longer needs it, and tuple can fuse the two.
    if (same(leader.member, total)) offset = replace(offset, leader.read, pick(all, 0));
    const Term result = shifted(moments, map(Op::Add, {mean(pick(all, 0), pick(all, 1)), offset}));
    // Rounding must not take a sum of even powers below 0.
    return {centred.size() % 2 == 0 ? map(Op::Max, {result, number(term->type, 0)}) : result};
  }
  return {};
}

/// Fold Select(x = a, u, identity) with a = max x:  h = the identity if a moved, else b.
std::vector<Term> repair_choice(const Term& term, const MembersOf& members_of) {
  const auto plain = as_plain(term, fresh_id(term));
  if (!plain || !is_map(plain->body, Op::Select)) return {};
  const std::vector<Term>& choice = plain->body->operands;
  const Term nothing = literal(term->type, identity(plain->op, term->type));
  for (const Leader& leader : leaders(*plain, Op::Max, members_of)) {
    if (!same(choice[2], nothing) || contains(choice[1], leader.read)) continue;
    if (!marks_greatest(choice[0], leader.member->operands[0], leader.read)) continue;
    const Term now = state_of(Kind::Running, leader.member, plain->axis);
    const Term before = state_of(Kind::Previous, leader.member, plain->axis);
    const Term body = replace(plain->body, leader.read, now);
    // A maximum that is NaN has stopped moving.
    const Term stayed =
        map(Op::Equal, {map(Op::Equal, {before, now}), map(Op::Equal, {before, before})});
    const Term repair =
        map(Op::Select,
            {stayed, state_of(Kind::Previous, member(plain->op, body), plain->axis), nothing});
    return {pick(close(Loop(plain->axis, {leader.member, member(plain->op, body, repair)})), 1)};
  }
  return {};
}

}  // namespace snell
