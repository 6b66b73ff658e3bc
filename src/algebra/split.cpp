// The rules that turn a fold into a fold of partial folds.
#include <algorithm>
#include <bit>

#include "algebra/rewrites.hpp"

namespace snell {
namespace {

/// The fold over one part of `whole`'s range. The free axis `part` says which.
Term partial_fold(const Loop& whole, const Expr& part, const Expr& length, int axis_id) {
  const Expr& extent = extent_of(whole.axis);
  const Expr& parts = extent_of(part);
  Loop loop(make_axis(axis_id, length));
  // With bounds, the parts take elements round-robin, so all have work whatever the bounds are.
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
        node.operands[0] = masked(t->op, node.operands[0], exists);
        if (t->kind != Kind::Member) node.index = {loop.axis};
        return make(std::move(node));
      })->operands;
  return close(loop);
}

}  // namespace

/// A fold over `parts` partial folds of that length. Axis ids from `fresh` up must be unused.
Term split_fold(const Term& fold, const Expr& parts, const Expr& length, int fresh) {
  const Loop whole = open(fold, fresh);
  Loop outer(make_axis(fresh + 1, parts));
  const Term partial = partial_fold(whole, outer.axis, length, fresh + 2);
  std::map<Hash, int> places;
  for (const Term& old : whole.members) {
    const auto k = static_cast<int>(places.size());
    places[member_key(old)] = k;
    outer.members.push_back(member(old->op, pick(partial, k)));
    if (old->operands.size() == 1) continue;
    // The repair is used twice: on the partial result that is added, and on the accumulator.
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

Term split_fold(const Term& fold, int64_t parts, int fresh) {
  const Expr length = ceil_div(extent_of(fold->index[0]), parts);
  // An axis of extent 1 would simplify to the constant 0.
  return split_fold(fold, parts, length == 1 ? 2 : length, fresh);
}

/// Fold_k f(k / n, k % n) → Fold_b Fold_i f(b, i)
std::vector<Term> split_blocks(const Term& member, const MembersOf&) {
  const auto plain = as_plain(member, fresh_id(member));
  const auto size = plain ? block_size(plain->body, plain->axis) : std::nullopt;
  if (!size) return {};
  return {in_blocks(*plain, *size)};
}

/// One stage stores the fold's partial results, and a second folds them. A product stores whole
/// tiles, so each of its parts lies by itself.
std::vector<Form> split_into_stages(Form form, const Term& fold, int64_t parts, bool is_product) {
  const int fresh = fresh_id(form.stages[0]);
  form.stages[0] = replace(form.stages[0], fold, split_fold(fold, parts, fresh));
  const auto is_partial = [&](const Term& inner) {
    const bool inside = !inner->axes.empty() && id_of(inner->axes.back()) >= fresh;
    return inside && extent_of(inner->axes.back()) == parts;
  };
  return store_fold(std::move(form), is_partial, is_product && fold->axes.size() > 1);
}

/// split: spreads the longest fold over more jobs, for a kernel that has few outputs (split-K).
std::vector<Form> split_longest_fold(const Form& whole, const Derivation& derivation) {
  const Term& root = whole.stages[0];
  const auto length = [](const Term& fold) { return typical(extent_of(fold->index[0])); };
  const std::vector<Term> folds = outer_folds(root);
  if (folds.empty()) return {};
  const Term longest = *std::ranges::max_element(folds, {}, length);
  if (length(longest) < 1024 || volume(longest) > 16.0 * static_cast<double>(length(longest)))
    return {};
  const auto most =
      static_cast<int64_t>(std::bit_floor(std::clamp<uint64_t>(length(longest) / 512, 4, 2048)));
  std::vector<Form> forms;
  // A matrix product's tiles are large, so few parts give each unit one.
  constexpr double product_tile = 128 * 128;
  const auto filling = static_cast<int64_t>(std::bit_floor(
      static_cast<uint64_t>(derivation.target.units * product_tile / volume(longest))));
  const bool is_product = derivation.kernel.operands && longest->height == 1;
  for (const int64_t parts : {most, most / 4, is_product && filling < most / 4 ? filling : 0}) {
    if (parts < 4) continue;
    std::ranges::move(split_into_stages(whole, longest, parts, is_product),
                      std::back_inserter(forms));
  }
  return forms;
}

}  // namespace snell
