// A staged sum of products on one of the target's matrix instructions. Its sums stay ordinary
// values of the schedule, so the digits of its rows and columns have to place them as the
// instruction does.
#include <algorithm>

#include "schedule/schedule.hpp"

namespace snell {
namespace {

/// Whether each lane and register of the instruction's sums has the element that the digits give
/// it.
bool holds_sums_alike(const Schedule& schedule, const Layout& layout,
                      const Layout::Multiplication& product) {
  const Instruction& instruction = *product.instruction;
  const auto is_alike = [&](int axis, int extent, int Cell::*side) {
    const Digits& digits = schedule[axis];
    for (size_t bit = 0; bit < instruction.sums.lane_steps.size(); bit++) {
      const int digit = (1 << bit) / layout.strides[axis].lane % digits.lanes;
      if (instruction.sums.lane_steps[bit].*side != digit * digits.vector) return false;
    }
    return digits.tile() / digits.warps % extent == 0;
  };
  return is_alike(product.rows, instruction.rows, &Cell::row) &&
         is_alike(product.columns, instruction.columns, &Cell::column);
}

}  // namespace

Term as_operand_of(const Instruction& instruction, const Term& factor) {
  if (factor->type != instruction.sum) return nullptr;
  if (instruction.operand == instruction.sum) return factor;
  const bool widens = is_map(factor, Op::Cast) && factor->operands[0]->type == instruction.operand;
  return widens ? factor->operands[0] : nullptr;
}

bool suits(const Instruction& instruction, const Nest::Fold& fold) {
  const auto is_operand = [&](const Term& factor) {
    return as_operand_of(instruction, factor) && fold.operand(factor);
  };
  return std::ranges::all_of(fold.loop.members, [&](const Term& member) {
    const Term& body = member->operands[0];
    return member->op == Op::Add && member->operands.size() == 1 && is_map(body, Op::Mul) &&
           std::ranges::all_of(body->operands, is_operand);
  });
}

const char* choose_instruction(const Nest::Fold& fold, const Schedule& schedule,
                               const Target& target, Layout& layout) {
  const int depth = id_of(fold.loop.axis);
  const Digits& digits = schedule[depth];
  const auto found = std::ranges::find_if(target.instructions, [&](const Instruction& each) {
    return each.depth == digits.instruction && suits(each, fold);
  });
  if (found == target.instructions.end())
    return "no matrix instruction of that depth suits the fold";
  if (digits.lanes > 1 || digits.points() % found->depth != 0)
    return "a warp's part of the fold is not whole instructions";

  // All the sums vary across lanes along the same two axes.
  const Axes sums = fold.members[0].span.tile;
  std::vector<int> in_lanes;
  for_each_axis(sums, [&](int axis) {
    if (schedule[axis].lanes > 1) in_lanes.push_back(axis);
  });
  for (const int first : in_lanes.size() == 2 ? std::vector{0, 1} : std::vector<int>()) {
    const Layout::Multiplication product{&*found, depth, in_lanes[first], in_lanes[1 - first]};
    const Axes both = only(product.rows) | only(product.columns);
    const bool has_a_side_each = std::ranges::all_of(fold.loop.members, [&](const Term& member) {
      const std::vector<Term>& factors = member->operands[0]->operands;
      const Axes a = fold.operand(factors[0])->axes & both,
                 b = fold.operand(factors[1])->axes & both;
      return a != 0 && b != 0 && (a ^ b) == both;
    });
    if (!has_a_side_each || !holds_sums_alike(schedule, layout, product)) continue;
    layout.multiplications.push_back(product);
    return nullptr;
  }
  return "the digits are not those of the matrix instruction";
}

}  // namespace snell
