// Every form that the rules derive means what the graph does.
#include <gmock/gmock.h>

#include <cmath>

#include "algebra/rewrites.hpp"
#include "form_runner.hpp"
#include "random_graph.hpp"
#include "rule_problem.hpp"
#include "snell/convolution.hpp"

using namespace snell;

namespace {

using Spelling = std::function<Tensor()>;

Tensor one_of(const Problem& p, const std::vector<Spelling>& spellings) {
  return spellings[p.spelling(static_cast<int>(spellings.size()))]();
}

/// [rows, columns]: which keys a query sees. The edges may be loaded, and may hide a whole row.
Tensor band(Problem& p, const Dim& rows, const Dim& columns) {
  const DType type = p.dice.pick({DType::I32, DType::I64});
  const Tensor own = p.dice.chance(0.5) ? p.integers({rows, 1}, -3, p.value(columns) + 3, type)
                                        : unsqueeze(arange(p.graph, rows, type), 1);
  const Tensor place = arange(p.graph, columns, type);
  const int64_t width = p.dice.between(1, 5);
  switch (p.dice.below(8)) {
    case 0:
      return place <= own;
    case 1:
      return place > own;
    case 2:
      return own - place >= width;
    case 3:
      return (place <= own) & (own - place < width);
    case 4:
      return ~((place > own + width) | (place < own));
    case 5:
      return abs(own - place) < width;
    case 6:
      return abs(own - place) > width;
    default:
      return flip(place, 0) <= own;
  }
}

TEST(Rules, FactorMovesFixedTermsOutOfASum) {
  fuzz("factor", 100, [](Problem& p) {
    const Dim rows = p.any_size(), n = p.any_size();
    const Tensor x = p.spiked({rows, n}, {infinity, -infinity, NAN, 0});
    const Tensor w = p.reals({n});
    // An empty sum is 0 whatever its factor.
    const Tensor c = p.value(n) == 0 ? p.spiked({rows, 1}, {infinity}) : p.reals({rows, 1}, 3);
    const Tensor whole = p.integers({rows, n}, -99, 99), scale = p.integers({rows, 1}, 1, 9);
    const Tensor half = to(to(w, DType::F16), p.type);
    return one_of(p, {[&] { return sum(x * c, 1); }, [&] { return sum(c * x * 0.5 * w, 1); },
                      [&] { return sum(to(to(whole, DType::I8), p.type) * c * w, 1); },
                      [&] { return sum(x * (half / c), 1); }, [&] { return matmul(x * 0.25, w); },
                      [&] { return sum(to(to(whole, DType::I8), p.type) / c * x, 1); },
                      [&] { return sum(c / (w + 3) * x, 1); },
                      [&] {
                        return sum(expand(c, {rows, n}), 1);
                      },
                      [&] { return sum(whole * scale, 1); },
                      [&] { return sum(floor_divide(whole, clamp(scale, 1)), 1); },
                      [&] {
                        return matmul(rms_norm(p.reals({rows, n}), {n}, w), w);
                      }});
  });
}

TEST(Rules, AScaleThatMayKeepASumInRangeStaysInIt) {
  for (int seed = 0; seed < 6; seed++) {
    Problem p(seed);
    const Tensor x = p.reals({3, 9}), w = p.reals({9, 2}), c = p.reals({3, 1}, 3);
    p.graph.output("y",
                   one_of(p, {[&] { return sum(x / 9, 1); }, [&] { return sum(square(x / c), 1); },
                              [&] { return matmul(x * c, w); }, [&] { return matmul(x * 1e-3, w); },
                              [&] { return matmul(x / sum(x, 1, true), w); },
                              [&] { return sum(x / c * (x > 0), 1); }}));
    EXPECT_FALSE(FormRunner(p.graph).used("factor")) << seed;
  }
}

TEST(Rules, ExchangeRegroupsChainsOfProducts) {
  fuzz("factor-exchange", 30, [](Problem& p) {
    // Regrouping pays only where the ends of the chain are narrow.
    const Dim m = p.size(0) + 24, k = p.size(2) + 24, j = p.length() + 32;
    const Dim n = p.dice.between(1, 2);
    // No type is wider than f64.
    p.type = DType::F32;
    p.tolerance = 1e-3;
    const Tensor a = p.reals({m, k}), b = p.reals({k, j}), c = p.reals({j, n});
    return one_of(p, {[&] { return matmul(matmul(a, b), c); },
                      [&] { return matmul(a, matmul(b, c)); }, [&] { return sum(matmul(a, b), 1); },
                      [&] { return matmul(matmul(a, b) * p.reals({j}), c); },
                      [&] { return matmul(matmul(matmul(a, b), c), p.reals({n})); }});
  });
}

TEST(Rules, AFixedSelectLeavesASum) {
  fuzz("shrink-select", 60, [](Problem& p) {
    const Dim rows = p.size(2), n = p.any_size();
    const Tensor x = p.spiked({rows, n}, {NAN, infinity}), w = p.reals({n, p.size()});
    const Tensor keep = p.integers({rows, 1}, 0, 1, DType::Bool);
    return one_of(
        p, {[&] { return sum(where(keep, x, 0), 1); }, [&] { return matmul(where(keep, 0, x), w); },
            [&] {
              return matmul(pad(x, {0, 0, 1, 2}), w);
            },
            [&] { return matmul(where(keep, x, 1), w); }});
  });
}

TEST(Rules, ADividedAxisIsFoldedInBlocks) {
  fuzz("split-blocks", 60, [](Problem& p) {
    const Dim rows = p.size(), blocks = p.any_size(), size = p.dice.pick({2, 3, 8});
    const Tensor scales = repeat_interleave(p.reals({rows, blocks}), size, 1);
    const Tensor codes = p.integers({rows, blocks * size}, -8, 7, DType::I8);
    const Tensor x = p.reals({blocks * size});
    const Tensor turned = flatten(transpose(p.reals({rows, size, blocks}), 1, 2), 1);
    p.tolerance *= 10;
    return one_of(
        p, {[&] { return matmul(codes * scales, x); },
            [&] { return matmul(codes * scales, x) * rsqrt(sum(x * x) + 1); },
            [&] { return matmul(turned, x); }, [&] { return sum(slice(codes * scales, 1, 1), 1); },
            [&] { return logsumexp(scales + x, 1); }});
  });
}

TEST(Rules, ADividedFreeAxisBecomesTwo) {
  fuzz("split-axes", 60, [](Problem& p) {
    const Dim groups = p.any_size(), size = p.dice.pick({2, 3, 4}), n = p.size();
    const Tensor shared = repeat_interleave(p.reals({groups, n}), size, 0);
    const Tensor x = p.reals({groups * size, n});
    const Tensor places = p.integers({groups * size, n}, 0, p.value(n) - 1);
    return one_of(p, {[&] { return x * shared; }, [&] { return sum(x * shared, 1); },
                      [&] { return cumsum(shared, 0); }, [&] { return cumsum(shared, 1); },
                      [&] { return scatter(x, 1, places, shared); },
                      [&] {
                        return flatten(transpose(p.reals({size, groups}), 0, 1));
                      }});
  });
}

TEST(Rules, AConcatenationIsCutIntoItsPieces) {
  fuzz("pieces", 24, [](Problem& p) {
    const Dim rows = p.any_size();
    std::vector<Tensor> pieces;
    for (int64_t count = p.dice.pick({2, 3, 6}); count > 0; count--)
      pieces.push_back(p.reals({p.dice.pick({1, 2, 3}), rows}));
    pieces.push_back(p.reals({p.size(), rows}));
    const Tensor x = cat(pieces, 0);
    return one_of(p, {[&] { return exp(x); }, [&] { return x * p.reals(x.shape()); },
                      [&] { return transpose(x, 0, 1) + 1; }, [&] { return flip(x, 0); }});
  });
}

TEST(Rules, AStridedSumRunsOverItsResidueClass) {
  fuzz("residue", 24, [](Problem& p) {
    ConvolutionOptions options{.stride = {},
                               .padding = {},
                               .dilation = {},
                               .transposed = true,
                               .output_padding = {},
                               .groups = p.dice.between(1, 2)};
    Shape image = {p.size(), 2 * options.groups}, window = {2 * options.groups, 2};
    for (int axis = p.spelling(2); axis < 2; axis++) {
      options.stride.push_back(p.dice.between(2, 4));
      options.padding.push_back(p.dice.between(0, 2));
      options.dilation.push_back(p.dice.pick({1, 1, 2, 3}));
      options.output_padding.push_back(p.dice.between(0, 1));
      image.push_back(p.size(4));
      window.emplace_back(p.dice.between(1, 5));
    }
    const Tensor x = p.reals(image), weight = p.reals(window);
    const Tensor y = convolution(x, weight, {}, options);
    return p.dice.chance(0.5) ? y : y * p.reals(y.shape());
  });
}

TEST(Rules, ATransposedConvolutionHasNoMoreAddendsThanTapsThatReachAnOutput) {
  Graph graph;
  graph.output("y", convolution(graph.input("x", {2, 3, 9, 9}), graph.input("w", {3, 5, 4, 6}), {},
                                {.stride = {2, 3}, .padding = {1}, .transposed = true}));
  const FormRunner runner(graph);
  EXPECT_THAT(runner.str(0), testing::HasSubstr("in [0, 12)"));
}

TEST(Rules, IndependentFoldsShareALoop) {
  fuzz("tuple", 60, [](Problem& p) {
    const Dim rows = p.any_size(), n = p.length(), out = p.size();
    const Tensor x = p.spiked({rows, n}, {NAN, infinity});
    const Tensor gate = p.reals({out, n}), up = p.reals({out, n});
    if (rows != 0) p.one_pass = n;
    p.tolerance *= 10;
    return one_of(p, {[&] { return silu(linear(x, gate)) * linear(x, up); },
                      [&] { return amax(x, 1) - amin(x, 1) + sum(x, 1); },
                      [&] { return linear(x, up) * sum(x > 0, 1, true); },
                      [&] { return sum(linear(x, gate) * linear(x, up), 1); }});
  });
}

TEST(Rules, AFoldThatNeedsAnotherKeepsItsOwnLoop) {
  fuzz("tuple", 30, [](Problem& p) {
    const Tensor x = p.reals({p.size(), p.length()});
    return sum(abs(x - mean(x, 1, true)), 1) + amax(x, 1) + sum(sin(x * amin(x, 1, true)), 1);
  });
}

TEST(Rules, ShrinkSkipsOnlyWhatIsMasked) {
  fuzz("shrink", 160, [](Problem& p) {
    const Dim rows = p.size(), n = p.dice.chance(0.8) ? p.length() : p.size(0);
    const Tensor x = p.spiked({rows, n}, {NAN, infinity}), tame = p.reals({rows, n});
    const Tensor seen = band(p, rows, n);
    const auto greatest = [](const Tensor& t) { return amax(pad(t, {0, 1}, -infinity), 1); };
    return one_of(p,
                  {[&] { return sum(where(seen, x, 0), 1); },
                   [&] { return greatest(masked_fill(x, seen, -infinity)); },
                   [&] { return sum(tame * seen, 1); }, [&] { return sum(where(seen, x, 1), 1); },
                   [&] { return any(seen & (x > 0), 1); },
                   [&] { return sum(where(seen, x, 0), 1) + sum(tame, 1); },
                   [&] {
                     return matmul(tril(x, p.dice.between(-2, 2)), p.reals({n, 2}));
                   },
                   [&] {
                     return sum(pad(x, {3, 2}), 1);
                   }});
  });
}

TEST(Rules, ShrinkTakesBoundsFromTheWholeRangeOfIntegers) {
  fuzz("shrink", 40, [](Problem& p) {
    const Dim n = p.length();
    const DType type = p.dice.pick({DType::I32, DType::I64});
    const double far = type == DType::I32 ? 0x1p31 : 0x1p63;
    const Tensor edge = p.input({4, 1}, type, [&] {
      return p.dice.pick({-far, far - 1024, -1.0, 3.0});
    });
    const Tensor place = arange(p.graph, n, type);
    return sum(where(p.spelling(2) ? place < edge : edge < place, p.reals({4, n}), 0), 1);
  });
}

TEST(Rules, ShrinkSkipsNothingThatAWrappedIntegerUnmasks) {
  fuzz("shrink", 40, [](Problem& p) {
    const Dim n = p.length();
    const Tensor start = p.input({4, 1}, DType::I32, [&] {
      return p.dice.pick({-0x1p31 + 1, 0x1p31 - 2, -1.0, 3.0});
    });
    const Tensor place = arange(p.graph, n, DType::I32);
    const Tensor near_end = unsqueeze(arange(p.graph, 0x7ffffffb, 0x7fffffff, 1, DType::I32), 1);
    const Tensor moved = p.dice.pick({start + place, start - place, near_end + place});
    return sum(where(p.spelling(2) ? moved < 2 : moved > 2, p.reals({4, n}), 0), 1);
  });
}

TEST(Rules, AMaskOfIndicesIsKnownToHoldUpToTheLoopsEnd) {
  const Expr row = make_axis(0, 100), column = make_axis(1, 100);
  const Term back =
      map(Op::Add, {index_term(row), map(Op::Mul, {number(DType::I64, -1), index_term(column)})});
  const Term body = map(Op::Select, {map(Op::LessThan, {back, number(DType::I64, 0)}),
                                     number(DType::F32, 0), load(1, DType::F32, {column})});
  const Term shrunk = shrink_folds(fold(Op::Add, column, body));
  EXPECT_EQ(end_masks(open(shrunk->operands[0], 1)).size(), 1);
}

TEST(Rules, ALongFoldIsSplit) {
  fuzz("split", 24, [](Problem& p) {
    const Dim n = p.dice.chance(0.2) ? Dim(p.dice.between(1024, 1100)) : p.length();
    const Tensor x = p.reals({2, n});
    p.tolerance *= 10;
    return one_of(
        p, {[&] { return sum(x, 1); }, [&] { return logsumexp(x, 1); },
            [&] { return var(x, 1, 0); }, [&] { return argmax(to(round(x), DType::F64), 1); },
            [&] {
              return matmul(softmax(x, 1), p.reals({n, 2}));
            },
            [&] { return sum(where(band(p, 2, n), x, 0), 1); }});
  });
}

TEST(Rules, ExponentialsAreSummedInOnePass) {
  fuzz("repair-scale", 200, [](Problem& p) {
    const Dim rows = p.size(), n = p.length();
    p.one_pass = n;
    const Tensor x = p.dice.chance(0.7) ? p.spiked({rows, n}, {-infinity, p.lowest(), -900, 900})
                                        : p.spiked({rows, n}, {-infinity, infinity, NAN});
    const Tensor top = amax(x, 1, true);
    const Tensor classes = p.integers({rows}, 0, p.value(n) - 1);
    const Tensor safe = where(top == -infinity, 0, top);
    return one_of(
        p, {[&] { return logsumexp(x, 1); }, [&] { return softmax(x, 1); },
            [&] { return log_softmax(x, 1); }, [&] { return cross_entropy(x, classes, "none"); },
            [&] { return top + log(sum(exp(x - top), 1, true)); },
            [&] { return sum(exp2((x - top) / 3) * p.reals({n}), 1); },
            [&] { return sum(exp(x - safe), 1); },
            [&] { return sum(exp(x - maximum(top, -1e30)), 1); },
            [&] { return sum(exp(-(top - x)), 1); }, [&] { return softmax(-x * 0.25, 1); }});
  });
}

TEST(Rules, ExponentialsThatAMaximumDoesNotBoundAreLeftAlone) {
  for (int seed = 0; seed < 6; seed++) {
    Problem p(seed);
    const Tensor x = p.reals({3, 9}), top = amax(x, 1, true);
    const Tensor terms =
        one_of(p, {[&] { return exp(top - x); }, [&] { return exp(2 * x - top); },
                   [&] {
                     return exp(p.reals({3, 9}) - top);
                   },
                   [&] { return exp(x - top) + x; }, [&] { return exp(x - abs(top)); },
                   [&] { return exp(x - where(top < -1e4, 0, top)); }});
    p.graph.output("y", sum(terms, 1));
    EXPECT_FALSE(FormRunner(p.graph).used("repair-scale")) << seed;
  }
}

/// Hides scores in one of the ways that models do.
Tensor masked(Problem& p, const Tensor& scores) {
  const Dim rows = scores.size(-2), n = scores.size(-1);
  const Tensor seen = band(p, rows, n);
  const Tensor nothing = zeros(p.graph, {rows, n}, p.type);
  const double low = p.dice.pick({-infinity, -infinity, p.lowest()});
  switch (p.dice.below(6)) {
    case 0:
      return scores;
    case 1:
      return where(seen, scores, low);
    case 2:
      return masked_fill(scores, ~seen, low);
    case 3:
      return scores + where(seen, nothing, low);
    case 4:
      return scores + triu(full_like(nothing, low), 1);
    default:
      return scores + p.spiked({rows, n}, {low});
  }
}

TEST(Rules, NaiveAttentionTakesOnePassOverTheKeys) {
  fuzz("repair-scale", 120, [](Problem& p) {
    const Dim heads = p.dice.between(1, 2), rows = p.size(), n = p.length(), size = p.size();
    p.one_pass = n;
    p.masks_hide_nans = true;
    const Tensor q = p.reals({heads, rows, size}), k = p.reals({heads, n, size});
    const Tensor v = p.reals({heads, n, p.size()});
    Tensor scores = p.dice.chance(0.5) ? matmul(q, transpose(k, 1, 2)) / 1.7
                                       : matmul(q * 0.6, transpose(k, 1, 2));
    if (p.dice.chance(0.3)) scores = tanh(scores / 3) * 3;
    scores = masked(p, scores);
    const Tensor terms = exp(scores - amax(scores, -1, true));
    const Tensor total = sum(terms, -1, true);
    return one_of(p, {[&] { return matmul(softmax(scores, -1), v); },
                      [&] { return matmul(terms, v) / total; },
                      [&] { return matmul(terms * reciprocal(total), v); },
                      [&] { return matmul(terms / (total + 1e-6), v); },
                      [&] { return sum(unsqueeze(v, 1) * unsqueeze(terms / total, -1), 2); },
                      [&] { return matmul(softmax(scores, -1) * (p.reals({n}) > 0), v); }});
  });
}

TEST(Rules, TheAttentionOpTakesOnePassOverTheKeys) {
  fuzz("repair-scale", 40, [](Problem& p) {
    if (p.dice.chance(0.3)) std::tie(p.type, p.tolerance) = std::pair(DType::F16, 4e-3);
    const Dim heads = p.dice.between(1, 2), rows = p.size(), n = p.length(), size = p.size();
    p.one_pass = n;
    const Tensor q = p.reals({heads * p.dice.between(1, 2), rows, size});
    AttentionOptions options{.is_causal = p.dice.chance(0.3)};
    if (p.spelling(3) == 1) options.mask = band(p, rows, n);
    if (p.spelling(3) == 2) options.mask = p.spiked({rows, n}, {-infinity});
    const Tensor k = p.reals({heads, n, size});
    return scaled_dot_product_attention(q, k, p.reals({heads, n, size}), options);
  });
}

TEST(Rules, CausalAttentionSkipsTheKeysThatItCannotSee) {
  for (int seed = 0; seed < 6; seed++) {
    Problem p(seed);
    const Dim n = p.length();
    const Tensor s = matmul(p.reals({n, 3}), p.reals({3, n})), all = ones(p.graph, {n, n}, p.type);
    const Tensor place = arange(p.graph, n), own = unsqueeze(place, 1);
    const Tensor scores =
        one_of(p, {[&] { return where(place <= own, s, -infinity); },
                   [&] { return masked_fill(s, tril(all) == 0, -infinity); },
                   [&] { return masked_fill(s, to(triu(all, 1), DType::Bool), -infinity); },
                   [&] { return s + triu(all * -infinity, 1); },
                   [&] { return masked_fill(s, abs(own - place) > 2, -infinity) * 0.5; },
                   [&] { return where(abs(own - place) < 4, s, -infinity); }});
    p.graph.output("y", matmul(softmax(scores, 1), p.reals({n, 2})));
    const FormRunner runner(p.graph);
    EXPECT_TRUE(runner.used("shrink")) << seed << "\n" << runner.str(0);
    EXPECT_EQ(runner.passes(n), 1) << seed << "\n" << runner.str(0);
  }
}

TEST(Rules, MaskingAfterTheExponentialTakesOnePass) {
  fuzz("repair-scale", 40, [](Problem& p) {
    const Dim rows = p.size(), n = p.length();
    p.one_pass = n;
    const Tensor x = p.reals({rows, n}) * 20, seen = band(p, rows, n);
    const Tensor hidden = where(seen, x, -infinity), top = amax(hidden, 1, true);
    p.tolerance *= 10;
    return one_of(p, {[&] { return sum(where(seen, exp(hidden - top), 0), 1); },
                      [&] { return sum(where(seen, exp(x - amax(x, 1, true)), 0), 1); },
                      [&] { return sum(where(seen, exp(x - top), 0), 1); },
                      [&] { return sum(masked_fill(exp(x - top), ~seen, 0), 1); }});
  });
}

TEST(Rules, CentralMomentsTakeOnePass) {
  fuzz("repair-moments", 120, [](Problem& p) {
    const Dim rows = p.size(), n = p.length();
    p.one_pass = n;
    // At this mean E[x²] − μ² has no correct digit.
    const bool far = p.type == DType::F64 && p.dice.chance(0.5);
    p.tolerance = far ? 1e-4 : 10 * p.tolerance;
    const Tensor x = far ? p.reals({rows, n}, 1e9) : p.spiked({rows, n}, {NAN, infinity, 1});
    const Tensor centre = mean(x, 1, true), w = p.reals({n});
    const Tensor seen = p.integers({n}, 0, 1, DType::Bool);
    // `var` has a pass of its own, for the size of the elements.
    if (p.spelling(7) == 0) p.one_pass.reset();
    return one_of(
        p, {[&] { return var(x, 1); }, [&] { return layer_norm(x, {n}, w, w); },
            [&] { return layer_norm(x + w, {n}); }, [&] { return mean(pow(x - centre, 3), 1); },
            [&] { return mean(pow(x - centre, 4), 1); },
            [&] { return sum(seen * pow(x - centre, 2), 1); },
            [&] { return sum(pow(centre - x, 2), 1); }});
  });
}

TEST(Rules, NestedMomentsKeepTheirOwnCounts) {
  fuzz("repair-moments", 20, [](Problem& p) {
    const Dim rows = p.size(2), n = p.length();
    const Tensor x = p.reals({rows}), spread = var(p.reals({rows, n}), 1, 0);
    return p.spelling(2) ? var(spread, 0) : sum(spread * pow(x - mean(x), 2));
  });
}

TEST(Rules, TheFirstGreatestIsFoundInOnePass) {
  fuzz("repair-choice", 120, [](Problem& p) {
    const Dim rows = p.size(), n = p.length();
    p.one_pass = n;
    const Tensor x = p.dice.chance(0.6) ? p.spiked({rows, n}, {2, 2, -infinity, -infinity})
                                        : p.spiked({rows, n}, {NAN, infinity, -infinity});
    const Tensor whole = p.integers({rows, n}, -2, 1, DType::I64);
    // Narrower types share a word with their index, and need no rule.
    const Tensor wide = to(x, DType::F64);
    const Tensor wins = x == amax(x, 1, true);
    return one_of(p, {[&] { return argmax(wide, 1); }, [&] { return argmin(wide, 1); },
                      [&] { return argmax(whole, 1); }, [&] { return argmin(whole, 1); },
                      [&] { return sum(where(wins, p.reals({n}), 0), 1); },
                      [&] { return amax(where(wins, p.reals({n}), -infinity), 1); }});
  });
}

TEST(Rules, AFoldMayIndexNestedFolds) {
  fuzz("repair-choice", 20, [](Problem& p) {
    const Dim rows = p.size(2), n = p.size(2);
    const Tensor table = sum(tanh(matmul(p.reals({rows, n}), p.reals({n, n}))), 1);
    const Tensor choices = p.integers({3, rows}, 0, p.value(rows) - 1);
    return index_select(table, 0,
                        p.spelling(2) ? amax(choices, 1) : argmax(to(choices, DType::I64), 1));
  });
}

TEST(Rules, EveryFormOfARandomGraphAgrees) {
  for (uint64_t seed = 0; seed < 30; seed++) {
    const RandomGraph random = random_graph(seed);
    const FormRunner runner(random.graph);
    for (size_t choice = 0; choice < runner.choices(); choice++) {
      const auto run = [&](const Buffers& inputs) { return runner.run(inputs, choice); };
      ASSERT_TRUE(agrees(random, run, choice)) << runner.str(choice);
    }
  }
}

}  // namespace
