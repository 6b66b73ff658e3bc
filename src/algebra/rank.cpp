// rank: additions at loaded places need no order once those for each place are listed together.
#include <algorithm>

#include "algebra/rules.hpp"

namespace snell {

std::optional<Form> ranked_form(Form form) {
  // Every place is compared with every other.
  constexpr int64_t longest = 1 << 17;
  const Term store = form.stages[0]->operands[0];
  const Expr turn = store->index.back();
  if (store->write != Write::Add || turn.constant() || extent_of(turn).max() > longest ||
      store->height > 0 || store->loaded.size() != 1)
    return std::nullopt;
  const Term key = store->loaded[0];
  const Term& guard = store->operands[1];
  if (!depends_on(key, turn) || group({key, guard})->axes != key->axes) return std::nullopt;

  const Expr other = make_axis(fresh_id(store), extent_of(turn));
  const Term others = substitute(key, {{id_of(turn), other}});
  const Term equal = map(Op::Equal, {others, key});
  const Term earlier = map(Op::LessThan, {index_term(other), index_term(turn)});
  Loop loop(other);
  for (const Term& counted :
       {map(Op::LessThan, {others, key}), equal, map(Op::And, {equal, earlier})})
    loop.members.push_back(member(Op::Add, cast(DType::I32, counted)));
  const Term counts = close(loop);
  const Term smaller = pick(counts, 0), alike = pick(counts, 1), before = pick(counts, 2);

  // For each key: where its list starts, and the list's length if it comes first there, else 0.
  const auto starts = static_cast<int>(form.params.size()), lengths = starts + 1,
             lists = starts + 2;
  std::vector<Expr> axes = key->axes;
  std::erase(axes, turn);
  Shape shape;
  for (const Expr& axis : axes) shape.push_back(extent_of(axis));
  const Expr row = flatten(axes, shape) * extent_of(turn);
  shape.push_back(extent_of(turn));
  form.params.insert(form.params.end(), 3, {DType::I32, shape});
  const auto in_lists = [&](const Term& start, const Term& within) {
    return row + clamped(map(Op::Add, {start, within}), extent_of(turn));
  };
  const Term always = number(DType::Bool, 1), zero = number(DType::I32, 0);
  const Term leads = map(Op::And, {guard, map(Op::Equal, {before, zero})});
  const Term ranking =
      group({snell::store(starts, {row + turn}, smaller, always),
             snell::store(lengths, {row + turn}, map(Op::Select, {leads, alike, zero}), always),
             snell::store(lists, {in_lists(smaller, before)}, cast(DType::I32, index_term(turn)),
                          always)});

  const auto own = [&](int param) {
    return cast(DType::I64, load(param, DType::I32, {row + turn}));
  };
  const Term listed = load(lists, DType::I32, {in_lists(own(starts), index_term(other))});
  const Term value =
      substitute(store->operands[0], {{id_of(turn), clamped(listed, extent_of(turn))}});
  const Term term = map(Op::Select, {map(Op::LessThan, {index_term(other), own(lengths)}), value,
                                     literal(value->type, identity(store->op, value->type))});
  // Only the first of a list writes, but the others would read its place meanwhile.
  shape.clear();
  for (const Expr& axis : store->axes) shape.push_back(extent_of(axis));
  const int totals = lists + 1;
  form.params.push_back({value->type, shape});
  const Expr &place = store->index[0], position = flatten(store->axes, shape);
  const Term old = cast(value->type, load(0, form.params[0].type, {place}));
  const Term adding =
      snell::store(totals, {position}, map(store->op, {old, fold(store->op, other, term)}), always);
  const Term writing = snell::store(0, {place}, load(totals, value->type, {position}),
                                    map(Op::LessThan, {index_term(0), own(lengths)}));
  form.stages = {ranking, shrink_folds(group({adding})), group({writing})};
  form.rules.insert({"rank", "shrink"});
  form.bounded_length = 4;
  return form;
}

}  // namespace snell
