// Bound axes have no names that matter.
#include "algebra/term.hpp"

#include <gtest/gtest.h>

using namespace snell;

namespace {

/// Σ_j tanh(Σ_k p1[row, j, k]), built on axes `id` and `id` + 1.
Term nested(const Expr& row, int id) {
  const Expr j = make_axis(id, 4), k = make_axis(id + 1, 4);
  return fold(Op::Add, j, map(Op::Tanh, {fold(Op::Add, k, load(1, DType::F32, {row, j, k}))}));
}

TEST(Term, EqualFoldsAreEqualWhateverTheirAxesWereCalled) {
  EXPECT_TRUE(same(nested(2, 0), nested(2, 7)));
  EXPECT_FALSE(same(nested(2, 0), nested(3, 0)));
}

TEST(Term, AFoldHasEachMemberOnce) {
  const Expr k = make_axis(0, 4);
  const Term x = load(1, DType::F32, {k}), sum = member(Op::Add, x), max = member(Op::Max, x);
  const Term twice = close(Loop(k, {sum, sum, max})), once = close(Loop(k, {sum, max}));
  EXPECT_TRUE(same(pick(twice, 0), pick(once, 0)));
  EXPECT_TRUE(same(pick(twice, 1), pick(once, 0)));
  EXPECT_TRUE(same(pick(twice, 2), pick(once, 1)));
}

TEST(Term, SubstitutingAnIndexThatHoldsAFoldCapturesNoAxis) {
  const Expr row = make_axis(0, 5), i = make_axis(1, 3);
  const Expr chosen = clamped(fold(Op::Max, i, load(2, DType::I64, {i})), 5);
  const Term actual = substitute(nested(row, 1), {{0, chosen}});
  EXPECT_EQ(to_string(actual), to_string(nested(chosen, 1)));
}

}  // namespace
