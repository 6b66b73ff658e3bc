// A fold's states, and the loop that carries them. Each thread folds its own elements.
#include <algorithm>
#include <array>
#include <utility>

#include "codegen/emitter.hpp"

namespace snell {

Hash Emitter::state_key(const Nest::Fold& fold, size_t member, const Point& point) {
  return key(mix(member_key(fold.loop.members[member]), hash(fold.loop.axis)),
             fold.members[member].span.tile, point);
}

Value& Emitter::state(const Nest::Fold& fold, size_t member, const Point& point) {
  return running_[state_key(fold, member, point)];
}

void Emitter::for_each_state(const Nest::Fold& fold, size_t member,
                             const std::function<void(Value& state, const Point&)>& visit) {
  for_each_point(fold.members[member].span.tile, origin(),
                 [&](const Point& point) { visit(state(fold, member, point), point); });
}

/// Sets every state to its identity. If the fold `loops`, returns the variables that carry them.
Emitter::Carried Emitter::start(const Nest::Fold& fold, Scope* scope, bool loops) {
  Carried carried;
  for (size_t k = 0; k < fold.members.size() && role_ == Role::Consumer; k++) {
    const Term& term = fold.loop.members[k];
    const Nest::Member& member = fold.members[k];
    Value empty = code_.literal(term->type, identity(term->op, term->type));
    if (is_simd(member.span.spread)) empty = code_.broadcast(empty);
    if (member.multiplies()) {
      sums_[&member] = code_.fresh_name();
      code_.statement(scope, fmt::format("{} {}[{}];", name_of(term->type), sums_[&member],
                                         tiling_.points(member.span.tile)));
    }
    for_each_state(fold, k, [&](Value& state, const Point& point) {
      state = empty;
      // Without a loop or a repair, a product's first instruction overwrites its sums.
      if (member.multiplies() && (loops || term->operands.size() > 1)) {
        code_.statement(scope, fmt::format("{} = {};", sum_at(member, point), empty.text));
      } else if (loops) {
        carried.emplace_back(&state,
                             code_.snapshot(scope, empty.type, empty.simd, empty.text, true));
      }
    });
  }
  return carried;
}

/// Ends a round of a loop: the variables take the states, and stand for them from here on.
void Emitter::carry(const Carried& carried, Scope* scope) {
  for (const auto& [state, variable] : carried) {
    code_.statement(scope, fmt::format("{} = {};", variable.text, state->text));
    *state = variable;
  }
}

void Emitter::emit_steps(const TileOp& loop, Scope* parent) {
  const Expr& extent = nest_.axes[loop.axis].extent;
  const int64_t tile = tiling_[loop.axis].tile();
  emit_parts(loop, parent,
             {code_.index(extreme(loop.fold->loop.begin, false, extent) / tile),
              code_.index(ceil_div(extreme(loop.fold->loop.end, true, extent), tile))},
             loop.levels.size());
}

/// Folds a range of steps, in parts of the innermost so many of the loop's levels.
void Emitter::emit_parts(const TileOp& loop, Scope* parent, Values range, size_t levels) {
  const Expr& extent = nest_.axes[loop.axis].extent;
  const int64_t tile = tiling_[loop.axis].tile();
  const Expr steps = ceil_div(extent, tile);
  const auto bound = [&](int side) { return code_.variable(range[side], steps + 1); };
  const Carried carried = start(*loop.fold, parent, true);
  if (levels > 0) {
    const int64_t length = loop.levels[levels - 1];
    const Value counter = code_.open_loop(parent, index_type(steps));
    const Expr first = code_.variable(counter, ceil_div(steps, length)) * length;
    emit_parts(loop, counter.scope,
               {code_.index(max(bound(0), first)), code_.index(min(bound(1), first + length))},
               levels - 1);
    if (role_ == Role::Consumer) merge_part(*loop.fold, carried, counter.scope);
    carry(carried, counter.scope);
    return code_.close_loop(counter, code_.index(bound(0) / length),
                            code_.index(ceil_div(bound(1), length)));
  }
  if (loop.peels) {
    Expr unmasked = extreme(loop.fold->loop.end, false, extent) / tile;
    if (!loop.levels.empty()) unmasked = min(unmasked, bound(1));
    const Value edge = code_.index(max(unmasked, bound(0)));
    const auto before = std::pair(axes_, values_);
    axes_[loop.axis].interior = true;
    emit_range(loop, parent, {std::exchange(range[0], edge), edge}, carried);
    std::tie(axes_, values_) = before;
  }
  emit_range(loop, parent, range, carried);
}

void Emitter::emit_range(const TileOp& loop, Scope* parent, const Values& range,
                         const Carried& carried) {
  const int64_t tile = tiling_[loop.axis].tile();
  const Expr steps = ceil_div(nest_.axes[loop.axis].extent, tile);
  axes_[loop.axis].tile_start = code_.variable(range[0], steps + 1) * tile;
  emit(loop.before, parent);
  const Value counter = code_.open_loop(parent, index_type(steps));
  axes_[loop.axis].tile_start = code_.variable(counter, steps) * tile;
  for (const auto& [state, variable] : carried)
    *state = code_.snapshot(counter.scope, variable.type, variable.simd, variable.text);
  emit(loop.body, counter.scope);
  carry(carried, counter.scope);
  code_.close_loop(counter, range[0], range[1]);
}

/// The states are those of a part that has just been folded. Merges the `earlier` parts into them.
void Emitter::merge_part(const Nest::Fold& fold, const Carried& earlier, Scope* scope) {
  // For the earlier parts and for this one: the states before their repairs, and after them.
  std::array<std::unordered_map<Hash, Value>, 2> before, after;
  auto next = earlier.begin();
  for (size_t k = 0; k < fold.members.size(); k++) {
    const Term& member = fold.loop.members[k];
    for_each_state(fold, k, [&](const Value& state, const Point& at) {
      const Value& variable = next++->second;
      before[0][state_key(fold, k, at)] =
          code_.snapshot(scope, variable.type, variable.simd, variable.text);
      before[1][state_key(fold, k, at)] = state;
    });
    for (const int side : {0, 1}) {
      for (const auto& [name, old] : before[side]) previous_[name] = old;
      stateful_.clear();
      for_each_state(fold, k, [&](const Value&, const Point& at) {
        const Hash name = state_key(fold, k, at);
        after[side][name] =
            member->operands.size() > 1 ? value(member->operands[1], at) : before[side][name];
      });
    }
    for_each_state(fold, k, [&](Value& state, const Point& at) {
      const Hash name = state_key(fold, k, at);
      state = code_.apply(member->op, member->type, {after[0][name], after[1][name]});
    });
  }
}

void Emitter::repair(const Nest::Fold& fold, size_t k) {
  const Term& member = fold.loop.members[k];
  stateful_.clear();
  for_each_state(fold, k, [&](const Value& state, const Point& at) {
    previous_[state_key(fold, k, at)] = state;
  });
  if (member->operands.size() > 1)
    for_each_state(fold, k,
                   [&](Value& state, const Point& at) { state = value(member->operands[1], at); });
}

void Emitter::accumulate(const TileOp& op) {
  const Nest::Fold& fold = *op.fold;
  const auto add = [&](size_t k, const Point& at) {
    const Term &member = fold.loop.members[k], &body = member->operands[0];
    Value& total = state(fold, k, at);
    Value next;
    const bool dots = is_map(body, Op::Dot);
    if (member->op == Op::Add && (dots || (is_map(body, Op::Mul) && is_float(body->type)))) {
      next = code_.call(dots ? "dot_add" : "multiply_add", body->type,
                        {value(body->operands[0], at), value(body->operands[1], at), total});
    } else {
      next = code_.apply(member->op, body->type, {total, value(body, at)});
    }
    const auto exists = in_range(fold.axis, at);
    total = exists ? code_.apply(Op::Select, body->type, {*exists, next, total}) : next;
  };
  stateful_.clear();
  const auto add_step = [&](const auto& is_due) {
    for_each_point(only(fold.axis), origin(), [&](const Point& element) {
      for (const size_t k : op.members) {
        for_each_point(fold.members[k].span.tile, element, [&](const Point& at) {
          if (is_due(at)) add(k, at);
        });
      }
    });
  };
  // States that a core has no registers for go through the whole step a few at a time, so that
  // each is loaded and stored once.
  const Axes axes = fold.members[op.members.back()].span.tile;
  const double states = tiling_.points(axes);
  if (target_.lanes_are_threads || op.members.size() > 1 || states <= target_.registers)
    return add_step([](const Point&) { return true; });
  int longest = last_axis(axes);
  for_each_axis(axes, [&](int axis) {
    if (tiling_[axis].points() > tiling_[longest].points()) longest = axis;
  });
  const int count = tiling_[longest].points();
  // The other registers hold the step's operands.
  const double at_a_time = target_.registers / 8.0;
  const int each = static_cast<int>(std::ceil(at_a_time * count / states));
  for (int first = 0; first < count; first += each)
    add_step([&](const Point& at) { return at[longest] / each == first / each; });
}

}  // namespace snell
