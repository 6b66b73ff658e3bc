// Simplifying an expression never changes its value, and its bounds hold.
#include "graph/expr.hpp"

#include <gtest/gtest.h>

#include "dice.hpp"

using namespace snell;

namespace {

/// An expression, and its value as plain arithmetic gives it.
struct Known {
  Expr expr;
  int64_t value;
};

/// Two symbols and three axes, each at a random value.
struct Point {
  explicit Point(uint64_t seed) : dice(seed) {
    for (int id = 0; id < 2; id++) {
      const int64_t least = dice.between(id, 3);
      const int64_t most = dice.pick({least + 6, unbounded});
      symbols.push_back(
          {make_symbol(id, fmt::format("n{}", id), least, most, 4), least + dice.below(7)});
    }
    while (axes.size() < 3) {
      const Known extent = size();
      axes.push_back(
          {make_axis(static_cast<int>(axes.size()), extent.expr), index_below(extent.value)});
    }
  }

  int64_t index_below(int64_t end) {
    return dice.pick({int64_t{0}, end - 1, dice.between(0, end - 1)});
  }

  /// At least 1 here, though perhaps not for every value of the symbols.
  Known size() {
    const int64_t scale = dice.pick({1, 2, 3, 4, 6, 8, 12}), offset = dice.pick({0, 0, 1, 2});
    const Known& symbol = symbols[dice.below(2)];
    if (symbol.value == 0 || dice.chance(0.6)) return {scale, scale};
    return {symbol.expr * scale + offset, symbol.value * scale + offset};
  }

  Known draw(int depth) {
    if (depth == 0) {
      const int64_t number = dice.between(-9, 9);
      return dice.pick({axes[0], axes[1], axes[2], symbols[dice.below(2)], Known{number, number}});
    }
    const Known a = draw(depth - 1), b = draw(dice.below(depth)), n = size();
    const int64_t rest = (a.value % n.value + n.value) % n.value;
    switch (dice.below(8)) {
      case 0:
        return {a.expr + b.expr, a.value + b.value};
      case 1:
        return {a.expr - b.expr, a.value - b.value};
      case 2:
        return {a.expr * n.expr + b.expr, a.value * n.value + b.value};
      case 3:
        return {a.expr / n.expr, (a.value - rest) / n.value};
      case 4:
        return {a.expr % n.expr, rest};
      case 5:
        return {min(a.expr, b.expr), std::min(a.value, b.value)};
      case 6:
        return {max(a.expr, b.expr), std::max(a.value, b.value)};
      default:
        return depth > 2 ? a : Known{a.expr * b.expr, a.value * b.value};
    }
  }

  int64_t value(const Expr& e) const {
    return evaluate(e, [&](const Atom& atom) {
      return (atom.kind == Atom::Kind::Symbol ? symbols : axes)[atom.id].value;
    });
  }

  Dice dice;
  std::vector<Known> symbols, axes;
};

constexpr int seeds = 20000;

TEST(Expr, SimplifyingKeepsTheValueWithinItsBounds) {
  for (int seed = 0; seed < seeds; seed++) {
    Point point(seed);
    const auto [e, value] = point.draw(1 + seed % 4);
    ASSERT_EQ(point.value(e), value) << "seed " << seed << ": " << e.str();
    ASSERT_TRUE(e.min() <= value && value <= e.max()) << "seed " << seed << ": " << e.str();
    const int64_t divisor = known_divisor(e);
    ASSERT_EQ(divisor == 0 ? value : value % divisor, 0) << "seed " << seed << ": " << e.str();
  }
}

TEST(Expr, WhatIsProvablyLessIsLess) {
  int proved = 0;
  for (int seed = 0; seed < seeds; seed++) {
    Point point(seed);
    const Known a = point.draw(seed % 3), b = point.draw(seed % 2);
    if (!provably_less(a.expr, b.expr)) continue;
    proved++;
    ASSERT_LT(a.value, b.value) << "seed " << seed << ": " << a.expr.str() << " < " << b.expr.str();
  }
  EXPECT_GT(proved, seeds / 20);
}

TEST(Expr, SubstitutingIsEvaluating) {
  for (int seed = 0; seed < seeds; seed++) {
    Point point(seed);
    const auto [e, value] = point.draw(3);
    const Expr partly = substitute(e, [&](const Atom& atom) -> std::optional<Expr> {
      if (atom.kind != Atom::Kind::Axis || atom.id == seed % 4) return std::nullopt;
      return point.axes[atom.id].value;
    });
    ASSERT_EQ(point.value(partly), value) << "seed " << seed << ": " << e.str();
  }
}

TEST(Expr, FlatteningUndoesUnflattening) {
  for (int seed = 0; seed < seeds / 10; seed++) {
    Point point(seed);
    const Shape shape = {point.size().expr, point.size().expr, point.size().expr};
    const Known offset{make_axis(0, numel(shape)), point.index_below(point.value(numel(shape)))};
    point.axes[0] = offset;
    const Expr again = flatten(unflatten(offset.expr, shape), shape);
    ASSERT_EQ(point.value(again), offset.value) << to_string(shape) << ": " << again.str();
    if (numel(shape).constant()) {
      ASSERT_TRUE(again == offset.expr) << to_string(shape) << ": " << again.str();
    }
  }
}

TEST(Expr, EqualSizesAreOneExpression) {
  const Expr n = make_symbol(0, "n", 1, unbounded, 4), i = make_axis(0, 5), j = make_axis(1, n);
  EXPECT_TRUE((n + 1) * (n - 1) == n * n - 1);
  EXPECT_TRUE((i * n + j) / n == i);
  EXPECT_TRUE((i * n + j) % n == j);
  EXPECT_TRUE(j / 4 / 2 == j / 8);
  EXPECT_TRUE(min(j, n - 1) == j);
  EXPECT_THROW(n / 0, Error);
  EXPECT_THROW(Dim(unbounded) * 2, Error);
}

}  // namespace

TEST(Expr, AProductOfSizesIsKnownNotToBeNegative) {
  const Expr b = make_symbol(0, "b", 1, unbounded, 4), n = make_symbol(1, "n", 2, unbounded, 4);
  EXPECT_EQ((b * (n - 1)).min(), 1);
  EXPECT_EQ((b * (n - 2) * (n - 1)).min(), 0);
  EXPECT_LT((b * (n - 3)).min(), -1000);
}
