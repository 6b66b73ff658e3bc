// A job that stays on its unit and takes tile after tile of constants from a ring. Its warps do not
// meet between tiles: each parks its part of the folds in a table, and after a round of tiles every
// thread finishes one element.
#include <algorithm>

#include "codegen/emitter.hpp"

namespace snell {

std::string Emitter::body_with_stream(const std::string& earlier_stages) const {
  ensure(shared_bytes_ <= layout_.stream_offset, "a stream's tables run into its ring");
  const int64_t in_flight = std::max<int64_t>(
      (target_.stream.flight_bytes + layout_.slot_bytes / 2) / layout_.slot_bytes, 2);
  std::string text;
  for (const auto& [param, offset] : nest_.locals)
    text += fmt::format("  {0}* p{1} = ({0}*)(shared + {2});\n", name_of(nest_.params[param].type),
                        param, offset);
  return text + fmt::format(
                    "  Stream<{}, {}, {}, {}> stream(shared, {}, thread, {});\n"
                    "  if (thread >= {}) {{\n{}  return;\n  }}\n{}",
                    layout_.slots, layout_.slot_bytes, layout_.copies.size(), in_flight,
                    layout_.stream_offset, layout_.warps, threads(), code_.producer_text(),
                    code_.text(earlier_stages + "  stream.wait();\n"));
}

/// Each free axis's first element in that tile.
std::vector<Expr> Emitter::tile_starts(const Expr& tile) {
  Shape counts;
  for (const int id : nest_.job_order)
    counts.push_back(ceil_div(nest_.axes[id].extent, schedule_[id].tile()));
  std::vector<Expr> starts(counts.size());
  const std::vector<Expr> digits =
      unflatten(code_.variable(code_.index(tile), layout_.tiles), counts);
  for (size_t i = 0; i < counts.size(); i++)
    starts[nest_.job_order[i]] = digits[i] * schedule_[nest_.job_order[i]].tile();
  return starts;
}

void Emitter::fill_slot(Scope* scope) {
  const auto start = [&](int axis) { return axes_[axis].tile_start; };
  code_.produce(scope, "stream.open();");
  for (const auto& [rows, offset] : layout_.copies) {
    const Value from = code_.address(DType::U8, fmt::format("(u8*)p{}", rows.param),
                                     uniform(rows.start, start) * rows.element_bytes);
    const Expr count =
        min(nest_.axes[rows.axis].extent - start(rows.axis), schedule_[rows.axis].tile());
    const Value bytes = code_.index(count * rows.length * rows.element_bytes);
    code_.produce(scope, fmt::format("stream.put({}, {}, {});", offset, from.text, bytes.text),
                  {from, bytes});
  }
  code_.produce(scope, "stream.close();");
}

/// What turns the offset of a streamed load into its offset in shared memory.
Expr Emitter::into_slot(const Nest::Rows& whole, const Point& point) {
  Nest::Rows rows = whole;
  rows.start = first_of_rows(nest_, schedule_, whole, point);
  const auto copy = std::ranges::find(layout_.copies, rows, &Layout::Copy::rows);
  return slot_ * (16 / rows.element_bytes) + copy->offset / rows.element_bytes -
         uniform(rows.start, [&](int axis) { return axes_[axis].tile_start; });
}

/// The row of a member's table for the element at these offsets in a tile.
Expr Emitter::parked_row(const Nest::Member& member, const Expr& trip,
                         const Positions& offset) const {
  Expr row = member.span.tile == 0 ? 0 : trip;
  for_each_axis(member.span.tile,
                [&](int axis) { row = row * schedule_[axis].tile() + offset(axis); });
  return row;
}

/// Folds registers across lanes. While they pair off, a lane keeps one of each pair and trades the
/// other away, which halves the work at each step.
std::vector<Emitter::Share> Emitter::fold_lanes(std::vector<Share> shares, Op op, Axes over) {
  const DType type = shares[0].part.type;
  for_each_axis(over, [&](int axis) {
    for (int distance = schedule_[axis].lanes / 2; distance > 0; distance /= 2) {
      const Expr side = axes_[axis].lane / distance % 2;
      const size_t count = shares.size() % 2 == 0 ? shares.size() / 2 : shares.size();
      for (size_t i = 0; i < count; i++) {
        const auto [own, other] = std::pair(shares[i], shares[(i + count) % shares.size()]);
        const auto by_side = [&](const Value& a, const Value& b) {
          return a.text == b.text ? a : code_.apply(Op::Select, type, {*less(side, 1), a, b});
        };
        const Value given = by_side(other.part, own.part);
        const Value taken = code_.swap_lanes(given, distance * layout_.strides[axis].lane);
        shares[i] = {code_.apply(op, type, {by_side(own.part, other.part), taken}),
                     own.at + side * (other.at - own.at)};
      }
      shares.resize(count);
    }
  });
  return shares;
}

/// Writes each warp's parts of the folds to the tables.
void Emitter::park(const Tables& tables, const Expr& trip, Scope* scope) {
  std::map<std::tuple<Op, DType, Axes, Axes>, std::vector<Share>> alike;
  for (const auto& [fold, k, table] : tables) {
    const Nest::Member& member = fold->members[k];
    Expr column;
    for_each_axis(member.over,
                  [&](int axis) { column = column * schedule_[axis].warps + axes_[axis].warp; });
    for_each_point(member.span.tile, Point(axes_.size()), [&](const Point& point) {
      const auto& [part, op, over, spread] = state(*fold, k, point);
      const Expr row = parked_row(member, trip, [&](int axis) {
        return group_start(axis, point) - axes_[axis].tile_start + point[axis] % axes_[axis].group;
      });
      alike[{op, part.type, over, spread}].push_back(
          {part, table / static_cast<int64_t>(size_of(part.type)) +
                     column * parked_rows(schedule_, member, layout_.round) + row});
    });
  }
  for (const auto& [kind, shares] : alike) {
    const auto [op, type, over, spread] = kind;
    const auto leader = leads(~Axes{0}, spread);
    for (const auto& [part, at] : fold_lanes(shares, op, over)) {
      const std::string write =
          code_.syntax().write_shared(name_of(type), 0, code_.index(at).text, part.text);
      code_.statement(scope, leader ? fmt::format("if ({}) {}", leader->text, write) : write);
    }
  }
}

void Emitter::finish_round(const Tables& tables, const Expr& first_tile, const Expr& trips,
                           Scope* scope) {
  const Point point(axes_.size());
  Shape tile;
  for (size_t id = 0; id < nest_.job_order.size(); id++) tile.emplace_back(schedule_[id].tile());
  const Expr thread = code_.variable({"thread"}, threads());
  const Expr trip =
      code_.variable(code_.index(min(thread / numel(tile), trips - 1)), layout_.round);
  const std::vector<Expr> offsets = unflatten(thread % numel(tile), tile);
  const std::vector<Expr> starts = tile_starts(first_tile + trip);
  for (const auto& [fold, k, table] : tables) {
    const Nest::Member& member = fold->members[k];
    const Term& term = fold->loop.members[k];
    const Expr row = parked_row(member, trip, [&](int axis) { return offsets[axis]; });
    Value& total = state(*fold, k, point).value;
    for (int column = 0; column < places(schedule_, member.over, &Digits::warps); column++) {
      const Value at = code_.index(row + column * parked_rows(schedule_, member, layout_.round));
      const Value part =
          code_.snapshot(scope, term->type, false,
                         code_.syntax().read_shared(name_of(term->type), table, at.text));
      total = column == 0 ? part : code_.apply(term->op, term->type, {total, part});
    }
  }
  // From here on, a tile is the one element that a thread has.
  for (const int id : nest_.job_order) {
    schedule_[id] = {};
    axes_[id] = {.tile_start = starts[id] + offsets[id]};
  }
  std::erase_if(values_, [&](const auto& entry) { return !nest_.folds.contains(entry.first); });
  owns_element_ = less(thread, trips * numel(tile));
  for (const Term& access : nest_.root->operands) store_all(access, scope);
}

void Emitter::run_stream(int units) {
  const int64_t jobs = std::min<int64_t>(layout_.tiles, units);
  const int64_t most = (layout_.tiles + jobs - 1) / jobs;
  const int64_t rounds = (most + layout_.round - 1) / layout_.round;
  jobs_ = jobs;
  const auto named = [&](const Expr& e, int64_t extent) {
    return code_.variable(code_.index(e), extent);
  };
  const Expr job = code_.variable({"job"}, jobs);
  const Expr first = named(job * layout_.tiles / jobs, layout_.tiles);
  const Expr count = named((job + 1) * layout_.tiles / jobs - first - 1, most) + 1;

  const Value round = code_.open_loop(code_.root(), DType::I32);
  const Expr done = code_.variable(round, rounds) * layout_.round;
  const Expr trips = named(min(count - done, layout_.round) - 1, layout_.round) + 1;
  const Value counter = code_.open_loop(round.scope, DType::I32);
  const Expr trip = code_.variable(counter, layout_.round);
  const std::vector<Expr> starts = tile_starts(first + done + trip);
  for (const int id : nest_.job_order) {
    axes_[id].tile_start = starts[id];
    axes_[id].loop = counter.scope;
  }
  fill_slot(counter.scope);
  slot_ = code_.variable(code_.snapshot(counter.scope, DType::I32, false, "stream.take()"),
                         target_.stream.shared_bytes / 16);
  Tables tables;
  for (const Term& closed : outer_folds(nest_.root)) {
    if (values_.try_emplace(closed->hash).second) fold(closed, Point(axes_.size()));
    const Nest::Fold& own = nest_.folds.at(closed->hash);
    for (size_t k = 0; own.parked && k < own.members.size(); k++) {
      const int64_t count = parked_rows(schedule_, own.members[k], layout_.round) *
                            places(schedule_, own.members[k].over, &Digits::warps);
      tables.emplace_back(&own, k, reserve(own.loop.members[k]->type, count));
    }
  }
  code_.statement(counter.scope, "stream.release();");
  park(tables, trip, counter.scope);
  code_.close_loop(counter, code_.index(0), code_.index(trips));

  code_.barrier(round.scope);
  finish_round(tables, first + done, trips, round.scope);
  if (rounds > 1) code_.barrier(round.scope);
  code_.close_loop(round, code_.index(0), code_.index(ceil_div(count, layout_.round)));
}

}  // namespace snell
