// The operations on expressions that need bounds to simplify: division, remainder, min and max.
#include <algorithm>
#include <numeric>

#include "graph/expr.hpp"

namespace snell {
namespace {

using Kind = Atom::Kind;

/// Bounds `e` from above with each index at the end of its range, so that symbols can cancel.
Expr upper_bound(const Expr& e) {
  Expr bound = offset_of(e);
  for (const Monomial& monomial : monomials(e)) {
    const bool grows =
        monomial.coefficient > 0 && std::all_of(monomial.atoms.begin(), monomial.atoms.end(),
                                                [](const AtomPtr& atom) { return atom->min >= 0; });
    Expr product = monomial.coefficient;
    for (const AtomPtr& atom : monomial.atoms) {
      // Once the product is long, keep the atom itself: multiplying out would take exponential
      // time.
      if (monomials(product).size() > 64) {
        product = product * to_expr(atom);
      } else if (grows && (atom->kind == Kind::Axis || atom->kind == Kind::Loaded)) {
        product = product * (atom->a - 1);
      } else {
        product = product * (grows && atom->kind == Kind::Mod ? atom->b - 1 : to_expr(atom));
      }
    }
    bound = bound + product;
  }
  return bound;
}

/// Without such an addend, `upper_bound` says no more than the interval does.
bool has_symbolic_bound(const Monomial& monomial) {
  const Atom& atom = *monomial.atoms[0];
  const Expr& bound = atom.kind == Kind::Mod ? atom.b : atom.a;
  const bool has_range =
      atom.kind == Kind::Axis || atom.kind == Kind::Loaded || atom.kind == Kind::Mod;
  return monomial.atoms.size() > 1 || (has_range && bound.constant().value_or(0) < 2);
}

std::optional<Expr> divide_exactly(const Monomial& a, const Monomial& b) {
  if (a.coefficient % b.coefficient != 0) return std::nullopt;
  std::vector<AtomPtr> rest = a.atoms;
  for (const AtomPtr& atom : b.atoms) {
    const auto found = std::find_if(rest.begin(), rest.end(),
                                    [&](const AtomPtr& x) { return x->hash == atom->hash; });
    if (found == rest.end()) return std::nullopt;
    rest.erase(found);
  }
  return to_expr(make_monomial(a.coefficient / b.coefficient, std::move(rest)));
}

/// a = whole * b + rest, with as much as possible in `whole`.
struct Division {
  Expr whole, rest;
};

Division divide(const Expr& a, const Expr& b) {
  Monomial lead = make_monomial(offset_of(b), {});
  for (const Monomial& monomial : monomials(b)) {
    if (monomial.atoms.size() > lead.atoms.size()) lead = monomial;
  }
  Expr whole = b.constant() ? floor_div(offset_of(a), offset_of(b)) : 0;
  for (const Monomial& monomial : monomials(a)) {
    if (const auto quotient = divide_exactly(monomial, lead)) whole = whole + *quotient;
  }
  const Expr rest = a - whole * b;
  // A divisor of several terms may add more terms than it takes away.
  if (monomials(rest).size() > monomials(a).size() || (!b.constant() && rest.min() < 0))
    return {0, a};
  return {whole, rest};
}

/// a = unit * whole + rest with 0 <= rest < unit, for some unit > 1 that divides the constant b.
/// Then `rest` cannot change a / b.
std::optional<std::pair<int64_t, Division>> drop_low_digits(const Expr& a, const Expr& b) {
  if (!b.constant()) return std::nullopt;
  for (const Monomial& monomial : monomials(a)) {
    const int64_t unit = std::gcd(monomial.coefficient, offset_of(b));
    if (unit == 1) continue;
    const Division parts = divide(a, unit);
    if (parts.rest.min() >= 0 && parts.rest.max() < unit) return std::pair(unit, parts);
  }
  return std::nullopt;
}

/// The divisor, raised to at least 1. A size of 0 is a divisor only where a tensor is empty, and
/// the result is then unused.
Expr positive(const Expr& b) {
  if (b.max() <= 0) fail("a size is divided by {}", b.str());
  return max(b, 1);
}

int64_t divide_bound(int64_t a, int64_t b) {
  return a == unbounded || a == -unbounded ? a : floor_div(a, b);
}

size_t atom_count(const Expr& e) {
  size_t count = 0;
  for_each_atom(e, [&](const AtomPtr&) { count++; });
  return count;
}

}  // namespace

bool provably_less(const Expr& a, const Expr& b) {
  const Expr excess = a - b;
  if (excess.max() < 0 || excess.min() >= 0) return excess.max() < 0;
  return std::ranges::any_of(monomials(excess), has_symbolic_bound) &&
         upper_bound(excess).max() < 0;
}

Dim operator/(const Dim& a, const Dim& b) {
  const Expr divisor = positive(b);
  const auto [whole, rest] = divide(a, b);
  if (rest == 0 || (rest.min() >= 0 && provably_less(rest, b))) return whole;
  if (const auto digits = drop_low_digits(rest, b))
    return whole + digits->second.whole / (b / digits->first);
  const Atom* inner = as_atom(rest);
  if (inner && inner->kind == Kind::Div) return whole + inner->a / (inner->b * b);
  // The divisor may have been proved positive symbolically, while its interval still includes 0.
  const int64_t least = std::max<int64_t>(divisor.min(), 1);
  const int64_t low = divide_bound(rest.min(), rest.min() < 0 ? least : divisor.max());
  const int64_t high = divide_bound(rest.max(), rest.max() < 0 ? divisor.max() : least);
  return whole + make_atom({.kind = Kind::Div, .a = rest, .b = divisor, .min = low, .max = high});
}

Dim operator%(const Dim& a, const Dim& b) {
  const Expr divisor = positive(b);
  const Expr rest = divide(a, b).rest;
  if (rest == 0) return 0;
  if (const auto quotient = (rest / b).constant()) return rest - b * *quotient;
  if (const auto digits = drop_low_digits(rest, b)) {
    const auto& [unit, parts] = *digits;
    return parts.whole % (b / unit) * unit + parts.rest;
  }
  const Atom* inner = as_atom(rest);
  if (inner && inner->kind == Kind::Mod && inner->b % b == 0) return inner->a % b;
  const int64_t last = (divisor - 1).max();
  return make_atom({.kind = Kind::Mod,
                    .a = rest,
                    .b = divisor,
                    .max = rest.min() >= 0 ? std::min(last, rest.max()) : last});
}

Dim min(const Dim& a, const Dim& b) {
  if (provably_less(a, b + 1)) return a;
  if (provably_less(b, a + 1)) return b;
  return make_atom({.kind = Kind::Min,
                    .a = a,
                    .b = b,
                    .min = std::min(a.min(), b.min()),
                    .max = std::min(a.max(), b.max())});
}

Dim max(const Dim& a, const Dim& b) {
  if (provably_less(b, a + 1)) return a;
  if (provably_less(a, b + 1)) return b;
  return make_atom({.kind = Kind::Max,
                    .a = a,
                    .b = b,
                    .min = std::max(a.min(), b.min()),
                    .max = std::max(a.max(), b.max())});
}

Expr assuming_not_negative(const Expr& e, const Expr& value) {
  Expr sum = offset_of(e);
  for (const Monomial& monomial : monomials(e)) {
    Expr product = monomial.coefficient;
    for (const AtomPtr& atom : monomial.atoms) {
      Expr factor = to_expr(atom);
      if (atom->kind == Kind::Min || atom->kind == Kind::Max) {
        const Expr a = assuming_not_negative(atom->a, value);
        const Expr excess = atom->kind == Kind::Max ? a - atom->b : atom->b - a;
        factor = excess == value ? a : apply_atom(atom->kind, a, atom->b);
      }
      product = product * factor;
    }
    sum = sum + product;
  }
  return sum;
}

int64_t known_divisor(const Expr& e) {
  int64_t divisor = std::abs(offset_of(e));
  for (const Monomial& monomial : monomials(e)) divisor = std::gcd(divisor, monomial.coefficient);
  return divisor;
}

Expr ceil_div(const Expr& a, const Expr& b) { return (a + b - 1) / b; }

Expr flatten(std::span<const Expr> index, const Shape& shape) {
  Expr offset = 0;
  for (size_t axis = 0; axis < shape.size(); axis++) offset = offset * shape[axis] + index[axis];
  // Undoes reshapes: writing x % n as x - n * (x / n) cancels the n * (x / n) beside it.
  for (size_t i = 0; i < monomials(offset).size(); i++) {
    const Monomial monomial = monomials(offset)[i];
    for (const AtomPtr& atom : monomial.atoms) {
      if (atom->kind != Kind::Mod) continue;
      const Expr scale = *divide_exactly(monomial, make_monomial(1, {atom}));
      const Expr simpler =
          offset + scale * (atom->a - atom->b * (atom->a / atom->b) - to_expr(atom));
      if (atom_count(simpler) >= atom_count(offset) || simpler.min() < offset.min()) continue;
      offset = simpler;
      i = -1;
      break;
    }
  }
  return offset;
}

std::vector<Expr> unflatten(const Expr& offset, const Shape& shape) {
  std::vector<Expr> index(shape.size());
  if (numel(shape) == 0) return index;
  Expr rest = offset;
  for (size_t axis = shape.size(); axis-- > 1;) {
    index[axis] = rest % shape[axis];
    rest = rest / shape[axis];
  }
  if (!shape.empty()) index[0] = shape[0] == 1 ? 0 : rest;
  return index;
}

}  // namespace snell
