// Where descents and searches start: a few schedules of each kind that suits the nest.
#include <algorithm>
#include <utility>

#include "search/moves.hpp"

namespace snell {
namespace {

/// Changes the schedule, unless that would make it illegal or much larger than its axes.
bool attempt(const Nest& nest, const Target& target, Schedule& schedule,
             const std::function<void(Schedule&)>& change) {
  Schedule next = schedule;
  change(next);
  const bool fits = is_snug(nest, target, next) && !lay_out(nest, next, target).problem;
  if (fits) schedule = std::move(next);
  return fits;
}

/// How many adjacent elements along the axis make the widest access of the narrowest type.
int widest_run(const Nest& nest, const Target& target, int axis) {
  double narrowest = target.access_bytes;
  for (const Nest::Access& access : nest.accesses) {
    if (has(access.contiguous, axis)) narrowest = std::min(narrowest, access.element_bytes);
  }
  return target.access_bytes / static_cast<int>(narrowest);
}

/// Spreads the lanes along the axes in the order of their contiguity, beginning with the `first`.
Schedule start_along(const Nest& nest, const Target& target, size_t first, bool hosted = false) {
  Schedule schedule(nest);
  schedule.hosted = hosted;
  for (const int axis : std::span(nest.lane_order).subspan(first)) {
    const auto grow = [&](int Digits::*place, int most) {
      const auto once = [&](Schedule& next) {
        next[axis].*place *= target.lanes_are_threads ? 2 : most;
      };
      while (schedule[axis].*place < most && attempt(nest, target, schedule, once)) continue;
    };
    if (target.lanes_are_threads && axis == nest.lane_order[first])
      grow(&Digits::vector, widest_run(nest, target, axis));
    grow(&Digits::lanes, target.lanes);
  }
  return schedule;
}

/// Gives every axis with lanes enough warps and registers to need no loop, as far as they go.
Schedule without_loops(const Nest& nest, const Target& target, Schedule schedule) {
  for (const auto place : {&Digits::warps, &Digits::registers, &Digits::warps, &Digits::registers,
                           &Digits::warps, &Digits::registers, &Digits::warps}) {
    Schedule next = schedule;
    for (size_t axis = 0; axis < nest.axes.size(); axis++) {
      if (next[axis].lanes > 1 && next[axis].tile() < nest.axes[axis].length)
        next[axis].*place *= 2;
    }
    if (!lay_out(nest, next, target).problem) schedule = next;
  }
  return schedule;
}

/// Axes as long as the most contiguous one are split alike, so that passes over a row share loads.
Schedule start_with_rows(const Nest& nest, const Target& target, bool hosted) {
  Schedule schedule = start_along(nest, target, 0, hosted);
  const int first = nest.lane_order[0];
  for (size_t axis = 0; axis < nest.axes.size(); axis++) {
    Schedule next = schedule;
    next[axis] = schedule[first];
    if (nest.axes[axis].extent == nest.axes[first].extent && !lay_out(nest, next, target).problem)
      schedule = next;
  }
  return without_loops(nest, target, schedule);
}

/// For several passes over short rows whose results lie across them. Two lanes hold a whole row, so
/// they load whole sectors, and the other lanes go along the results. Nothing for any other nest.
std::optional<Schedule> start_across_rows(const Nest& nest, const Target& target) {
  constexpr int lanes = 2, most_registers = 16;
  const auto is_store = [](const Nest::Access& x) { return x.term->kind == Kind::Store; };
  const Nest::Access& store = *std::ranges::find_if(nest.accesses, is_store);
  const int across = last_axis(store.contiguous);
  const auto row =
      std::ranges::find_if(nest.lane_order, [&](int x) { return nest.axes[x].folded; });
  if (across < 0 || row == nest.lane_order.end()) return std::nullopt;
  const Nest::Axis& own = nest.axes[*row];
  const int vector = widest_run(nest, target, *row);
  const auto registers = static_cast<int>((own.length - 1) / (lanes * vector) + 1);
  Schedule schedule(nest);
  Axes passes = 0;
  for (int axis = 0; axis < std::ssize(nest.axes); axis++) {
    if (axis == across || nest.axes[axis].extent != own.extent ||
        std::ranges::none_of(nest.accesses, [&](const auto& x) { return has(x.contiguous, axis); }))
      continue;
    schedule[axis] = {.registers = registers, .lanes = lanes, .vector = vector};
    passes |= only(axis);
  }
  schedule[across] = {.warps = 4, .lanes = target.lanes / lanes};
  const bool suits = registers <= most_registers && (passes & nest.free_axes()) != 0;
  return suits ? std::optional(schedule) : std::nullopt;
}

/// No fold loops, and the warps that the rows leave go to the outer fold. An odd `kind` keeps each
/// inner fold within a thread.
Schedule start_streamed(const Nest& nest, const Target& target, const Nest::Operand& largest,
                        size_t kind) {
  Schedule schedule = start_along(nest, target, 0);
  schedule.persistent = true;
  for (size_t i = 0; i < nest.operands.size(); i++) {
    const Nest::Operand& operand = nest.operands[i];
    if (operand.rows && (largest.axes & ~operand.axes & nest.free_axes()) == 0)
      schedule.operands[i] = {Staging::Way::Ring, 32};
  }
  // Each row is read once, for all the results that need it.
  for_each_axis(nest.free_axes() & ~largest.axes, [&](int axis) {
    schedule[axis] = {.registers =
                          static_cast<int>(std::min<int64_t>(nest.axes[axis].length, 4096))};
  });
  const int row_warps = 1 << kind / 2;
  Digits& rows = schedule[largest.rows.value().axis] = {.warps = row_warps};
  for (const auto& [hash, fold] : nest.folds) {
    const int outer = fold.axis;
    Digits& digits = schedule[outer];
    if (!fold.can_wait) {
      // Every tile waits for a fold that they share, so all the threads take a part of it.
      if (nest.axes[outer].around != 0 || (nest.axes[outer].meets & ~only(outer)) != 0) continue;
      digits = {.lanes = target.lanes, .vector = widest_run(nest, target, outer)};
      while (digits.warps < Streams::warps && digits.tile() < nest.axes[outer].length)
        digits.warps *= 2;
      continue;
    }
    digits.warps = Streams::warps / row_warps;
    for (size_t inner = 0; kind % 2 == 1 && inner < nest.axes.size(); inner++) {
      if ((nest.axes[inner].around & only(outer)) != 0)
        digits.lanes *= std::exchange(schedule[inner].lanes, 1);
    }
    // What a short fold cannot fill goes to the rows.
    for (; digits.lanes > 1 && digits.tile() >= 2 * nest.axes[outer].length; rows.lanes *= 2)
      digits.lanes /= 2;
    const int64_t steps = (nest.axes[outer].length - 1) / (digits.tile() / digits.warps) + 1;
    const int64_t each = (steps - 1) / digits.warps + 1;
    digits.warps = static_cast<int>((steps - 1) / each + 1);
  }
  for (size_t axis = nest.job_order.size(); axis < nest.axes.size(); axis++)
    schedule[axis].registers =
        static_cast<int>((nest.axes[axis].length - 1) / schedule[axis].tile() + 1);
  return schedule;
}

struct Warps {
  int rows, columns, fold;
  int depth = 8;  ///< Of a step, in each warp.
};

/// Two operands of a fold each have an axis of their own, along which a thread takes up to eight
/// elements. Nothing if no fold is like that.
std::optional<Schedule> start_with_buffers(const Nest& nest, const Target& target, Warps warps) {
  const auto longest = [&](Axes axes) {
    int found = -1;
    for_each_axis(axes, [&](int axis) {
      if (found < 0 || nest.axes[axis].length >= nest.axes[found].length) found = axis;
    });
    return found;
  };
  for (const auto& [hash, fold] : nest.folds) {
    std::vector<int> reused;
    for (int i = 0; i < std::ssize(nest.operands); i++) {
      const Nest::Operand& x = nest.operands[i];
      if (last_axis(x.users) == fold.axis && x.axes != x.users) reused.push_back(i);
    }
    if (reused.size() < 2) continue;
    const Axes left = nest.operands[reused.front()].axes, right = nest.operands[reused.back()].axes;
    const auto [rows, columns] = std::minmax({longest(left & ~right), longest(right & ~left)});
    if (rows < 0) continue;
    // The later axis is the more contiguous one in most results.
    Schedule schedule(nest);
    schedule[fold.axis] = {.warps = warps.fold, .registers = warps.depth};
    schedule[rows] = {.warps = warps.rows, .registers = 2, .lanes = target.lanes / 8, .vector = 4};
    schedule[columns] = {.warps = warps.columns, .registers = 2, .lanes = 8, .vector = 4};
    for (const int axis : {rows, columns}) {
      for (const auto place : {&Digits::warps, &Digits::registers, &Digits::vector}) {
        while (schedule[axis].*place > 1 && schedule[axis].tile() / 2 >= nest.axes[axis].length)
          schedule[axis].*place /= 2;
      }
    }
    for (const int i : reused) {
      const Axes others = nest.operands[i].users & ~nest.operands[i].axes;
      if (schedule.lanes(others) * schedule.warps(others) > 1)
        schedule.operands[i] = {Staging::Way::Shared, 2};
    }
    if (attempt(nest, target, schedule, [](Schedule&) {})) return schedule;
  }
  return std::nullopt;
}

/// For a core: a sum of products over windows fills the registers with its sums, two wide along the
/// lanes. The other operand's elements are broadcast one at a time, along its most contiguous axis.
/// A descent does not get there by itself, since most steps on the way add divisions.
std::optional<Schedule> start_with_sums(const Nest& nest, const Target& target, size_t first) {
  const int wide = nest.lane_order[first];
  for (const auto& [hash, fold] : nest.folds) {
    Axes tall = 0;
    for (const Nest::Operand& x : nest.operands) {
      if (last_axis(x.users) == fold.axis && has(x.users, wide) && has(x.axes, wide))
        tall |= x.users & ~x.axes;
    }
    const auto other = std::ranges::find_if(nest.lane_order, [&](int x) { return has(tall, x); });
    const std::vector<int64_t>& divisors = nest.axes[fold.axis].divisors;
    if (fold.addends != Nest::Addends::Products || divisors.empty() || nest.has_dots ||
        other == nest.lane_order.end())
      continue;
    const int64_t length = nest.axes[*other].length, most = target.registers / 2 - 2;
    const int64_t tiles = (length - 1) / most + 1;
    Schedule schedule(nest);
    schedule[wide] = {.registers = 2, .lanes = target.lanes};
    schedule[*other].registers = static_cast<int>((length - 1) / tiles + 1);
    if (divisors.back() <= 8) schedule[fold.axis].registers = static_cast<int>(divisors.back());
    if (attempt(nest, target, schedule, [](Schedule&) {})) return schedule;
  }
  return std::nullopt;
}

/// A warp's tile, in elements, and how many warps there are along each side.
struct ProductShape {
  int rows, row_warps, columns, column_warps, depth;
  bool doubled = false;
};

/// Tiles of about that shape, as far as they fit, with two slots in each ring.
Schedule start_with_products(const Nest& nest, const Target& target, ProductShape shape) {
  Schedule schedule = least_schedule(nest, target);
  const auto set = [&](int axis, int Digits::*place, int64_t size) {
    attempt(nest, target, schedule,
            [&](Schedule& next) { next[axis].*place = static_cast<int>(size); });
  };
  for (int axis = 0; axis < std::ssize(nest.axes); axis++) {
    // A plain fold beside the products takes the lanes that the rows leave.
    if (nest.axes[axis].role == Nest::Role::Free && nest.axes[axis].folded) {
      set(axis, &Digits::vector, widest_run(nest, target, axis));
      set(axis, &Digits::lanes, nest.instruction->columns.lanes);
    }
    const int run = schedule[axis].lanes * schedule[axis].vector;
    const int64_t whole = (nest.axes[axis].length + 15) / 16 * 16;
    const int usual = axis == nest.rows        ? shape.rows
                      : nest.axes[axis].folded ? shape.depth
                                               : shape.columns;
    set(axis, &Digits::registers, (whole <= 128 && axis != nest.rows ? whole : usual) / run);
  }
  schedule.persistent = lay_out(nest, schedule, target).has_rings();
  attempt(nest, target, schedule, [&](Schedule& next) { next.doubled = shape.doubled; });
  // Without a ring, a left operand that never changes is better kept in registers.
  for (size_t i = 0; i < nest.operands.size(); i++) {
    const bool stays = (nest.operands[i].axes & looping_folds(nest, schedule)) == 0;
    if (stays && schedule.operands[i].way == Staging::Way::Shared)
      attempt(nest, target, schedule, [&](Schedule& next) { next.operands[i] = {}; });
  }
  // What a left operand in registers is computed from comes through a ring as well.
  for (size_t number = 0; number < nest.operands.size(); number++) {
    const Nest::Operand& load = nest.operands[number];
    const auto needs_it = [&](const Nest::Product& product) {
      const Nest::Operand& left = nest.operands[product.left];
      return schedule.operands[product.left].way == Staging::Way::Direct &&
             (left.copied || left.is_unpacked) && contains(left.term, load.term);
    };
    if (schedule.persistent && load.use == Nest::Operand::Use::Scalar && load.window &&
        !load.window->gathered && std::ranges::any_of(nest.products, needs_it))
      attempt(nest, target, schedule,
              [&](Schedule& next) { next.operands[number].way = Staging::Way::Ring; });
  }
  if (!schedule.persistent) set(nest.rows, &Digits::warps, shape.row_warps);
  if (nest.columns >= 0) set(nest.columns, &Digits::warps, shape.column_warps);
  for (size_t i = 0; i < nest.operands.size(); i++) {
    attempt(nest, target, schedule, [&](Schedule& next) {
      if (nest.operands[i].use == Nest::Operand::Use::Result && nest.operands[i].window)
        next.operands[i].way = Staging::Way::Ring;
      if (next.operands[i].way == Staging::Way::Ring) next.operands[i].slots = 2;
    });
  }
  set(nest.rows, &Digits::warps, shape.row_warps);
  if (nest.columns >= 0) set(nest.rows, &Digits::band, 16);
  // A descent can drop the result's buffer, but could not make room for one beside longer rings.
  for (size_t i = 0; i < nest.operands.size() && schedule.persistent; i++) {
    if (nest.operands[i].use == Nest::Operand::Use::Result && !nest.operands[i].window)
      attempt(nest, target, schedule,
              [&](Schedule& next) { next.operands[i] = {Staging::Way::Shared}; });
  }
  return schedule;
}

void add_product_starts(const Nest& nest, const Target& target, std::vector<Schedule>& starts,
                        bool thorough) {
  const int deep = Rings::panel_bytes / static_cast<int>(size_of(nest.instruction->operand));
  const std::array<ProductShape, 5> together = {{{16, 8, 128, 1, 64},
                                                 {16, 4, 128, 1, 64},
                                                 {16, 8, 256, 1, 128},
                                                 {16, 12, 128, 1, 64},
                                                 {16, 8, 128, 1, deep, true}}};
  const std::array<ProductShape, 4> apart = {
      {{64, 2, 64, 2, deep}, {64, 2, 32, 2, deep}, {16, 4, 64, 1, deep}, {32, 4, 64, 2, deep}}};
  // Unpacking takes many warps to hide its waits, and long steps to pay for its rings.
  const std::array<ProductShape, 5> unpacking = {{{16, 8, 128, 1, 256},
                                                  {16, 8, 256, 1, 128},
                                                  {16, 4, 128, 1, 256},
                                                  {16, 12, 128, 1, 128},
                                                  {16, 16, 64, 1, 256}}};
  using Shapes = std::span<const ProductShape>;
  const Shapes shapes = nest.unpacks ? Shapes(unpacking) : Shapes(together);
  for (const ProductShape& shape : nest.instruction->warps == 1 && !nest.unpacks
                                       ? Shapes(apart)
                                       : shapes.first(thorough ? shapes.size() : 2))
    starts.push_back(start_with_products(nest, target, shape));
}

void add_stream_starts(const Nest& nest, const Target& target, bool hosts, size_t count,
                       std::vector<Schedule>& starts) {
  const auto bytes = [&](const Nest::Operand& x) {
    return x.rows ? volume(x.term) * x.rows->element_bytes : 0;
  };
  const auto largest = std::ranges::max_element(nest.operands, {}, bytes);
  if (largest == nest.operands.end() || !largest->rows || target.streams.shared_bytes == 0) return;
  for (size_t kind = 0; kind < count; kind++) {
    Schedule start = start_streamed(nest, target, *largest, kind);
    start.hosted = hosts;
    if (lay_out(nest, start, target).problem) {
      // The stream's own loops may fit where one step does not.
      for (size_t axis = nest.job_order.size(); axis < nest.axes.size(); axis++)
        start[axis].registers = 1;
    }
    starts.push_back(std::move(start));
  }
}

}  // namespace

/// A SIMD register may be mostly empty, and so may the least tile of a matrix instruction.
bool is_snug(const Nest& nest, const Target& target, const Schedule& schedule) {
  for (size_t axis = 0; axis < nest.axes.size(); axis++) {
    const int64_t covered = schedule[axis].tile() * schedule[axis].serial;
    const bool one_register = !target.lanes_are_threads && covered == schedule[axis].lanes;
    const bool one_instruction = nest.axes[axis].role >= Nest::Role::Rows &&
                                 schedule[axis].registers <= 2 &&
                                 schedule[axis].warps <= Rings::producer_warps;
    if (!one_register && !one_instruction && covered / 2 >= nest.axes[axis].extent.max() &&
        covered > 1)
      return false;
  }
  return true;
}

std::vector<Schedule> starting_schedules(const Nest& nest, const Target& target, bool thorough,
                                         Launching launching) {
  std::vector<Schedule> starts;
  const bool hosted = launching == Launching::Hosted;
  if (launching != Launching::Plain && nest.is_last_stage) {
    if (!hosted || nest.first_temporary < nest.params.size())
      add_stream_starts(nest, target, hosted, thorough ? 6 : 2, starts);
  } else if (nest.instruction) {
    if (!hosted) add_product_starts(nest, target, starts, thorough);
  } else {
    for (size_t first = 0; first < std::min<size_t>(nest.axes.size(), thorough ? 4 : 2); first++) {
      starts.push_back(start_along(nest, target, first, hosted));
      if (target.lanes_are_threads || !thorough) continue;
      if (auto start = start_with_sums(nest, target, first)) starts.push_back(std::move(*start));
    }
    if (target.lanes_are_threads && (thorough || hosted || nest.folds.size() > 1) &&
        !nest.axes.empty())
      starts.push_back(start_with_rows(nest, target, hosted));
    if (target.lanes_are_threads && thorough && !hosted) {
      if (auto start = start_across_rows(nest, target)) starts.push_back(std::move(*start));
    }
    // Smaller tiles make more jobs, which then split the fold among their warps.
    constexpr Warps shapes[] = {{4, 2, 1, 16}, {2, 2, 1}, {4, 1, 1}, {2, 1, 1}, {2, 1, 2}};
    for (const Warps warps : std::span(shapes).first(!target.lanes_are_threads || hosted ? 0
                                                     : thorough                          ? 5
                                                                                         : 1)) {
      if (auto start = start_with_buffers(nest, target, warps)) starts.push_back(std::move(*start));
    }
  }
  std::erase_if(starts, [&](const Schedule& x) { return lay_out(nest, x, target).problem; });
  return starts;
}

}  // namespace snell
