#include "algebra/folds.hpp"

#include <algorithm>
#include <set>

namespace snell {

std::optional<Plain> as_plain(const Term& term, int axis_id) {
  if (term->kind != Kind::Pick || term->operands[0]->operands.size() != 3) return std::nullopt;
  const Loop loop = open(term->operands[0], axis_id);
  if (loop.bounded()) return std::nullopt;
  return Plain{loop.members[0]->op, loop.axis, loop.members[0]->operands[0]};
}

std::vector<Term> unbracketed(const Term& term, Op op) {
  constexpr size_t most = 16;  // Repeated squaring would otherwise unfold without bound.
  std::vector<Term> parts = {term};
  for (size_t i = 0; i < parts.size() && parts.size() < most;) {
    const Term part = parts[i];
    if (!is_map(part, op)) {
      i++;
      continue;
    }
    parts[i] = part->operands[1];
    parts.insert(parts.begin() + static_cast<ptrdiff_t>(i), part->operands[0]);
  }
  return parts;
}

Term product(DType type, std::span<const Term> factors) {
  Term result = number(type, 1);
  for (const Term& part : factors) result = map(Op::Mul, {result, part});
  return result;
}

std::optional<int64_t> block_size(const Term& term, const Expr& axis) {
  std::optional<int64_t> least;
  walk(term, [&](const Term& t) {
    for (const Expr& e : t->index) {
      for_each_atom(e, [&](const AtomPtr& atom) {
        const bool divides = atom->kind == Atom::Kind::Div || atom->kind == Atom::Kind::Mod;
        const auto size = atom->b.constant();
        if (!divides || atom->a != axis || !size || known_divisor(extent_of(axis)) % *size != 0)
          return;
        least = std::min(*size, least.value_or(*size));
      });
    }
    return depends_on(t, axis);
  });
  return least;
}

Term in_blocks(const Plain& plain, int64_t size) {
  const int id = std::max(id_of(plain.axis) + 1, fresh_id(plain.body));
  const Expr block = make_axis(id, extent_of(plain.axis) / size);
  const Expr within = make_axis(id + 1, size);
  const Term body = substitute(plain.body, {{id_of(plain.axis), block * size + within}});
  return fold(plain.op, block, fold(plain.op, within, body));
}

Term masked(Op op, const Term& body, const Term& exists) {
  const auto guarded = [&](const Term& x) {
    return map(Op::Select, {exists, x, literal(body->type, identity(op, body->type))});
  };
  const auto is_product = [](const Term& x) { return is_map(x, Op::Mul); };
  if (op != Op::Add || !std::ranges::all_of(summands(body), is_product)) return guarded(body);
  const auto [a, b] = std::pair(body->operands[0], body->operands[1]);
  return is_product(body) ? map(Op::Mul, {guarded(a), guarded(b)})
                          : map(Op::Add, {masked(op, a, exists), masked(op, b, exists)});
}

Term with_body(const Term& old, const Term& body, const Expr& axis) {
  const Term plain = member(old->op, body);
  if (old->operands.size() == 1) return plain;
  const auto previous = [&](const Term& of) { return state_of(Kind::Previous, of, axis); };
  return member(old->op, body, replace(old->operands[1], previous(old), previous(plain)));
}

std::vector<Expr> digits_of(const Term& term, const Expr& axis, int fresh) {
  std::set<int64_t, std::greater<>> weights = {1};
  const auto note = [&](const AtomPtr& atom) {
    const bool divides = atom->kind == Atom::Kind::Div || atom->kind == Atom::Kind::Mod;
    if (!divides || !atom->b.constant()) return;
    const Atom* inner = as_atom(atom->a);
    if (atom->a == axis) weights.insert(offset_of(atom->b));
    if (inner && inner->kind == Atom::Kind::Div && inner->a == axis && inner->b.constant())
      weights.insert(offset_of(inner->b) * offset_of(atom->b));
  };
  walk(term, [&](const Term& t) {
    for (const Expr& e : t->index) for_each_atom(e, note);
    return depends_on(t, axis);
  });
  std::vector<Expr> digits;
  Expr above = extent_of(axis);
  for (const int64_t weight : weights) {
    if (known_divisor(above) % weight != 0 || above == weight) continue;
    digits.push_back(make_axis(fresh++, above / weight));
    above = weight;
  }
  return digits;
}

Term with_digits(const Term& term, const Expr& axis, const std::vector<Expr>& digits) {
  return substitute(term, {{id_of(axis), flatten(digits, extents_of(digits))}});
}

Term without_digits(const Term& term, const Expr& axis, const std::vector<Expr>& digits) {
  const std::vector<Expr> values = unflatten(axis, extents_of(digits));
  std::map<int, Expr> replaced;
  for (size_t i = 0; i < digits.size(); i++) replaced[id_of(digits[i])] = values[i];
  const auto simplify_index = [](TermNode& access) {
    access.index[0] = flatten(access.index, {1});
  };
  return edit_accesses(substitute(term, replaced), simplify_index);
}

std::vector<Term> outer_folds(const Term& term) {
  std::vector<Term> folds;
  walk(term, [&](const Term& t) {
    if (t->kind == Kind::Fold) folds.push_back(t);
    return t->kind != Kind::Fold && t->height > 0;
  });
  return folds;
}

}  // namespace snell
