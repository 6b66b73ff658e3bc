// split-f32: a sum of products of f32 runs on bf16 instructions, and stays as accurate as f32
// (Henry, Tang and Heinecke, 2019). Each operand is exactly the sum of three parts of 8 bits. Of
// the nine products of parts, the three least come to about one rounding of f32, and are left out.
// The parts of an infinity are NaN, and the scaled parts of huge numbers overflow sooner than the
// sum would. So a sum that is not finite sets a flag, and `finite` computes the kernel again.
#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "algebra/contraction.hpp"
#include "algebra/rewrites.hpp"
#include "algebra/window.hpp"

namespace snell {
namespace {

/// The instructions truncate their sums, which biases a long chain. So each adds only this many
/// products, and these sums are added with the usual rounding. A fold that has another inside it
/// takes longer blocks, since its steps are short and it loses more by starting again.
int64_t block_length(const Term& fold) { return fold->height == 1 ? 128 : 512; }
constexpr int first_id = 500;  // Above the axis ids that a Rewriter uses.
/// Each part is scaled by this much more than the last, so that no bit of a tiny number underflows.
constexpr double part_scale = 0x1p8;

Term scaled(const Term& x, double factor) { return map(Op::Mul, {x, number(DType::F32, factor)}); }

Term unscaled(const Term& part) {
  const auto [condition, value] = as_masked(part);
  return with_mask(condition, scaled(value, 1 / part_scale));
}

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

/// The member as matrix products, with any of its free axes as the rows.
std::vector<Contraction> as_products(const Loop& loop, size_t member) {
  for (const Expr& rows : loop.members[member]->axes) {
    if (rows == loop.axis) continue;
    if (auto found = contractions(loop, rows, DType::F32)[member]; !found.empty()) return found;
  }
  return {};
}

bool has_products(const Loop& loop) {
  return std::ranges::any_of(std::views::iota(size_t{0}, loop.members.size()),
                             [&](size_t k) { return !as_products(loop, k).empty(); });
}

/// Zero if every sum of products in the term is finite, and otherwise NaN. Null if it has none.
Term zero_if_sums_are_finite(const Term& term, int axis_id) {
  Term total;
  for (const Term& outer : outer_folds(term)) {
    Loop loop = open(outer, axis_id);
    for (size_t k = 0; k < loop.members.size(); k++) {
      if (!as_products(loop, k).empty())
        total = plus(total, scaled(pick(outer, static_cast<int>(k)), 0));
    }
    Term inner = zero_if_sums_are_finite(group(loop.members), axis_id + 1);
    if (!inner) continue;
    // With the loop's own masks and bounds, the test can share that loop.
    for (const Term& comparison : comparisons(loop)) {
      const Term zero = number(inner->type, 0);
      if (masks_every_body(loop, comparison, true))
        inner = map(Op::Select, {comparison, zero, inner});
      if (masks_every_body(loop, comparison, false))
        inner = map(Op::Select, {comparison, inner, zero});
    }
    loop.members = {member(Op::Add, inner)};
    total = plus(total, pick(close(loop), 0));
  }
  return total;
}

/// Makes each long fold of products a fold over blocks. They have no bounds: shrink finds those.
Term with_blocks(const Term& stage) {
  return rewrite(stage, [&](const Term& t, Rewriter& self) {
    const Term whole = t->height > 0 ? self.descend(t) : t;
    if (t->kind != Kind::Fold) return whole;
    const Loop bounded = open(whole, first_id);
    const Expr& extent = extent_of(bounded.axis);
    if (extent.max() <= block_length(t) || !has_products(bounded)) return whole;
    Loop loop(bounded.axis, bounded.members);
    // The last block's mask must go on the two operands, and not on other groups of factors.
    for (size_t k = 0; k < loop.members.size(); k++) {
      Term body;
      for (const Contraction& product : as_products(bounded, k))
        body = plus(body, map(Op::Mul, {product.left, product.right}));
      if (body) loop.members[k] = with_body(loop.members[k], body, loop.axis);
    }
    return split_fold(close(loop), ceil_div(extent, block_length(t)), block_length(t), first_id);
  });
}

/// The bodies of the sums that stand for a sum of products. Each is scaled by `part_scale` more
/// than the last. With `in_two`, the least products join the second sum, which saves registers.
/// They then lose bits if an operand is under 2⁻¹¹⁸.
std::vector<Term> bodies_in_parts(const std::vector<Contraction>& products, bool in_two) {
  std::vector<Term> bodies(in_two ? 2 : 3);
  for (const Contraction& product : products) {
    const std::array a = three_parts(product.left), b = three_parts(product.right);
    for (size_t scale = 0; scale < 3; scale++) {
      for (size_t i = 0; i <= scale; i++) {
        std::vector<Term> pair = {a[i], b[scale - i]};
        if (scale == bodies.size()) pair[i == 0] = unscaled(pair[i == 0]);
        Term& body = bodies[std::min(scale, bodies.size() - 1)];
        body = plus(body, map(Op::Mul, pair));
      }
    }
  }
  return bodies;
}

/// The result of one member of a fold, in which each sum of products has become several members.
Term sum_of_parts(const Term& fold, int wanted) {
  const Loop whole = open(fold, first_id);
  Loop loop = whole;
  loop.members.clear();
  std::vector<int> starts = {0};  // Of each old member's new ones.
  for (const Term& old : whole.members) {
    const std::vector<Contraction> products = as_products(whole, starts.size() - 1);
    if (products.empty()) {
      loop.members.push_back(old);
    } else {
      for (const Term& body : bodies_in_parts(products, fold->height > 1))
        loop.members.push_back(with_body(old, body, loop.axis));
    }
    starts.push_back(static_cast<int>(loop.members.size()));
  }
  const Term split = close(loop);
  Term total;
  for (int k = starts[wanted + 1]; k-- > starts[wanted];)
    total = plus(pick(split, k), total ? scaled(total, 1 / part_scale) : nullptr);
  return total;
}

}  // namespace

std::vector<Form> split_f32_operands(const Form& form, const Derivation& derivation) {
  const Term test = zero_if_sums_are_finite(form.stages[0], first_id);
  if (!test || test->stateful || !can_run_again(derivation.kernel)) return {};
  Form split = form;
  std::vector<Term> stores = form.stages[0]->operands;
  stores.push_back(flag_unless_zero(split, test));
  const Term blocked = with_blocks(merge_folds(group(stores)));
  split.stages = {rewrite(blocked, [&](const Term& t, Rewriter& self) {
    if (t->kind == Kind::Pick) return sum_of_parts(self(t->operands[0]), t->id);
    return t->height > 0 ? self.descend(t) : t;
  })};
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
