#include "algebra/contraction.hpp"

#include <algorithm>

namespace snell {
namespace {

std::optional<Contraction> as_contraction(const Term& summand, const Expr& depth,
                                          const Expr& rows) {
  const std::vector<Term> parts = factors(summand);
  std::vector<Term> left;
  std::ranges::copy_if(parts, std::back_inserter(left),
                       [&](const Term& part) { return depends_on(part, rows); });
  const Term with_rows = group(left);
  const auto is_new = [&](const Expr& axis) { return !depends_on(with_rows, axis); };
  std::vector<Term> right;
  left.clear();
  // A product is taken apart only where it has to be: in another order it might overflow.
  for (std::vector<Term> pending = {summand}; !pending.empty();) {
    const Term part = pending.back();
    pending.pop_back();
    if (std::ranges::none_of(part->axes, is_new)) {
      left.push_back(part);
    } else if (depends_on(part, rows)) {
      pending.insert(pending.end(), part->operands.rbegin(), part->operands.rend());
    } else {
      right.push_back(part);
    }
  }
  Contraction found{product(summand->type, left), product(summand->type, right)};
  if (!depends_on(with_rows, depth) || !depends_on(found.right, depth) || found.right->stateful)
    return std::nullopt;
  for (const Expr& axis : found.right->axes) {
    if (is_new(axis) && (found.columns == 0 || length_of(axis) >= length_of(found.columns)))
      found.columns = axis;
  }
  return found;
}

std::vector<Contraction> as_contractions(const Term& member, const Expr& depth, const Expr& rows) {
  std::vector<Contraction> all;
  for (const Term& summand : summands(member->operands[0])) {
    const auto found = as_contraction(summand, depth, rows);
    if (!found || summand->axes != member->operands[0]->axes) return {};
    all.push_back(*found);
    if (found->columns != all[0].columns) return {};
  }
  return all;
}

}  // namespace

std::vector<std::vector<Contraction>> contractions(const Loop& loop, const Expr& rows, DType type) {
  std::vector<std::vector<Contraction>> found(loop.members.size());
  for (size_t k = 0; k < found.size(); k++) {
    const Term& member = loop.members[k];
    if (member->op == Op::Add && member->type == type)
      found[k] = as_contractions(member, loop.axis, rows);
  }
  // If a member reads another's accumulator, the threads must merge their copies of that one at
  // every step. A maximum can be merged repeatedly; a sum would count its elements twice.
  for (const Term& member : loop.members) {
    const Term running = state_of(Kind::Running, member, loop.axis);
    if (member->op != Op::Max && contains(group(loop.members), running))
      found.assign(found.size(), {});
  }
  return found;
}

}  // namespace snell
