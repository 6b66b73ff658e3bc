// The threads' states of a fold become one: across lanes by shuffles, and across warps through a
// table in shared memory.
#include "codegen/emitter.hpp"

namespace snell {

/// Leaves the whole result in every lane that had a part of it.
void Emitter::merge_lanes(const Nest::Fold& fold, size_t k) {
  for_each_state(fold, k, [&](Value& total, const Point&) {
    for_each_axis(fold.members[k].over, [&](int axis) {
      if (is_simd(only(axis))) total = code_.broadcast(total);
      for (int distance = tiling_[axis].lanes / 2; distance > 0; distance /= 2) {
        const Value other = code_.swap_lanes(total, distance * layout_.strides[axis].lane);
        total = code_.apply(fold.loop.members[k]->op, total.type, {total, other});
      }
      if (is_simd(only(axis))) total = code_.define(total.type, false, total.text + "[0]", {total});
    });
  });
}

/// A table has a column for each warp that holds a part, and in it a row for each result.
Expr Emitter::table_byte(const Nest::Fold& fold, size_t k, const Expr& column, const Point& point) {
  const Nest::Member& member = fold.members[k];
  Expr place =
      layout_.streams() && fold.can_wait ? column * layout_.round + tile_in_round_ : column;
  for_each_axis(member.span.tile, [&](int axis) {
    place = place * program_.schedule[axis].tile() + in_tile(axis, point);
  });
  return layout_.tables.at(&member) +
         place * static_cast<int64_t>(size_of(fold.loop.members[k]->type));
}

void Emitter::share(const TileOp& op, Scope* scope) {
  std::map<std::tuple<Op, DType, Axes, Axes>, std::pair<size_t, std::vector<Share>>> alike;
  for (const size_t k : op.members) {
    const Term& term = op.fold->loop.members[k];
    const Nest::Member& member = op.fold->members[k];
    Expr column;
    for_each_axis(member.over,
                  [&](int axis) { column = column * tiling_[axis].warps + axes_[axis].warp; });
    auto& group = alike[{term->op, term->type, member.over, member.span.spread}];
    group.first = k;
    for_each_state(*op.fold, k, [&](const Value& part, const Point& point) {
      group.second.push_back({part, table_byte(*op.fold, k, column, point)});
    });
  }
  for (const auto& [kind, group] : alike)
    share_alike(group.second, std::get<Op>(kind), op.fold->members[group.first], scope);
}

/// While the registers pair off, a lane keeps one of each pair and trades the other away, which
/// halves the work at each step.
void Emitter::share_alike(std::vector<Share> shares, Op op, const Nest::Member& member,
                          Scope* scope) {
  const DType type = shares[0].part.type;
  Expr duplicate;  // It is 0 in one of the lanes that end up with the same parts.
  for_each_axis(member.over, [&](int axis) {
    for (int distance = tiling_[axis].lanes / 2; distance > 0; distance /= 2) {
      const Expr side = axes_[axis].lane / distance % 2;
      const bool trades = shares.size() % 2 == 0;
      const size_t count = trades ? shares.size() / 2 : shares.size();
      if (!trades) duplicate = duplicate + side * distance;
      for (size_t i = 0; i < count; i++) {
        const auto [own, other] = std::pair(shares[i], shares[(i + count) % shares.size()]);
        const auto by_side = [&](const Value& a, const Value& b) {
          return trades ? code_.apply(Op::Select, type, {*less(side, 1), a, b}) : a;
        };
        const Value given = by_side(other.part, own.part);
        const Value taken = code_.swap_lanes(given, distance * layout_.strides[axis].lane);
        shares[i] = {code_.apply(op, type, {by_side(own.part, other.part), taken}),
                     own.byte + side * (other.byte - own.byte)};
      }
      shares.resize(count);
    }
  });
  const auto writes = both(leads(member.span.spread, member.span.spread), less(duplicate, 1));
  for (const auto& [part, byte] : shares)
    code_.statement(scope, writes, store_elements(shared_address(type, byte), {part}));
}

void Emitter::collect(const Nest::Fold& fold, size_t k, Scope* scope) {
  const Term& term = fold.loop.members[k];
  for_each_state(fold, k, [&](Value& total, const Point& point) {
    for (int column = 0; column < tiling_.warps(fold.members[k].over); column++) {
      const Value address = shared_address(term->type, table_byte(fold, k, column, point));
      const Value part = code_.snapshot(scope, term->type, false,
                                        code_.syntax().load(name_of(term->type), address.text));
      total = column == 0 ? part : code_.apply(term->op, term->type, {total, part});
    }
  });
}

}  // namespace snell
