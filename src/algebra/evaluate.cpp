#include "algebra/evaluate.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "graph/node.hpp"

namespace snell {

int64_t Evaluator::value(const Expr& e) {
  return evaluate(e, [&](const Atom& atom) -> int64_t {
    if (atom.kind == Atom::Kind::Symbol) return symbols_[atom.id];
    if (atom.kind == Atom::Kind::Axis) return positions_[atom.id];
    return std::max<int64_t>(std::min(value(term_of(atom)).bits, value(atom.a) - 1), 0);
  });
}

Hash Evaluator::point(const Term& term) {
  Hash result = term->hash;
  for (const Expr& axis : term->axes) result = mix(result, positions_[id_of(axis)]);
  return result;
}

Scalar Evaluator::value(const Term& term) {
  if (term->kind != Kind::Map || term->stateful) return compute(term);
  const Hash at = point(term);
  auto& entry = recent_[at % recent_.size()];
  if (entry.first != at) entry = {at, compute(term)};
  return entry.second;
}

Scalar Evaluator::compute(const Term& term) {
  const std::vector<Term>& x = term->operands;
  switch (term->kind) {
    case Kind::Literal:
      return term->value;
    case Kind::Index:
      return {value(term->index[0])};
    case Kind::Load: {
      std::array<int64_t, max_rank> index;
      for (size_t i = 0; i < term->index.size(); i++) index[i] = value(term->index[i]);
      return loader_(term, {index.data(), term->index.size()});
    }
    case Kind::Map: {
      if (term->op == Op::Select) return value(value(x[0]).bits ? x[1] : x[2]);
      Scalar operands[3];
      for (size_t i = 0; i < x.size(); i++) operands[i] = value(x[i]);
      return apply(term->op, term->type, x.back()->type, std::span(operands, x.size()));
    }
    case Kind::Pick:
      return run(x[0])[term->id];
    case Kind::Scan:
      return prefixes(term)[value(term->index[0])];
    case Kind::Running:
      return running_.at(member_key(term));
    case Kind::Previous:
      return previous_.at(member_key(term));
    default:
      throw InternalError("internal error: this term has no value");
  }
}

const std::vector<Scalar>& Evaluator::prefixes(const Term& scan) {
  const Expr& axis = scan->index[0];
  const int64_t position = value(axis), extent = value(extent_of(axis));
  bind(axis, 0);
  const Hash row = point(scan);
  if (!folds_.contains(row)) {
    std::vector<Scalar> totals(extent);
    Scalar total = identity(scan->op, scan->type);
    for (int64_t turn = 0; turn < extent; turn++) {
      const int64_t i = is_reversed(scan) ? extent - 1 - turn : turn;
      bind(axis, i);
      const Scalar pair[] = {total, value(scan->operands[0])};
      totals[i] = total = apply(scan->op, scan->type, scan->type, pair);
    }
    folds_[row] = std::move(totals);
  }
  bind(axis, position);
  return folds_[row];
}

const std::vector<Scalar>& Evaluator::run(const Term& fold) {
  const Hash at = point(fold);
  if (const auto found = folds_.find(at); found != folds_.end()) return found->second;
  const Expr& axis = fold->index[0];
  const std::span<const Term> members = std::span(fold->operands).subspan(2);
  const int64_t begin = std::max<int64_t>(value(fold->operands[0]).bits, 0);
  const int64_t end = std::min(value(fold->operands[1]).bits, value(extent_of(axis)));
  // An enclosing fold may have an axis with the same id, so save its position.
  const int64_t shadowed = positions_[id_of(axis)];
  // It may also have an equal member, such as a count, so save its accumulators too.
  auto enclosing = std::pair(std::exchange(running_, {}), std::exchange(previous_, {}));
  std::vector<Scalar> states;
  for (const Term& member : members) states.push_back(identity(member->op, member->type));
  for (int64_t i = begin; i < end; i++) {
    bind(axis, i);
    for (size_t k = 0; k < members.size(); k++) {
      const Term& member = members[k];
      previous_[member_key(member)] = states[k];
      const Scalar pair[] = {member->operands.size() > 1 ? value(member->operands[1]) : states[k],
                             value(member->operands[0])};
      running_[member_key(member)] = states[k] =
          apply(member->op, member->type, member->type, pair);
    }
  }
  bind(axis, shadowed);
  std::tie(running_, previous_) = std::move(enclosing);
  return folds_[at] = std::move(states);
}

}  // namespace snell
