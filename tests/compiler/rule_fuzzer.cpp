#include "rule_fuzzer.hpp"

#include <cmath>

#include "algebra/evaluate.hpp"
#include "algebra/rules.hpp"
#include "dice.hpp"

using namespace snell;

namespace {

Term random_term(Dice& dice, DType type, std::vector<Expr> axes, int depth);

Term random_fold(Dice& dice, DType type, std::vector<Expr> axes, int depth) {
  const Expr axis = make_axis(static_cast<int>(axes.size()), dice.pick({1, 3, 4, 6}));
  axes.push_back(axis);
  return fold(dice.chance(0.7) ? Op::Add : Op::Max, axis, random_term(dice, type, axes, depth));
}

Term random_term(Dice& dice, DType type, std::vector<Expr> axes, int depth) {
  if (depth == 0 || dice.chance(0.15)) {
    if (dice.chance(0.15)) return number(type, static_cast<double>(dice.between(-2, 2)));
    Expr index;
    for (const Expr& axis : axes) index = index * 8 + dice.pick<Expr>({0, 0, axis, axis, axis / 2});
    return load(static_cast<int>(dice.below(3)), type, {index});
  }
  if (dice.chance(0.2)) return random_fold(dice, type, axes, depth - 1);
  const Term a = random_term(dice, type, axes, depth - 1);
  const Term b = random_term(dice, type, axes, depth - 1);
  if (dice.chance(0.2)) {
    const Term condition = map(Op::LessThan, {random_term(dice, type, axes, 0), number(type, 1)});
    return map(Op::Select, {condition, dice.chance(0.5) ? number(type, 0) : a, b});
  }
  if (is_float(type) && dice.chance(0.1)) return map(Op::Exp2, {map(Op::Tanh, {a})});
  return map(dice.pick({Op::Add, Op::Add, Op::Mul, Op::Mul, Op::Max}), {a, b});
}

/// Over small whole numbers, which leave little to round.
double value_of(const Term& term, uint64_t seed) {
  Evaluator evaluator({}, [&](const Term& access, std::span<const int64_t> index) {
    const auto drawn = static_cast<double>(hash_of(seed, access->id, index[0]) % 7);
    return make_scalar(access->type, drawn - 3);
  });
  return to_double(term->type, evaluator.value(term));
}

}  // namespace

::testing::AssertionResult keeps_values(const FoldRule& rule, int* fired) {
  int rewritten = 0;
  for (uint64_t seed = 0; seed < 400; seed++) {
    Dice dice(seed);
    const Term term = random_fold(dice, dice.pick({DType::F64, DType::I64}), {}, 3);
    if (term->height == 0) continue;
    EGraph egraph;
    const Term root = egraph.add(term);
    egraph.saturate({&rule, 1});
    const std::vector<Derived> equals = egraph.extract(root, 8);
    rewritten += equals.size() > 1;
    const double expected = value_of(term, seed);
    for (const Derived& equal : equals) {
      const double actual = value_of(equal.term, seed);
      if (std::abs(actual - expected) <= 1e-9 * (1 + std::abs(expected))) continue;
      return ::testing::AssertionFailure()
             << fmt::format("{} makes {} of {}, by rewriting\n{}to\n{}", rule.name, actual,
                            expected, to_string(group({term})), to_string(group({equal.term})));
    }
  }
  if (fired) *fired = rewritten;
  return ::testing::AssertionSuccess();
}

TEST(Rules, EachInTheTableKeepsTheValuesOfRandomTerms) {
  for (const Rule& rule : rule_table()) {
    if (rule.input != RuleInput::Folds) continue;
    EXPECT_TRUE(keeps_values({rule.name, std::get<FoldRewrite>(rule.rewrite)}));
  }
}

TEST(Rules, EachRowIsOneThatTheDriverCanApply) {
  for (const Rule& rule : rule_table()) {
    EXPECT_EQ(rule.input == RuleInput::Folds, std::holds_alternative<FoldRewrite>(rule.rewrite))
        << rule.name;
    // Only a form of the list can be replaced, and there is just one before the e-graph.
    const bool replaces = rule.placement == RulePlacement::Replace;
    if (rule.input != RuleInput::EachForm && rule.input != RuleInput::FirstForm) {
      EXPECT_EQ(replaces, rule.input == RuleInput::Initial) << rule.name;
    }
    if (rule.gives != FormProperty::None) {
      EXPECT_EQ(property_from(rule.name), rule.gives)
          << "it must be the first row of " << rule.name;
    }
  }
}

TEST(Rules, RandomTermsExposeARuleThatForgetsItsCondition) {
  // Max c·f → c·Max f, which holds only if c is not negative.
  const auto careless = [](const Term& member, const MembersOf&) -> std::vector<Term> {
    const auto plain = as_plain(member, fresh_id(member));
    if (!plain || !is_map(plain->body, Op::Mul)) return {};
    const std::vector<Term>& x = plain->body->operands;
    if (depends_on(x[0], plain->axis)) return {};
    return {map(Op::Mul, {x[0], fold(plain->op, plain->axis, x[1])})};
  };
  EXPECT_FALSE(keeps_values({"careless", careless}));
}
