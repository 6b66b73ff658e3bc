// A buffer for each operand that the schedule stages: who fills it, and how a tile lies in it.
#include <numeric>
#include <utility>

#include "tile/layout.hpp"

namespace snell {
namespace {

using Mover = Layout::Mover;
using Use = Nest::Operand::Use;
using Way = Staging::Way;

/// Spreads a tile over all the job's threads, so that neighbours load neighbouring elements.
void spread_copy(const Schedule& schedule, int threads, int access_bytes, Layout::Buffer& buffer) {
  const Nest::Operand& operand = *buffer.operand;
  const auto elements = static_cast<int>(schedule.product(operand.axes, &Digits::tile));
  const int widest = std::gcd(elements / std::gcd(elements, threads),
                              std::max(access_bytes / operand.loaded_bytes, 1));
  buffer.thread_strides.resize(schedule.digits.size());
  for (const int axis : operand.order) {
    const auto tile = static_cast<int>(schedule[axis].tile());
    const int vector = axis == operand.order[0] ? std::gcd(tile, widest) : 1;
    const int lanes = std::gcd(tile / vector, threads / buffer.threads);
    buffer.copy[axis] = {.registers = tile / vector / lanes, .lanes = lanes, .vector = vector};
    buffer.thread_strides[axis] = buffer.threads;
    buffer.threads *= lanes;
  }
}

/// The operand's axes in the buffer's order, the contiguous one first. For scalar arithmetic, what
/// a reader holds in adjacent registers is adjacent in the buffer too.
std::vector<int> order_in(const Layout::Buffer& buffer, const Nest& nest, const Tiling& tiling) {
  const Nest::Operand& operand = *buffer.operand;
  if (buffer.is_ring()) return {id_of(operand.window->along), id_of(operand.window->across)};
  if (buffer.is_matrix()) {
    const bool transposed = operand.order[0] == operand.own && nest.instruction->transposes;
    return {transposed ? operand.own : operand.depth, transposed ? operand.depth : operand.own};
  }
  std::vector<int> order = operand.order;
  if (buffer.is_result()) return order;
  std::ranges::stable_sort(order, std::greater(), [&](int axis) {
    return std::tuple(tiling[axis].vector, tiling[axis].lanes, !nest.axes[axis].folded);
  });
  return order;
}

/// Lays a tile out in swizzled panels, or in rows that are padded by one wide load. Both put the
/// starts of neighbouring rows in different banks.
const char* arrange_tile(const Nest& nest, const Schedule& schedule, const Target& target,
                         Layout::Buffer& buffer) {
  const std::vector<int> order = order_in(buffer, nest, schedule);
  const auto bytes = static_cast<int>(size_of(buffer.type));
  const int wide = std::max(target.access_bytes, bytes);
  buffer.along = order[0];
  buffer.across = order.size() > 1 ? order[1] : -1;
  buffer.swizzled = buffer.is_ring() || (buffer.is_matrix() && nest.instruction->swizzles);
  const int row_bytes = static_cast<int>(schedule[buffer.along].tile()) * bytes;
  buffer.pitch = buffer.swizzled ? Rings::panel_bytes : (row_bytes + 2 * wide - 1) / wide * wide;
  buffer.slot_bytes = buffer.pitch;
  buffer.strides.resize(nest.axes.size());
  Axes arranged = only(buffer.along);
  for (const int axis : std::span(order).subspan(1)) {
    buffer.strides[axis] = static_cast<int>(buffer.slot_bytes / bytes);
    buffer.slot_bytes *= schedule[axis].tile();
    arranged |= only(axis);
  }
  if (!buffer.swizzled) return nullptr;
  const int64_t rows = schedule[buffer.across].tile();
  buffer.pitch = static_cast<int>(buffer.slot_bytes);
  buffer.slot_bytes *= (row_bytes + Rings::panel_bytes - 1) / Rings::panel_bytes;
  const bool fits = rows % 8 == 0 && rows <= Rings::longest_side && row_bytes % 16 == 0 &&
                    schedule.product(buffer.operand->axes & ~arranged, &Digits::tile) == 1 &&
                    nest.axes[buffer.along].length * buffer.moved_words() <= INT32_MAX;
  return fits ? nullptr : "a tile does not fit into panels";
}

/// A slot is a whole number of steps wide. Where a step takes few bytes of each row, as it does of
/// scales, it is a plain panel of narrow rows. The schedule counts the slots in steps.
const char* arrange_strip(const Nest& nest, const Schedule& schedule, const Nest::Strip& strip,
                          Layout::Buffer& buffer) {
  buffer.along = buffer.operand->order[0];
  buffer.across = buffer.operand->order[1];
  const int64_t depth = schedule[buffer.along].tile(), rows = schedule[buffer.across].tile();
  const auto bytes = static_cast<int>(size_of(buffer.type));
  const int64_t in_step = std::max<int64_t>(depth / strip.span, 1) * strip.length;
  buffer.swizzled = in_step * bytes >= Rings::narrow_bytes;
  const int64_t width = std::max<int64_t>(in_step, buffer.row_bytes() / bytes);
  if (nest.axes[buffer.along].length % depth != 0 ||
      std::max(depth, strip.span) % std::min(depth, strip.span) != 0 || width % in_step != 0 ||
      width * bytes % buffer.row_bytes() != 0 || known_divisor(strip.start) % in_step != 0)
    return "a strip's slot must hold whole steps";
  buffer.period = static_cast<int>(width / in_step * std::max<int64_t>(strip.span / depth, 1));
  if (buffer.period > 1) buffer.slots = (buffer.slots - 1) / buffer.period + 2;
  buffer.strides.resize(nest.axes.size());
  buffer.strides[buffer.across] = buffer.row_bytes() / bytes;
  buffer.pitch = buffer.row_bytes() * (buffer.swizzled ? static_cast<int>(rows) : 1);
  buffer.slot_bytes = rows * width * bytes;
  return nullptr;
}

/// Each warp has two panels of its own rows, and sends one while it writes the other.
const char* arrange_result(const Nest& nest, const Schedule& schedule, Layout& layout) {
  Layout::Buffer& buffer = layout.buffers.back();
  const Digits &rows = schedule[nest.rows], &columns = schedule[nest.columns];
  buffer.along = nest.columns;
  buffer.across = nest.rows;
  buffer.swizzled = true;
  buffer.pitch = static_cast<int>(rows.tile()) / rows.warps * Rings::panel_bytes;
  buffer.slot_bytes = int64_t{buffer.pitch} * layout.warps;
  // The copy engine drops the part of a last panel that lies past the last column.
  constexpr int64_t panel = Rings::panel_bytes / 2;
  const bool fills_panels = columns.tile() % panel == 0 ||
                            columns.tile() >= std::max(nest.axes[nest.columns].extent.max(), panel);
  const bool fits = buffer.slots == 2 && fills_panels &&
                    rows.registers == nest.instruction->rows.registers && columns.warps == 1;
  return fits ? nullptr
              : "results leave two panels at a time, and a tile ends with a panel or with the row";
}

/// The threads write a result's tile as they hold it, and read it back with their lanes along the
/// runs that it has in memory. A run may be short and go on along the other axis.
const char* spread_result(const Nest& nest, const Schedule& schedule, const Target& target,
                          Layout& layout) {
  Layout::Buffer& buffer = layout.buffers.back();
  const Nest::Operand& result = *buffer.operand;
  const Nest::Access& access = *std::ranges::find(nest.accesses, result.term, &Nest::Access::term);
  const int first = result.order[0], second = result.order[1];
  const std::vector<int64_t>& offsets = access.offsets[first];
  int run = 1;
  while (run < std::ssize(offsets) && offsets[run] == offsets[0] + run) run++;
  const bool is_short = run > 1 && 2 * run < target.lanes && access.offsets[second].size() > 1 &&
                        access.offsets[second][1] == offsets[0] + run;

  buffer.type = nest.element_of(result.term);
  buffer.copy.digits.assign(nest.axes.size(), {});
  Digits &along = buffer.copy[first], &across = buffer.copy[second];
  along.registers = static_cast<int>(schedule[first].tile());
  across.registers = static_cast<int>(schedule[second].tile());
  const auto take = [](Digits& digits, int Digits::*place, int most) {
    digits.registers /= digits.*place = std::gcd(digits.registers, most);
    return most / digits.*place;
  };
  const int warps_left = take(is_short ? across : along, &Digits::warps,
                              take(is_short ? along : across, &Digits::warps, layout.warps));
  take(along, &Digits::vector,
       std::gcd(access.aligned, target.access_bytes / static_cast<int>(size_of(buffer.type))));
  take(along, &Digits::lanes, is_short ? std::gcd(run / along.vector, target.lanes) : target.lanes);
  if (take(across, &Digits::lanes, target.lanes / along.lanes) > 1 || warps_left > 1)
    return "a result's tile cannot be spread over all the threads";
  buffer.threads = layout.warps * target.lanes;
  buffer.thread_strides.assign(nest.axes.size(), 1);
  buffer.thread_strides[second] = along.lanes;
  return arrange_tile(nest, schedule, target, buffer);
}

const char* add_buffer(const Nest& nest, const Schedule& schedule, const Target& target,
                       const Nest::Operand& operand, Staging staging, Layout& layout) {
  const int loop = last_axis(operand.axes & layout.looping_folds);
  Layout::Buffer& buffer = layout.buffers.emplace_back(
      Layout::Buffer{&operand, Mover::Threads, operand.term->type, staging.slots, loop});
  if (schedule.product(operand.axes, &Digits::tile) > 1 << 20) return "a staged tile is too large";
  if (buffer.is_matrix()) buffer.type = nest.instruction->operand;
  if (staging.way == Way::Ring) {
    if (!operand.window || target.rings.shared_bytes == 0 ||
        (operand.use != Use::Scalar && !nest.instruction->swizzles))
      return "no ring can take that operand";
    layout.producer_warps = Rings::producer_warps;
    buffer.mover = operand.window->gathered ? Mover::Gather : Mover::Engine;
    buffer.type = nest.element_of(operand.window->access);
    if (buffer.is_result()) return arrange_result(nest, schedule, layout);
    if (loop < 0 && !schedule.persistent) buffer.slots = 1;
    if (operand.strip) return arrange_strip(nest, schedule, *operand.strip, buffer);
    return arrange_tile(nest, schedule, target, buffer);
  }
  if (buffer.is_result()) {
    return staging == Staging{Way::Shared} ? spread_result(nest, schedule, target, layout)
                                           : "the threads store a result from one slot";
  }
  if (!operand.copied) return "the threads cannot copy that operand";
  // A step ahead, the first tile is copied before the loop. So there has to be one.
  const bool has_steps = loop >= 0 && nest.axes[loop].extent.min() > 0;
  buffer.is_packed = staging.way == Way::Packed;
  if (buffer.is_packed ? !has_steps || staging.slots > 1 : staging.slots > (has_steps ? 2 : 1))
    return "the threads can fill two slots in a fold's loop, or else one";
  if (buffer.is_packed) {
    const int64_t steps = (nest.axes[loop].extent.max() - 1) / schedule[loop].tile() + 1;
    buffer.slots = static_cast<int>(std::min<int64_t>(steps, 1 << 20));
  }
  // An asynchronous product would still be reading a lone slot at the end of its step.
  const bool is_free =
      buffer.slots > 1 || !buffer.is_matrix() || !nest.instruction->is_asynchronous;
  buffer.is_ahead = has_steps && is_free && !buffer.is_packed && target.lanes_are_threads;
  if (buffer.slots > 1 && !buffer.is_ahead && !buffer.is_packed)
    return "a core needs only one slot";
  buffer.copy = static_cast<const Tiling&>(schedule);
  if (target.lanes_are_threads) {
    spread_copy(schedule, layout.warps * target.lanes, target.access_bytes, buffer);
    if (buffer.copy.points(operand.axes) * operand.loaded_bytes > 4 * target.registers)
      return "a thread has too much of a staged tile to copy";
  }
  return arrange_tile(nest, schedule, target, buffer);
}

/// Adds to the stream's slot the rows that one tile needs of this operand.
const char* add_row_copies(const Nest& nest, const Schedule& schedule, const Nest::Operand& operand,
                           const Nest::Rows& rows, Layout& layout) {
  const Axes others = operand.axes & nest.free_axes() & ~only(rows.axis);
  bool is_uniform = schedule.points(others) == schedule.product(others, &Digits::tile);
  for_each_axis(others,
                [&](int id) { is_uniform &= nest.axes[id].length % schedule[id].tile() == 0; });
  if (!is_uniform) return "a copy would differ from thread to thread";
  if (schedule.product(rows.chosen.value_or(0), &Digits::tile) > 1)
    return "a stream's tile takes its rows from one matrix";
  int64_t& slot_bytes = layout.buffers[0].slot_bytes;
  std::vector<int> point(nest.job_order.size());
  for (int number = 0; number < schedule.points(others); number++) {
    for (int id = last_axis(others), rest = number; id >= 0; id--) {
      point[id] = has(others, id)
                      ? std::exchange(rest, rest / schedule[id].points()) % schedule[id].points()
                      : 0;
    }
    Layout::RowCopy copy{rows, slot_bytes};
    if (others != 0) copy.rows.start = first_of_rows(nest, schedule, rows, point);
    if (std::ranges::count(layout.row_copies, copy.rows, &Layout::RowCopy::rows) > 0) continue;
    layout.row_copies.push_back(copy);
    slot_bytes += schedule[rows.axis].tile() * rows.length * rows.element_bytes;
  }
  return nullptr;
}

/// All the streamed operands share one ring. After a round, each result is finished by one thread.
const char* add_stream(const Nest& nest, const Schedule& schedule, const Nest::Operand& operand,
                       Staging staging, Layout& layout) {
  constexpr int most_results = 128;
  const double results = schedule.product(nest.free_axes(), &Digits::tile);
  if (results > most_results) return "a tile is too large to be finished by a thread each";
  layout.tiles = 1;
  for (const int id : nest.job_order) {
    if (!nest.axes[id].extent.constant()) return "a stream's tiles are shared out ahead of time";
    layout.tiles *= (nest.axes[id].length - 1) / schedule[id].tile() + 1;
  }
  layout.round =
      static_cast<int>(std::min(most_results / results, static_cast<double>(layout.tiles)));
  layout.producer_warps = 1;
  if (layout.buffers.empty())
    layout.buffers.push_back({&operand, Mover::Stream, DType::U8, staging.slots, -1});
  if (layout.buffers[0].slots != staging.slots) return "a stream's operands share their slots";
  return add_row_copies(nest, schedule, operand, operand.rows.value_or(Nest::Rows()), layout);
}

const char* check_products(const Nest& nest, const Layout& layout) {
  for (const Nest::Product& product : nest.products) {
    const Layout::Buffer* right = layout.buffer_for(product.right);
    const bool in_registers = !layout.buffer_for(product.left);
    if (!right || (in_registers && !nest.instruction->takes_registers))
      return "the instruction reads that operand from shared memory";
    // See `Emitter::fragment`.
    if (in_registers && nest.instruction->is_asynchronous && !right->is_ring())
      return "beside an operand in registers, the other one needs a ring";
  }
  return nullptr;
}

/// Only a gather reorders a tile for longer runs.
const char* check_runs(const Nest& nest, const Schedule& schedule, const Layout& layout) {
  const auto is_reordered = [&](int axis) {
    return axis >= 0 && nest.axes[axis].is_gathered &&
           schedule[axis].vector != nest.side(axis).vector;
  };
  const bool breaks = std::ranges::any_of(layout.buffers, [&](const Layout::Buffer& buffer) {
    return buffer.is_result()
               ? buffer.is_ring() && (is_reordered(nest.rows) || is_reordered(nest.columns))
               : buffer.mover != Mover::Gather && is_reordered(buffer.operand->own);
  });
  return breaks ? "only a gather can give a thread longer runs than the instruction does" : nullptr;
}

/// A ring of constants need not wait for the earlier launches, unless they decide what it takes.
void mark_early_rings(const Nest& nest, Layout& layout) {
  const auto is_bounded = [](const auto& entry) { return entry.second.loop.bounded(); };
  if (layout.gathers() || std::ranges::any_of(nest.folds, is_bounded)) return;
  for (Layout::Buffer& buffer : layout.buffers) {
    if (buffer.mover != Mover::Engine || buffer.is_result()) continue;
    const Term& load = buffer.operand->window.value().access;
    buffer.is_early = nest.params[load->id].constant && load->loaded.empty();
  }
}

}  // namespace

Expr first_of_rows(const Nest& nest, const Tiling& tiling, const Nest::Rows& rows,
                   std::span<const int> point) {
  return substitute(rows.start, [&](const Atom& atom) -> std::optional<Expr> {
    if (atom.kind != Atom::Kind::Axis || atom.id == rows.axis) return std::nullopt;
    return (atom.a == tiling[atom.id].tile() ? 0 : nest.variable(atom.id)) + point[atom.id];
  });
}

const char* add_buffers(const Nest& nest, const Schedule& schedule, const Target& target,
                        Layout& layout) {
  constexpr int most_slots = 32;
  constexpr size_t most_buffers = 32;
  layout.looping_folds = looping_folds(nest, schedule);
  layout.buffer_numbers.assign(nest.operands.size(), -1);
  for (size_t i = 0; i < nest.operands.size(); i++) {
    const Nest::Operand& operand = nest.operands[i];
    const Staging staging = schedule.operands[i];
    if (staging.slots < 1 || staging.slots > most_slots || layout.buffers.size() == most_buffers)
      return "it has too many slots or buffers";
    if (staging.way == Way::Direct) continue;
    const bool streams = staging.way == Way::Ring && operand.rows && schedule.persistent;
    if (!layout.buffers.empty() && streams != layout.streams())
      return "a stream has no other buffers";
    const char* problem = streams ? add_stream(nest, schedule, operand, staging, layout)
                                  : add_buffer(nest, schedule, target, operand, staging, layout);
    if (problem) return problem;
    layout.buffer_numbers[i] = static_cast<int>(layout.buffers.size()) - 1;
  }
  if (schedule.hosted && !layout.streams() && !layout.buffers.empty())
    return "a hosted stage has no buffers";
  mark_early_rings(nest, layout);
  const char* problem = check_products(nest, layout);
  return problem ? problem : check_runs(nest, schedule, layout);
}

}  // namespace snell
