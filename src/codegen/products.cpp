// Products on a matrix instruction. One may run on by itself until it is waited for, so its sums
// are an array that is read only after a wait.
#include <utility>

#include "codegen/emitter.hpp"

namespace snell {

/// The array holds one instruction's rows after another. Within those, it holds each run of
/// adjacent columns for all the rows, and then the next run.
std::string Emitter::sum_at(const Nest::Member& member, const Point& point) const {
  const int axis = member.products[0].columns;
  const int rows = nest_.instruction->rows.registers * nest_.instruction->rows.vector;
  const int row = point[nest_.rows], column = point[axis], run = nest_.side(axis).vector;
  const int block = (row / rows * tiling_[axis].points() + column) / run;
  return fmt::format("{}[{}]", sums_.at(&member), (block * rows + row % rows) * run + column % run);
}

void Emitter::read_sums(const Nest::Fold& fold, size_t k, Scope* scope) {
  const Nest::Member& member = fold.members[k];
  if (nest_.instruction->is_asynchronous)
    code_.statement(scope, fmt::format("pin({});", sums_.at(&member)));
  for_each_state(fold, k, [&](Value& state, const Point& at) {
    state = code_.snapshot(scope, nest_.instruction->sum, false, sum_at(member, at));
  });
}

/// Registers `first` to `first + count` along `axis`, rounded and paired, in the order of the sums.
/// A `word` is such a pair already.
Values Emitter::pairs(const Term& term, int axis, int first, int count, const Term& word) {
  const Instruction& instruction = *nest_.instruction;
  const int rows = instruction.rows.registers * instruction.rows.vector;
  const bool is_wide = instruction.operand == DType::F32;
  Values words;
  Point point = origin();
  for (int top = 0; top < tiling_[nest_.rows].points(); top += rows) {
    for (int number = 0; number < count / 2 * rows; number++) {
      point[nest_.rows] = top + number % rows;
      point[axis] = first + number / rows * 2;
      if (word) {
        const auto exists = in_range(axis, point);
        const Value both = value(word, point);
        words.push_back(exists ? code_.apply(Op::Select, both.type,
                                             {*exists, both, code_.literal(both.type, {})})
                               : both);
        continue;
      }
      Values both;
      for (; both.size() < 2; point[axis]++) {
        const Value element = value(term, point);
        const auto exists = nest_.axes[axis].folded ? in_range(axis, point) : std::nullopt;
        both.push_back(exists ? code_.apply(Op::Select, DType::F32,
                                            {*exists, element, code_.literal(DType::F32, {})})
                              : element);
      }
      if (is_wide) both.push_back({"thread"});
      words.push_back(code_.call(fmt::format("pair_{}", name_of(instruction.operand)),
                                 is_wide ? DType::U64 : DType::U32, both));
    }
  }
  return words;
}

Value Emitter::slot_address(const Buffer& buffer) {
  if (buffer.is_ring()) return slots_.at(number_of(buffer));
  return code_.infix({"base", DType::U32}, "+",
                     code_.convert(DType::U32, code_.index(slot_start(buffer))));
}

/// This warp's part of the buffer's current tile, from this depth on.
std::string Emitter::tile(const Buffer& buffer, int depth) {
  const int own = buffer.operand->own, together = nest_.instruction->warps;
  const Digits& digits = tiling_[own];
  const Expr warp =
      code_.variable({"warp"}, layout_.warps) / layout_.strides[own].warp % digits.warps;
  const Expr first = warp / together * (together * digits.tile() / digits.warps);
  return fmt::format("tile({}, {}, {}, {})", slot_address(buffer).text, code_.index(first).text,
                     depth, buffer.pitch);
}

/// The left operand's words in registers, from this depth on.
std::string Emitter::fragment(const Nest::Product& product, int depth, Scope* scope) {
  const Nest::Operand& left = nest_.operands[product.left];
  const int lanes = tiling_[left.depth].lanes;
  Values words;
  for (const Value& pair :
       pairs(left.term, left.depth, depth / lanes, nest_.instruction->depth / lanes, left.word)) {
    words.push_back(code_.convert(DType::U32, pair));
    if (pair.type == DType::U64)
      words.push_back(code_.define(DType::U32, false, pair.text + " >> 32", {pair}));
  }
  // ptxas 13.0 overwrites the registers of an operand that was made outside the loop that uses it.
  // So such an operand is made anew in each step, with a zero that ptxas can neither foresee nor
  // hoist. That zero comes from the other operand's ring.
  for (Value& word : words) {
    if (word.scope == scope || !nest_.instruction->is_asynchronous) continue;
    const Value slot = slot_address(*layout_.buffer_for(product.right));
    const Value zero = code_.define(DType::U32, false,
                                    fmt::format("({} + u16({})) >> 31", slot.text, scope->counter),
                                    {slot, {.scope = scope}});
    word = code_.snapshot(scope, DType::U32, false, fmt::format("{} ^ {}", word.text, zero.text));
  }
  return list(words);
}

/// Issues all of the step's loads, since none could pass a product.
void Emitter::load_ahead(const Nest::Operand& left) {
  for (const Term& load : parts_of(left.term, Kind::Load)) {
    if (load->loaded.empty() || buffer_for(load))
      for_each_point(nest_.span(load).tile, origin(), [&](const Point& at) { value(load, at); });
  }
}

void Emitter::contract(const TileOp& op, Scope* scope) {
  const Nest::Fold& fold = *op.fold;
  const Instruction& instruction = *nest_.instruction;
  const auto in_warp = [&](int axis) {
    return static_cast<int>(tiling_[axis].tile()) / tiling_[axis].warps;
  };
  const auto is_transposed = [&](const Buffer* x) { return x && x->along != fold.axis; };
  const auto is_truncated = [](const Buffer* x) {
    return x && x->operand->window && x->operand->window->is_truncated;
  };
  // Nothing else may come between asynchronous calls, so their operands are all made first.
  std::vector<std::string> pins, calls;
  bool holds_last_slot = has(layout_.looping_folds, fold.axis);
  const auto issue = [&] {
    if (instruction.is_asynchronous) {
      calls.insert(calls.begin(), join(std::exchange(pins, {}), "") + "begin_products();");
      calls.emplace_back("commit_products();");
    }
    for (std::string& call : std::exchange(calls, {})) code_.statement(scope, std::move(call));
  };
  stateful_.clear();
  for (const size_t k : op.members) {
    const Nest::Member& member = fold.members[k];
    const bool repairs = fold.loop.members[k]->operands.size() > 1;
    if (repairs) {
      read_sums(fold, k, scope);
      repair(fold, k);
      for_each_state(fold, k, [&](const Value& state, const Point& at) {
        code_.statement(scope, fmt::format("{} = {};", sum_at(member, at), state.text));
      });
    }
    pins.push_back(fmt::format("pin({}); ", sums_.at(&member)));
    bool accumulates = repairs || has(layout_.looping_folds, fold.axis);
    for (const Nest::Product& product : member.products) {
      const Buffer *left = layout_.buffer_for(product.left),
                   *right = layout_.buffer_for(product.right);
      const Instruction::Call call{
          in_warp(nest_.rows), in_warp(product.columns), !left,
          is_transposed(left), is_transposed(right),     is_truncated(left),
          is_truncated(right)};
      const std::string name =
          fmt::format("{}_{}x{}_{:d}{:d}{:d}{:d}{:d}", instruction.name, call.rows, call.columns,
                      call.left_in_registers, call.left_transposed, call.right_transposed,
                      call.left_truncated, call.right_truncated);
      functions_[name] = instruction.define(instruction, name, call);
      const bool is_unpacked = nest_.operands[product.left].is_unpacked;
      if (is_unpacked) load_ahead(nest_.operands[product.left]);
      for (int depth = 0; depth < tiling_[fold.axis].tile(); depth += instruction.depth) {
        // One batch is unpacked while the one before it runs, in the registers of the one before
        // that.
        if (is_unpacked && depth % Instruction::unpacked_depth == 0 && !calls.empty()) {
          issue();
          if (instruction.is_asynchronous) code_.statement(scope, "wait_for_products<1>();");
          // The last step's products have now ended, so their slot need not wait for this step's
          // end.
          if (instruction.is_asynchronous && std::exchange(holds_last_slot, false))
            code_.statement(scope, fmt::format("c{}.release_older();", number_of(*right)));
        }
        calls.push_back(fmt::format("{}({}, {}, {}, {});", name, sums_.at(&member), accumulates,
                                    tile(*right, depth),
                                    left ? tile(*left, depth) : fragment(product, depth, scope)));
        accumulates = true;
      }
    }
  }
  issue();
}

}  // namespace snell
