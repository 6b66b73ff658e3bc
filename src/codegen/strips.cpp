// Strips: rings of packed rows, in which one slot may serve several steps.
#include <numeric>

#include "codegen/emitter.hpp"

namespace snell {

Expr Emitter::step_in_row(const Buffer& buffer) {
  const Nest::Strip& strip = buffer.operand->strip.value();
  const Expr skipped = at_tile_start(strip.start) / strip.length * strip.span;
  return (skipped + axes_[buffer.along].tile_start) / tiling_[buffer.along].tile();
}

std::optional<Value> Emitter::is_at_edge(const Buffer& buffer, bool last) {
  if (buffer.period == 1) return std::nullopt;
  const Expr& start = axes_[buffer.along].tile_start;
  const Expr in_fold = last ? nest_.axes[buffer.along].extent - tiling_[buffer.along].tile() : 0;
  const auto equals = [&](const Expr& a, const Expr& b) {
    return code_.call("op_equal", DType::Bool,
                      {code_.convert(DType::I32, code_.index(a)), code_.index(b)});
  };
  return code_.infix(equals(start, in_fold), "|",
                     equals(step_in_row(buffer) % buffer.period, last ? buffer.period - 1 : 0));
}

/// A thread's registers along the depth are constants apart, so each read takes all that is aligned
/// with its element, and the others find it done.
Value Emitter::read_strip(const Buffer& buffer, const Term& load, const Point& point) {
  const Nest::Strip& strip = buffer.operand->strip.value();
  const Expr in_slot = code_.named(step_in_row(buffer) % buffer.period, buffer.period) *
                           tiling_[buffer.along].tile() +
                       in_tile(buffer.along, point);
  const Expr column = in_slot / strip.span * strip.length +
                      substitute(nest_.places_in_strips.at(load->hash),
                                 [&](const Atom&) { return in_slot % strip.span; });
  const int64_t widest = target_.access_bytes / static_cast<int64_t>(size_of(buffer.type));
  const auto width = static_cast<int>(std::gcd(known_divisor(column - offset_of(column)), widest));
  const auto element = static_cast<int>(offset_of(column) % width);
  const Expr byte = buffer.byte_of(
      [&](int axis) { return axis == buffer.along ? column - element : in_tile(axis, point); });
  return load_element(buffer.type, address_in(buffer, slot_start(buffer), byte), element, width,
                      Phase::Compute);
}

}  // namespace snell
