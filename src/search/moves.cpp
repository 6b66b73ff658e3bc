#include "search/moves.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "search/estimate.hpp"

namespace snell {
namespace {

/// Gives one digit a new size.
struct Move {
  int axis;
  int Digits::*place;
  int size;
  bool grows;
};

std::vector<int> sizes_near(int size, int Digits::*place, const Target& target) {
  if (place == &Digits::lanes && !target.lanes_are_threads) return {size == 1 ? target.lanes : 1};
  if (place == &Digits::slots) return {size + 1, size + 2, std::max(size - 1, 1)};
  std::vector<int> sizes = {size * 2, size % 2 == 0 ? size / 2 : 1};
  if (place == &Digits::lanes || place == &Digits::vector || place == &Digits::band) return sizes;
  if (size % 2 == 0) sizes.push_back(size / 2 * 3);
  if (size % 3 == 0) sizes.push_back(size / 3 * 2);
  if (size % 3 == 0) sizes.push_back(size / 3 * 4);
  if (size > 4 && size % 4 == 0 && std::has_single_bit(static_cast<unsigned>(size)))
    sizes.push_back(size / 8 * 7);
  return sizes;
}

/// Whether the axis's role leaves any choice for this digit.
bool is_open(const Nest& nest, const Schedule& schedule, int axis, int Digits::*place) {
  using enum Nest::Role;
  const Nest::Role role = nest.axes[axis].role;
  const auto has_tiles = [&](int of) { return nest.axes[of].extent.max() > schedule[of].tile(); };
  if (role == Free)
    return place == &Digits::slots ? nest.axes[axis].can_stage
                                   : place != &Digits::band && place != &Digits::instruction;
  if (role == Rows)
    return place == &Digits::slots || place == &Digits::warps ||
           (place == &Digits::band && nest.columns >= 0 && has_tiles(nest.columns));
  if (place == &Digits::slots) return !nest.axes[axis].folded || has_tiles(axis);
  return role != Single && place == &Digits::registers;
}

std::vector<Move> moves_from(const Nest& nest, const Target& target, const Schedule& schedule) {
  std::vector<Move> moves;
  for (int axis = 0; axis < std::ssize(schedule); axis++) {
    if (nest.axes[axis].ordered) continue;
    for (const auto place : Digits::places) {
      if (place == &Digits::serial && (nest.axes[axis].folded || nest.pace != Nest::Pace::Jobs))
        continue;
      if (!target.lanes_are_threads &&
          (place == &Digits::warps || place == &Digits::vector || place == &Digits::slots))
        continue;
      if (!is_open(nest, schedule, axis, place)) continue;
      const int now = schedule[axis].*place;
      for (const int size : sizes_near(now, place, target)) {
        if (size != now) moves.push_back({axis, place, size, size > now});
      }
      const bool in_steps =
          nest.axes[axis].role >= Nest::Role::Columns && place == &Digits::registers;
      if (in_steps)
        moves.insert(moves.end(),
                     {{axis, place, now + 2, true}, {axis, place, std::max(now - 2, 1), false}});
    }
  }
  return moves;
}

/// Whether no axis has digits for much more than its extent. A SIMD register may be mostly empty.
bool is_snug(const Nest& nest, const Target& target, const Schedule& schedule) {
  for (size_t axis = 0; axis < schedule.size(); axis++) {
    const int64_t covered = schedule[axis].tile() * schedule[axis].serial;
    const bool one_register = !target.lanes_are_threads && covered == schedule[axis].lanes;
    const bool one_instruction = nest.axes[axis].role >= Nest::Role::Rows &&
                                 schedule[axis].registers <= 2 &&
                                 schedule[axis].warps <= MatrixUnit::warps;
    if (!one_register && !one_instruction && covered / 2 >= nest.axes[axis].extent.max() &&
        covered > 1)
      return false;
  }
  return true;
}

double descend(const Nest& nest, const Target& target, Schedule& schedule, bool in_pairs) {
  double cost = estimate(nest, schedule, target);
  // A staged schedule's speed turns on its registers, which the estimate knows only roughly. So a
  // descent keeps to the start's staging, and leaves a staged start only for a clear gain.
  const auto is_staging = [&](const Move& move) {
    return move.place == &Digits::slots && nest.axes[move.axis].can_stage;
  };
  const double enough = lay_out(nest, schedule, target).buffers.empty() ? 0.998 : 0.92;
  for (bool moved = true; moved;) {
    std::vector<Move> moves = moves_from(nest, target, schedule);
    std::erase_if(moves, is_staging);
    Schedule best = schedule;
    Schedule trial;
    const auto consider = [&](const Move& a, const Move& b) {
      trial = schedule;
      trial[a.axis].*a.place = a.size;
      trial[b.axis].*b.place = b.size;
      const double other = is_snug(nest, target, trial) ? estimate(nest, trial, target) : INFINITY;
      if (other >= cost * enough) return;
      cost = other;
      best = trial;
    };
    for (const Move& move : moves) consider(move, move);
    for (const Move& up : in_pairs&& best == schedule ? moves : std::vector<Move>()) {
      for (const Move& down : moves) {
        if (up.grows && !down.grows) consider(up, down);
      }
    }
    moved = best != schedule;
    schedule = best;
  }
  return cost;
}

/// Spreads the lanes along the axes in the order of their contiguity, beginning with the `first`.
Schedule start_along(const Nest& nest, const Target& target, size_t first) {
  Schedule schedule(nest.axes.size());
  for (const int axis : std::span(nest.lane_order).subspan(first)) {
    const auto grow = [&](int Digits::*place, int most) {
      for (Schedule next = schedule; schedule[axis].*place < most; schedule = next) {
        next[axis].*place *= target.lanes_are_threads ? 2 : most;
        if (!is_snug(nest, target, next) || lay_out(nest, next, target).problem) return;
      }
    };
    double narrowest = target.access_bytes;
    for (const Nest::Access& access : nest.accesses) {
      if ((access.contiguous & only(axis)) != 0)
        narrowest = std::min(narrowest, access.element_bytes);
    }
    if (target.lanes_are_threads && axis == nest.lane_order[first])
      grow(&Digits::vector, target.access_bytes / static_cast<int>(narrowest));
    grow(&Digits::lanes, target.lanes);
  }
  return schedule;
}

/// Gives every axis with lanes enough warps and registers to need no loop, as far as they go.
Schedule without_loops(const Nest& nest, const Target& target, Schedule schedule) {
  for (const auto place : {&Digits::warps, &Digits::registers, &Digits::warps, &Digits::registers,
                           &Digits::warps, &Digits::registers, &Digits::warps}) {
    Schedule next = schedule;
    for (size_t axis = 0; axis < next.size(); axis++) {
      if (next[axis].lanes > 1 && next[axis].tile() < nest.axes[axis].length)
        next[axis].*place *= 2;
    }
    if (!lay_out(nest, next, target).problem) schedule = next;
  }
  return schedule;
}

/// Axes as long as the most contiguous one are split alike, so that passes over a row share loads.
Schedule start_with_rows(const Nest& nest, const Target& target) {
  Schedule schedule = start_along(nest, target, 0);
  const int first = nest.lane_order[0];
  for (size_t axis = 0; axis < schedule.size(); axis++) {
    Schedule next = schedule;
    next[axis] = schedule[first];
    if (nest.axes[axis].extent == nest.axes[first].extent && !lay_out(nest, next, target).problem)
      schedule = next;
  }
  return without_loops(nest, target, schedule);
}

/// No fold loops, and the warps that the rows leave go to the outer fold. An odd `kind` keeps each
/// inner fold within a thread.
Schedule start_streamed(const Nest& nest, const Target& target, size_t kind) {
  Schedule schedule = start_along(nest, target, 0);
  const int row_warps = 1 << kind / 2;
  schedule[nest.streamed.begin()->second.axis] = {.warps = row_warps};
  for (const auto& [hash, fold] : nest.folds) {
    const int outer = id_of(fold.loop.axis);
    Digits& digits = schedule[outer];
    if (!fold.parked) continue;
    digits.warps = StreamUnit::warps / row_warps;
    for (size_t inner = 0; kind % 2 == 1 && inner < schedule.size(); inner++) {
      if ((nest.axes[inner].around & only(outer)) != 0)
        digits.lanes *= std::exchange(schedule[inner].lanes, 1);
    }
    // What a short fold cannot fill goes to the rows.
    Digits& rows = schedule[nest.streamed.begin()->second.axis];
    for (; digits.lanes > 1 && digits.tile() >= 2 * nest.axes[outer].length; rows.lanes *= 2)
      digits.lanes /= 2;
    const int64_t steps = (nest.axes[outer].length - 1) / (digits.tile() / digits.warps) + 1;
    const int64_t each = (steps - 1) / digits.warps + 1;
    digits.warps = static_cast<int>((steps - 1) / each + 1);
  }
  for (size_t axis = nest.job_order.size(); axis < schedule.size(); axis++)
    schedule[axis].registers =
        static_cast<int>((nest.axes[axis].length - 1) / schedule[axis].tile() + 1);
  return schedule;
}

struct Warps {
  int rows, columns, fold;
};

/// The digits that place the sums along one side as the instruction does, for this many elements.
Digits digits_of_sums(const Instruction& instruction, int Cell::*side, int warps, int elements) {
  Digits digits{.warps = warps, .vector = elements};
  for (const Cell& step : instruction.sums.lane_steps) {
    if (step.*side == 0) continue;
    digits.lanes *= 2;
    digits.vector = std::min(digits.vector, step.*side);
  }
  digits.registers = elements / digits.lanes / digits.vector;
  return digits;
}

/// Each of a fold's two operands has an axis of its own, along which a thread takes up to eight
/// elements, or a warp several of the `instruction`. Nothing if no fold is like that.
std::optional<Schedule> start_with_buffers(const Nest& nest, const Target& target, Warps warps,
                                           const Instruction* instruction) {
  const auto longest = [&](Axes axes) {
    int found = -1;
    for_each_axis(axes, [&](int axis) {
      if (found < 0 || nest.axes[axis].length >= nest.axes[found].length) found = axis;
    });
    return found;
  };
  for (const auto& [hash, fold] : nest.folds) {
    if (fold.operands.size() < 2 || (instruction && !suits(*instruction, fold))) continue;
    const Axes left = fold.operands.front().axes, right = fold.operands.back().axes;
    int rows = longest(left & ~right), columns = longest(right & ~left);
    if (rows < 0 || columns < 0) continue;
    // The later axis is the more contiguous one in most results.
    if (rows > columns) std::swap(rows, columns);
    for (int tries = 0; tries < 2; tries++, std::swap(rows, columns)) {
      Schedule schedule(nest.axes.size());
      Digits& depth = schedule[id_of(fold.loop.axis)];
      depth = {.warps = warps.fold, .registers = 8, .slots = 2};
      schedule[rows] = {
          .warps = warps.rows, .registers = 2, .lanes = target.lanes / 8, .vector = 4};
      schedule[columns] = {.warps = warps.columns, .registers = 2, .lanes = 8, .vector = 4};
      if (instruction) {
        depth.registers = depth.instruction = instruction->depth;
        schedule[rows] = digits_of_sums(*instruction, &Cell::row, warps.rows, 32);
        schedule[columns] = digits_of_sums(*instruction, &Cell::column, warps.columns, 64);
      }
      for (const int axis : {rows, columns}) {
        for (const auto place : {&Digits::warps, &Digits::registers, &Digits::vector}) {
          while (schedule[axis].*place > 1 && schedule[axis].tile() / 2 >= nest.axes[axis].length)
            schedule[axis].*place /= 2;
        }
      }
      if (is_snug(nest, target, schedule) && !lay_out(nest, schedule, target).problem)
        return schedule;
    }
  }
  return std::nullopt;
}

/// With scalar arithmetic, and with each matrix instruction that suits.
void add_staged_starts(const Nest& nest, const Target& target, bool thorough,
                       std::vector<Schedule>& starts) {
  std::vector<const Instruction*> ways = {nullptr};
  for (const Instruction& instruction : target.instructions) ways.push_back(&instruction);
  for (const Instruction* way : ways) {
    // Smaller tiles make more jobs, which then split the fold among their warps.
    for (const Warps warps : {Warps{4, 2, 1}, {2, 2, 1}, {4, 1, 1}, {2, 1, 1}, {2, 1, 2}}) {
      if (auto start = start_with_buffers(nest, target, warps, way))
        starts.push_back(std::move(*start));
      if (!thorough) break;
    }
  }
}

/// Tiles of middling size, and then of twice the rows or the columns, where they fit.
Schedule start_with_products(const Nest& nest, const Target& target, size_t kind) {
  Schedule schedule = least_schedule(nest);
  const auto set = [&](int axis, int Digits::*place, int64_t size) {
    Schedule next = schedule;
    next[axis].*place = static_cast<int>(size);
    if (is_snug(nest, target, next) && !lay_out(nest, next, target).problem) schedule = next;
  };
  for (int axis = 0; axis < std::ssize(schedule); axis++) {
    const int64_t whole = (nest.axes[axis].length + 15) / 16 * 2;
    const int64_t usual = (nest.axes[axis].folded ? 8 : 16) * (kind == 2 ? 2 : 1);
    set(axis, &Digits::registers, whole <= 16 ? whole : usual);
    if (whole > 16 || !nest.axes[axis].folded) set(axis, &Digits::slots, 2);
  }
  set(nest.rows, &Digits::warps, kind == 1 ? 4 : kind == 3 ? 12 : 8);
  if (nest.columns >= 0) set(nest.rows, &Digits::band, 16);
  return schedule;
}

}  // namespace

std::vector<Schedule> starting_schedules(const Nest& nest, const Target& target, bool thorough) {
  std::vector<Schedule> starts;
  for (size_t kind = 0; !nest.streamed.empty() && kind < (thorough ? 6 : 2); kind++) {
    Schedule start = start_streamed(nest, target, kind);
    if (!lay_out(nest, start, target).problem) starts.push_back(std::move(start));
  }
  if (!starts.empty()) return starts;
  for (size_t first = 0;
       first < std::min<size_t>(nest.rows < 0 ? nest.axes.size() : 4, thorough ? 4 : 2); first++) {
    starts.push_back(nest.rows < 0 ? start_along(nest, target, first)
                                   : start_with_products(nest, target, first));
  }
  if ((thorough || nest.pace != Nest::Pace::Jobs) && nest.rows < 0 && target.lanes_are_threads &&
      !nest.axes.empty())
    starts.push_back(start_with_rows(nest, target));
  if (target.lanes_are_threads) add_staged_starts(nest, target, thorough, starts);
  return starts;
}

Schedule best_schedule(const Nest& nest, const Target& target, bool thorough) {
  Schedule best = least_schedule(nest);
  double least = estimate(nest, best, target);
  for (Schedule& schedule : starting_schedules(nest, target, thorough)) {
    const double cost = descend(nest, target, schedule, thorough);
    if (cost >= least) continue;
    least = cost;
    best = std::move(schedule);
  }
  return best;
}

Schedule wander(const Nest& nest, const Target& target, Schedule schedule, int moves,
                Random& random) {
  for (int tries = 8 * moves; tries > 0 && moves > 0; tries--) {
    Schedule next = schedule;
    // Two at once, since the schedule between them may not be legal.
    for (size_t count = 1 + draw(random, 2); count > 0; count--) {
      const std::vector<Move> possible = moves_from(nest, target, next);
      if (possible.empty()) return schedule;
      const bool grows = draw(random, 2) == 0;
      Move move = possible[draw(random, possible.size())];
      for (int again = 0; again < 4 && move.grows != grows; again++)
        move = possible[draw(random, possible.size())];
      const Digits before = next[move.axis];
      const bool alike = draw(random, 2) == 0;
      for (int axis = 0; axis < std::ssize(next); axis++) {
        const bool is_twin =
            alike && next[axis] == before && nest.axes[axis].extent == nest.axes[move.axis].extent;
        if (axis == move.axis || is_twin) next[axis].*move.place = move.size;
      }
    }
    if (!is_snug(nest, target, next) || lay_out(nest, next, target).problem) continue;
    schedule = std::move(next);
    moves--;
  }
  return schedule;
}

}  // namespace snell
