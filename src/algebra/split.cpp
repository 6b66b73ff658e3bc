// split: a fold is a fold of partial folds.
#include "algebra/rules.hpp"

namespace snell {
namespace {

/// The part of `whole` that the free axis `part` names.
Term partial_fold(const Loop& whole, const Expr& part, int axis_id) {
  const Expr& extent = extent_of(whole.axis);
  const Expr& parts = extent_of(part);
  Expr length = ceil_div(extent, parts);
  if (length == 1) length = 2;  // An axis of one element is no axis.
  Loop loop(make_axis(axis_id, length));
  // Dealing the elements out in turn keeps every part busy, whatever the bounds turn out to be.
  const Expr position = whole.bounded() ? loop.axis * parts + part : part * length + loop.axis;
  if (whole.bounded()) {
    loop.begin = map(Op::Div, {whole.begin, index_term(parts)});
    loop.end = map(Op::Add, {map(Op::Div, {whole.end, index_term(parts)}), index_term(1)});
  }
  const Term exists = map(Op::LessThan, {index_term(position), index_term(extent)});
  const Term members =
      substitute(group(whole.members), {{id_of(whole.axis), min(position, extent - 1)}});
  loop.members =
      rewrite(members, [&](const Term& t, Rewriter& self) {
        if (t->kind != Kind::Group && t->kind != Kind::Member && !t->stateful) return t;
        Term inner = self.descend(t);
        if (t->kind != Kind::Member && t->kind != Kind::Running && t->kind != Kind::Previous)
          return inner;
        TermNode node = *inner;
        const auto guarded = [&](const Term& x) {
          return map(Op::Select, {exists, x, literal(t->type, identity(t->op, t->type))});
        };
        // A sum of products stays one.
        Term& body = node.operands[0];
        body = t->op == Op::Add && is_map(body, Op::Mul)
                   ? map(Op::Mul, {guarded(body->operands[0]), guarded(body->operands[1])})
                   : guarded(body);
        if (t->kind != Kind::Member) node.index = {loop.axis};
        return make(std::move(node));
      })->operands;
  return close(loop);
}

}  // namespace

Term split_fold(const Term& fold, int64_t parts, int fresh) {
  const Loop whole = open(fold, fresh);
  Loop outer(make_axis(fresh + 1, parts));
  const Term partial = partial_fold(whole, outer.axis, fresh + 2);
  std::map<Hash, int> places;
  for (const Term& old : whole.members) {
    const auto k = static_cast<int>(places.size());
    places[member_key(old)] = k;
    outer.members.push_back(member(old->op, pick(partial, k)));
    if (old->operands.size() == 1) continue;
    // One repair brings both the arriving part and the state up to the new running values.
    const auto repair = [&](bool of_part) {
      return rewrite(old->operands[1], [&](const Term& t, Rewriter& self) {
        if (t->kind != Kind::Running && t->kind != Kind::Previous)
          return t->stateful ? self.descend(t) : t;
        const int place = places.at(member_key(t));
        return of_part && t->kind == Kind::Previous
                   ? pick(partial, place)
                   : state_of(t->kind, outer.members[place], outer.axis);
      });
    };
    outer.members[k] = member(old->op, repair(true));
    outer.members[k] = member(old->op, outer.members[k]->operands[0], repair(false));
  }
  return close(outer);
}

}  // namespace snell
