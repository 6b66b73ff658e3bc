// The small changes to a schedule, and walks that are made of them.
#include "search/moves.hpp"

#include <algorithm>
#include <cmath>

#include "search/estimate.hpp"

namespace snell {
namespace {

using Way = Staging::Way;

struct Move {
  /// With `alike`, it also changes the axes or the operands that are like its own.
  std::function<void(Schedule&, bool alike)> apply;
  bool grows;
};

std::vector<int> sizes_near(int size, int Digits::*place, const Target& target) {
  if (place == &Digits::lanes && !target.lanes_are_threads) return {size == 1 ? target.lanes : 1};
  std::vector<int> sizes = {size * 2, size % 2 == 0 ? size / 2 : 1};
  if (place == &Digits::lanes || place == &Digits::vector || place == &Digits::band) return sizes;
  if (size % 2 == 0) sizes.push_back(size / 2 * 3);
  if (size % 3 == 0) sizes.push_back(size / 3 * 2);
  if (size % 3 == 0) sizes.push_back(size / 3 * 4);
  if (size % 7 == 0) sizes.push_back(size / 7 * 8);
  if (size > 4 && size % 4 == 0 && std::has_single_bit(static_cast<unsigned>(size)))
    sizes.push_back(size / 8 * 7);
  return sizes;
}

/// Whether the target and the axis's role leave any choice for this digit.
bool is_open(const Nest& nest, const Target& target, const Schedule& schedule, int id,
             int Digits::*place) {
  using enum Nest::Role;
  const Nest::Axis& axis = nest.axes[id];
  if ((axis.scanned ? place == &Digits::serial : axis.ordered) || axis.role == Single) return false;
  if (place == &Digits::band) {
    return axis.role == Rows && nest.columns >= 0 &&
           nest.axes[nest.columns].extent.max() > schedule[nest.columns].tile();
  }
  if (axis.role != Free) {
    if (place == &Digits::vector) return axis.is_gathered;
    const bool warps_are_apart = nest.instruction->warps == 1;
    return place == &Digits::warps
               ? axis.role == Rows || (warps_are_apart && !axis.folded)
               : place == &Digits::registers && (axis.role != Rows || warps_are_apart);
  }
  if (place == &Digits::serial) return !axis.folded && !schedule.persistent && !schedule.hosted;
  return target.lanes_are_threads || place == &Digits::lanes || place == &Digits::registers;
}

void add_digit_moves(const Nest& nest, const Target& target, const Schedule& schedule,
                     std::vector<Move>& moves) {
  for (int axis = 0; axis < std::ssize(nest.axes); axis++) {
    for (const auto place : Digits::places) {
      if (!is_open(nest, target, schedule, axis, place)) continue;
      const int now = schedule[axis].*place;
      std::vector<int> sizes = sizes_near(now, place, target);
      if (nest.axes[axis].role >= Nest::Role::Columns && place == &Digits::registers)
        sizes.insert(sizes.end(), {now + 2, std::max(now - 2, 1)});
      // With a window's row in registers, or all of it, its indices are constants.
      if (!target.lanes_are_threads && place == &Digits::registers &&
          !nest.axes[axis].divisors.empty()) {
        constexpr int64_t most = 64;
        for (const int64_t size : {nest.axes[axis].divisors.back(), nest.axes[axis].length})
          sizes.push_back(size <= most ? static_cast<int>(size) : now);
      }
      // Doubling does not reach a step that is just as long as a short fold.
      if (target.lanes_are_threads && place == &Digits::registers && nest.axes[axis].folded &&
          nest.axes[axis].role == Nest::Role::Free) {
        constexpr int64_t most = 16;
        const int64_t whole = (nest.axes[axis].length - 1) / (schedule[axis].tile() / now) + 1;
        if (whole <= most && std::ranges::count(sizes, whole) == 0)
          sizes.push_back(static_cast<int>(whole));
      }
      for (const int size : sizes) {
        const auto apply = [&nest, axis, place, size](Schedule& next, bool alike) {
          const Digits before = next[axis];
          for (size_t other = 0; alike && other < nest.axes.size(); other++) {
            if (next[other] == before && nest.axes[other].extent == nest.axes[axis].extent)
              next[other].*place = size;
          }
          next[axis].*place = size;
          // Beside a matrix instruction, a longer run is made of the same registers.
          if (place == &Digits::vector && nest.axes[axis].is_gathered)
            next[axis].registers = std::max(before.points() / size, 1);
        };
        if (size != now) moves.push_back({apply, size > now});
      }
    }
  }
}

/// Operands are alike if they change in the same loop, and are staged in the same way.
Move staging_move(const Nest& nest, int operand, Staging staging, bool grows) {
  const auto apply = [&nest, operand, staging](Schedule& next, bool alike) {
    const Axes loops = looping_folds(nest, next);
    const auto kind = [&](size_t i) {
      const Nest::Operand& x = nest.operands[i];
      return std::tuple(last_axis(x.axes & loops), next.operands[i], x.axes == x.users,
                        x.use == Nest::Operand::Use::Result);
    };
    const auto own = kind(operand);
    for (size_t other = 0; alike && other < nest.operands.size(); other++) {
      if (kind(other) == own) next.operands[other] = staging;
    }
    next.operands[operand] = staging;
  };
  return {apply, grows};
}

/// The moves that tune the rings that there are. A stream's ring takes what room there is.
void add_ring_moves(const Nest& nest, const Schedule& schedule, std::vector<Move>& moves) {
  bool has_rings = false;
  for (int i = 0; i < std::ssize(nest.operands); i++) {
    const auto [way, slots] = schedule.operands[i];
    if (nest.operands[i].use == Nest::Operand::Use::Result) {
      for (const Staging other : {Staging(), {Way::Ring, 2}, {Way::Shared}}) {
        if (other.way != way) moves.push_back(staging_move(nest, i, other, way == Way::Direct));
      }
    } else if (way == Way::Ring && !(nest.operands[i].rows && schedule.persistent)) {
      has_rings = true;
      for (const int more : {1, 2, -1})
        moves.push_back(staging_move(nest, i, {way, std::max(slots + more, 1)}, more > 0));
    }
  }
  const bool persistent = !schedule.persistent;
  if (!has_rings) return;
  moves.push_back({[=](Schedule& next, bool) { next.persistent = persistent; }, persistent});
  const bool lags = !schedule.lags;
  if (nest.instruction) moves.push_back({[=](Schedule& next, bool) { next.lags = lags; }, false});
}

/// The moves that send an operand another way, or change the room that its buffers have.
void add_staging_moves(const Nest& nest, const Schedule& schedule, std::vector<Move>& moves) {
  const bool doubled = !schedule.doubled;
  if (nest.instruction)
    moves.push_back({[=](Schedule& next, bool) { next.doubled = doubled; }, doubled});
  for (int i = 0; i < std::ssize(nest.operands); i++) {
    for (const Staging staging :
         {Staging(), {Way::Shared}, {Way::Shared, 2}, {Way::Packed}, {Way::Ring, 3}}) {
      if (staging != schedule.operands[i] && (staging.way != Way::Ring || nest.operands[i].window))
        moves.push_back(staging_move(nest, i, staging, staging.way != Way::Direct));
    }
  }
}

/// Stops early where an earlier descent has been, since it would only end as that one did.
double descend(const Nest& nest, const Target& target, Schedule& schedule, bool in_pairs,
               std::vector<Schedule>& visited) {
  double cost = estimate(nest, schedule, target);
  // The speed of threads that copy for themselves turns on their registers, which the estimate
  // knows only roughly. So a descent keeps to the start's staging, and leaves such a start only for
  // a clear gain.
  bool copies = false;
  for (size_t i = 0; i < nest.operands.size(); i++) {
    copies |= schedule.operands[i].way == Way::Shared &&
              nest.operands[i].use != Nest::Operand::Use::Result;
  }
  const double enough = copies ? 0.92 : 0.998;
  while (std::ranges::find(visited, schedule) == visited.end()) {
    visited.push_back(schedule);
    std::vector<Move> moves;
    add_digit_moves(nest, target, schedule, moves);
    const size_t digit_moves = moves.size();
    add_ring_moves(nest, schedule, moves);
    Schedule best = schedule, trial = schedule;
    const auto consider = [&](size_t a, size_t b) {
      trial = schedule;
      moves[a].apply(trial, a >= digit_moves);
      if (b != a) moves[b].apply(trial, b >= digit_moves);
      const double other = is_snug(nest, target, trial) ? estimate(nest, trial, target) : INFINITY;
      if (other >= cost * enough) return;
      cost = other;
      best = trial;
    };
    for (size_t a = 0; a < moves.size(); a++) consider(a, a);
    for (size_t up = in_pairs && best == schedule ? 0 : moves.size(); up < moves.size(); up++) {
      for (size_t down = 0; down < moves.size(); down++) {
        if (moves[up].grows && !moves[down].grows) consider(up, down);
      }
    }
    schedule = best;
  }
  return cost;
}

}  // namespace

std::optional<Schedule> best_schedule(const Nest& nest, const Target& target, bool thorough,
                                      Launching launching) {
  std::optional<Schedule> best;
  double least = INFINITY;
  std::vector<Schedule> visited;
  if (launching == Launching::Plain)
    least = estimate(nest, best.emplace(least_schedule(nest, target)), target);
  for (Schedule& schedule : starting_schedules(nest, target, thorough, launching)) {
    const double cost = descend(nest, target, schedule, thorough, visited);
    if (cost >= least) continue;
    least = cost;
    best = std::move(schedule);
  }
  return best;
}

Schedule descend(const Nest& nest, const Target& target, Schedule schedule) {
  std::vector<Schedule> visited;
  descend(nest, target, schedule, true, visited);
  return schedule;
}

std::vector<Schedule> neighbours(const Nest& nest, const Target& target, const Schedule& schedule) {
  std::vector<Move> moves;
  add_digit_moves(nest, target, schedule, moves);
  const size_t digit_moves = moves.size();
  add_ring_moves(nest, schedule, moves);
  std::vector<Schedule> found;
  for (size_t i = 0; i < moves.size(); i++) {
    Schedule next = schedule;
    moves[i].apply(next, i >= digit_moves);
    if (is_snug(nest, target, next) && !lay_out(nest, next, target).problem)
      found.push_back(std::move(next));
  }
  return found;
}

Schedule wander(const Nest& nest, const Target& target, Schedule schedule, int moves,
                Random& random) {
  for (int tries = 8 * moves; tries > 0 && moves > 0; tries--) {
    Schedule next = schedule;
    // Two at once, since the schedule between them may not be legal.
    for (size_t count = 1 + draw(random, 2); count > 0; count--) {
      std::vector<Move> possible;
      if (draw(random, 8) == 0) add_staging_moves(nest, next, possible);
      if (possible.empty()) {
        add_digit_moves(nest, target, next, possible);
        add_ring_moves(nest, next, possible);
      }
      if (possible.empty()) return schedule;
      const bool grows = draw(random, 2) == 0;
      size_t chosen = draw(random, possible.size());
      for (int again = 0; again < 4 && possible[chosen].grows != grows; again++)
        chosen = draw(random, possible.size());
      possible[chosen].apply(next, draw(random, 2) == 0);
    }
    if (!is_snug(nest, target, next) || lay_out(nest, next, target).problem) continue;
    schedule = std::move(next);
    moves--;
  }
  return schedule;
}

}  // namespace snell
