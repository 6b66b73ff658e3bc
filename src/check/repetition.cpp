#include "check/repetition.hpp"

#include <algorithm>
#include <numeric>

namespace snell {
namespace {

/// Treats a very long period as none (0): it saves no work, and the product of two might overflow.
int64_t if_short(int64_t period) { return period < INT32_MAX ? period : 0; }
int64_t common_period(int64_t a, int64_t b) { return if_short(std::lcm(a, b)); }

/// The operations in a term, without those inside its folds.
double own_operations(const Term& term) {
  double count = 0;
  walk(term, [&](const Term& t) {
    count += t->kind == Kind::Load ? 2 : t->kind != Kind::Literal;
    return t->kind != Kind::Pick;
  });
  return count;
}

}  // namespace

int64_t Repetition::period(const Expr& e, const Expr& axis, int64_t modulus) {
  int64_t result = 1;
  for (const Monomial& monomial : monomials(e)) {
    for (const AtomPtr& atom : monomial.atoms) {
      const int64_t divisor = if_short(atom->b.constant().value_or(0));
      int64_t own = 1;
      if (atom->kind == Atom::Kind::Axis) {
        own = atom->id == id_of(axis) ? modulus : 1;
      } else if (atom->kind == Atom::Kind::Loaded) {
        own = period(term_of(*atom), axis);
      } else if (atom->kind == Atom::Kind::Div && divisor > 0) {
        own = period(atom->a, axis, if_short(modulus * divisor));
      } else if (atom->kind == Atom::Kind::Mod && divisor > 0) {
        own = period(atom->a, axis, divisor);
      } else if (atom->kind != Atom::Kind::Symbol) {
        own = common_period(period(atom->a, axis, 0), period(atom->b, axis, 0));
      }
      result = common_period(result, own);
    }
  }
  return result;
}

int64_t Repetition::period(const Term& term, const Expr& axis) {
  if (!depends_on(term, axis)) return 1;
  const Hash key = hash_of(term->hash, id_of(axis));
  if (const auto found = known_.find(key); found != known_.end()) return found->second;
  int64_t result = 1;
  if (term->kind == Kind::Index) result = period(term->index[0], axis, 0);
  if (term->kind == Kind::Load) {
    result = period(flatten(term->index, kernel_.params[term->id].shape), axis,
                    if_short(periods_[term->id]));
  }
  for (const Term& operand : term->operands) result = common_period(result, period(operand, axis));
  return known_[key] = result;
}

double Repetition::distinct_values(const Term& term, const Expr& axis) {
  const int64_t extent = evaluate(extent_of(axis), symbols_);
  const int64_t repeats = period(term, axis);
  return static_cast<double>(repeats > 0 ? std::min(repeats, extent) : extent);
}

double Repetition::work(const Term& term, std::span<const Expr> moving) {
  constexpr double starting_a_fold = 8;
  double total = 1 + own_operations(term);
  for (const Expr& axis : moving) total *= static_cast<double>(evaluate(extent_of(axis), symbols_));
  for (const Term& t : parts_of(term, Kind::Pick)) {
    const Term& loop = t->operands[0];
    const Term& member = loop->operands[2 + t->id];
    double own =
        own_operations(member) * (starting_a_fold + distinct_values(member, loop->index[0]));
    for (const Expr& axis : t->axes) {
      if (id_of(axis) < 0 || std::ranges::count(moving, axis) > 0) own *= distinct_values(t, axis);
    }
    total += own;
  }
  return total;
}

}  // namespace snell
