// The walk over a tile program, and the loops that hand out the tiles of the free axes.
#include <algorithm>

#include "codegen/emitter.hpp"

namespace snell {

Emitter::Emitter(const TileProgram& program, const Target& target, int units, Role role)
    : program_(program),
      nest_(program.nest),
      layout_(program.layout),
      target_(target),
      units_(units),
      role_(role),
      // Beside matrix instructions, an epilogue's early loads would take the sums' registers.
      code_(target.syntax,
            target.lanes_are_threads && !nest_.instruction && role == Role::Consumer),
      thread_(code_.variable(
          {"thread"},
          threads() + (role == Role::Consumer ? 0 : layout_.producer_warps * target.lanes))),
      simd_lane_(code_.variable({.text = "simd_lanes", .simd = true}, target.lanes)),
      tiling_(static_cast<const Tiling&>(program.schedule)),
      axes_(nest_.axes.size()) {
  for (int id = 0; id < std::ssize(axes_); id++) {
    const auto [lane, warp] = layout_.strides[id];
    set_digits(id, tiling_[id], thread_ / lane, thread_ / (warp * target.lanes));
  }
  const bool takes_all = program.schedule.hosted && !layout_.streams();
  for (const int id : nest_.job_order) {
    const Expr tiles = ceil_div(nest_.axes[id].extent, tiling_[id].tile());
    counts_.push_back(nest_.axes[id].ordered || takes_all ? min(tiles, 1)
                                                          : ceil_div(tiles, tiling_[id].serial));
  }
  jobs_ = program.schedule.persistent ? min(numel(counts_), units) : numel(counts_);
  job_ = code_.variable({"job", index_type(2 * jobs_)}, jobs_);
  if (!program.schedule.persistent) locate_tile(job_);
  emit(program.ops, code_.root());
}

void Emitter::emit(const TileOps& ops, Scope* scope) {
  const Areas rings = program_.buffers_where([&](const Buffer& x) {
    return x.is_ring() && (role_ == Role::Consumer || x.is_early == (role_ == Role::EarlyProducer));
  });
  for (const TileOp& op : ops) {
    const bool fills_a_ring = (op.writes & rings) != 0;
    if (role_ == Role::Consumer ? op.is_loop() || !fills_a_ring : fills_a_ring) emit(op, scope);
  }
  if (layout_.producer_warps == 0 && scope->last_barrier > 0) leave_early(ops, scope);
}

void Emitter::emit(const TileOp& op, Scope* scope) {
  using enum TileOp::Kind;
  const auto for_members = [&](const auto& emit_member) {
    std::ranges::for_each(op.members, emit_member);
  };
  const auto say = [&](const std::string& text) { code_.statement(scope, text); };
  switch (op.kind) {
    case Tiles:
      return emit_tiles(op, scope);
    case Persistent:
      return emit_loop(op, scope, ceil_div(numel(counts_) - job_, units_),
                       ceil_div(numel(counts_), units_),
                       [&](const Expr& trip) { locate_tile(job_ + trip * units_); });
    case Rounds:
      return emit_rounds(op, scope);
    case Round:
      return emit_loop(op, scope, round_tiles_, layout_.round, [&](const Expr& trip) {
        locate_tile(round_start_ + (tile_in_round_ = trip));
      });
    case Steps:
      return emit_steps(op, scope);
    case Start:
      return void(start(*op.fold, scope, false));
    case Repair:
      return repair(*op.fold, op.members[0]);
    case Fold:
      return accumulate(op);
    case Contract:
      return contract(op, scope);
    case Merge:
      return for_members([&](size_t k) {
        op.fold->members[k].multiplies() ? read_sums(*op.fold, k, scope) : merge_lanes(*op.fold, k);
      });
    case Share:
      return share(op, scope);
    case Collect:
      return for_members([&](size_t k) { collect(*op.fold, k, scope); });
    case Scan:
      return scan_in_warps(*op.scan, scope);
    case Carry:
      return finish_scan(*op.scan, op.count > 0, scope);
    case Fetch:
    case Copy:
      return role_ == Role::Consumer ? copy_by_threads(op, scope)
                                     : copy_by_producers(layout_.buffers[op.buffer], scope);
    case Take:
      return take(layout_.buffers[op.buffer], scope);
    case Release:
      return release(layout_.buffers[op.buffer], op.count, scope);
    case Follow: {
      const int axis = op.fold->axis;
      const Expr steps = ceil_div(nest_.axes[axis].extent, tiling_[axis].tile());
      const Value left = code_.index(steps - axes_[axis].tile_start / tiling_[axis].tile());
      return say(fmt::format("if ({} == {}) turns.follow();", left.text, layout_.lag));
    }
    case Lead:
      return say("turns.lead();");
    case Leave: {
      const Value stays = uniform(nest_.condition, {});
      return say(fmt::format("if (!{}) return;", stays.text));
    }
    case Barrier:
      return code_.barrier(scope);
    case Wait:
      return say(fmt::format("wait_for_products<{}>();", op.count));
    case Regroup:
      return regroup();
    case Store:
      return store_all(op.store, scope);
  }
}

/// The loop runs `count` times, which is at `most` that many.
void Emitter::emit_loop(const TileOp& loop, Scope* parent, const Expr& count, const Expr& most,
                        const std::function<void(const Expr& counter)>& enter) {
  const Value end = code_.index(count);
  const Value counter = code_.open_loop(parent, index_type(most));
  enter(code_.variable(counter, most));
  emit(loop.body, counter.scope);
  code_.close_loop(counter, code_.index(0), end);
}

void Emitter::emit_tiles(const TileOp& loop, Scope* scope) {
  const Digits& digits = tiling_[loop.axis];
  const Expr tiles = ceil_div(nest_.axes[loop.axis].extent, digits.tile());
  const Expr most = digits.serial > 1 ? digits.serial : tiles;
  const Expr first = digits.serial > 1 ? axes_[loop.axis].tile_start / digits.tile() : 0;
  const bool reversed = nest_.axes[loop.axis].scanned && is_reversed(nest_.scans[0].term);
  emit_loop(loop, scope, min(most, tiles - first), most, [&](const Expr& trip) {
    axes_[loop.axis].tile_start =
        (reversed ? code_.named(tiles - 1 - trip, tiles) : first + trip) * digits.tile();
  });
}

/// Each job of a stream takes an equal run of the tiles.
void Emitter::emit_rounds(const TileOp& loop, Scope* scope) {
  const int64_t jobs = jobs_.max(), most = (layout_.tiles + jobs - 1) / jobs;
  const Expr first = code_.named(job_ * layout_.tiles / jobs, layout_.tiles);
  const Expr count = code_.named((job_ + 1) * layout_.tiles / jobs - first - 1, most) + 1;
  emit_loop(loop, scope, ceil_div(count, layout_.round), ceil_div(most, layout_.round),
            [&](const Expr& round) {
              const Expr done = round * layout_.round;
              round_start_ = first + done;
              round_tiles_ = code_.named(min(count - done, layout_.round) - 1, layout_.round) + 1;
            });
}

/// Sets where the tile with this number starts along each free axis.
void Emitter::locate_tile(const Expr& number) {
  const Expr tile = code_.named(number, numel(counts_));
  std::vector<Expr> digits = unflatten(tile, counts_);
  if (nest_.columns >= 0) {
    const Expr rows = max(counts_.back(), 1);
    const Expr columns = max(counts_.end()[-2], 1);
    const int band = tiling_[nest_.rows].band;
    const Expr top = code_.named(tile % (rows * columns) / (band * columns) * band, rows);
    const Expr height = code_.named(max(min(rows - top, band), 1) - 1, band) + 1;
    const Expr within = code_.named(tile % (rows * columns) % (band * columns), band * columns);
    digits.back() = top + within % height;
    digits.end()[-2] = within / height;
  }
  for (size_t i = 0; i < digits.size(); i++) {
    // Under a mask the later jobs are mostly the longer ones, and those should start first.
    const int id = nest_.job_order[i];
    const bool bounds = std::ranges::any_of(nest_.folds, [&](const auto& entry) {
      return depends_on(entry.second.loop.end, nest_.variable(id));
    });
    const Expr digit = code_.named(bounds ? counts_[i] - 1 - digits[i] : digits[i], counts_[i]);
    axes_[id].tile_start = digit * (tiling_[id].serial * tiling_[id].tile());
  }
}

void Emitter::regroup() {
  Shape tile;
  for (size_t id = 0; id < counts_.size(); id++) tile.emplace_back(tiling_[id].tile());
  tile_in_round_ = code_.named(min(thread_ / numel(tile), round_tiles_ - 1), layout_.round);
  locate_tile(round_start_ + tile_in_round_);
  const std::vector<Expr> offsets = unflatten(thread_ % numel(tile), tile);
  for (size_t id = 0; id < counts_.size(); id++) {
    tiling_[id] = {};
    axes_[id] = {.start = offsets[id], .tile_start = axes_[id].tile_start};
  }
  values_.clear();
  owns_result_ = less(thread_, round_tiles_ * numel(tile));
}

/// Past the last barrier, warps that store nothing have nothing to do.
void Emitter::leave_early(const TileOps& ops, Scope* scope) {
  if (ops.empty() || ops.back().kind != TileOp::Kind::Store) return;
  const auto leader = leads(~Axes{0}, nest_.free_axes());
  if (!leader) return;
  const std::string exit =
      fmt::format("if (!{}) {};", leader->text, scope->parent ? "continue" : "return");
  scope->statements.insert(scope->statements.begin() + static_cast<ptrdiff_t>(scope->last_barrier),
                           {exit, Phase::Compute});
}

}  // namespace snell
