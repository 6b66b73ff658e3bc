// The rules that let a scatter run in parallel. As written, its stores happen one after another,
// because two of them may have the same destination.
#include <algorithm>
#include <utility>

#include "algebra/rewrites.hpp"

namespace snell {

/// If an index grows by a constant along the scatter's axis, no two stores have the same
/// destination, so they need no order.
Term drop_needless_order(const Term& root) {
  TermNode store = *root->operands[0];
  const Expr ordered = store.index.back();
  const auto distinct = [&](const Expr& e) {
    const Atom* atom = as_atom(e);
    const Term value = atom && atom->kind == Atom::Kind::Loaded ? term_of(*atom) : index_term(e);
    return slope(value, ordered).value_or(0) != 0;
  };
  if (!std::any_of(store.index.begin(), store.index.end() - 1, distinct)) return root;
  store.index.back() = 0;
  return group({make(std::move(store))});
}

/// last-write: a scatter that overwrites can skip each store whose destination a later one has, and
/// then needs no order. For a few stores, comparing every pair costs less than running them in
/// turn.
Term keep_last_writes(const Term& root) {
  constexpr int64_t longest_list = 1024;
  TermNode store = *root->operands[0];
  const Expr own = std::exchange(store.index.back(), 0);
  if (store.write != Write::Set || own.constant() || extent_of(own).max() > longest_list)
    return root;
  const Expr other = make_axis(fresh_id(root), extent_of(own));
  const auto of_other = [&](const Term& t) { return substitute(t, {{id_of(own), other}}); };
  Term& guard = store.operands[1];
  Term replaces =
      map(Op::And, {map(Op::LessThan, {index_term(own), index_term(other)}), of_other(guard)});
  for (const Expr& e : store.index) {
    const Term destination = index_term(e);
    if (depends_on(destination, own))
      replaces = map(Op::And, {replaces, map(Op::Equal, {destination, of_other(destination)})});
  }
  if (replaces->axes.size() > 2 || replaces->height > 0) return root;
  const Term is_last = map(Op::Xor, {fold(Op::Max, other, replaces), number(DType::Bool, 1)});
  guard = map(Op::And, {guard, is_last});
  return group({make(std::move(store))});
}

/// atomic: a maximum has the same bits in any order, so its stores can all run at once.
std::vector<Form> raise_atomically(const Form& scatter, const Derivation& derivation) {
  TermNode store = *scatter.stages[0]->operands[0];
  const auto bytes = static_cast<int>(size_of(scatter.params[0].type));
  if (store.write != Write::Add || store.op != Op::Max || store.index.back().constant() ||
      bytes < 4 || bytes > derivation.target.atomic_bytes)
    return {};
  store.write = Write::Raise;
  store.index.back() = 0;
  Form form = scatter;
  form.stages = {group({make(std::move(store))})};
  return {form};
}

/// rank: a scatter that combines becomes three stages. The first lists the updates of each
/// destination, the second adds up each list in its original order, and the third writes the
/// totals.
std::vector<Form> group_additions(const Form& scatter, const Derivation&) {
  // The work is quadratic: every destination is compared with every other.
  constexpr int64_t longest = 1 << 17;
  const Term store = scatter.stages[0]->operands[0];
  const Expr update = store->index.back();
  if (store->write != Write::Add || update.constant() || extent_of(update).max() > longest ||
      store->height > 0 || store->loaded.size() != 1)
    return {};
  const Term key = store->loaded[0];
  const Term& guard = store->operands[1];
  if (!depends_on(key, update) || group({key, guard})->axes != key->axes) return {};

  const Expr other = make_axis(fresh_id(store), extent_of(update));
  const Term others = substitute(key, {{id_of(update), other}});
  const Term equal = map(Op::Equal, {others, key});
  const Term earlier = map(Op::LessThan, {index_term(other), index_term(update)});
  Loop loop(other);
  for (const Term& counted :
       {map(Op::LessThan, {others, key}), equal, map(Op::And, {equal, earlier})})
    loop.members.push_back(member(Op::Add, cast(DType::I32, counted)));
  const Term counts = close(loop);
  const Term smaller = pick(counts, 0), list_length = pick(counts, 1), before = pick(counts, 2);

  // For each update: where its destination's list starts, and that list's length if the update is
  // the first in it, else 0.
  Form form = scatter;
  const auto starts = static_cast<int>(form.params.size()), lengths = starts + 1,
             lists = starts + 2;
  std::vector<Expr> axes = key->axes;
  std::erase(axes, update);
  Shape shape = extents_of(axes);
  const Expr row = flatten(axes, shape) * extent_of(update);
  shape.push_back(extent_of(update));
  form.params.insert(form.params.end(), 3, {DType::I32, shape});
  const auto in_lists = [&](const Term& start, const Term& within) {
    return row + clamped(map(Op::Add, {start, within}), extent_of(update));
  };
  const Term zero = number(DType::I32, 0);
  const Term is_first = map(Op::And, {guard, map(Op::Equal, {before, zero})});
  const Term ranking = group(
      {snell::store(starts, {row + update}, smaller),
       snell::store(lengths, {row + update}, map(Op::Select, {is_first, list_length, zero})),
       snell::store(lists, {in_lists(smaller, before)}, cast(DType::I32, index_term(update)))});

  const auto own = [&](int param) {
    return cast(DType::I64, load(param, DType::I32, {row + update}));
  };
  const Term listed = load(lists, DType::I32, {in_lists(own(starts), index_term(other))});
  const Term value =
      substitute(store->operands[0], {{id_of(update), clamped(listed, extent_of(update))}});
  const Term term = map(Op::Select, {map(Op::LessThan, {index_term(other), own(lengths)}), value,
                                     literal(value->type, identity(store->op, value->type))});
  // The totals go through a buffer. Only a list's first update writes the destination, but the
  // others read it, and that would be a race within one stage.
  shape = extents_of(store->axes);
  const int totals = lists + 1;
  form.params.push_back({value->type, shape});
  const Expr &destination = store->index[0], position = flatten(store->axes, shape);
  const Term old = cast(value->type, load(0, form.params[0].type, {destination}));
  const Term adding =
      snell::store(totals, {position}, map(store->op, {old, fold(store->op, other, term)}));
  const Term writing = snell::store(0, {destination}, load(totals, value->type, {position}),
                                    map(Op::LessThan, {index_term(0), own(lengths)}));
  form.stages = {ranking, shrink_folds(group({adding})), group({writing})};
  form.rules.insert("shrink");
  form.bounded_length = 4;
  return {form};
}

}  // namespace snell
