// split-f32: a sum of products of f32 runs on TF32 instructions, and stays as accurate as f32
// (Ootomo and Yokota, 2022). Each operand is the sum of its high bits and of the rest, and
// a · b ≈ high(a) · high(b) + high(a) · rest(b) + rest(a) · high(b).
#include <algorithm>

#include "algebra/contraction.hpp"
#include "algebra/rewrites.hpp"
#include "algebra/window.hpp"

namespace snell {
namespace {

/// The instructions truncate their sums, which biases a long chain. So each adds only this many
/// products, and these sums are added with the usual rounding.
constexpr int64_t block_length = 128;
/// The rest is scaled by this, so that the rest of a tiny number does not underflow.
constexpr double rest_scale = 0x1p13;

Term scaled(const Term& x, double factor) { return map(Op::Mul, {x, number(DType::F32, factor)}); }

struct Parts {
  Term high, rest;

  explicit Parts(const Term& operand) {
    const auto [condition, x] = as_masked(operand);
    const Term kept = truncated_to_tf32(x);
    high = with_mask(condition, kept);
    rest = with_mask(condition, scaled(map(Op::Add, {x, scaled(kept, -1)}), rest_scale));
  }
};

Term sum_of_parts(const Expr& axis, const Term& left, const Term& right) {
  const Parts a(left), b(right);
  const auto sum = [&](const Term& x, const Term& y) {
    return fold(Op::Add, axis, map(Op::Mul, {x, y}));
  };
  const Term small = map(Op::Add, {sum(a.high, b.rest), sum(a.rest, b.high)});
  // The rest of an infinity is NaN. The high bits alone then give the right result.
  const Term is_finite = map(Op::Equal, {scaled(small, 0), number(DType::F32, 0)});
  return map(Op::Add, {sum(a.high, b.high), with_mask(is_finite, scaled(small, 1 / rest_scale))});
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

/// The member as a matrix product, with any of its free axes as the rows.
std::optional<Contraction> as_product(const Loop& loop, size_t member) {
  for (const Expr& rows : loop.members[member]->axes) {
    const auto found =
        rows == loop.axis ? std::nullopt : contractions(loop, rows, DType::F32)[member];
    if (found) return found;
  }
  return std::nullopt;
}

}  // namespace

std::vector<Form> split_f32_operands(const Form& form, const Derivation& derivation) {
  constexpr int first_id = 500;  // Above the axis ids that a Rewriter uses.
  bool splits_some = false, splits_all = true;
  Form split = form;
  const Term stage = rewrite(form.stages[0], [&](const Term& t, Rewriter& self) {
    if (t->kind != Kind::Pick) return t->height > 0 ? self.descend(t) : t;
    Loop loop = open(t->operands[0], first_id);
    for (size_t k = 0; k < loop.members.size(); k++) {
      // Any product that is left as it is would be rounded to TF32.
      const bool is_simple = t->height == 1 && !group(loop.members)->stateful;
      splits_all &= is_simple || !as_product(loop, k);
    }
    if (t->height > 1 || group(loop.members)->stateful) return self.descend(t);
    const Term own = loop.members[t->id];
    const auto product = as_product(loop, t->id);
    splits_some |= product.has_value();
    return product ? sum_in_blocks(loop.axis, *product)
                   : fold(own->op, loop.axis, own->operands[0]);
  });
  if (!splits_some || !splits_all) return {};
  split.stages = {stage};
  split = apply_replacing_rules(std::move(split), derivation);
  split.stages.insert(split.stages.end(), form.stages.begin() + 1, form.stages.end());
  return packed_forms(split, derivation.target.instruction_for(DType::F32), derivation.target);
}

}  // namespace snell
