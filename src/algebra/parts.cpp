// split-f32: a sum of products of f32 runs on bf16 instructions, and stays as accurate as f32
// (Henry, Tang and Heinecke, 2019). Each operand is exactly the sum of three parts of 8 bits. Of
// the nine products of parts, the three least come to about one rounding of f32, and are left out.
#include <algorithm>
#include <array>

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
  // The lesser parts of an infinity are NaN. The first alone then gives the result.
  const auto plus_lesser = [](const Term& x, const Term& lesser) {
    const Term is_finite = map(Op::Equal, {scaled(lesser, 0), number(DType::F32, 0)});
    return map(Op::Add, {x, with_mask(is_finite, scaled(lesser, 1 / part_scale))});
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

}  // namespace

std::vector<Form> split_f32_operands(const Form& form, const Derivation& derivation) {
  constexpr int first_id = 500;  // Above the axis ids that a Rewriter uses.
  bool splits_some = false, splits_all = true;
  Form split = form;
  const Term stage = rewrite(form.stages[0], [&](const Term& t, Rewriter& self) {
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
    splits_some |= total != nullptr;
    return total ? total : fold(own->op, loop.axis, own->operands[0]);
  });
  if (!splits_some || !splits_all) return {};
  split.stages = {stage};
  split.rules.insert("split-f32");
  split = apply_replacing_rules(std::move(split), derivation);
  split.stages.insert(split.stages.end(), form.stages.begin() + 1, form.stages.end());
  return packed_forms(split, derivation.target.instruction_for(DType::BF16), derivation.target);
}

}  // namespace snell
