// Tiles on their way into shared memory, and out of it.
#include <algorithm>
#include <numeric>
#include <utility>

#include "codegen/emitter.hpp"

namespace snell {
namespace {

/// The swizzle repeats after this many bytes.
constexpr int swizzle_bytes = 8 * Rings::panel_bytes;

}  // namespace

const Layout::Buffer* Emitter::buffer_for(const Term& term) const {
  const auto found = nest_.scalar_operands.find(term->hash);
  return is_copying_ || found == nest_.scalar_operands.end() ? nullptr
                                                             : layout_.buffer_for(found->second);
}

Value Emitter::shared_address(DType type, const Expr& byte) {
  Value address = code_.index(byte - offset_of(byte));
  address.text = code_.syntax().shared_address(name_of(type), address.text, offset_of(byte));
  return address;
}

/// How many of a thread's elements, or of its SIMD lanes, are adjacent in the buffer.
int Emitter::width_in(const Buffer& buffer) const {
  const Digits& digits = tiling_[buffer.along];
  return target_.lanes_are_threads
             ? std::gcd(digits.vector,
                        target_.access_bytes / static_cast<int>(size_of(buffer.type)))
             : digits.lanes;
}

Value Emitter::address_in(const Buffer& buffer, const Expr& slot_start, const Point& point) {
  return address_in(buffer, slot_start,
                    buffer.byte_of([&](int axis) { return in_tile(axis, point); }));
}

Value Emitter::address_in(const Buffer& buffer, const Expr& slot_start, Expr byte) {
  if (buffer.swizzled) {
    const int64_t whole = offset_of(byte) / swizzle_bytes * swizzle_bytes;
    const Value rest =
        code_.call("swizzled", DType::I32, {code_.index(byte - whole)}, Phase::Independent);
    byte = code_.variable(rest, buffer.slot_bytes) + whole;
  }
  return shared_address(buffer.type, slot_start + byte);
}

/// The first byte of the slot that holds the current tile.
Expr Emitter::slot_start(const Buffer& buffer) {
  if (buffer.is_ring()) {
    const Value offset = code_.infix(slots_.at(number_of(buffer)), "-", {"base"});
    return code_.variable(code_.convert(DType::I32, offset), layout_.shared_bytes);
  }
  if (buffer.slots == 1)
    return buffer.offset + code_.variable(slots_.at(number_of(buffer)), layout_.shared_bytes);
  const Expr step = axes_[buffer.loop].tile_start / tiling_[buffer.loop].tile();
  return buffer.offset + step % buffer.slots * buffer.slot_bytes;
}

Value Emitter::read_buffer(const Buffer& buffer, const Point& point) {
  const int width = width_in(buffer);
  const bool simd = is_simd(only(buffer.along));
  const int element = simd ? 0 : point[buffer.along] % width;
  Point first = point;
  first[buffer.along] -= element;
  const Value address = address_in(buffer, slot_start(buffer), first);
  if (!simd) return load_element(buffer.type, address, element, width, Phase::Compute);
  return code_.define(buffer.type, true, fmt::format("load_lanes({}, {})", address.text, width),
                      {address});
}

/// The operand is computed like any other value, but with the copy's digits. A Fetch only asks for
/// its loads, which the Copy then finds done.
void Emitter::copy_by_threads(const TileOp& op, Scope* scope) {
  const Buffer& buffer = layout_.buffers[op.buffer];
  const Nest::Operand& operand = *buffer.operand;
  if (buffer.is_result()) {
    for_each_point(operand.axes, origin(),
                   [&](const Point& point) { write_run(buffer, buffer.offset, point, scope); });
    return;
  }
  auto outside =
      std::tuple(tiling_, axes_, std::exchange(values_, {}), std::exchange(is_copying_, true));
  for (const int axis : target_.lanes_are_threads ? operand.order : std::vector<int>())
    set_digits(axis, buffer.copy[axis], thread_ / buffer.thread_strides[axis], 0);
  Expr slot;
  if (buffer.is_ahead || buffer.is_packed) {
    const int64_t tile = tiling_[buffer.loop].tile();
    const Expr step = axes_[buffer.loop].tile_start / tile + op.count;
    slot = step % buffer.slots;
    axes_[buffer.loop].tile_start =
        min(step, ceil_div(nest_.axes[buffer.loop].extent, tile) - 1) * tile;
    axes_[buffer.loop].interior = false;
  }
  for_each_point(operand.axes, origin(), [&](const Point& point) {
    if (op.kind == TileOp::Kind::Copy)
      return write_run(buffer, buffer.offset + slot * buffer.slot_bytes, point, scope);
    walk(operand.copied, [&](const Term& term) {
      if (term->kind == Kind::Load) value(term, point);
      return true;
    });
  });
  std::tie(tiling_, axes_, values_, is_copying_) = std::move(outside);
  if (op.kind == TileOp::Kind::Copy && buffer.is_matrix() && nest_.instruction->is_asynchronous)
    code_.statement(scope, "fence_for_copies();");
  // Reads of a lone slot add this zero, which keeps them in this scope and after this point.
  if (buffer.slots == 1) slots_[op.buffer] = code_.snapshot(scope, DType::I32, false, "0");
}

/// Writes the adjacent elements that start at `point`, if any do. A matrix instruction takes whole
/// tiles, so for one of those the elements past the end of its depth are zeros.
void Emitter::write_run(const Buffer& buffer, const Expr& slot_start, const Point& point,
                        Scope* scope) {
  const int width = width_in(buffer), depth = buffer.operand->depth;
  const bool simd = is_simd(only(buffer.along));
  if (!simd && point[buffer.along] % width != 0) return;
  const bool is_tf32 = buffer.is_matrix() && buffer.type == DType::F32;
  Values values;
  bool is_a_pack = true;
  for (Point at = point; std::ssize(values) < (simd ? 1 : width); at[buffer.along]++) {
    Value x = code_.convert(buffer.type, value(buffer.operand->copied, at));
    if (is_tf32) x = code_.call("to_tf32", x.type, {x});
    is_a_pack &= x.pack_width == width && x.element == std::ssize(values) &&
                 (values.empty() || x.pack == values[0].pack);
    values.push_back(x);
  }
  const Value address = address_in(buffer, slot_start, point);
  const auto copies = less(thread_, buffer.threads);
  const auto exists = [&](const Point& at) {
    return depth < 0 ? std::nullopt : in_range(depth, at);
  };
  if (simd) {
    return code_.statement(scope, fmt::format("store_lanes({}, {}, {});", address.text,
                                              code_.broadcast(values[0]).text, width));
  }
  if (is_a_pack && (buffer.along != depth || axes_[depth].group % width == 0)) {
    const auto keeps = exists(point);
    const std::string& pack = values[0].pack;
    return code_.statement(
        scope, copies,
        code_.syntax().copy_pack(
            width * size_of(buffer.type), address.text,
            keeps ? fmt::format("pack_or_zeros({}, {})", keeps->text, pack) : pack));
  }
  Point at = point;
  for (Value& x : values) {
    if (const auto keeps = exists(at))
      x = code_.apply(Op::Select, x.type, {*keeps, x, code_.literal(x.type, {})});
    at[buffer.along]++;
  }
  code_.statement(scope, copies, store_elements(address, values));
}

/// Where the window's current tile starts: along, across, and the rest in aligned units.
Values Emitter::corner(const Buffer& buffer, const Expr& along, const Expr& across) {
  const Window& window = buffer.operand->window.value();
  const Expr column = buffer.operand->strip ? step_in_row(buffer) / buffer.period *
                                                  (buffer.panels() * buffer.strides[buffer.across])
                                            : axes_[buffer.along].tile_start + along;
  Values values;
  for (const Expr& e : {column * buffer.moved_words(), axes_[buffer.across].tile_start + across,
                        at_tile_start(window.rest) / unit_of(buffer.type)}) {
    values.push_back(code_.convert(DType::I32, code_.index(e)));
  }
  return values;
}

void Emitter::copy_by_producers(const Buffer& buffer, Scope* scope) {
  const int number = number_of(buffer);
  if (buffer.mover == Layout::Mover::Engine) {
    // Beside a gather there are several producer warps, and this takes only one.
    const std::string who = layout_.gathers() ? fmt::format("if (warp == {}) ", layout_.warps) : "";
    return code_.statement(
        scope, is_at_edge(buffer, false),
        fmt::format("{0}c{1}.fill(maps + {1}, {2});", who, number, list(corner(buffer, 0, 0))));
  }
  if (buffer.mover == Layout::Mover::Gather) {
    code_.statement(scope, fmt::format("c{}.open();", number));
    gather(buffer, scope);
    return code_.statement(scope, fmt::format("c{}.close();", number));
  }
  std::string puts;
  for (const auto& [rows, offset] : layout_.row_copies) {
    const Value from = code_.address(DType::U8, fmt::format("(u8*)p{}", rows.param),
                                     at_tile_start(rows.start) * rows.element_bytes);
    const Expr count =
        min(nest_.axes[rows.axis].extent - axes_[rows.axis].tile_start, tiling_[rows.axis].tile());
    puts += fmt::format("c0.put({}, {}, {}); ", offset, from.text,
                        code_.index(count * rows.length * rows.element_bytes).text);
  }
  code_.statement(scope, fmt::format("if (c0.open()) {{ {}c0.expect(); }} c0.close();", puts));
}

void Emitter::take(const Buffer& buffer, Scope* scope) {
  const std::string call =
      buffer.operand->strip
          ? fmt::format("hold({})", is_at_edge(buffer, false).value_or(Value{"true"}).text)
          : "take()";
  slots_[number_of(buffer)] = code_.snapshot(scope, layout_.streams() ? DType::I32 : DType::U32,
                                             false, fmt::format("c{}.{}", number_of(buffer), call));
}

/// The threads' own reads must be over before a copy engine writes there, which takes a fence. One
/// lane then speaks for its warp. A strip has been read once its asynchronous product has started.
void Emitter::release(const Buffer& buffer, int keep, Scope* scope) {
  const bool is_strip = buffer.operand->strip.has_value();
  if (!(buffer.is_matrix() || is_strip) || !nest_.instruction->is_asynchronous)
    code_.statement(scope, "fence_for_copies(); gather_lanes();");
  const std::string call = is_strip ? "let_go()" : fmt::format("release({})", keep);
  code_.statement(scope, is_at_edge(buffer, true), fmt::format("c{}.{};", number_of(buffer), call));
}

/// What turns the offset of a streamed load into its offset in shared memory.
Expr Emitter::into_stream(const Term& load, const Point& point) {
  Nest::Rows rows = nest_.operands[nest_.scalar_operands.at(load->hash)].rows.value();
  rows.start = first_of_rows(nest_, tiling_, rows, point);
  const auto copy = std::ranges::find(layout_.row_copies, rows, &Layout::RowCopy::rows);
  // In a chain, the ring goes on to the end of shared memory.
  const Expr slot = code_.variable(slots_.at(0), target_.rings.shared_bytes / 16);
  return slot * (16 / rows.element_bytes) + copy->offset / rows.element_bytes -
         at_tile_start(rows.start);
}

/// The threads store the result's tile with the buffer's digits, which write whole sectors.
void Emitter::store_from(const Buffer& buffer, Scope* scope) {
  const Nest::Operand& result = *buffer.operand;
  auto outside = std::tuple(tiling_, axes_, std::exchange(values_, {}));
  slots_[number_of(buffer)] = code_.snapshot(scope, DType::I32, false, "0");
  const Expr warp = thread_ / target_.lanes;
  set_digits(buffer.along, buffer.copy[buffer.along], thread_, warp);
  set_digits(buffer.across, buffer.copy[buffer.across], thread_ / buffer.copy[buffer.along].lanes,
             warp / buffer.copy[buffer.along].warps);
  // The memory system merges a warp's writes to one sector if they follow each other.
  const bool runs_along = buffer.copy[buffer.along].warps <= buffer.copy[buffer.across].warps;
  const int inner =
      runs_along || buffer.copy[buffer.along].vector > 1 ? buffer.along : buffer.across;
  std::vector<Point> all;
  for_each_point(result.axes & ~only(inner), origin(), [&](const Point& outer) {
    for_each_point(only(inner), outer, [&](const Point& point) { all.push_back(point); });
  });
  store_in_batches(result.term, all, scope, [&](const Point& point) {
    values_[key(result.copied->hash, nest_.span(result.copied).tile, point)] =
        read_buffer(buffer, point);
  });
  std::tie(tiling_, axes_, values_) = std::move(outside);
}

/// Each warp sends its rows out a panel at a time.
void Emitter::send(const Buffer& buffer, Scope* scope) {
  const Digits &rows = tiling_[nest_.rows], &columns = tiling_[nest_.columns];
  const int per_panel = Rings::panel_bytes / static_cast<int>(size_of(buffer.type)) / columns.lanes;
  for (int first = 0; first < columns.points(); first += per_panel) {
    const Values words = pairs(buffer.operand->term->operands[0], nest_.columns, first,
                               std::min(per_panel, columns.points() - first));
    const Values at =
        corner(buffer, first * columns.lanes, axes_[nest_.rows].warp * (rows.tile() / rows.warps));
    code_.statement(scope, fmt::format("c{0}.send(maps + {0}, {1}, {{{2}}});", number_of(buffer),
                                       list(at), list(words)));
  }
}

}  // namespace snell
