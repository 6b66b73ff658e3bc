// split-f32: a sum of products of f32 runs on bf16 instructions, and stays as accurate as f32
// (Henry, Tang and Heinecke, 2019). Each operand is exactly the sum of three parts of 8 bits. Of
// the nine products of parts, the three least come to about one rounding of f32, and are left out.
// The parts of an infinity are NaN, and the scaled parts of huge numbers overflow sooner than the
// sum would. So a sum that is not finite sets a flag, and `finite` computes the kernel again.
#include <algorithm>
#include <array>
#include <utility>

#include "algebra/contraction.hpp"
#include "algebra/rewrites.hpp"
#include "algebra/window.hpp"

namespace snell {
namespace {

/// The instructions truncate their sums, which biases a long chain. So each adds only this many
/// products, and these sums are added with the usual rounding.
constexpr int64_t block_length = 128;
/// Each part is scaled by this much more than the last, so that no bit of a tiny number underflows.
constexpr double part_scale = 0x1p8;

Term scaled(const Term& x, double factor) { return map(Op::Mul, {x, number(DType::F32, factor)}); }

/// The greatest first.
std::array<Term, 3> three_parts(const Term& operand) {
  auto [condition, rest] = as_masked(operand);
  std::array<Term, 3> parts;
  for (Term& part : parts) {
    const Term bits = cast(DType::I32, rest, Op::Bitcast);
    const Term high =
        cast(DType::F32, map(Op::And, {bits, number(DType::I32, -0x10000)}), Op::Bitcast);
    part = with_mask(condition, &part == &parts.back() ? rest : high);
    rest = scaled(map(Op::Add, {rest, scaled(high, -1)}), part_scale);
  }
  return parts;
}

Term sum_of_parts(const Expr& axis, const Term& left, const Term& right) {
  const std::array a = three_parts(left), b = three_parts(right);
  // The products of one scale share a sum.
  const auto sum = [&](size_t scale) {
    Term body = map(Op::Mul, {a[0], b[scale]});
    for (size_t i = 1; i <= scale; i++)
      body = map(Op::Add, {body, map(Op::Mul, {a[i], b[scale - i]})});
    return fold(Op::Add, axis, body);
  };
  const auto plus_lesser = [](const Term& x, const Term& lesser) {
    return map(Op::Add, {x, scaled(lesser, 1 / part_scale)});
  };
  return plus_lesser(sum(0), plus_lesser(sum(1), sum(2)));
}

Term sum_in_blocks(const Expr& axis, const Contraction& product) {
  const Expr& extent = extent_of(axis);
  if (extent.max() <= block_length) return sum_of_parts(axis, product.left, product.right);
  const Expr block = make_axis(id_of(axis) + 1, ceil_div(extent, block_length));
  const Expr within = make_axis(id_of(axis) + 2, block_length);
  const Expr place = block * block_length + within;
  const auto in_block = [&](const Term& operand) {
    return with_mask(map(Op::LessThan, {index_term(place), index_term(extent)}),
                     substitute(operand, {{id_of(axis), min(place, extent - 1)}}));
  };
  return fold(Op::Add, block,
              sum_of_parts(within, in_block(product.left), in_block(product.right)));
}

/// The member as matrix products, with any of its free axes as the rows.
std::vector<Contraction> as_products(const Loop& loop, size_t member) {
  for (const Expr& rows : loop.members[member]->axes) {
    if (rows == loop.axis) continue;
    if (auto found = contractions(loop, rows, DType::F32)[member]; !found.empty()) return found;
  }
  return {};
}

/// Zero if every sum of products in the term is finite, and otherwise NaN. Null if it has none.
Term zero_if_sums_are_finite(const Term& term, int axis_id) {
  Term total;
  const auto add = [&](const Term& x) { total = total ? map(Op::Add, {total, x}) : x; };
  for (const Term& outer : outer_folds(term)) {
    const Loop loop = open(outer, axis_id);
    for (size_t k = 0; k < loop.members.size(); k++) {
      if (!as_products(loop, k).empty()) add(scaled(pick(outer, static_cast<int>(k)), 0));
    }
    if (const Term inner = zero_if_sums_are_finite(group(loop.members), axis_id + 1))
      add(fold(Op::Add, loop.axis, inner));
  }
  return total;
}

}  // namespace

std::vector<Form> split_f32_operands(const Form& form, const Derivation& derivation) {
  constexpr int first_id = 500;  // Above the axis ids that a Rewriter uses.
  const Term test = zero_if_sums_are_finite(form.stages[0], first_id);
  if (!test || test->stateful || !can_run_again(derivation.kernel)) return {};
  Form split = form;
  std::vector<Term> stores = form.stages[0]->operands;
  stores.push_back(flag_unless_zero(split, test));
  bool splits_all = true;
  const Term stage = rewrite(group(stores), [&](const Term& t, Rewriter& self) {
    if (t->kind != Kind::Pick) return t->height > 0 ? self.descend(t) : t;
    Loop loop = open(t->operands[0], first_id);
    for (size_t k = 0; k < loop.members.size(); k++) {
      // Any product that is left as it is would be rounded to bf16.
      const bool is_simple = t->height == 1 && !group(loop.members)->stateful;
      splits_all &= is_simple || as_products(loop, k).empty();
    }
    if (t->height > 1 || group(loop.members)->stateful) return self.descend(t);
    const Term own = loop.members[t->id];
    Term total;
    for (const Contraction& product : as_products(loop, t->id)) {
      const Term sum = sum_in_blocks(loop.axis, product);
      total = total ? map(Op::Add, {total, sum}) : sum;
    }
    return total ? total : fold(own->op, loop.axis, own->operands[0]);
  });
  if (!splits_all) return {};
  split.stages = {stage};
  split.rules.insert({"split-f32", "finite"});
  const std::vector<int> flags = std::exchange(split.flags, {});
  split = apply_replacing_rules(std::move(split), derivation);
  split.stages.insert(split.stages.end(), form.stages.begin() + 1, form.stages.end());
  std::vector<Form> forms =
      packed_forms(split, derivation.target.instruction_for(DType::BF16), derivation.target);
  for (Form& each : forms) each.flags = flags;
  return forms;
}

}  // namespace snell
