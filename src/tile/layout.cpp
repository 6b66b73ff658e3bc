// The threads of a job, their registers and their shared memory, within the target's limits.
#include "tile/layout.hpp"

#include <cmath>
#include <numeric>
#include <utility>

namespace snell {
namespace {

using Role = Nest::Role;

constexpr int max_digit = 4096;
/// Past this, compiling takes seconds and the code leaves the instruction cache.
constexpr double max_statements = 8000;
/// For the tables of the stages that a stream hosts.
constexpr int64_t hosted_bytes = 1024;

Digits least_digits(const Nest& nest, Role role) {
  if (role < Role::Rows) return {};
  const Instruction& instruction = *nest.instruction;
  const auto [registers, lanes, vector] =
      role == Role::Rows ? instruction.rows : instruction.columns;
  const int run = lanes * vector;
  const int deep = role == Role::Depth ? std::max(std::lcm(instruction.depth, run) / run, 2) : 1;
  return {.warps = role == Role::Rows ? instruction.warps : 1,
          .registers = std::lcm(registers, deep),
          .lanes = lanes,
          .vector = vector};
}

const char* check_digits(const Nest::Axis& axis, const Digits& digits, const Target& target) {
  for (const auto place : Digits::places) {
    if (digits.*place < 1 || digits.*place > max_digit) return "a digit is out of range";
  }
  if (axis.scanned ? digits.serial > 1 : axis.ordered && digits != Digits())
    return "an ordered axis is split";
  if (axis.folded && digits.serial > 1) return "a fold's loop takes what the other digits leave";
  if (digits.band > 1 && axis.role != Role::Rows) return "only a product's rows have bands";
  if (target.lanes % digits.lanes != 0) return "the lanes do not divide a warp";
  if (target.lanes_are_threads) return nullptr;
  const bool fits = digits.vector == 1 && (digits.lanes == 1 || digits.lanes == target.lanes);
  return fits ? nullptr : "a SIMD register holds adjacent elements of one axis";
}

/// A tile may be several instructions long, in a warp's registers or across warps.
const char* check_role(const Nest& nest, const Nest::Axis& axis, Digits digits) {
  if (axis.role == Role::Free)
    return nest.instruction && digits.warps > 1 ? "only a product's sums span warps" : nullptr;
  if (digits.tile() > Rings::longest_side) return "a tile is too long for a matrix instruction";
  const Digits least = least_digits(nest, axis.role);
  const auto allow_multiples = [&](int Digits::*place) {
    if (axis.role != Role::Single && digits.*place % least.*place == 0)
      digits.*place = least.*place;
  };
  if (axis.is_gathered && digits.vector % least.vector == 0)
    digits.registers *= std::exchange(digits.vector, least.vector) / least.vector;
  const bool warps_are_apart = nest.instruction->warps == 1;
  if (axis.role == Role::Rows || (warps_are_apart && !axis.folded)) allow_multiples(&Digits::warps);
  if (axis.role != Role::Rows || warps_are_apart) allow_multiples(&Digits::registers);
  digits.band = 1;
  return digits == least ? nullptr : "the digits are not those of the matrix instruction";
}

const char* place_threads(const Nest& nest, const Schedule& schedule, const Target& target,
                          Layout& layout) {
  ensure(!nest.instruction ||
             nest.instruction->rows.lanes * nest.instruction->columns.lanes == target.lanes,
         "a matrix instruction's sums must be spread over all the lanes of a warp");
  layout.strides.resize(nest.axes.size());
  Axes placed = 0;
  for (const int axis : nest.lane_order) {
    const Digits& digits = schedule[axis];
    if (const char* problem = check_digits(nest.axes[axis], digits, target)) return problem;
    if (const char* problem = check_role(nest, nest.axes[axis], digits)) return problem;
    if (digits.lanes == 1 && digits.warps == 1) continue;
    auto& [lane, warp] = layout.strides[axis];
    for_each_axis(placed & nest.axes[axis].meets, [&](int other) {
      if (digits.lanes > 1)
        lane = std::max(lane, layout.strides[other].lane * schedule[other].lanes);
      if (digits.warps > 1)
        warp = std::lcm(warp, layout.strides[other].warp * schedule[other].warps);
    });
    placed |= only(axis);
    layout.warps = std::lcm(layout.warps, warp * digits.warps);
    if (lane * digits.lanes > target.lanes) return "it needs more lanes than a warp has";
    if (layout.warps > target.max_warps) return "it needs more warps than a job may have";
  }
  return nullptr;
}

/// A stream, and the stages that it hosts, have a fixed number of warps and loops of their own.
const char* fit_into_stream(const Nest& nest, const Schedule& schedule, const Target& target,
                            Layout& layout) {
  if (target.streams.shared_bytes == 0 || nest.instruction || layout.has_rings() ||
      schedule.persistent != layout.streams() || nest.is_last_stage != layout.streams())
    return "only a persistent last stage can be a stream, and only a stream hosts other stages";
  if (layout.warps > Streams::warps) return "it needs more warps than a stream has";
  layout.warps = Streams::warps;
  for (const int id : nest.job_order) {
    if (nest.axes[id].ordered || schedule[id].serial > 1) return "a stream sets its own loops";
  }
  return nullptr;
}

/// A job starts with its registers shared out evenly, in eights. Producers may give theirs away.
const char* share_registers(const Nest& nest, const Schedule& schedule, const Target& target,
                            Layout& layout) {
  // One producer warp can drive the copy engine. There are usually four, so that they can give
  // their registers to the warps that multiply. But two jobs on one unit need those registers at
  // launch, before any can be given, so a doubled job has only those that it needs.
  if (schedule.doubled && layout.has_rings() && !layout.gathers())
    layout.producer_warps = layout.starts_early() ? 2 : 1;
  const int warps = layout.warps + layout.producer_warps;
  if (nest.condition && layout.producer_warps > 0)
    return "a job that may leave at once has no rings";
  if (warps > target.max_warps) return "it needs more warps than a job may have";
  if (schedule.doubled && !(layout.has_rings() && nest.instruction))
    return "only products with rings are doubled";
  // A unit's registers are in four parts, each for whole warps.
  const int threads = (schedule.doubled ? (2 * warps + 3) / 4 * 4 : warps) * target.lanes;
  const int even = target.lanes_are_threads ? target.unit_registers / threads : target.registers;
  layout.registers = layout.streams() || schedule.hosted ? Streams::registers : even;
  if (layout.has_rings()) {
    const int groups = layout.warps / Rings::producer_warps, each = even / 8 * 8;
    if (layout.warps % Rings::producer_warps != 0) return "beside rings, warps come in fours";
    const bool trades = target.rings.trades_registers && each <= target.registers &&
                        layout.producer_warps == Rings::producer_warps;
    layout.producer_registers = !trades ? each
                                        : std::min(layout.gathers() ? 80
                                                   : each >= 168    ? 40
                                                                    : 32,
                                                   each);
    layout.registers = (each * (groups + 1) - layout.producer_registers) / groups / 8 * 8;
  }
  for (const auto& [hash, fold] : nest.folds) {
    for (const Nest::Member& member : fold.members) {
      if (!member.multiplies()) continue;
      const double sums = schedule.points(member.span.tile);
      if (sums != schedule.points(only(nest.rows) | only(member.products[0].columns)))
        return "a product has a third axis in its tile";
      // ptxas judges an instruction by the registers that a job starts with.
      if (sums * static_cast<double>(size_of(nest.instruction->sum)) / 4 + 32 >
          std::min(even, target.registers))
        return "a product's sums need more registers than a thread has";
    }
  }
  return nullptr;
}

/// The lag is as long as the rings allow. The last group holds a slot, and the other slots are
/// shared out among the gaps between the groups.
const char* find_lag(const Nest& nest, const Schedule& schedule, const Target&, Layout& layout) {
  const auto multiplies = [](const auto& entry) { return entry.second.has_products; };
  if (std::ranges::count_if(nest.folds, multiplies) != 1 || !nest.instruction->is_asynchronous ||
      !schedule.persistent || schedule.doubled || layout.warps == nest.instruction->warps ||
      layout.threads_copy() || nest.unpacks)
    return "only persistent groups of warps lag, in the one product that rings feed";
  const Nest::Fold& fold = std::ranges::find_if(nest.folds, multiplies)->second;
  const Nest::Axis& axis = nest.axes[fold.axis];
  const int64_t steps = axis.extent.min() / schedule[fold.axis].tile();
  int fewest = INT_MAX, most = 0;
  for (const Layout::Buffer& buffer : layout.buffers) {
    if (buffer.loop != fold.axis) continue;
    fewest = std::min(fewest, buffer.slots);
    most = std::max(most, buffer.slots);
  }
  // A group that waits would hold up an inner fold's rings and barriers, and so the group ahead.
  const auto is_inside = [&](const Nest::Axis& x) { return has(x.around, fold.axis); };
  if (fold.loop.bounded() || (axis.around & ~nest.free_axes()) != 0 ||
      std::ranges::any_of(nest.axes, is_inside))
    return "a lag needs a fold of fixed length, with no fold around it or inside it";
  if (most == 0 || fewest < 2 || most > steps)
    return "a lag needs rings of several slots, and no more slots than steps";
  layout.lag = std::max((fewest - 1) / (layout.warps / nest.instruction->warps - 1), 1);
  layout.lagging_fold = fold.axis;
  return nullptr;
}

/// In order: the hosted stages' temporaries, the tables, the buffers, and the barriers.
const char* place_in_shared_memory(const Nest& nest, const Schedule& schedule, const Target& target,
                                   Layout& layout) {
  const auto reserve = [&](double bytes, int64_t alignment = 16) {
    const int64_t start = (layout.shared_bytes + alignment - 1) / alignment * alignment;
    layout.shared_bytes = start + static_cast<int64_t>(std::min<double>(bytes, INT32_MAX));
    return start;
  };
  for (size_t id = nest.first_temporary; schedule.hosted && id < nest.params.size(); id++) {
    const Param& param = nest.params[id];
    layout.temporaries[static_cast<int>(id)] = reserve(
        static_cast<double>(numel(param.shape).max()) * static_cast<double>(size_of(param.type)));
  }
  const int64_t hosted_end = reserve(0) + hosted_bytes;
  for (const auto& [hash, fold] : nest.folds) {
    const bool waits = layout.streams() && fold.can_wait;
    for (size_t k = 0; k < fold.members.size(); k++) {
      const Nest::Member& member = fold.members[k];
      if (member.deferred || (!waits && schedule.warps(member.over) == 1)) continue;
      layout.tables[&member] = reserve(schedule.product(member.span.tile, &Digits::tile) *
                                       (waits ? layout.round : 1) * schedule.warps(member.over) *
                                       static_cast<double>(size_of(fold.loop.members[k]->type)));
    }
  }
  for (const Nest::Scan& scan : nest.scans) {
    if (schedule[scan.axis].warps == 1) continue;
    layout.scan_tables[&scan] =
        reserve(schedule.product(scan.rows, &Digits::tile) * schedule[scan.axis].warps *
                scan.words * static_cast<double>(size_of(scan.term->type)));
  }
  for (Layout::Buffer& buffer : layout.buffers) {
    if (buffer.mover == Layout::Mover::Stream) {
      // The ring takes what is left. Each slot has two barriers.
      layout.shared_bytes = std::max(layout.shared_bytes, hosted_end);
      const int64_t left = target.streams.shared_bytes - reserve(0, 128);
      buffer.slots =
          static_cast<int>(std::min<int64_t>(left / (buffer.slot_bytes + 16), buffer.slots));
      if (buffer.slots < 2) return "a stream needs room for two slots";
    }
    buffer.offset = reserve(static_cast<double>(buffer.slot_bytes * buffer.slots),
                            buffer.swizzled         ? 8 * Rings::panel_bytes
                            : buffer.operand->strip ? Rings::panel_bytes
                                                    : 16);
  }
  for (Layout::Buffer& buffer : layout.buffers) {
    if (buffer.is_ring()) buffer.barriers = reserve(16 * buffer.slots);
  }
  if (schedule.lags) {
    const int groups = layout.warps / nest.instruction->warps;
    layout.turns = reserve(8 * groups);
  }
  const int64_t most = layout.streams()     ? target.streams.shared_bytes
                       : schedule.hosted    ? hosted_end
                       : schedule.doubled   ? target.rings.half_shared_bytes
                       : layout.has_rings() ? target.rings.shared_bytes
                                            : target.shared_bytes;
  return reserve(0) > most ? "it needs too much shared memory" : nullptr;
}

const char* count_statements(const Nest& nest, const Schedule& schedule, const Target&,
                             Layout& layout) {
  double unrolled = 0;
  std::optional<Nest::Span> last;
  for (const auto& [work, cost] : nest.work) {
    const double count = layout.operations(nest, schedule, work);
    // The values over one set of axes share their index arithmetic.
    const double each = cost + (std::exchange(last, work.span) != work.span ? 1 : 0);
    layout.statements += count * each;
    unrolled += std::max(count - 1, 0.0) * each;
  }
  for (const Nest::Scan& scan : nest.scans) {
    layout.statements += operations_on_totals(scan, schedule);
    unrolled += operations_on_totals(scan, schedule);
  }
  return unrolled > max_statements ? "it unrolls to too much code" : nullptr;
}

}  // namespace

double Layout::operations(const Nest& nest, const Schedule& schedule,
                          const Nest::Work& work) const {
  if (work.depth >= 0)
    return schedule.points(work.span.tile) / nest.repeats(work, schedule[work.depth].tile());
  const Buffer* buffer = buffer_for(work.operand);
  if (!buffer || buffer->mover == Mover::Stream) return schedule.points(work.span.tile);
  return buffer->is_ring() ? 0 : buffer->copy.points(work.span.tile);
}

double operations_on_totals(const Nest::Scan& scan, const Tiling& tiling) {
  const Digits& digits = tiling[scan.axis];
  const double runs = digits.lanes > 1 ? digits.registers : 1;
  const double totals =
      runs * (std::log2(digits.lanes) + 1) + (digits.warps > 1 ? digits.warps : 0) + 3;
  return tiling.points(scan.rows) * totals * (scan.words > 1 ? 11 : 4);
}

Axes looping_folds(const Nest& nest, const Tiling& tiling) {
  Axes axes = 0;
  for (const auto& [hash, fold] : nest.folds) {
    const Expr& extent = nest.axes[fold.axis].extent;
    if (extent.min() < 1 || extent.max() > tiling[fold.axis].tile()) axes |= only(fold.axis);
  }
  return axes;
}

Schedule least_schedule(const Nest& nest, const Target& target) {
  using enum Staging::Way;
  Schedule schedule(nest);
  if (!nest.instruction) return schedule;
  for (size_t axis = 0; axis < nest.axes.size(); axis++)
    schedule[axis] = least_digits(nest, nest.axes[axis].role);
  if (target.rings.shared_bytes > 0) schedule[nest.rows].warps = Rings::producer_warps;
  const auto has_ring = [&](const Nest::Operand& operand) {
    return operand.window && nest.instruction->swizzles && target.rings.shared_bytes > 0;
  };
  for (const auto& [columns, left, right] : nest.products) {
    const bool right_has_ring = has_ring(nest.operands[right]);
    const bool in_registers =
        nest.instruction->takes_registers && (right_has_ring || !nest.operands[left].copied);
    schedule.operands[right].way = right_has_ring ? Ring : Shared;
    schedule.operands[left].way = has_ring(nest.operands[left]) ? Ring
                                  : in_registers                ? Direct
                                                                : Shared;
  }
  return schedule;
}

Layout lay_out(const Nest& nest, const Schedule& schedule, const Target& target) {
  Layout layout;
  const auto run = [&](const auto& pass) {
    if (!layout.problem) layout.problem = pass(nest, schedule, target, layout);
  };
  run(place_threads);
  run(add_buffers);
  if (layout.streams() || schedule.hosted) run(fit_into_stream);
  if (schedule.lags) run(find_lag);
  run(share_registers);
  run(count_statements);
  run(place_in_shared_memory);
  return layout;
}

}  // namespace snell
