// Folds. Each thread folds its own elements into its own state, and the states are then merged:
// across lanes by shuffles, and across warps through shared memory.
#include <algorithm>
#include <utility>

#include "codegen/emitter.hpp"

namespace snell {

Emitter::Partial& Emitter::state(const Nest::Fold& fold, size_t member, const Point& point) {
  return running_[key(mix(member_key(fold.loop.members[member]), hash(fold.loop.axis)),
                      fold.members[member].span.tile, point)];
}

/// A bound that is right for every point and every thread of the job, since they loop together.
Expr Emitter::loop_bound(const Term& bound, const Expr& extent, bool is_begin, const Point& point) {
  if (bound->kind == Kind::Literal || (bound->kind == Kind::Index && bound->axes.empty())) {
    return max(min(bound->kind == Kind::Index ? bound->index[0] : bound->value.bits, extent), 0);
  }
  const Nest::Span& span = nest_.span(bound);
  const Value limit = code_.convert(DType::I64, code_.index(extent));
  const auto mirrored = [&](const Value& x) { return is_begin ? code_.infix(limit, "-", x) : x; };
  Partial widest{Code::integer(DType::I64, 0), Op::Max, span.spread, span.spread};
  for_each_point(span.tile, point, [&](const Point& at) {
    const Value below = code_.call("op_min", DType::I64, {value(bound, at), limit});
    const Value within = code_.apply(Op::Max, DType::I64, {below, Code::integer(DType::I64, 0)});
    widest.value = code_.apply(Op::Max, DType::I64, {widest.value, mirrored(within)});
  });
  combine({&widest});
  return code_.variable(mirrored(widest.value), extent + 1);
}

void Emitter::fold(const Term& closed, const Point& point) {
  const Nest::Fold& fold = nest_.folds.at(closed->hash);
  const int id = id_of(fold.loop.axis);
  const Expr& extent = nest_.axes[id].extent;
  const int64_t tile = schedule_[id].tile();
  const Expr steps = ceil_div(extent, tile);
  std::vector<Partial*> states;
  for (size_t k = 0; k < fold.members.size(); k++) {
    const Term& member = fold.loop.members[k];
    Value start = Code::literal(member->type, identity(member->op, member->type));
    if (is_simd(fold.members[k].span.spread)) start = code_.broadcast(start);
    for_each_point(fold.members[k].span.tile, point, [&](const Point& at) {
      *states.emplace_back(&state(fold, k, at)) = {start, member->op, fold.members[k].over,
                                                   fold.members[k].span.spread};
    });
  }
  if (steps == 1) {
    step(fold, point);
    return merge(fold, point);
  }

  const Value begin = code_.index(loop_bound(fold.loop.begin, extent, true, point) / tile);
  const Value end = code_.index(ceil_div(loop_bound(fold.loop.end, extent, false, point), tile));
  Values outer = {begin, end};
  for_each_axis(nest_.axes[id].around,
                [&](int axis) { outer.push_back({.scope = axes_[axis].loop}); });
  Scope* parent = code_.scope_of(outer);
  const Value counter = code_.open_loop(parent, index_type(steps));
  axes_[id].loop = counter.scope;
  axes_[id].start = axes_[id].start + code_.variable(counter, steps) * tile;
  Values carried;
  for (Partial* partial : states) {
    const Value& start = partial->value;
    carried.push_back(code_.snapshot(parent, start.type, start.simd, start.text, true));
    partial->value = code_.snapshot(counter.scope, start.type, start.simd, carried.back().text);
  }
  step(fold, point);
  for (size_t i = 0; i < states.size(); i++) {
    code_.statement(counter.scope, fmt::format("{} = {};", carried[i].text, states[i]->value.text));
    states[i]->value = carried[i];
  }
  code_.close_loop(counter, begin, end);
  merge(fold, point);
}

void Emitter::repair(const Nest::Fold& fold, size_t k, const Point& point) {
  const Term& member = fold.loop.members[k];
  const Axes tile = fold.members[k].span.tile;
  stateful_.clear();
  for_each_point(tile, point, [&](const Point& at) {
    previous_[key(mix(member_key(member), hash(fold.loop.axis)), tile, at)] =
        state(fold, k, at).value;
  });
  if (member->operands.size() == 1) return;
  for_each_point(tile, point, [&](const Point& at) {
    state(fold, k, at).value = value(member->operands[1], at);
  });
}

void Emitter::step(const Nest::Fold& fold, const Point& point) {
  const int axis = id_of(fold.loop.axis);
  const std::vector<Term>& members = fold.loop.members;
  const auto accumulate = [&](size_t k, const Point& at) {
    const Term& body = members[k]->operands[0];
    Value next;
    if (members[k]->op == Op::Add && is_map(body, Op::Mul) && is_float(body->type)) {
      const Value left = value(body->operands[0], at);
      const Value right = value(body->operands[1], at);
      next = code_.call("multiply_add", body->type, {left, right, state(fold, k, at).value});
    } else {
      const Value element = value(body, at);
      next = code_.apply(members[k]->op, body->type, {state(fold, k, at).value, element});
    }
    Value& total = state(fold, k, at).value;
    const auto exists = in_range(axis, at);
    total = exists ? code_.apply(Op::Select, body->type, {*exists, next, total}) : next;
  };
  // Members that read no state take each element together, while it is in a register.
  for (size_t first = 0, end = 1; first < members.size(); first = end++) {
    while (end < members.size() && !members[end]->stateful) end++;
    for (size_t k = first; k < end; k++) repair(fold, k, point);
    for_each_point(only(axis), point, [&](const Point& element) {
      for (size_t k = first; k < end; k++)
        for_each_point(fold.members[k].span.tile, element,
                       [&](const Point& at) { accumulate(k, at); });
    });
  }
}

void Emitter::merge(const Nest::Fold& fold, const Point& point) {
  const int axis = id_of(fold.loop.axis);
  const bool is_spread = schedule_[axis].lanes * schedule_[axis].warps > 1;
  std::vector<Partial*> waiting;
  std::vector<Term> unfinished;
  for (size_t k = 0; k < fold.members.size(); k++) {
    if (fold.members[k].deferred) continue;
    const Term& member = fold.loop.members[k];
    const auto is_needed = [&](const Term& earlier) {
      return contains(member, state_of(Kind::Running, earlier, fold.loop.axis));
    };
    if (member->stateful && std::ranges::any_of(unfinished, is_needed)) {
      combine(std::exchange(waiting, {}));
      unfinished.clear();
    }
    if (is_spread) repair(fold, k, point);
    unfinished.push_back(member);
    for_each_point(fold.members[k].span.tile, point,
                   [&](const Point& at) { waiting.push_back(&state(fold, k, at)); });
  }
  combine(waiting);
}

/// Leaves the whole result in every thread that had a part of it.
void Emitter::combine(const std::vector<Partial*>& partials) {
  std::vector<Partial*> across_warps;
  for (Partial* partial : partials) {
    Value& total = partial->value;
    for_each_axis(partial->over, [&](int axis) {
      const int stride = layout_.strides[axis].lane;
      if (is_simd(only(axis))) total = code_.broadcast(total);
      for (int distance = schedule_[axis].lanes / 2; distance > 0; distance /= 2) {
        total = code_.apply(partial->op, total.type,
                            {total, code_.call(fmt::format("swap_lanes<{}>", distance * stride),
                                               total.type, {total})});
      }
      if (is_simd(only(axis))) total = code_.define(total.type, false, total.text + "[0]", {total});
    });
    if (places(schedule_, partial->over, &Digits::warps) > 1) across_warps.push_back(partial);
  }
  if (!across_warps.empty()) exchange(across_warps);
}

void Emitter::exchange(const std::vector<Partial*>& partials) {
  Values all;
  for (const Partial* partial : partials) all.push_back(partial->value);
  Scope* scope = code_.scope_of(all);
  // In a loop, the last round's reads must be over.
  if (scope->parent) code_.barrier(scope);
  std::vector<std::pair<std::string, Expr>> places_read;
  for (const Partial* partial : partials) {
    const Axes kept = partial->spread & ~partial->over;
    Expr row;
    Expr column;
    for_each_axis(kept, [&](int axis) {
      row = (row * schedule_[axis].warps + axes_[axis].warp) * schedule_[axis].lanes +
            axes_[axis].lane;
    });
    for_each_axis(partial->over,
                  [&](int axis) { column = column * schedule_[axis].warps + axes_[axis].warp; });
    const int rows =
        places(schedule_, kept, &Digits::warps) * places(schedule_, kept, &Digits::lanes);
    const int columns = places(schedule_, partial->over, &Digits::warps);
    const Value& part = partial->value;
    const std::string table =
        fmt::format("(({}*)(shared + {}))", name_of(part.type), shared_bytes_);
    shared_bytes_ += (static_cast<int64_t>(size_of(part.type)) * rows * columns + 15) / 16 * 16;
    const std::string write =
        fmt::format("{}[{}] = {};", table, code_.index(column * rows + row).text, part.text);
    const auto leader = leads(kept, partial->spread);
    code_.statement(scope, leader ? fmt::format("if ({}) {}", leader->text, write) : write);
    places_read.emplace_back(table, row);
  }
  code_.barrier(scope);
  for (size_t i = 0; i < partials.size(); i++) {
    Partial& partial = *partials[i];
    const Axes kept = partial.spread & ~partial.over;
    const int rows =
        places(schedule_, kept, &Digits::warps) * places(schedule_, kept, &Digits::lanes);
    const DType type = partial.value.type;
    const std::string row = code_.index(places_read[i].second).text;
    for (int column = 0; column < places(schedule_, partial.over, &Digits::warps); column++) {
      const Value part = code_.snapshot(
          scope, type, false, fmt::format("{}[{} + {}]", places_read[i].first, row, column * rows));
      partial.value = column == 0 ? part : code_.apply(partial.op, type, {partial.value, part});
    }
  }
}

}  // namespace snell
