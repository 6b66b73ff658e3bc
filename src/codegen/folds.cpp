// Folds. Each thread folds its own elements into its own state, and the states are then merged:
// across lanes by shuffles, and across warps through shared memory.
#include <algorithm>
#include <array>
#include <utility>

#include "codegen/emitter.hpp"

namespace snell {

Hash Emitter::state_key(const Nest::Fold& fold, size_t member, const Point& point) {
  return key(mix(member_key(fold.loop.members[member]), hash(fold.loop.axis)),
             fold.members[member].span.tile, point);
}

Emitter::Partial& Emitter::state(const Nest::Fold& fold, size_t member, const Point& point) {
  return running_[state_key(fold, member, point)];
}

void Emitter::fold(const Term& closed, const Point& point) {
  const Nest::Fold& fold = nest_.folds.at(closed->hash);
  const int id = id_of(fold.loop.axis);
  const Expr& extent = nest_.axes[id].extent;
  const int64_t tile = schedule_[id].tile();
  const bool loops = ceil_div(extent, tile) != 1;
  Values outer;
  if (loops)
    outer = {code_.index(extreme(fold.loop.begin, false, extent) / tile),
             code_.index(ceil_div(extreme(fold.loop.end, true, extent), tile))};
  const Values range = outer;
  for_each_axis(nest_.axes[id].around,
                [&](int axis) { outer.push_back({.scope = axes_[axis].loop}); });
  Scope* parent = code_.scope_of(outer);

  std::vector<int> kept;
  if (loops) {
    kept = fold_in_levels(fold, point, parent, range, levels_of(nest_, fold, schedule_, target_));
  } else {
    start(fold, point, parent, false);
    step(fold, point, parent);
  }
  for (size_t k = 0; k < fold.members.size(); k++) {
    if (fold.members[k].product) read_sums(fold, k, point, parent);
  }
  for (const int channel : kept) code_.statement(parent, fmt::format("c{}.release(0);", channel));
  if (!fold.parked) merge(fold, point);
}

/// Sets every state to its identity. If the fold `loops`, returns the variables that carry them.
Emitter::Carried Emitter::start(const Nest::Fold& fold, const Point& point, Scope* scope,
                                bool loops) {
  Carried carried;
  for (size_t k = 0; k < fold.members.size(); k++) {
    const Term& term = fold.loop.members[k];
    const Nest::Member& member = fold.members[k];
    if (member.product) {
      declare_sums(fold, k, scope, loops);
      continue;
    }
    Value empty = code_.literal(term->type, identity(term->op, term->type));
    if (is_simd(member.span.spread)) empty = code_.broadcast(empty);
    for_each_point(member.span.tile, point, [&](const Point& at) {
      Partial& partial = state(fold, k, at) = {empty, term->op, member.over, member.span.spread};
      if (loops)
        carried.emplace_back(&partial,
                             code_.snapshot(scope, empty.type, empty.simd, empty.text, true));
    });
  }
  return carried;
}

/// Ends a round of a loop: the variables take the states, and stand for them from here on.
void Emitter::carry(const Carried& carried, Scope* scope) {
  for (const auto& [partial, variable] : carried) {
    code_.statement(scope, fmt::format("{} = {};", variable.text, partial->value.text));
    partial->value = variable;
  }
}

/// Folds a range of steps, in parts of `levels.back()` steps if there are any levels. Returns the
/// channels that still hold a slot afterwards.
std::vector<int> Emitter::fold_in_levels(const Nest::Fold& fold, const Point& point, Scope* parent,
                                         Values range, std::span<const int64_t> levels) {
  const int id = id_of(fold.loop.axis);
  const Expr& extent = nest_.axes[id].extent;
  const int64_t tile = schedule_[id].tile();
  const Expr steps = ceil_div(extent, tile);
  const auto bound = [&](int side) { return code_.variable(range[side], steps + 1); };
  const Carried carried = start(fold, point, parent, true);
  if (!levels.empty()) {
    const int64_t length = levels.back();
    const Value counter = code_.open_loop(parent, index_type(steps));
    const Expr first = code_.variable(counter, ceil_div(steps, length)) * length;
    fold_in_levels(fold, point, counter.scope,
                   {code_.index(max(bound(0), first)), code_.index(min(bound(1), first + length))},
                   levels.first(levels.size() - 1));
    merge_part(fold, point, carried, counter.scope);
    carry(carried, counter.scope);
    code_.close_loop(counter, code_.index(bound(0) / length),
                     code_.index(ceil_div(bound(1), length)));
    return {};
  }
  // Beside matrix instructions or staged operands, masks would be much of the threads' work. So the
  // tiles that need none have a loop of their own.
  const bool uses_threads = std::ranges::any_of(
      fold.members, [](const Nest::Member& each) { return !each.product || each.product->left; });
  const bool has_edges = known_divisor(extent) % tile != 0 || !end_masks(fold.loop).empty();
  const bool is_tiled =
      nest_.axes[id].role >= Nest::Role::Columns || (is_staged(id) && !layout_.multiplication(id));
  if (uses_threads && has_edges && is_tiled) {
    Expr unmasked = extreme(fold.loop.end, false, extent) / tile;
    if (!levels_of(nest_, fold, schedule_, target_).empty()) unmasked = min(unmasked, bound(1));
    const Value edge = code_.index(max(unmasked, bound(0)));
    const auto before = std::pair(axes_, values_);
    axes_[id].interior = true;
    loop(fold, point, parent, {std::exchange(range[0], edge), edge}, carried);
    std::tie(axes_, values_) = before;
  }
  return loop(fold, point, parent, range, carried);
}

/// The states are those of a part that has just been folded. Merges the `earlier` parts into them.
void Emitter::merge_part(const Nest::Fold& fold, const Point& point, const Carried& earlier,
                         Scope* scope) {
  // For the earlier parts and for this one: the states before their repairs, and after them.
  std::array<std::unordered_map<Hash, Value>, 2> before, after;
  auto next = earlier.begin();
  for (size_t k = 0; k < fold.members.size(); k++) {
    const Term& member = fold.loop.members[k];
    const auto for_each_state = [&](const std::function<void(Hash, const Point&)>& visit) {
      for_each_point(fold.members[k].span.tile, point,
                     [&](const Point& at) { visit(state_key(fold, k, at), at); });
    };
    for_each_state([&](Hash name, const Point&) {
      const Value& variable = next++->second;
      before[0][name] = code_.snapshot(scope, variable.type, variable.simd, variable.text);
      before[1][name] = running_[name].value;
    });
    for (const int side : {0, 1}) {
      for (const auto& [name, old] : before[side]) previous_[name] = old;
      stateful_.clear();
      for_each_state([&](Hash name, const Point& at) {
        after[side][name] =
            member->operands.size() > 1 ? value(member->operands[1], at) : before[side][name];
      });
    }
    for_each_state([&](Hash name, const Point&) {
      running_[name].value =
          code_.apply(member->op, member->type, {after[0][name], after[1][name]});
    });
  }
}

std::vector<int> Emitter::loop(const Nest::Fold& fold, const Point& point, Scope* parent,
                               const Values& range, const Carried& carried) {
  const int id = id_of(fold.loop.axis);
  const Expr steps = ceil_div(nest_.axes[id].extent, schedule_[id].tile());
  const auto fill = [&](const Expr& number, Scope* scope) {
    fill_buffers(id, min(number, steps - 1), number % 2, scope);
  };
  if (is_staged(id)) fill(code_.variable(range[0], steps + 1), parent);
  const Value counter = code_.open_loop(parent, index_type(steps));
  const Expr number = code_.variable(counter, steps);
  axes_[id].loop = counter.scope;
  axes_[id].tile_start = number * schedule_[id].tile();
  for (const Layout::Buffer& buffer : layout_.buffers) {
    if (buffer.fold_axis == id) staged_[buffer.operand->term->hash] = {&buffer, number % 2};
  }
  for (const auto& [partial, variable] : carried)
    partial->value = code_.snapshot(counter.scope, variable.type, variable.simd, variable.text);
  // The barrier makes the last step's writes visible. The next tile's loads are printed above it,
  // which keeps the GPU's compiler from delaying them until their values are needed.
  if (is_staged(id)) code_.barrier(counter.scope);
  step(fold, point, counter.scope);
  if (is_staged(id)) fill(number + 1, counter.scope);
  carry(carried, counter.scope);
  std::vector<int> kept = end_step(counter.scope, &fold);
  code_.close_loop(counter, range[0], range[1]);
  if (is_staged(id)) code_.barrier(parent);
  return kept;
}

void Emitter::repair(const Nest::Fold& fold, size_t k, const Point& point) {
  const Term& member = fold.loop.members[k];
  const Axes tile = fold.members[k].span.tile;
  stateful_.clear();
  for_each_point(tile, point, [&](const Point& at) {
    previous_[state_key(fold, k, at)] = state(fold, k, at).value;
  });
  if (member->operands.size() == 1) return;
  for_each_point(tile, point, [&](const Point& at) {
    state(fold, k, at).value = value(member->operands[1], at);
  });
}

void Emitter::step(const Nest::Fold& fold, const Point& point, Scope* scope) {
  const int axis = id_of(fold.loop.axis);
  if (const auto* product = layout_.multiplication(axis))
    return multiply_staged(fold, *product, point);
  const std::vector<Term>& members = fold.loop.members;
  const auto accumulate = [&](size_t k, const Point& at) {
    const Term& body = members[k]->operands[0];
    Value next;
    const bool dots = is_map(body, Op::Dot);
    if (members[k]->op == Op::Add && (dots || (is_map(body, Op::Mul) && is_float(body->type)))) {
      const Value left = value(body->operands[0], at);
      const Value right = value(body->operands[1], at);
      next = code_.call(dots ? "dot_add" : "multiply_add", body->type,
                        {left, right, state(fold, k, at).value});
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
    std::vector<size_t> plain;
    std::vector<size_t> products;
    for (size_t k = first; k < end; k++) (fold.members[k].product ? products : plain).push_back(k);
    for (const size_t k : plain) repair(fold, k, point);
    for_each_point(only(axis), point, [&](const Point& element) {
      for (const size_t k : plain)
        for_each_point(fold.members[k].span.tile, element,
                       [&](const Point& at) { accumulate(k, at); });
    });
    // A product adds up the lanes' elements itself, so they must all be made from one state.
    for (const size_t k : fold.has_products ? plain : std::vector<size_t>()) {
      if (!contains(group(members), state_of(Kind::Running, members[k], fold.loop.axis))) continue;
      for_each_point(fold.members[k].span.tile, point,
                     [&](const Point& at) { combine({&state(fold, k, at)}); });
    }
    if (!products.empty()) multiply(fold, products, point, scope);
  }
}

void Emitter::merge(const Nest::Fold& fold, const Point& point) {
  const int axis = id_of(fold.loop.axis);
  const bool is_spread = schedule_[axis].lanes * schedule_[axis].warps > 1;
  std::vector<Partial*> waiting;
  std::vector<Term> unfinished;
  for (size_t k = 0; k < fold.members.size(); k++) {
    if (fold.members[k].deferred || fold.members[k].product) continue;
    const Term& member = fold.loop.members[k];
    const auto is_needed = [&](const Term& earlier) {
      return contains(member, state_of(Kind::Running, earlier, fold.loop.axis));
    };
    if (member->stateful && std::ranges::any_of(unfinished, is_needed)) {
      combine(std::exchange(waiting, {}));
      unfinished.clear();
    }
    if (is_spread && !fold.has_products) repair(fold, k, point);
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
                            {total, code_.swap_lanes(total, distance * stride)});
      }
      if (is_simd(only(axis))) total = code_.define(total.type, false, total.text + "[0]", {total});
    });
    if (places(schedule_, partial->over, &Digits::warps) > 1) across_warps.push_back(partial);
  }
  if (!across_warps.empty()) exchange(across_warps);
}

int64_t Emitter::reserve(DType type, int64_t count) {
  const int64_t bytes = (static_cast<int64_t>(size_of(type)) * count + 15) / 16 * 16;
  return std::exchange(shared_bytes_, shared_bytes_ + bytes);
}

void Emitter::exchange(const std::vector<Partial*>& partials) {
  Values all;
  for (const Partial* partial : partials) all.push_back(partial->value);
  Scope* scope = code_.scope_of(all);
  // In a loop, the last round's reads must be over.
  if (scope->parent) code_.barrier(scope);
  std::vector<std::pair<int64_t, Expr>> places_read;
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
    const int64_t table = reserve(part.type, int64_t{rows} * columns);
    const std::string write = code_.syntax().write_shared(
        name_of(part.type), table, code_.index(column * rows + row).text, part.text);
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
      const std::string at = fmt::format("{} + {}", row, column * rows);
      const Value part = code_.snapshot(
          scope, type, false, code_.syntax().read_shared(name_of(type), places_read[i].first, at));
      partial.value = column == 0 ? part : code_.apply(partial.op, type, {partial.value, part});
    }
  }
}

}  // namespace snell
