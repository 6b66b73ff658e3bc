// Data that is hard on sums: long, far from zero, constant, huge and tiny. Every form and schedule
// has to stay near the interpreter, which works in f64.
#include <cfloat>

#include "host_cuda.hpp"
#include "random_schedules.hpp"
#include "runtime_support.hpp"

namespace snell {
namespace {

/// A graph that grows together with its inputs.
struct Hard {
  /// Element i is `centre` + `spread` times a number between -1 and 1.
  Tensor input(const Shape& shape, double centre, double spread, int64_t symbol_value = 0) {
    const std::string name = fmt::format("x{}", inputs.size());
    const std::vector<int64_t> sizes = evaluate(shape, std::vector{symbol_value});
    std::vector<double> values = runtime_support::waves(sizes, inputs.size()).to_doubles();
    for (double& value : values) value = centre + spread * value;
    inputs[name] = Buffer::from_doubles(DType::F32, sizes, values);
    return graph.input(name, shape);
  }

  Graph graph;
  Buffers inputs;
};

const std::map<std::string, Tensor (*)(Hard&)> hard_programs = {
    {"mean_of_constant_columns",
     [](Hard& h) {
       return mean(h.input({50021, 2}, 100.1, 0), 0);
     }},
    {"variance_far_from_zero",
     [](Hard& h) {
       return var(h.input({2, 20011}, 1e5, 1), 1);
     }},
    {"moments_by_hand",
     [](Hard& h) {
       const Tensor x = h.input({h.graph.symbol("n", 1, 1 << 30, 64), 2}, 100, 1, 20011);
       return mean(pow(x - mean(x, 0, true), 2), 0);
     }},
    {"masked_moments",
     [](Hard& h) {
       const Tensor seen = to(h.input({3, 1000}, 0, 1) > 0, DType::F32);
       const Tensor x = h.input({3, 1000}, 1000, 1) * seen;
       return sum(square(x - sum(x, 1, true) / sum(seen, 1, true)) * seen, 1);
     }},
    {"softmax_within_bounds",
     [](Hard& h) {
       const Dim n = h.graph.symbol("n", 1, 1 << 20, 64);
       const Tensor place = arange(h.graph, n), own = unsqueeze(arange(h.graph, 3), 1) * 3001;
       const Tensor rising = h.input({3, n}, 0, 1, 9001) + place * 1e-3;
       const Tensor scores = where((place <= own + 2000) & (place > own - 1000), rising, -INFINITY);
       return matmul(softmax(scores, 1), h.input({n, 2}, 1, 0.5, 9001));
     }},
    {"running_sum",
     [](Hard& h) {
       return cumsum(h.input({h.graph.symbol("n", 1, 1 << 20, 8)}, 0.1, 0, 50021), 0);
     }},
    {"running_product",
     [](Hard& h) {
       return cumprod(h.input({2, 50021}, 0.99999, 0), 1);
     }},
    {"mean_of_a_product_that_cancels",
     [](Hard& h) {
       const Tensor differences = eye(h.graph, 64, 32) - roll(eye(h.graph, 64, 32), {1}, {0});
       const Tensor x = h.input({300, 64}, 1e5, 100);
       return mean(matmul(x, differences), 0);
     }},
    {"norm_beside_an_outlier",
     [](Hard& h) {
       const Tensor x = where(arange(h.graph, 4096) == 0, 1e4, h.input({2, 4096}, 0, 1));
       return slice(layer_norm(x, {4096}), 1, 1, 9);
     }},
    {"norm_of_constant_rows",
     [](Hard& h) {
       return layer_norm(h.input({3, 768}, 10000.1, 0), {768}) + 1;
     }},
    {"tiny_deviation",
     [](Hard& h) {
       return stddev(h.input({3, 300}, 0, 1e-25), 1);
     }},
    {"huge_variance",
     [](Hard& h) {
       return var(h.input({3, 1031}, 0, 1e18), 1);
     }},
    {"divided_before_summing",
     [](Hard& h) {
       return sum(h.input({3, 300}, 1e37, 1e36) / 300, 1);
     }},
    {"guarded_norm",
     [](Hard& h) {
       const Tensor x = h.input({3, 300}, 0, 1e25), largest = amax(abs(x), 1, true);
       return sqrt(sum(square(x / largest), 1, true)) * largest;
     }},
    {"scaled_operands",
     [](Hard& h) {
       const Tensor a = h.input({7, 300}, 1e25, 1e24), b = h.input({300, 16}, 1e25, 1e24);
       const Tensor scale = h.input({}, 1e-25, 0);
       return matmul(a * scale, b * scale);
     }},
    {"chain_of_products",
     [](Hard& h) {
       const Tensor a = h.input({64, 64}, 1e-25, 1e-26), b = h.input({64, 64}, 1e25, 1e24);
       return matmul(matmul(a, b), h.input({64, 1}, 1e25, 1e24));
     }},
};

class Numerics : public testing::TestWithParam<std::tuple<std::string, std::string>> {};

INSTANTIATE_TEST_SUITE_P(OnHardData, Numerics,
                         testing::Combine(testing::ValuesIn([] {
                                            std::vector<std::string> names;
                                            for (const auto& [name, build] : hard_programs)
                                              names.push_back(name);
                                            return names;
                                          }()),
                                          testing::Values("cpu", "host_cuda", "gpu")),
                         [](const auto& info) {
                           return std::get<0>(info.param) + "_" + std::get<1>(info.param);
                         });

TEST_P(Numerics, EveryScheduleIsAccurate) {
  const auto& [name, kind] = GetParam();
  if (devices_of_kind(kind).empty()) GTEST_SKIP() << why_missing(kind);
  Hard hard;
  hard.graph.output("y", hard_programs.at(name)(hard));
  const Buffer expected = interpret(hard.graph, hard.inputs).at("y");
  for (const Device& device : devices_of_kind(kind)) {
    const Program first = compile(hard.graph, {.device = device});
    EXPECT_LT(error_of(first.run(hard.inputs).at("y"), expected), 2e-5) << first.report().str();
    for (const uint64_t seed : test_seeds(1)) {
      RandomSchedules schedules(hard.graph, device.backend()->target(), seed);
      EXPECT_LT(error_of(schedules.runner(device, false)(hard.inputs).at("y"), expected), 2e-5)
          << schedules.str();
    }
  }
}

class Rounding : public testing::TestWithParam<Device> {
 protected:
  std::vector<double> run(const Tensor& y, bool tf32 = false) {
    hard_.graph.output("y", y);
    program_ = compile(hard_.graph, {.device = GetParam(), .libraries = false, .tf32 = tf32});
    return program_.run(hard_.inputs).at("y").to_doubles();
  }

  Hard hard_;
  Program program_;
};
INSTANTIATE_TEST_SUITE_P(On, Rounding, testing::ValuesIn(test_devices()),
                         runtime_support::device_label);

TEST_P(Rounding, ACastDownThatIsCastUpAgainRounds) {
  const Tensor x = hard_.input({1, 2}, 1 + 0x1p-12, 0), half = to(x, DType::F16);
  EXPECT_THAT(run(cat({to(flip(half, 1), DType::F32), x - half, where(x > 0, half, x)}, 1)),
              testing::ElementsAre(1, 1, 0x1p-12, 0x1p-12, 1, 1));
}

TEST_P(Rounding, ASumThatIsComparedWithItsOwnLeastIsMadeOnce) {
  const Tensor y = linear(hard_.input({3, 37}, 0, 1), hard_.input({5, 37}, 0, 1)) * 0.1;
  EXPECT_THAT(run(to(any(y == amin(y, 1, true), 1) & any(y == flip(flip(y, 0), 0), 1), DType::F32)),
              testing::Each(1));
}

TEST_P(Rounding, AnInfiniteWeightOfATransposedConvolutionMeetsNoPadding) {
  const Tensor taps = arange(hard_.graph, 3, DType::F32);
  const Tensor weight = where(taps == 0, INFINITY, hard_.input({1, 1, 3}, 1, 0));
  const ConvolutionOptions options{.dilation = {2}, .transposed = true};
  EXPECT_THAT(run(convolution(hard_.input({1, 1, 2}, 1, 0), weight, {}, options)),
              testing::ElementsAre(INFINITY, INFINITY, 1, 1, 1, 1));
}

TEST_P(Rounding, ARunningSumStandsStillAtZeros) {
  const Tensor place = arange(hard_.graph, 40), zero = hard_.input({40}, 0, 0);
  const std::vector<double> sums =
      run(cumsum(where(place == 0, 2.25, where(place == 1, 16777215, zero)), 0));
  EXPECT_THAT(std::vector(sums.begin() + 1, sums.end()), testing::Each(16777218));
}

/// Cut short to TF32 this is 1, and rounded it is 1 + 2⁻¹⁰.
constexpr double nearly_next = 1 + 0x1p-10 - 0x1p-20;

TEST_P(Rounding, AGatheredOperandOfTF32IsRounded) {
  const Tensor x = permute(hard_.input({4, 26, 26, 64}, nearly_next, 0), {0, 3, 1, 2});
  const Tensor weight = permute(hard_.input({64, 3, 3, 64}, 1, 0), {0, 3, 1, 2});
  EXPECT_THAT(run(conv2d(x, weight) / (9 * 64), true),
              testing::Each(testing::DoubleNear(nearly_next, 1e-4)));
  if (GetParam().backend()->target().instruction_for(DType::F16)) {
    EXPECT_THAT(program_.report().str(), testing::HasSubstr("matrix"));
  }
}

TEST(Permissions, AConvolutionsOwnOverrulesTheOptions) {
  for (const bool own : {false, true}) {
    Graph graph;
    graph.output("y", conv2d(graph.input("x", {2, 16, 9, 9}), graph.input("w", {16, 16, 3, 3}), {},
                             {.tf32 = own}));
    Target target = host_cuda().backend()->target();
    target.allows_tf32 = !own;
    RandomSchedules schedules(graph, target, 0, "matrix");
    ASSERT_TRUE(schedules.uses("matrix"));
    EXPECT_EQ(schedules.uses("split-f32"), !own);
  }
}

/// Rows with an infinity and with the greatest f32, one of subnormal numbers, and ordinary ones.
TEST_P(Rounding, SplitOperandsKeepTheRangeAndAccuracyOfF32) {
  const Target& target = GetParam().backend()->target();
  if (!target.instruction_for(DType::BF16)) GTEST_SKIP() << "it has no bf16 instructions";
  constexpr int64_t rows = 4, depth = 256, columns = 8;
  const Tensor x = hard_.input({rows, depth}, 0, 0);
  hard_.graph.output("y", linear(x, hard_.input({columns, depth}, 0, 0)));
  RandomSchedules schedules(hard_.graph, target, 0, "split-f32");
  ASSERT_TRUE(schedules.uses("split-f32"));
  const auto run = schedules.runner(GetParam(), false);
  // Each operand holds one number, in its first `length` places along the summed axis.
  const auto product = [&](float left, float right, int64_t length) {
    const auto filled = [&](int64_t count, double value) {
      std::vector<double> values(count * depth);
      for (int64_t i = 0; i < count; i++) std::fill_n(values.begin() + i * depth, length, value);
      return Buffer::from_doubles(DType::F32, {count, depth}, values);
    };
    return run({{"x0", filled(rows, left)}, {"x1", filled(columns, right)}})
        .at("y")
        .to_doubles()[0];
  };
  for (const auto& [left, right, length] : {std::tuple{1.2345678F, 0.7654321F, depth},
                                            {FLT_MAX, 0.7654321F, 1},
                                            {0.7654321F, -FLT_MAX, 1},
                                            {1.8e19F, 1.8e19F, 1}}) {
    const double sum = static_cast<double>(length) * left * right;
    EXPECT_NEAR(product(left, right, length) / sum, 1, 3e-6) << left << " * " << right;
  }
  EXPECT_NEAR(product(1.2345678e-39F, 0.7654321F, depth) / (depth * 1.2345678e-39 * 0.7654321), 1,
              3e-5);
  EXPECT_EQ(product(INFINITY, 0.7654321F, 1), INFINITY);
  EXPECT_EQ(product(-0x1p-149F, INFINITY, 1), -INFINITY);
}

TEST_P(Rounding, AnOverflowOfSplitOperandsIsSeenThoughASelectAndAReductionHideIt) {
  const Target& target = GetParam().backend()->target();
  if (!target.instruction_for(DType::BF16)) GTEST_SKIP() << "it has no bf16 instructions";
  constexpr int64_t size = 64;
  const Tensor x = hard_.input({size, size}, 0, 0);
  std::vector<double> values(size * size);
  values[5] = FLT_MAX;
  hard_.inputs["x0"] = Buffer::from_doubles(DType::F32, {size, size}, values);
  const Tensor y = linear(x, hard_.input({size, size}, 0.7654321, 0));
  hard_.graph.output("y", amax(where(y > 1, y, 0), 1));
  RandomSchedules schedules(hard_.graph, target, 0, "split-f32");
  ASSERT_TRUE(schedules.uses("split-f32"));
  const double first = schedules.runner(GetParam(), false)(hard_.inputs).at("y").to_doubles()[0];
  EXPECT_NEAR(first / (FLT_MAX * 0.7654321), 1, 3e-6);
}

TEST_P(Rounding, AProductOfSplitOperandsInsideAnotherSeesAnInfinityThatASelectHides) {
  const Target& target = GetParam().backend()->target();
  if (!target.instruction_for(DType::BF16)) GTEST_SKIP() << "it has no bf16 instructions";
  constexpr int64_t size = 16, keys = 600;
  const Tensor x = hard_.input({size, size}, 0, 0);
  std::vector<double> values(size * size);
  values[5] = INFINITY;
  hard_.inputs["x0"] = Buffer::from_doubles(DType::F32, {size, size}, values);
  const Tensor scores = linear(x, hard_.input({keys, size}, 0.7654321, 0));
  hard_.graph.output("y", matmul(where(scores > 1, 2, scores), hard_.input({keys, size}, 1, 0)));
  RandomSchedules schedules(hard_.graph, target, 0, "split-f32");
  ASSERT_TRUE(schedules.uses("split-f32"));
  EXPECT_EQ(schedules.runner(GetParam(), false)(hard_.inputs).at("y").to_doubles()[0], 2 * keys);
}

TEST_P(Rounding, ASumOfTwoProductsOfF32IsNotRoundedBesideOneOfHalves) {
  const auto products = [&] {
    const Tensor left = hard_.input({256, 1, 128}, 1e5, 1);
    return left * hard_.input({1, 256, 128}, 1, 0);
  };
  const Tensor first = products(), second = products();
  const Tensor x = to(hard_.input({256, 128}, 0, 0), DType::F16);
  const Tensor w = to(hard_.input({128, 256}, 0, 0), DType::F16);
  hard_.graph.output("y", sum(first + second, 2) + to(matmul(x, w), DType::F32));
  const Buffers results = compile(hard_.graph, {.device = GetParam()}).run(hard_.inputs);
  EXPECT_THAT(results.at("y").to_doubles(), testing::Each(testing::DoubleNear(2.56e7, 1e3)));
}

TEST_P(Rounding, SplitOperandsAreExactBesideAFactorOfOne) {
  const Target& target = GetParam().backend()->target();
  if (!target.instruction_for(DType::BF16)) GTEST_SKIP() << "it has no bf16 instructions";
  constexpr int64_t size = 160;
  const Tensor x = hard_.input({size, size}, 0, 0), ones = hard_.input({size, size}, 0, 0);
  std::vector<double> values(size * size), identity(size * size);
  for (int i = 0; i < size * size; i++) {
    values[i] = static_cast<float>(std::ldexp(std::sin(i), i % 267 - 140));
    identity[i] = i % (size + 1) == 0;
  }
  hard_.inputs["x0"] = Buffer::from_doubles(DType::F32, {size, size}, values);
  hard_.inputs["x1"] = Buffer::from_doubles(DType::F32, {size, size}, identity);
  hard_.graph.output("left", matmul(x, ones));
  hard_.graph.output("right", matmul(ones, x));
  RandomSchedules schedules(hard_.graph, target, 0, "split-f32");
  ASSERT_TRUE(schedules.uses("split-f32"));
  for (const auto& [name, y] : schedules.runner(GetParam(), false)(hard_.inputs))
    EXPECT_EQ(y.to_doubles(), values) << name;
}

TEST_P(Rounding, AnInfinityInATransposedConvolutionMeetsNoZeros) {
  const Tensor x = hard_.input({1, 8, 4, 5}, 2, 1), weight = hard_.input({8, 8, 3, 3}, 2, 1);
  hard_.graph.output(
      "y", convolution(x, weight, {},
                       {.stride = {2}, .padding = {1}, .transposed = true, .tf32 = true}));
  RandomSchedules schedules(hard_.graph, GetParam().backend()->target(), 0, "finite");
  ASSERT_TRUE(schedules.uses("finite"));
  const Runner runner = schedules.runner(GetParam(), false);
  for (const char* spoiled : {"x0", "x1"}) {
    Buffers inputs = hard_.inputs;
    std::vector<double> values = inputs.at(spoiled).to_doubles();
    values[11] = INFINITY;
    inputs[spoiled] = Buffer::from_doubles(DType::F32, inputs.at(spoiled).shape(), values);
    const std::vector<double> expected = interpret(hard_.graph, inputs).at("y").to_doubles();
    ASSERT_THAT(expected, testing::Each(testing::Not(testing::IsNan())));
    EXPECT_THAT(runner(inputs).at("y").to_doubles(),
                testing::Pointwise(testing::DoubleNear(1e-3), expected));
  }
}

TEST(Rounding80, OperandsOfTF32AreRoundedWithoutACopyEngine) {
  if (devices_of_kind("gpu").empty() || !devices_of_kind("gpu")[0].name().starts_with("cuda"))
    GTEST_SKIP() << "it needs a GPU of CUDA's";
  static const Device& device = *new Device(open_cuda_as_ampere(0));
  Hard hard;
  const Tensor x = hard.input({512, 512}, nearly_next, 0);
  hard.graph.output("y", linear(x, hard.input({512, 512}, nearly_next, 0)) / 512);
  const Program program = compile(hard.graph, {.device = device, .libraries = false, .tf32 = true});
  ASSERT_THAT(program.report().str(), testing::HasSubstr("matrix"));
  EXPECT_THAT(program.run(hard.inputs).at("y").to_doubles(),
              testing::Each(testing::DoubleNear(nearly_next * nearly_next, 1e-4)));
}

}  // namespace
}  // namespace snell
