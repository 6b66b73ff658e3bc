// residue: a sum whose addends are masked unless (i − k) % n is 0 runs only over those k that pass,
// and the free axis i is split by its remainder. So a transposed convolution, or the gradient of a
// strided one, does not multiply the zeros between its inputs.
#include <algorithm>
#include <numeric>

#include "algebra/rewrites.hpp"

namespace snell {
namespace {

/// A sum whose body is 0 unless `rest + slope · digits[digit]` is a multiple of `modulus`.
struct Sieve {
  std::vector<Expr> digits;
  Term body;  ///< In terms of the digits.
  size_t digit;
  int64_t slope, modulus;
  Expr rest;
};

/// The remainder that this comparison tests for being 0, or null.
AtomPtr tested_remainder(const Term& comparison) {
  const Term& side = comparison->operands[1];
  if (!is_number(comparison->operands[0], -1) || side->kind != Kind::Index) return nullptr;
  const Expr remainder = -side->index[0];
  const Atom* atom = as_atom(remainder);
  return atom && atom->kind == Atom::Kind::Mod && atom->b.constant()
             ? monomials(remainder)[0].atoms[0]
             : nullptr;
}

std::optional<Sieve> as_sieve(const Term& term) {
  const int fresh = fresh_id(term);
  const auto sum = as_plain(term, fresh);
  if (!sum || sum->op != Op::Add) return std::nullopt;
  const Loop loop(sum->axis, {member(Op::Add, sum->body)});
  for (const Term& comparison : comparisons(loop)) {
    const AtomPtr remainder = tested_remainder(comparison);
    if (!remainder || !masks_every_body(loop, comparison, false)) continue;
    const std::vector<Expr> digits = digits_of(sum->body, sum->axis, fresh + 1);
    const Term tested = with_digits(index_term(remainder->a), sum->axis, digits);
    for (size_t i = 0; i < digits.size(); i++) {
      const int64_t step = slope(tested, digits[i]).value_or(0), modulus = offset_of(remainder->b);
      if (step % modulus == 0) continue;
      const Expr rest = tested->index[0] - step * digits[i];
      if (std::ranges::any_of(digits, [&](const Expr& x) { return mentions(rest, x); })) continue;
      return Sieve{digits, with_digits(sum->body, sum->axis, digits), i, step, modulus, rest};
    }
  }
  return std::nullopt;
}

Term without_true_conditions(const Term& term) {
  return rewrite(term, [](const Term& t, Rewriter& self) {
    const Term inner = self.descend(t);
    if (!is_map(inner, Op::And) || inner->type != DType::Bool) return inner;
    const std::vector<Term>& x = inner->operands;
    return is_number(x[0], 1) ? x[1] : is_number(x[1], 1) ? x[0] : inner;
  });
}

/// The values of the digit that may pass are `period` apart. The body keeps its masks.
Term sum_of_passing(Sieve sieve) {
  const int64_t common = std::gcd(sieve.slope, sieve.modulus), period = sieve.modulus / common;
  int64_t inverse = 1;
  while ((inverse * (sieve.slope / common) + 1) % period != 0) inverse++;
  const Expr old = sieve.digits[sieve.digit];
  Expr& fewer = sieve.digits[sieve.digit];
  fewer = make_axis(id_of(old), ceil_div(extent_of(old), period));
  const Expr place = fewer * period + sieve.rest / common * inverse % period;
  const Term body = without_true_conditions(
      masked(Op::Add, substitute(sieve.body, {{id_of(old), min(place, extent_of(old) - 1)}}),
             map(Op::LessThan, {index_term(place), index_term(extent_of(old))})));
  std::erase(sieve.digits, Expr(0));
  if (sieve.digits.empty()) return body;
  const int fresh = std::max(fresh_id(body), id_of(sieve.digits.back()) + 1);
  const Expr axis = make_axis(fresh, numel(extents_of(sieve.digits)));
  return fold(Op::Add, axis, without_digits(body, axis, sieve.digits));
}

/// The root with `size · quotient + remainder − shift` for the axis. That may pass the axis's ends,
/// and there nothing is stored.
Term with_remainder_axis(const Term& root, const Expr& axis, int64_t size, int64_t shift) {
  const Expr place = make_axis(id_of(axis), ceil_div(extent_of(axis) + shift, size)) * size +
                     make_axis(fresh_id(root), size) - shift;
  const Term exists =
      map(Op::And, {map(Op::LessThan, {index_term(-1), index_term(place)}),
                    map(Op::LessThan, {index_term(place), index_term(extent_of(axis))})});
  std::vector<Term> stores;
  for (const Term& old : root->operands) {
    TermNode node = *substitute(old, {{id_of(axis), place}});
    if (depends_on(old, axis))
      node.operands[1] = without_true_conditions(map(Op::And, {node.operands[1], exists}));
    stores.push_back(make(std::move(node)));
  }
  return group(stores);
}

/// Splits one free axis that a sieve tests, or returns null.
Term split_tested_axis(const Term& root) {
  const auto is_plain = [](const Term& store) {
    return store->write == Write::Set && store->index.back().constant();
  };
  if (root->has_scans || !std::ranges::all_of(root->operands, is_plain)) return nullptr;
  for (const Term& closed : outer_folds(root)) {
    const int fresh = fresh_id(root);
    const Loop loop = open(closed, fresh);
    for (const Term& comparison : comparisons(loop)) {
      const AtomPtr remainder = tested_remainder(comparison);
      if (!remainder || !masks_every_body(loop, comparison, false)) continue;
      const int64_t size = offset_of(remainder->b);
      for (const Expr& axis : root->axes) {
        if (slope(index_term(remainder->a), axis) == 1 && extent_of(axis).max() > size)
          return with_remainder_axis(root, axis, size, offset_of(remainder->a));
      }
    }
  }
  return nullptr;
}

Term sieve_sums(const Term& term) {
  return rewrite(term, [](const Term& t, Rewriter& self) {
    Term inner = t->height > 0 ? self.descend(t) : t;
    // Each step shortens the sum, so this ends.
    while (const auto sieve = as_sieve(inner)) inner = sum_of_passing(*sieve);
    return inner;
  });
}

}  // namespace

std::vector<Form> split_into_residues(const Form& form, const Derivation&) {
  const Term& old = form.stages[0];
  Term root = old;
  while (const Term split = split_tested_axis(root)) root = split;
  const bool is_split = !same(root, old);
  root = sieve_sums(root);
  if (same(root, old)) return {};
  // Past an axis's old ends, a load must still stay within its tensor.
  const auto keep_in_range = [&](TermNode& access) {
    const Param& param = form.params[access.id];
    if (access.kind == Kind::Load && is_split)
      access.index[0] = max(min(access.index[0], numel(param.shape) - 1), 0);
  };
  return {{form.params, {renumber(edit_accesses(root, keep_in_range))}, form.rules}};
}

}  // namespace snell
