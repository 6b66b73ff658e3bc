#include "schedule/schedule.hpp"

#include <charconv>
#include <numeric>

namespace snell {
namespace {

constexpr int max_digit = 4096;
/// Past this, compiling takes seconds and the code leaves the instruction cache.
constexpr double max_statements = 8000;

std::string name_of(const Nest& nest, size_t axis) {
  return fmt::format("{}{}", nest.axes[axis].folded ? 'k' : 'i', axis);
}

Digits least_digits(const Nest& nest, Nest::Role role) {
  using enum Nest::Role;
  if (role == Rows)
    return {.warps = MatrixUnit::warps, .registers = 2, .lanes = MatrixUnit::row_lanes};
  return role < Rows ? Digits()
                     : Digits{.registers = role == Depth ? std::max(nest.depth() / 8, 2) : 1,
                              .lanes = MatrixUnit::column_lanes,
                              .vector = 2};
}

const char* check_digits(const Nest::Axis& axis, const Digits& digits, const Target& target) {
  for (const auto place : Digits::places) {
    if (digits.*place < 1 || digits.*place > max_digit) return "a digit is out of range";
  }
  if (axis.ordered && digits != Digits()) return "an ordered axis is split";
  if (axis.folded && digits.serial > 1) return "a fold's loop takes what the other digits leave";
  if (target.lanes % digits.lanes != 0) return "the lanes do not divide a warp";
  if (target.lanes_are_threads) return nullptr;
  const bool fits = digits.vector == 1 && (digits.lanes == 1 || digits.lanes == target.lanes);
  return fits ? nullptr : "a SIMD register holds adjacent elements of one axis";
}

const char* check_role(const Nest& nest, int axis, Digits digits) {
  using enum Nest::Role;
  const Nest::Axis& own = nest.axes[axis];
  const bool has_slots =
      own.role == Free ? own.can_stage
                       : own.folded || axis == nest.rows || (axis == nest.columns && nest.outlet);
  if ((digits.slots > 1 && !has_slots) || (digits.band > 1 && axis != nest.rows) ||
      (digits.instruction > 1 && !(own.can_stage && digits.slots > 1)))
    return "a digit has no meaning for its axis";
  if (own.role == Free)
    return nest.rows >= 0 && digits.warps > 1 ? "only rows span warps beside matrix instructions"
                                              : nullptr;
  if (axis == nest.columns && digits.slots > 1 &&
      (digits.slots > 2 || digits.tile() % nest.panel() != 0))
    return "results leave in whole panels, two at a time";
  if (digits.tile() > MatrixUnit::longest_side)
    return "a tile is too long for a matrix instruction";
  const Digits least = least_digits(nest, own.role);
  const auto place = own.role == Rows ? &Digits::warps : &Digits::registers;
  if (own.role != Single && digits.*place % least.*place == 0) digits.*place = least.*place;
  digits.slots = digits.band = 1;
  return digits == least ? nullptr : "the digits are not those of a matrix instruction";
}

void lay_out_channels(const Nest& nest, const Schedule& schedule, Layout& layout) {
  int offset = 0;
  int barriers = 0;
  for (const auto& [window, axes, users] : nest.channels) {
    int filled_by = nest.rows;
    for_each_axis(axes, [&](int axis) {
      if (nest.axes[axis].folded && nest.axes[axis].extent.max() > schedule[axis].tile())
        filled_by = axis;
    });
    const auto tile = [&](const Expr& axis) {
      return static_cast<int>(schedule[id_of(axis)].tile());
    };
    layout.rings.push_back({offset, schedule[filled_by].slots,
                            (tile(window.along) + nest.panel() - 1) / nest.panel(),
                            tile(window.across)});
    offset += layout.rings.back().slots * layout.rings.back().slot_bytes();
    barriers += 2 * layout.rings.back().slots;
  }
  constexpr int warp_panel_bytes = 16 * MatrixUnit::panel_bytes;
  layout.outlet_offset = offset;
  layout.barriers_offset = offset + (nest.columns >= 0 && schedule[nest.columns].slots > 1
                                         ? 2 * layout.warps * warp_panel_bytes
                                         : 0);
  layout.shared_bytes = layout.barriers_offset + 8 * barriers;
}

/// A job starts with its registers shared out evenly, in eights, and can only trade those.
void share_registers(const Nest& nest, const Target& target, Layout& layout) {
  const int groups = layout.warps / MatrixUnit::warps;
  const int each =
      target.unit_registers / ((groups + 1) * MatrixUnit::warps * target.lanes) / 8 * 8;
  const bool trades = target.matrix.trades_registers && groups > 1;
  layout.producer_registers = !trades ? each : nest.gathers ? 80 : groups == 2 ? 40 : 32;
  layout.consumer_registers = (each * (groups + 1) - layout.producer_registers) / groups / 8 * 8;
}

double shared_bytes(const Nest& nest, const Schedule& schedule) {
  double bytes = 0;
  for (const auto& [hash, fold] : nest.folds) {
    for (size_t k = 0; k < fold.members.size(); k++) {
      const Nest::Member& member = fold.members[k];
      if (fold.parked || member.deferred || places(schedule, member.over, &Digits::warps) == 1)
        continue;
      const double threads = places(schedule, member.span.spread, &Digits::warps) *
                             places(schedule, member.span.spread & ~member.over, &Digits::lanes);
      bytes += points(schedule, member.span.tile) *
               (threads * static_cast<double>(size_of(fold.loop.members[k]->type)) + 16);
    }
  }
  return bytes;
}

}  // namespace

std::vector<int64_t> levels_of(const Nest& nest, const Nest::Fold& fold, const Schedule& schedule,
                               const Target& target) {
  using enum Nest::Addends;
  /// Past this many elements for one thread, the outermost level just gets longer.
  constexpr int64_t most_elements = 1 << 26;
  // A matrix instruction keeps its own sums, in one chain.
  const int axis = id_of(fold.loop.axis);
  const Digits& digits = schedule[axis];
  if (fold.addends == None || fold.has_products || digits.instruction > 1) return {};
  // A mean is subtracted from its data, which magnifies its error, so it gets the shortest chains.
  // Products get those of the vendors' libraries: on a GPU, each level doubles their registers.
  int64_t chain = nest.rows >= 0             ? 8192
                  : fold.addends == Plain    ? 32
                  : fold.addends == Weighted ? 256
                  : target.lanes_are_threads ? 4096
                                             : 512;
  const int64_t steps =
      std::min(nest.axes[axis].extent.max() / digits.tile(), most_elements / digits.points());
  std::vector<int64_t> levels;
  for (int64_t part = std::max<int64_t>(chain / digits.points(), 1); steps > 2 * part;
       part *= chain) {
    levels.push_back(part);
    chain *= 2;
  }
  return levels;
}

Schedule least_schedule(const Nest& nest) {
  Schedule schedule;
  for (const Nest::Axis& axis : nest.axes) schedule.push_back(least_digits(nest, axis.role));
  return schedule;
}

Layout lay_out(const Nest& nest, const Schedule& schedule, const Target& target) {
  Layout layout{.strides = std::vector<Layout::Strides>(schedule.size())};
  const auto refuse = [&](const char* problem) {
    layout.problem = problem;
    return std::move(layout);
  };
  Axes placed = 0;
  for (const int axis : nest.lane_order) {
    const Digits& digits = schedule[axis];
    if (const char* problem = check_digits(nest.axes[axis], digits, target)) return refuse(problem);
    if (const char* problem = check_role(nest, axis, digits)) return refuse(problem);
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
    if (lane * digits.lanes > target.lanes) return refuse("it needs more lanes than a warp has");
    if (layout.warps > target.max_warps) return refuse("it needs more warps than a job may have");
  }
  for (const auto& [hash, fold] : nest.folds) {
    for (const Nest::Member& member : fold.members) {
      if (member.product &&
          points(schedule, member.span.tile) != 2 * schedule[member.product->columns].points())
        return refuse("a product has a third axis in its tile");
      // ptxas judges an instruction by the registers that a job starts with.
      const int registers =
          target.unit_registers / ((layout.warps + MatrixUnit::warps) * target.lanes);
      if (member.product && points(schedule, member.span.tile) + 32 > registers)
        return refuse("a product's sums need more registers than a thread has");
    }
  }
  if (nest.rows < 0) {
    if (layout.warps > 1) layout.shared_bytes = shared_bytes(nest, schedule);
    if (const char* problem = lay_out_buffers(nest, schedule, target, layout))
      return refuse(problem);
  }
  double unrolled = 0;
  for (const auto& [span, cost] : nest.work) {
    const double count = layout.operations(schedule, span.tile);
    layout.statements += count * (cost + 1);
    unrolled += (count - 1) * (cost + 1);
  }
  if (unrolled > max_statements) return refuse("it unrolls to too much code");
  if (nest.rows >= 0) {
    lay_out_channels(nest, schedule, layout);
    share_registers(nest, target, layout);
  }
  if (nest.pace != Nest::Pace::Jobs) return refuse(lay_out_stream(nest, schedule, target, layout));
  if (layout.shared_bytes > (nest.rows >= 0 ? target.matrix.shared_bytes : target.shared_bytes))
    return refuse("it needs too much shared memory");
  return layout;
}

std::string to_string(const Nest& nest, const Schedule& schedule) {
  std::vector<std::string> words;
  for (size_t axis = 0; axis < schedule.size(); axis++) {
    std::string digits;
    for (size_t i = 0; i < Digits::places.size(); i++) {
      const int size = schedule[axis].*Digits::places[i];
      if (size > 1) digits += fmt::format("{}{}", Digits::letters[i], size);
    }
    if (!digits.empty()) words.push_back(name_of(nest, axis) + ":" + digits);
  }
  return words.empty() ? "-" : join(words, " ");
}

std::optional<Schedule> parse_schedule(const Nest& nest, std::string_view text) {
  Schedule schedule(nest.axes.size());
  std::string_view rest = text;
  const auto take = [&](const std::string& prefix) {
    const bool found = rest.starts_with(prefix);
    if (found) rest.remove_prefix(prefix.size());
    return found;
  };
  for (size_t axis = 0; axis < schedule.size(); axis++) {
    if (!take(name_of(nest, axis) + ":")) continue;
    for (size_t i = 0; i < Digits::places.size(); i++) {
      if (take({Digits::letters[i]}))
        rest.remove_prefix(
            std::from_chars(rest.begin(), rest.end(), schedule[axis].*Digits::places[i]).ptr -
            rest.begin());
    }
    take(" ");
  }
  return to_string(nest, schedule) == text ? std::optional(schedule) : std::nullopt;
}

}  // namespace snell
