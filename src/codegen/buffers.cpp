// Operands that are staged in shared memory. While the threads fold one slot of a buffer, they load
// the next tile, and then write it to the other slot. So a step needs one barrier.
#include <numeric>
#include <utility>

#include "codegen/emitter.hpp"

namespace snell {

/// The element of the buffer that this thread's register at `point` stands for.
Expr Emitter::place_in(const Layout::Buffer& buffer, const Expr& slot, const Point& point) const {
  Expr place = slot * buffer.elements;
  for (const int axis : buffer.operand->order)
    place = place + (axes_[axis].start + register_offset(axis, point)) * buffer.strides[axis];
  return place;
}

/// The index of the word that starts with that element. The constant stands apart, so that the
/// GPU's compiler sees which accesses are neighbours, and joins them.
std::string Emitter::word_at(const Layout::Buffer& buffer, const Expr& place) {
  return fmt::format("{} + {}", code_.index((place - offset_of(place)) / buffer.packing).text,
                     offset_of(place) / buffer.packing);
}

/// The word that starts at `point`. A matrix instruction takes whole tiles, so for one of those the
/// elements past the fold's end are zeros.
Value Emitter::word_of(const Layout::Buffer& buffer, const Point& point) {
  const int axis = buffer.fold_axis;
  const auto or_zero = [&](const Value& x, const Point& at) {
    const auto exists = buffer.fragments ? in_range(axis, at) : std::nullopt;
    return exists ? code_.apply(Op::Select, x.type, {*exists, x, code_.literal(x.type, {})}) : x;
  };
  const bool ends_between_words = axes_[axis].group % buffer.packing == 0;
  Values elements;
  for (Point at = point; std::ssize(elements) < buffer.packing; at[axis]++) {
    const Value element = value(buffer.term, at);
    elements.push_back(ends_between_words ? element : or_zero(element, at));
  }
  if (buffer.packing == 1) return or_zero(elements[0], point);
  // If every element comes from a vector load, they are picked straight from the loaded words.
  const bool are_parts =
      std::ranges::none_of(elements, [](const Value& x) { return x.part.empty(); });
  const std::string call = fmt::format(
      "join_{}({})", name_of(buffer.term->type),
      join(elements, ", ", [&](const Value& x) { return are_parts ? x.part : x.text; }));
  const Value word = code_.define(buffer.type, false, call, elements);
  return ends_between_words ? or_zero(word, point) : word;
}

/// Computes the fold's tile number `step` of each operand that is staged, into this slot.
void Emitter::fill_buffers(int fold_axis, const Expr& step, const Expr& slot, Scope* scope) {
  const Expr thread = code_.variable({"thread"}, threads());
  for (const Layout::Buffer& buffer : layout_.buffers) {
    if (buffer.fold_axis != fold_axis) continue;
    if (!buffer_starts_.contains(&buffer))
      buffer_starts_[&buffer] = reserve(buffer.type, int64_t{2} * buffer.words());
    const int64_t first_byte = buffer_starts_[&buffer];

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
      if (point[fold_axis] % buffer.packing != 0) return;
      const Value word = word_of(buffer, point);
      const std::string write =
          code_.syntax().write_shared(name_of(buffer.type), first_byte,
                                      word_at(buffer, place_in(buffer, slot, point)), word.text);
      code_.statement(scope, copies ? fmt::format("if ({}) {}", copies->text, write) : write);
    });
    std::tie(schedule_, axes_, values_, staged_) = std::move(outside);
  }
}

Value Emitter::read_buffer(const Layout::Buffer& buffer, const Expr& place) {
  const std::string read = code_.syntax().read_shared(
      name_of(buffer.type), buffer_starts_.at(&buffer), word_at(buffer, place));
  return code_.define(buffer.type, false, read, {{.scope = axes_[buffer.fold_axis].loop}});
}

/// This lane's registers of an operand, for the instruction whose first sum is at `point`.
Values Emitter::read_fragment(const Staged& staged, const Point& point) {
  const Layout::Buffer& buffer = *staged.buffer;
  const auto distance = [&](const Cell& step) {
    return step.row * buffer.strides[buffer.own_axis] + step.column;
  };
  // The instruction, and not the schedule, says what each lane takes along the operand's rows.
  Expr first = place_in(buffer, staged.slot, point) - axes_[buffer.own_axis].lane *
                                                          schedule_[buffer.own_axis].vector *
                                                          buffer.strides[buffer.own_axis];
  const Expr thread = code_.variable({"thread"}, threads());
  for (size_t bit = 0; bit < buffer.fragments->lane_steps.size(); bit++) {
    first = first + code_.variable(code_.index(thread / (1 << bit) % 2), 2) *
                        distance(buffer.fragments->lane_steps[bit]);
  }
  Values words;
  for (int number = 0; number < buffer.fragments->registers(); number++)
    words.push_back(read_buffer(buffer, first + distance(buffer.fragments->cell(0, number))));
  return words;
}

/// One step of a fold on a matrix instruction.
void Emitter::multiply_staged(const Nest::Fold& fold, const Layout::Multiplication& product,
                              const Point& point) {
  const Instruction& instruction = *product.instruction;
  // How many of a thread's registers lie along the axis within this many elements.
  const auto registers_in = [&](int axis, int elements) {
    const Digits& digits = schedule_[axis];
    return elements / (digits.lanes * digits.vector) * digits.vector + elements % digits.vector;
  };
  const auto issue = [&](size_t k, const Point& at) {
    const std::vector<Term>& factors = fold.loop.members[k]->operands[0]->operands;
    const int left = staged_.at(factors[0]->hash).buffer->own_axis == product.rows ? 0 : 1;
    Values operands = read_fragment(staged_.at(factors[left]->hash), at);
    std::ranges::move(read_fragment(staged_.at(factors[1 - left]->hash), at),
                      std::back_inserter(operands));
    std::vector<Partial*> sums;
    for (int number = 0; number < instruction.sums.registers(); number++) {
      const Cell cell = instruction.sums.cell(0, number);
      Point own = at;
      own[product.rows] += registers_in(product.rows, cell.row);
      own[product.columns] += registers_in(product.columns, cell.column);
      operands.push_back(sums.emplace_back(&state(fold, k, own))->value);
    }
    const Value result =
        code_.name("auto", {.type = instruction.sum, .phase = Phase::Compute},
                   fmt::format("{}({})", instruction.function, list(operands)), operands);
    for (size_t number = 0; number < sums.size(); number++)
      (sums[number]->value = result).text += fmt::format(".at[{}]", number);
  };
  Point step = point;
  for (step[product.depth] = 0; step[product.depth] < schedule_[product.depth].points();
       step[product.depth] += instruction.depth) {
    for (size_t k = 0; k < fold.members.size(); k++) {
      for_each_point(fold.members[k].span.tile, step, [&](const Point& at) {
        if (at[product.rows] % registers_in(product.rows, instruction.rows) == 0 &&
            at[product.columns] % registers_in(product.columns, instruction.columns) == 0)
          issue(k, at);
      });
    }
  }
}

}  // namespace snell
