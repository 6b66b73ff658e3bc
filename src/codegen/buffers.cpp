// Operands that are staged in shared memory. While the threads fold one slot of a buffer, they load
// the next tile, and then write it to the other slot. So a step needs one barrier.
#include <numeric>
#include <utility>

#include "codegen/emitter.hpp"

namespace snell {

/// The element of the buffer that this thread's register at `point` stands for.
std::string Emitter::place_in(const Layout::Buffer& buffer, const Expr& slot, const Point& point) {
  Expr place = slot * buffer.elements;
  for (const int axis : buffer.operand->order)
    place = place + (axes_[axis].start + register_offset(axis, point)) * buffer.strides[axis];
  return fmt::format("{} + {}", code_.index(place - offset_of(place)).text, offset_of(place));
}

/// Computes the fold's tile number `step` of each operand that is staged, into this slot.
void Emitter::fill_buffers(int fold_axis, const Expr& step, const Expr& slot, Scope* scope) {
  const Expr thread = code_.variable({"thread"}, threads());
  for (const Layout::Buffer& buffer : layout_.buffers) {
    if (buffer.fold_axis != fold_axis) continue;
    const Term& term = buffer.operand->term;
    const auto [first_byte, is_new] = buffer_starts_.try_emplace(&buffer);
    if (is_new) first_byte->second = reserve(term->type, int64_t{2} * buffer.elements);

    // The operand is computed like any other value, but with the copy's digits.
    auto outside = std::tuple(std::exchange(schedule_, buffer.copy), axes_,
                              std::exchange(values_, {}), std::exchange(staged_, {}));
    for (const int axis : buffer.operand->order) {
      const Digits& digits = schedule_[axis];
      const Value own = code_.index(thread / buffer.thread_strides[axis] % digits.lanes);
      axes_[axis].start = code_.variable(own, digits.lanes) * digits.vector;
      axes_[axis].group =
          static_cast<int>(std::gcd(digits.vector, known_divisor(nest_.axes[axis].extent)));
    }
    axes_[fold_axis].tile_start = step * schedule_[fold_axis].tile();
    axes_[fold_axis].interior = false;
    const std::optional<Value> copies = less(thread, buffer.threads);
    for_each_point(buffer.operand->axes, Point(axes_.size()), [&](const Point& point) {
      const Value element = value(term, point);
      const std::string write = code_.syntax().write_shared(
          name_of(term->type), first_byte->second, place_in(buffer, slot, point), element.text);
      code_.statement(scope, copies ? fmt::format("if ({}) {}", copies->text, write) : write);
    });
    std::tie(schedule_, axes_, values_, staged_) = std::move(outside);
  }
}

Value Emitter::read_buffer(const Staged& staged, const Point& point) {
  const DType type = staged.buffer->operand->term->type;
  return code_.snapshot(axes_[staged.buffer->fold_axis].loop, type, false,
                        code_.syntax().read_shared(name_of(type), buffer_starts_.at(staged.buffer),
                                                   place_in(*staged.buffer, staged.slot, point)));
}

}  // namespace snell
