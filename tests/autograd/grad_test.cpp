// Gradients against central differences in f64, and against PyTorch's choices at kinks.
#include <cmath>
#include <random>

#include "expect_error.hpp"
#include "snell/autograd.hpp"
#include "snell/snell.hpp"

namespace snell {
namespace {

using enum DType;

/// Two operands [2, 4, 6], drawn from (-0.9, 0.9), and some indices.
struct Given {
  Tensor a, b;

  Tensor positive() const { return a + 1; }
  /// Under 4, with repeats.
  Tensor ids(const Shape& shape) const {
    return reshape(floor_divide(arange(a.graph(), numel(shape)) * 7, 3) % 4, shape);
  }
  Tensor part(const Shape& shape) const {
    return reshape(narrow(flatten(b), 0, 0, numel(shape)), shape);
  }
};

struct Spelled {
  std::string text;
  std::function<Tensor(const Given&)> build;
};

// clang-format off
#define OP(...) Spelled{#__VA_ARGS__, [](const Given& x) { [[maybe_unused]] const auto& [a, b] = x; return __VA_ARGS__; }}
std::vector<Spelled> elementwise_ops() {
  return {OP(a + b), OP(a - b), OP(a * b), OP(a / (b + 2)), OP(-a), OP(abs(a)), OP(sign(a) * b), OP(copysign(a, b)),
      OP(square(a)), OP(floor_divide(a * 9, b + 2) * a), OP(remainder(a * 9, b + 2)), OP(fmod(a * 9, b + 2)),
      OP(pow(x.positive(), b)), OP(pow(a, 3)), OP(pow(a + 2, -2)), OP(pow(a + 2, 2.5)), OP(pow(2, a)), OP(maximum(a, b)),
      OP(minimum(a, b)), OP(fmax(a, b)), OP(fmin(a, b)), OP(clamp(a, -0.3, 0.4)), OP(clamp(a, b, b + 0.5)),
      OP(floor(a * 3) * ceil(a * 3) * trunc(b * 3) * round(b * 3) * a), OP(frac(a * 3)), OP(lerp(a, b, a * b)),
      OP(nan_to_num(a)), OP(exp(a)), OP(exp2(a)), OP(expm1(a * 2)), OP(log(x.positive())), OP(log2(x.positive())),
      OP(log10(x.positive())), OP(log1p(a)), OP(logaddexp(a, b)), OP(xlogy(b, x.positive())), OP(sin(a)), OP(cos(a)),
      OP(tan(a)), OP(asin(a)), OP(acos(a)), OP(atan(a * 3)), OP(atan2(a, b)), OP(sinh(a * 2)), OP(cosh(a)), OP(tanh(a)),
      OP(asinh(a)), OP(acosh(a + 2)), OP(atanh(a)), OP(sqrt(x.positive())), OP(rsqrt(x.positive())),
      OP(reciprocal(a + 2)), OP(hypot(a, b)), OP(erf(a * 2)), OP(erfc(a * 2)), OP(erfinv(a)), OP(lgamma(a * 0.3 - 1.5) + lgamma(b + 2)),
      OP(digamma(a * 0.3 - 1.5) + digamma(b + 2)), OP(sigmoid(a)), OP(silu(a)), OP(gelu(a)), OP(gelu(a, "tanh")), OP(relu(a)),
      OP(leaky_relu(a)), OP(elu(a, 2)), OP(softplus(a, 2, 1)), OP(logsigmoid(a)), OP(mish(a)), OP(hardsigmoid(a * 5)),
      OP(hardswish(a * 5)), OP(glu(a)), OP(where(a < b, a * a, b)), OP(masked_fill(a, b < 0, 2)), OP(tril(a)), OP(triu(a, 1)),
      OP(dropout(a, 0.3, x.ids({}), x.ids({})))};
}

std::vector<Spelled> view_ops() {
  return {OP(reshape(a, {3, 16})), OP(flatten(a)), OP(unflatten(a, 2, {2, 3})), OP(permute(a, {2, 0, 1})),
      OP(movedim(transpose(a, 0, 1), 0, 2)), OP(squeeze(unsqueeze(a, 1))), OP(expand(unsqueeze(a, 1), {3, 2, 5, 4, 6})),
      OP(narrow(a, 2, 1, 3)), OP(slice(a, 2, 1, {}, 2)), OP(select(a, 1, 2)), OP(flip(a, {0, 2})), OP(roll(a, 2, 2)),
      OP(diagonal(a, 1, 1, 2)), OP(diag_embed(a, -1)), OP(as_strided(a, {5, 4}, {3, 2}, 1)), OP(unfold(a, 2, 3, 2)),
      OP(unfold(flatten(a), 0, 5, 1)), OP(repeat_interleave(a, 3, 1)), OP(tile(a, {2, 1, 1, 3})), OP(pad(a, {1, 2, -1, 1}, 3)),
      OP(pad(a, {2, 1}, PadMode::Reflect)), OP(pad(flatten(a), {2, 9}, PadMode::Reflect)), OP(pad(a, {2, 1}, PadMode::Replicate)),
      OP(pad(a, {2, 7, 1, 0}, PadMode::Circular)), OP(cat({a, b, a, a, b}, 1)), OP(stack({a, b}, 2)),
      OP(split(a, 4, 2)[1] * chunk(b, 3, 2)[0]), OP(unbind(a, 1)[3]), OP(slice_scatter(a, x.part({2, 4, 2}), 2, 1, {}, 3))};
}

std::vector<Spelled> folding_ops() {
  return {OP(sum(a)), OP(sum(a, {0, 2}, true)), OP(prod(a, 1)), OP(mean(a, 1)), OP(var(a, 2)), OP(stddev(a)),
      OP(vector_norm(a, 2, 1)), OP(vector_norm(a, 3)), OP(vector_norm(a, 1)), OP(vector_norm(a, INFINITY, 2)), OP(amax(a, {1, 2})),
      OP(amin(a, 0)), OP(max(a, 1).values), OP(min(a, -1, true).values), OP(cumsum(a, 1)), OP(cumprod(a, 2)), OP(cummax(a, 2).values),
      OP(cummin(a, 1).values), OP(logcumsumexp(a, 2)), OP(logsumexp(a, 1)), OP(softmax(a, 1)), OP(log_softmax(a, -1)),
      OP(sort(a, 1, true).values), OP(topk(a, 2).values), OP(kthvalue(a, 3).values), OP(median(a, 1).values)};
}

std::vector<Spelled> indexing_ops() {
  return {OP(gather(a, 1, x.ids({2, 5, 3}))), OP(gather(a, 2, x.ids({2, 4, 1}))), OP(index_select(a, 1, x.ids({7}))),
      OP(embedding(x.ids({3, 3}), select(a, 0, 0))), OP(scatter(a, 1, x.ids({2, 4, 3}), b)), OP(scatter_add(a, 2, x.ids({2, 3, 5}), b)),
      OP(scatter_reduce(a, 2, x.ids({2, 4, 6}), b, "mean")), OP(scatter_reduce(a, 2, x.ids({2, 4, 6}), b, "prod")),
      OP(scatter_reduce(a, 2, x.ids({2, 4, 6}), b, "amax", false)), OP(index_copy(a, 2, x.ids({6}), b)), OP(index_add(a, 2, x.ids({6}), b)),
      OP(index_fill(a, 1, x.ids({2}), sum(b))), OP(masked_scatter(a, x.ids({6}) < 2, b)), OP(index(a, {{}, x.ids({2, 2}), x.ids({2})})),
      OP(index_put(a, {{}, x.ids({4})}, b)), OP(index_put(a, {{}, x.ids({4})}, b, true))};
}

std::vector<Spelled> layer_ops() {
  return {OP(matmul(a, transpose(b, 1, 2))), OP(matmul(a, x.part({6}))), OP(einsum("bij,bkj,bil->kl", {a, b, a})),
      OP(linear(a, x.part({3, 6}), x.part({3}))), OP(rms_norm(a, {6}, x.part({6}))), OP(layer_norm(a, {4, 6}, x.part({4, 6}), x.part({4, 6}))),
      OP(batch_norm(a, {}, {}, x.part({4}), x.part({4}))), OP(batch_norm(a, x.part({4}), x.part({4}) + 2)), OP(group_norm(a, 2, x.part({4}))),
      OP(instance_norm(a)), OP(normalize(a)), OP(cross_entropy(a, x.ids({2, 6}), "mean", 2)),
      OP(scaled_dot_product_attention(a, b, a * b, {.is_causal = true})),
      OP(matmul(softmax(a, -1) * b, transpose(a, 1, 2))), OP(matmul(softmax(a, 1), transpose(b, 1, 2))),
      OP(matmul(softmax(narrow(a, 0, 0, 1), 2), transpose(b, 1, 2))), OP(matmul(transpose(b, 1, 2), softmax(a, 2))),
      OP(scaled_dot_product_attention(a, narrow(b, 0, 0, 1), narrow(b, 0, 1, 1), {.mask = x.ids({4, 1}) + x.ids({4}) < 3})),
      OP(conv1d(a, x.part({2, 4, 3}), x.part({2}), {.stride = {2}, .padding = {1}})),
      OP(conv2d(a, x.part({4, 1, 2, 3}), {}, {.stride = {1, 2}, .padding = {1}, .dilation = {2, 1}, .groups = 2})),
      OP(conv2d(reshape(a, {8, 2, 3}), x.part({1, 8, 2, 2}), {}, {.padding = {1}})), OP(conv3d(unsqueeze(a, 0), x.part({2, 1, 2, 2, 3}), {}, {.stride = {2}})),
      OP(conv2d(a, x.part({2, 2, 3, 2}), {}, {.stride = {2}, .padding = {1}, .transposed = true})),
      OP(max_pool(a, {2, 3}, {.stride = {2}, .padding = {1}})), OP(avg_pool(a, {3, 4}, {.stride = {2}, .padding = {1}, .ceil_mode = true})),
      OP(adaptive_max_pool(a, {3, 4})), OP(adaptive_avg_pool(a, {3, 4})), OP(interpolate(a, {7, 9})),
      OP(interpolate(a, {5, 4}, {.mode = "linear"})), OP(interpolate(a, {3}, {.mode = "cubic", .antialias = true}))};
}
#undef OP
// clang-format on

Buffer drawn(const std::vector<int64_t>& shape, std::mt19937& random) {
  std::vector<double> values(Buffer(U8, shape).numel());
  for (double& value : values) value = static_cast<double>(random()) / random.max() * 1.8 - 0.9;
  return {values, shape};
}

/// sum(y * weights), for fixed weights that all differ.
Tensor weighed(const Tensor& y) {
  return sum(y * reshape(sin(arange(y.graph(), numel(y.shape()), F64) + 1), y.shape()));
}

/// The derivative along a random direction, which any wrong element of the gradient would change.
void expect_derivative(const std::function<Tensor(const Given&)>& build, int order) {
  constexpr double step = 1e-6;
  std::mt19937 random(order);
  Graph graph;
  const auto operand = [&] { return graph.constant(drawn({2, 4, 6}, random)); };
  const Given at{operand(), operand()}, along{operand(), operand()};
  const std::function<Tensor(const Given&, int)> derivative = [&](const Given& x, int times) {
    if (times == 0) return weighed(build(x));
    const std::vector<Tensor> slopes = grad(derivative(x, times - 1), std::vector{x.a, x.b});
    return sum(slopes[0] * along.a + slopes[1] * along.b);
  };
  const auto moved = [&](double by) {
    return derivative({at.a + along.a * by, at.b + along.b * by}, order - 1);
  };
  graph.output("exact", derivative(at, order));
  graph.output("estimate", (moved(step) - moved(-step)) / (2 * step));
  const Buffers results = interpret(graph, {});
  const double estimate = results.at("estimate").to_doubles()[0];
  EXPECT_NEAR(results.at("exact").to_doubles()[0], estimate, 1e-6 * (1 + std::abs(estimate)));
  EXPECT_TRUE(order > 1 || estimate != 0);
}

using Differences = ::testing::TestWithParam<std::vector<Spelled> (*)()>;
INSTANTIATE_TEST_SUITE_P(EveryOp, Differences,
                         ::testing::Values(elementwise_ops, view_ops, folding_ops, indexing_ops,
                                           layer_ops));

TEST_P(Differences, AgreeWithTheFirstAndSecondDerivatives) {
  for (const Spelled& op : GetParam()()) {
    SCOPED_TRACE(op.text);
    expect_derivative(op.build, 1);
    // Squaring gives a linear op a second derivative too.
    expect_derivative([&](const Given& x) { return square(op.build(x)); }, 2);
  }
}

std::vector<double> slopes(const std::function<Tensor(const Tensor&)>& function,
                           const std::vector<float>& at) {
  Graph graph;
  const Tensor x = graph.constant(Buffer(at, {std::ssize(at)}));
  graph.output("slopes", grad(sum(function(x)), x));
  return interpret(graph, {}).at("slopes").to_doubles();
}

#define SLOPES(expression, ...) slopes([](const Tensor& x) { return expression; }, {__VA_ARGS__})
using testing::DoubleNear, testing::ElementsAre;

TEST(Grad, ChoosesAsPyTorchDoesAtKinksAndTies) {
  EXPECT_THAT(SLOPES(relu(x), -1, 0, 1), ElementsAre(0, 0, 1));
  EXPECT_THAT(SLOPES(abs(x), -1, 0, 1), ElementsAre(-1, 0, 1));
  EXPECT_THAT(SLOPES(maximum(x, 0), -1, 0, 1), ElementsAre(0, 0.5, 1));
  EXPECT_THAT(SLOPES(clamp(x, 0, 1), -1, 0, 1, 2), ElementsAre(0, 1, 1, 0));
  EXPECT_THAT(SLOPES(leaky_relu(x, 0.25), 0), ElementsAre(0.25));
  EXPECT_THAT(SLOPES(hardsigmoid(x), -3, 3), ElementsAre(0, 0));
  EXPECT_THAT(SLOPES(amax(x), 2, 1, 2), ElementsAre(0.5, 0, 0.5));
  EXPECT_THAT(SLOPES(max(x, 0).values, 2, 1, 2), ElementsAre(1, 0, 0));
  EXPECT_THAT(SLOPES(max_pool(x, {2}), 2, 2), ElementsAre(1, 0));
  EXPECT_THAT(SLOPES(cummax(x, 0).values, 2, 2, 1), ElementsAre(1, 2, 0));
  EXPECT_THAT(SLOPES(vector_norm(x), 0, 0), ElementsAre(0, 0));
  EXPECT_THAT(SLOPES(prod(x), 2, 0, 3), ElementsAre(0, 6, 0));
  EXPECT_THAT(SLOPES(prod(x), 0, 0, 3), ElementsAre(0, 0, 0));
  EXPECT_THAT(SLOPES(pow(x, 2.5), 0), ElementsAre(0));
}

TEST(Grad, IsFiniteWhereAnUnusedBranchOverflows) {
  EXPECT_THAT(SLOPES(sigmoid(x), -200, 200), ElementsAre(0, 0));
  EXPECT_THAT(SLOPES(silu(x), -200, 200), ElementsAre(0, 1));
  EXPECT_THAT(SLOPES(gelu(x), -200, 200), ElementsAre(0, 1));
  EXPECT_THAT(SLOPES(softplus(x), -200, 200), ElementsAre(0, 1));
  EXPECT_THAT(SLOPES(mish(x), -200, 200), ElementsAre(0, 1));
  EXPECT_THAT(SLOPES(elu(x), -200, 200), ElementsAre(0, 1));
  EXPECT_THAT(SLOPES(log1p(x), 0), ElementsAre(1));
  EXPECT_THAT(SLOPES(digamma(x), 1), ElementsAre(DoubleNear(1.644934, 1e-5)));
}

TEST(Grad, IsSmoothWhereOnlyThePrimitivesHaveAKink) {
  EXPECT_THAT(SLOPES(grad(sum(softplus(x)), x), 0), ElementsAre(0.25));
  EXPECT_THAT(SLOPES(grad(sum(logsigmoid(x)), x), 0), ElementsAre(-0.25));
  EXPECT_THAT(SLOPES(xlogy(x, 3), 0), ElementsAre(DoubleNear(std::log(3), 1e-6)));
}

TEST(Grad, OfAProductHasTheRightHigherDerivativesAtZeros) {
  EXPECT_THAT(SLOPES(grad(sum(grad(prod(x), x)), x), 0, 0, 0, 5), ElementsAre(10, 10, 10, 0));
  EXPECT_THAT(SLOPES(grad(prod(x), x), 0, 0, 3), ElementsAre(3, 3, 0));
  EXPECT_THAT(SLOPES(grad(prod(x), x), 2, 0, 5, 0), ElementsAre(0, 10, 0, 10));
  EXPECT_THAT(SLOPES(grad(prod(x), x), 2, 0, 0, 0), ElementsAre(0, 0, 0, 0));
  EXPECT_THAT(SLOPES(grad(sum(cumprod(x, 0)), x), 0, 0, 3), ElementsAre(4, 4, 0));
}
TEST(Grad, OfAScatteredProductHasTheRightSecondDerivativesAtZeros) {
  const auto product = [](const Tensor& x) {
    return sum(scatter_reduce(ones(x.graph(), {1}, x.dtype()), 0, zeros(x.graph(), x.shape(), I64),
                              x, "prod"));
  };
  EXPECT_THAT(slopes([&](const Tensor& x) { return grad(product(x), x); }, {0, 0, 3}),
              ElementsAre(3, 3, 0));
  EXPECT_THAT(slopes([&](const Tensor& x) { return grad(product(x), x); }, {2, 0, 5}),
              ElementsAre(5, 7, 2));
  EXPECT_THAT(slopes([&](const Tensor& x) { return grad(product(x), x); }, {0, 0, 0, 5}),
              ElementsAre(0, 0, 0, 0));
  EXPECT_THAT(slopes(product, {0, 0, 1e20, 1e20, 2}), ElementsAre(0, 0, 0, 0, 0));
  const auto second = [&](const Tensor& x) { return grad(sum(grad(product(x), x)), x); };
  EXPECT_THAT(slopes(second, {2, 0, 5}), ElementsAre(2, 2, 2));
  EXPECT_FALSE(std::isfinite(slopes(second, {0, 0, 0, 5})[0]));
}
#undef SLOPES

TEST(Grad, WithRespectToAPlainNumberIsRefused) {
  Graph graph;
  const Tensor x = graph.input("x", {3}), probe = zeros_like(x);
  // The zeros of `where` are the same tensor, and would add to its gradient.
  EXPECT_THAT([&] { grad(sum(where(x > 0, x + probe, 0)), probe); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("make it an input")));
}

TEST(Grad, StopsAtDetachAndAtIntegers) {
  EXPECT_THAT(slopes([](const Tensor& x) { return x * detach(x); }, {3}), ElementsAre(3));
  EXPECT_THAT(slopes([](const Tensor& x) { return to(to(x, I32), F32); }, {3}), ElementsAre(0));
}

TEST(Grad, TakesSymbolicSizes) {
  Graph graph;
  const Dim n = graph.symbol("n", 3, 100);
  const Tensor x = graph.input("x", {n, 2}, F64);
  const Tensor y = unfold(reshape(pad(x, {0, 0, 1, 0}), {-1}), 0, 4, 2);
  graph.output("slopes", grad(sum(y) + sum(roll(x, 1, 0)), x));
  const Buffers inputs = {{"x", Buffer(F64, {3, 2})}};
  EXPECT_THAT(compile(graph, {.device = "cpu"}).run(inputs).at("slopes").to_doubles(),
              ElementsAre(3, 3, 3, 3, 2, 2));
}

TEST(Grad, NamesAMistake) {
  Graph graph;
  const Tensor x = graph.input("x", {3});
  expect_error([&] { grad(x, x); }, {"f32[3]", "weights"});
  expect_error([&] { grad(sum(x), to(x, I32)); }, {"i32[3]"});
  expect_error([&] { grad(sum(x), Graph().input("y", {})); }, {"another graph"});
}

size_t scratch_of_attention(int64_t length) {
  Graph graph;
  Tensors xs;
  for (const char* name : {"q", "k", "v"}) xs[name] = graph.input(name, {2, length, 32});
  const Tensor y = scaled_dot_product_attention(xs["q"], xs["k"], xs["v"], {.is_causal = true});
  for (const auto& [name, slopes] : grad(y, xs, graph.input("g", y.shape())))
    graph.output("d" + name, slopes);
  return compile(graph, {.device = "cpu"}).report().scratch_bytes;
}

TEST(Grad, OfAttentionNeverStoresItsScores) {
  EXPECT_LT(scratch_of_attention(4096), 4096 * 4096 / 2);
}

}  // namespace
}  // namespace snell
