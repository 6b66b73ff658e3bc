// The e-graph stops, says why, and gives only finite terms.
#include <gtest/gtest.h>

#include "algebra/rewrites.hpp"

using namespace snell;

namespace {

using Terms = std::vector<Term>;

/// Σ_k p[k], for parameter `param`.
Term total(int param) {
  const Expr k = make_axis(0, 8);
  return fold(Op::Add, k, load(param, DType::F32, {k}));
}

/// The parameter, if the term is such a total.
std::optional<int> param_of(const Term& term) {
  const auto plain = as_plain(term, 0);
  return plain && plain->body->kind == Kind::Load ? std::optional(plain->body->id) : std::nullopt;
}

std::string_view stop_of(const FoldRule& rule) {
  EGraph egraph;
  const Term root = egraph.add(total(1));
  const std::string_view stop = egraph.saturate({&rule, 1});
  EXPECT_EQ(egraph.extract(root, 2).size(), 2);
  return stop;
}

TEST(EGraph, StopsWhenNothingIsNew) {
  EXPECT_EQ(stop_of({"swap", [](const Term& t,
                                const MembersOf&) { return Terms{total(3 - *param_of(t))}; }}),
            "saturation");
}

TEST(EGraph, StopsARuleThatNeverEnds) {
  EXPECT_EQ(stop_of({"next", [](const Term& t,
                                const MembersOf&) { return Terms{total(*param_of(t) + 1)}; }}),
            "the limit on rounds");
}

TEST(EGraph, StopsARuleThatMultiplies) {
  const auto branch = [](const Term& t, const MembersOf&) {
    const int first = 3 * *param_of(t);
    return Terms{total(first), total(first + 1), total(first + 2)};
  };
  EXPECT_EQ(stop_of({"branch", branch}), "the limit on members");
}

TEST(EGraph, NeverExtractsAMemberThatReadsItself) {
  const FoldRule circle{"circle", [](const Term& t, const MembersOf&) {
                          return param_of(t) ? Terms{map(Op::Max, {t, t})} : Terms{};
                        }};
  EGraph egraph;
  const Term root = egraph.add(total(1));
  EXPECT_EQ(egraph.saturate({&circle, 1}), "saturation");
  const std::vector<Derived> terms = egraph.extract(root, 3);
  ASSERT_EQ(terms.size(), 1);
  EXPECT_TRUE(same(terms[0].term, total(1)));
}

TEST(EGraph, FoldsOfEqualClassesAreEqual) {
  const FoldRule equate{"equate", [](const Term& t, const MembersOf&) {
                          return param_of(t) == 1 ? Terms{total(2)} : Terms{};
                        }};
  const auto outer = [](int param) {
    const Expr j = make_axis(0, 4);
    return fold(Op::Max, j, map(Op::Add, {load(3, DType::F32, {j}), total(param)}));
  };
  EGraph egraph;
  EXPECT_FALSE(same(egraph.add(outer(1)), egraph.add(outer(2))));
  egraph.saturate({&equate, 1});
  EXPECT_TRUE(same(egraph.add(outer(1)), egraph.add(outer(2))));
}

TEST(EGraph, ExtractsTheLeastWorkFirstAndNamesItsRules) {
  const Expr k = make_axis(0, 8);
  const Term scale = load(2, DType::F32, {0});
  const Term half = cast(DType::F32, load(1, DType::F16, {k}));
  const Term scaled = fold(Op::Add, k, map(Op::Mul, {scale, half}));
  EGraph egraph;
  const Term root = egraph.add(scaled);
  const FoldRule factor{"factor", factor_scales};
  egraph.saturate({&factor, 1});
  const std::vector<Derived> terms = egraph.extract(root, 3);
  ASSERT_EQ(terms.size(), 2);
  EXPECT_TRUE(same(terms[0].term, map(Op::Mul, {scale, fold(Op::Add, k, half)})));
  EXPECT_EQ(terms[0].rules, std::set<std::string_view>{"factor"});
  EXPECT_TRUE(same(terms[1].term, scaled));
  EXPECT_TRUE(terms[1].rules.empty());
}

}  // namespace
