// Each op means what it does in PyTorch, which gave the expected values.
#include <gtest/gtest.h>

#include <cmath>

#include "expectations.hpp"

using namespace snell;
using enum DType;

namespace {

constexpr double inf = INFINITY;

struct Ops : ::testing::Test {
  Graph graph;
  Tensor x = tensor(graph, F32, {2, 3}, {1.5, -2, 0.25, 4, 0.5, -3});
  Tensor v = tensor(graph, F32, {3}, {2, -0.5, 3});
  Tensor odd = tensor(graph, F32, {5}, {NAN, inf, -inf, 0, -1});
  Tensor ties = tensor(graph, F32, {2, 4}, {3, 1, 3, 1, 0, NAN, 5, NAN});
  Tensor n = tensor(graph, I32, {4}, {7, -7, 0, 5});
  Tensor d = tensor(graph, I32, {4}, {2, 2, -3, -3});
  Tensor u = tensor(graph, U8, {4}, {200, 3, 0, 255});
  Tensor b = tensor(graph, Bool, {3}, {1, 0, 1});
  Tensor cube = tensor(graph, I64, {2, 3, 2}, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11});
  Tensor ids = tensor(graph, I64, {3}, {2, 0, 2});
  Tensor places = tensor(graph, I64, {2, 2}, {2, 0, 1, 1});
};

TEST_F(Ops, Creation) {
  EXPECT_VALUE(full(graph, {2}, 1.5), "f32[2] 1.5 1.5");
  EXPECT_VALUE(full(graph, {}, 3), "i64[] 3");
  EXPECT_VALUE(full(graph, {1}, true), "bool[1] 1");
  EXPECT_VALUE(zeros(graph, {0, 2}), "f32[0, 2]");
  EXPECT_VALUE(ones(graph, {2}, I8), "i8[2] 1 1");
  EXPECT_VALUE(full_like(n, 2.9), "i32[4] 2 2 2 2");
  EXPECT_VALUE(zeros_like(b), "bool[3] 0 0 0");
  EXPECT_VALUE(ones_like(v), "f32[3] 1 1 1");
  EXPECT_VALUE(arange(graph, 3), "i64[3] 0 1 2");
  EXPECT_VALUE(arange(graph, 7, 0, -3, F32), "f32[3] 7 4 1");
  EXPECT_VALUE(arange(graph, 2, 2), "i64[0]");
  EXPECT_VALUE(linspace(graph, 1, -1, 5), "f32[5] 1 0.5 0 -0.5 -1");
  EXPECT_VALUE(linspace(graph, 3, 9, 1), "f32[1] 3");
  EXPECT_VALUE(eye(graph, 2, 3, I8), "i8[2, 3] 1 0 0 0 1 0");
}

TEST_F(Ops, Casts) {
  EXPECT_VALUE(to(x, I32), "i32[2, 3] 1 -2 0 4 0 -3");
  EXPECT_VALUE(to(odd, Bool), "bool[5] 1 1 1 0 1");
  EXPECT_VALUE(to(n, U8), "u8[4] 7 249 0 5");
  EXPECT_VALUE(to(u, I8), "i8[4] -56 3 0 -1");
  EXPECT_VALUE(to(v * 30000, F16), "f16[3] 60000 -15000 inf");
  EXPECT_VALUE(to(to(v + 256.5, BF16), F32), "f32[3] 258 256 260");
  EXPECT_VALUE(bitcast(v, I32), "i32[3] 1073741824 -1090519040 1077936128");
  EXPECT_VALUE(detach(v), "f32[3] 2 -0.5 3");
}

TEST_F(Ops, TypePromotion) {
  EXPECT_VALUE(u + 100, "u8[4] 44 103 100 99");
  EXPECT_VALUE(u + to(n, I8), "i16[4] 207 -4 0 260");
  EXPECT_VALUE(n + 0.5, "f32[4] 7.5 -6.5 0.5 5.5");
  EXPECT_VALUE(n / d, "f32[4] 3.5 -3.5 -0 -1.66667");
  EXPECT_VALUE(b + b, "bool[3] 1 0 1");
  EXPECT_VALUE(b * 2, "i64[3] 2 0 2");
  EXPECT_VALUE(to(v, F16) * 0.5, "f16[3] 1 -0.25 1.5");
  EXPECT_VALUE(to(v, F16) + to(v, BF16), "f32[3] 4 -1 6");
  EXPECT_VALUE(to(v, F16) + ids, "f16[3] 4 -0.5 5");
  EXPECT_VALUE(n + sum(ids), "i32[4] 11 -3 4 9");
  EXPECT_VALUE(v + to(sum(v), F64), "f32[3] 6.5 4 7.5");
  EXPECT_VALUE(where(b, 1, 0.5), "f32[3] 1 0.5 1");
  EXPECT_VALUE(cat({ids, v}), "f32[6] 2 0 2 2 -0.5 3");
}

TEST_F(Ops, Arithmetic) {
  EXPECT_VALUE(x + v, "f32[2, 3] 3.5 -2.5 3.25 6 0 0");
  EXPECT_VALUE(1 - x, "f32[2, 3] -0.5 3 0.75 -3 0.5 4");
  EXPECT_VALUE(x * unsqueeze(select(x, 1, 0), 1), "f32[2, 3] 2.25 -3 0.375 16 2 -12");
  EXPECT_VALUE(1 / odd, "f32[5] nan 0 -0 inf -1");
  EXPECT_VALUE(-u, "u8[4] 56 253 0 1");
  EXPECT_VALUE(abs(odd), "f32[5] nan inf inf 0 1");
  EXPECT_VALUE(abs(n), "i32[4] 7 7 0 5");
  EXPECT_VALUE(floor_divide(n, d), "i32[4] 3 -4 0 -2");
  EXPECT_VALUE(floor_divide(x, v), "f32[2, 3] 0 4 0 2 -1 -1");
  EXPECT_VALUE(floor_divide(v, 0), "f32[3] inf -inf inf");
  EXPECT_VALUE(n % d, "i32[4] 1 1 0 -1");
  EXPECT_VALUE(remainder(x, v), "f32[2, 3] 1.5 -0 0.25 0 0 -0");
  EXPECT_VALUE(fmod(n, d), "i32[4] 1 -1 0 2");
  EXPECT_VALUE(fmod(x, v), "f32[2, 3] 1.5 -0 0.25 0 0 -0");
  EXPECT_VALUE(pow(n, 3), "i32[4] 343 -343 0 125");
  EXPECT_VALUE(pow(d, abs(n)), "i32[4] 128 128 1 -243");
  EXPECT_VALUE(pow(d, d), "i32[4] 4 4 0 0");
  EXPECT_VALUE(pow(v, -2), "f32[3] 0.25 4 0.111111");
  EXPECT_VALUE(pow(v, 0.5), "f32[3] 1.41421 nan 1.73205");
  EXPECT_VALUE(pow(x, v), "f32[2, 3] 2.25 nan 0.015625 16 1.41421 -27");
  EXPECT_VALUE(pow(2, v), "f32[3] 4 0.707107 8");
  EXPECT_VALUE(to(pow(5.0, to(abs(n), F64)), I32), "i32[4] 78125 78125 1 3125");
  EXPECT_VALUE(pow(odd, 0), "f32[5] 1 1 1 1 1");
  EXPECT_VALUE(pow(odd, 1.5), "f32[5] nan inf inf 0 nan");
  EXPECT_VALUE(pow(-1, odd), "f32[5] nan 1 1 1 -1");
  EXPECT_VALUE(maximum(odd, 0), "f32[5] nan inf 0 0 0");
  EXPECT_VALUE(minimum(odd, 0), "f32[5] nan 0 -inf 0 -1");
  EXPECT_VALUE(minimum(n, d), "i32[4] 2 -7 -3 -3");
  EXPECT_VALUE(clamp(x, -1, 1), "f32[2, 3] 1 -1 0.25 1 0.5 -1");
  EXPECT_VALUE(clamp(n, {}, 0.5), "f32[4] 0.5 -7 0 0.5");
  EXPECT_VALUE(clamp(v, 2, 1), "f32[3] 1 1 1");
  EXPECT_VALUE(floor(x), "f32[2, 3] 1 -2 0 4 0 -3");
  EXPECT_VALUE(ceil(x), "f32[2, 3] 2 -2 1 4 1 -3");
  EXPECT_VALUE(round(x + 1), "f32[2, 3] 2 -1 1 5 2 -2");
  EXPECT_VALUE(sign(odd), "f32[5] 0 1 -1 0 -1");
  EXPECT_VALUE(copysign(v, -0.0), "f32[3] -2 -0.5 -3");
  EXPECT_VALUE(square(n), "i32[4] 49 49 0 25");
  EXPECT_VALUE(fmax(odd, -0.5), "f32[5] -0.5 inf -0.5 0 -0.5");
  EXPECT_VALUE(fmin(odd, -0.5), "f32[5] -0.5 -0.5 -inf -0.5 -1");
  EXPECT_VALUE(trunc(x * 1.5), "f32[2, 3] 2 -3 0 6 0 -4");
  EXPECT_VALUE(frac(x * 1.5), "f32[2, 3] 0.25 0 0.375 0 0.75 -0.5");
  EXPECT_VALUE(lerp(x, v, 0.75), "f32[2, 3] 1.875 -0.875 2.3125 2.5 -0.25 1.5");
  EXPECT_VALUE(nan_to_num(odd, 7, 9), "f32[5] 7 9 -3.40282e+38 0 -1");
}

TEST_F(Ops, RealFunctions) {
  EXPECT_VALUE(exp(odd), "f32[5] nan inf 0 1 0.367879");
  EXPECT_VALUE(exp2(n), "f32[4] 128 0.0078125 1 32");
  EXPECT_VALUE(log(odd), "f32[5] nan inf nan -inf nan");
  EXPECT_VALUE(log(v), "f32[3] 0.693147 nan 1.09861");
  EXPECT_VALUE(log2(v), "f32[3] 1 nan 1.58496");
  EXPECT_VALUE(sin(v), "f32[3] 0.909297 -0.479426 0.14112");
  EXPECT_VALUE(cos(v), "f32[3] -0.416147 0.877583 -0.989992");
  EXPECT_VALUE(tanh(odd), "f32[5] nan 1 -1 0 -0.761594");
  EXPECT_VALUE(sqrt(odd), "f32[5] nan inf nan 0 nan");
  EXPECT_VALUE(rsqrt(odd), "f32[5] nan 0 nan inf nan");
  EXPECT_VALUE(reciprocal(n), "f32[4] 0.142857 -0.142857 inf 0.2");
  EXPECT_VALUE(sigmoid(odd), "f32[5] nan 1 0 0.5 0.268941");
  EXPECT_VALUE(silu(odd), "f32[5] nan inf nan 0 -0.268941");
  EXPECT_VALUE(silu(to(v, F16)), "f16[3] 1.76172 -0.188721 2.85742");
  EXPECT_VALUE(gelu(x), "f32[2, 3] 1.39979 -0.0455003 0.149677 3.99987 0.345731 -0.00404969");
  EXPECT_VALUE(gelu(v * 40), "f32[3] 80 0 120");
  EXPECT_VALUE(gelu(x, "tanh"),
               "f32[2, 3] 1.39957 -0.0454023 0.149675 3.99993 0.345714 -0.00363739");
  EXPECT_VALUE(relu(odd), "f32[5] nan inf 0 0 0");
  EXPECT_VALUE(relu(n), "i32[4] 7 0 0 5");
  EXPECT_VALUE(logaddexp(odd, odd), "f32[5] nan inf -inf 0.693147 -0.306853");
  EXPECT_VALUE(xlogy(0, odd), "f32[5] nan 0 0 0 0");
  EXPECT_VALUE(leaky_relu(v, 0.5), "f32[3] 2 -0.25 3");
  EXPECT_VALUE(elu(odd, 2), "f32[5] nan inf -2 0 -1.26424");
  EXPECT_VALUE(softplus(x, 2, 5), "f32[2, 3] 1.52429 0.00907496 0.487038 4 0.656631 0.00123784");
  EXPECT_VALUE(logsigmoid(odd), "f32[5] nan 0 -inf -0.693147 -1.31326");
  EXPECT_VALUE(mish(v), "f32[3] 1.94396 -0.220744 2.98654");
  EXPECT_VALUE(hardsigmoid(odd), "f32[5] nan 1 0 0.5 0.333333");
  EXPECT_VALUE(hardswish(x), "f32[2, 3] 1.125 -0.333333 0.135417 4 0.291667 -0");
  EXPECT_VALUE(glu(x, 0), "f32[1, 3] 1.47302 -1.24492 0.0118565");
}

TEST_F(Ops, ComparisonsAndBits) {
  EXPECT_VALUE(odd == 0, "bool[5] 0 0 0 1 0");
  EXPECT_VALUE(odd != 0, "bool[5] 1 1 1 0 1");
  EXPECT_VALUE(odd < 0, "bool[5] 0 0 1 0 1");
  EXPECT_VALUE(odd <= 0, "bool[5] 0 0 1 1 1");
  EXPECT_VALUE(odd > 0, "bool[5] 0 1 0 0 0");
  EXPECT_VALUE(odd >= 0, "bool[5] 0 1 0 1 0");
  EXPECT_VALUE(n >= 5, "bool[4] 1 0 0 1");
  EXPECT_VALUE(n < 0.5, "bool[4] 0 1 1 0");
  EXPECT_VALUE(u > n, "bool[4] 1 1 0 1");
  EXPECT_VALUE(isnan(odd), "bool[5] 1 0 0 0 0");
  EXPECT_VALUE(logical_and(n, u - 3), "bool[4] 1 0 0 1");
  EXPECT_VALUE(logical_or(b, ids), "bool[3] 1 0 1");
  EXPECT_VALUE(logical_not(odd), "bool[5] 0 0 0 1 0");
  EXPECT_VALUE(n & 6, "i32[4] 6 0 0 4");
  EXPECT_VALUE(n | d, "i32[4] 7 -5 -3 -3");
  EXPECT_VALUE(b ^ true, "bool[3] 0 1 0");
  EXPECT_VALUE(~n, "i32[4] -8 6 -1 -6");
  EXPECT_VALUE(~b, "bool[3] 0 1 0");
  EXPECT_VALUE(u << 1, "u8[4] 144 6 0 254");
  EXPECT_VALUE(n >> 1, "i32[4] 3 -4 0 2");
  EXPECT_VALUE(where(b, x, -inf), "f32[2, 3] 1.5 -inf 0.25 4 -inf -3");
  EXPECT_VALUE(masked_fill(x, b, 9), "f32[2, 3] 9 -2 9 9 0.5 9");
  EXPECT_VALUE(tril(x), "f32[2, 3] 1.5 0 0 4 0.5 0");
  EXPECT_VALUE(tril(x, -1), "f32[2, 3] 0 0 0 4 0 0");
  EXPECT_VALUE(triu(x, 1), "f32[2, 3] 0 -2 0.25 0 0 -3");
  EXPECT_VALUE(triu(cube), "i64[2, 3, 2] 0 1 0 3 0 0 6 7 0 9 0 0");
  EXPECT_VALUE(isinf(odd), "bool[5] 0 1 1 0 0");
  EXPECT_VALUE(isfinite(odd), "bool[5] 0 0 0 1 1");
  EXPECT_VALUE(signbit(v * 0), "bool[3] 0 1 0");
  EXPECT_VALUE(logical_xor(b, v), "bool[3] 0 1 0");
}

TEST_F(Ops, Views) {
  EXPECT_VALUE(reshape(x, {3, -1}), "f32[3, 2] 1.5 -2 0.25 4 0.5 -3");
  EXPECT_VALUE(reshape(transpose(x, 0, 1), {2, 3}), "f32[2, 3] 1.5 4 -2 0.5 0.25 -3");
  EXPECT_VALUE(flatten(cube, 1), "i64[2, 6] 0 1 2 3 4 5 6 7 8 9 10 11");
  EXPECT_VALUE(flatten(sum(v)), "f32[1] 4.5");
  EXPECT_VALUE(unflatten(n, 0, {-1, 2}), "i32[2, 2] 7 -7 0 5");
  EXPECT_VALUE(permute(cube, {2, 0, -2}), "i64[2, 2, 3] 0 2 4 6 8 10 1 3 5 7 9 11");
  EXPECT_VALUE(unsqueeze(v, -1), "f32[3, 1] 2 -0.5 3");
  EXPECT_VALUE(squeeze(reshape(v, {1, 3, 1})), "f32[3] 2 -0.5 3");
  EXPECT_VALUE(squeeze(reshape(v, {1, 3, 1}), {0, 1}), "f32[3, 1] 2 -0.5 3");
  EXPECT_VALUE(expand(v, {2, -1}), "f32[2, 3] 2 -0.5 3 2 -0.5 3");
  EXPECT_VALUE(narrow(x, 1, -2, 2), "f32[2, 2] -2 0.25 0.5 -3");
  EXPECT_VALUE(slice(cube, 1, 0, {}, 2), "i64[2, 2, 2] 0 1 4 5 6 7 10 11");
  EXPECT_VALUE(slice(n, 0, -9, -1), "i32[3] 7 -7 0");
  EXPECT_VALUE(slice(n, 0, 3, 1), "i32[0]");
  EXPECT_VALUE(select(cube, -1, -1), "i64[2, 3] 1 3 5 7 9 11");
  EXPECT_VALUE(flip(cube, {0, 2}), "i64[2, 3, 2] 7 6 9 8 11 10 1 0 3 2 5 4");
  EXPECT_VALUE(unfold(flatten(x), 0, 3, 2), "f32[2, 3] 1.5 -2 0.25 0.25 4 0.5");
  EXPECT_VALUE(repeat_interleave(x, 2, 0), "f32[4, 3] 1.5 -2 0.25 1.5 -2 0.25 4 0.5 -3 4 0.5 -3");
  EXPECT_VALUE(pad(x, {1, -1, 0, 1}, 9), "f32[3, 3] 9 1.5 -2 9 4 0.5 9 9 9");
  EXPECT_VALUE(pad(v, {0, 1}, sum(v)), "f32[4] 2 -0.5 3 4.5");
  EXPECT_VALUE(cat({x, slice(x, 1, 3), -x}, 1),
               "f32[2, 6] 1.5 -2 0.25 -1.5 2 -0.25 4 0.5 -3 -4 -0.5 3");
  EXPECT_VALUE(stack({v, -v}, -1), "f32[3, 2] 2 -2 -0.5 0.5 3 -3");
  EXPECT_VALUE(split(n, 3).at(1), "i32[1] 5");
  EXPECT_VALUE(split_with_sizes(x, {1, 2}, 1).at(1), "f32[2, 2] -2 0.25 0.5 -3");
  EXPECT_VALUE(chunk(odd, 3).at(2), "f32[1] -1");
  EXPECT_VALUE(movedim(cube, 0, -1), "i64[3, 2, 2] 0 6 1 7 2 8 3 9 4 10 5 11");
  EXPECT_VALUE(roll(x, -4, 1), "f32[2, 3] -2 0.25 1.5 0.5 -3 4");
  EXPECT_VALUE(diagonal(cube, -1, 2, 0), "i64[3, 1] 1 3 5");
  EXPECT_VALUE(diag_embed(narrow(v, 0, 0, 2), -1), "f32[3, 3] 0 0 0 2 0 0 0 -0.5 0");
  EXPECT_VALUE(as_strided(cube, {2, 2}, {5, 1}, 3), "i64[2, 2] 3 4 8 9");
  EXPECT_VALUE(tile(v, {2, 2}), "f32[2, 6] 2 -0.5 3 2 -0.5 3 2 -0.5 3 2 -0.5 3");
  EXPECT_VALUE(pad(v, {2, 1}, PadMode::Reflect), "f32[6] 3 -0.5 2 -0.5 3 -0.5");
  EXPECT_VALUE(pad(x, {-1, 2}, PadMode::Replicate), "f32[2, 4] -2 0.25 0.25 0.25 0.5 -3 -3 -3");
  EXPECT_VALUE(pad(v, {1, 2}, PadMode::Circular), "f32[6] 3 2 -0.5 3 2 -0.5");
  EXPECT_VALUE(unbind(x, 1).at(2), "f32[2] 0.25 -3");
  EXPECT_VALUE(slice_scatter(odd, narrow(v, 0, 0, 2), 0, -4, {}, 2), "f32[5] nan 2 -inf -0.5 -1");
}

TEST_F(Ops, Reductions) {
  EXPECT_VALUE(sum(x), "f32[] 1.25");
  EXPECT_VALUE(sum(cube, {0, -1}, true), "i64[1, 3, 1] 14 22 30");
  EXPECT_VALUE(sum(u), "i64[] 458");
  EXPECT_VALUE(sum(b), "i64[] 2");
  EXPECT_VALUE(sum(slice(x, 1, 3), 1), "f32[2] 0 0");
  EXPECT_VALUE(sum(ones(graph, {4096}, F16)), "f16[] 4096");
  EXPECT_VALUE(mean(x, 0), "f32[3] 2.75 -0.75 -1.375");
  EXPECT_VALUE(mean(slice(v, 0, 3)), "f32[] nan");
  EXPECT_VALUE(var(x, 1), "f32[2] 3.14583 12.25");
  EXPECT_VALUE(var(x, {}, 0, true), "f32[1, 1] 5.21701");
  EXPECT_VALUE(var(x, 0, 2), "f32[3] inf inf inf");
  EXPECT_VALUE(amax(ties, 1), "f32[2] 3 nan");
  EXPECT_VALUE(amin(ties, 0), "f32[4] 0 nan 3 nan");
  EXPECT_VALUE(amin(u), "u8[] 0");
  EXPECT_VALUE(argmax(ties, 1), "i64[2] 0 1");
  EXPECT_VALUE(argmin(ties, 1, true), "i64[2, 1] 1 1");
  EXPECT_VALUE(argmax(x), "i64[] 3");
  EXPECT_VALUE(argmin(u), "i64[] 2");
  EXPECT_VALUE(any(x > 3, 1), "bool[2] 0 1");
  EXPECT_VALUE(all(x, 0), "bool[3] 1 1 1");
  EXPECT_VALUE(all(n), "bool[] 0");
  EXPECT_VALUE(cumsum(x, 1), "f32[2, 3] 1.5 -0.5 -0.25 4 4.5 1.5");
  EXPECT_VALUE(cumsum(u, 0), "i64[4] 200 203 203 458");
  EXPECT_VALUE(cumsum(u, 0, U8), "u8[4] 200 203 203 202");
  EXPECT_VALUE(cumprod(x, 0), "f32[2, 3] 1.5 -2 0.25 6 -1 -0.75");
  EXPECT_VALUE(logsumexp(x * 100, 1), "f32[2] 150 400");
  EXPECT_VALUE(logsumexp(x, {0, 1}, true), "f32[1, 1] 4.13032");
  EXPECT_VALUE(logsumexp(unsqueeze(odd, 1), 1), "f32[5] nan inf -inf 0 -1");
  EXPECT_VALUE(softmax(x, 0), "f32[2, 3] 0.0758582 0.0758582 0.962673 0.924142 0.924142 0.0373269");
  EXPECT_VALUE(softmax(where(b, v, -inf), 0), "f32[3] 0.268941 0 0.731059");
  EXPECT_VALUE(softmax(v - inf, 0), "f32[3] nan nan nan");
  EXPECT_VALUE(log_softmax(x, -1),
               "f32[2, 3] -0.27513 -3.77513 -1.52513 -0.0306351 -3.53064 -7.03064");
  EXPECT_VALUE(prod(x), "f32[] 4.5");
  EXPECT_VALUE(prod(n + 1, 0, true), "i64[1] -288");
  EXPECT_VALUE(prod(slice(x, 1, 3), 1), "f32[2] 1 1");
  EXPECT_VALUE(stddev(x, 1, 0.5), "f32[2] 1.5864 3.1305");
  EXPECT_VALUE(vector_norm(x, 2, 1), "f32[2] 2.51247 5.02494");
  EXPECT_VALUE(vector_norm(x, -1.5), "f32[] 0.190323");
  EXPECT_VALUE(vector_norm(x, inf, 0), "f32[3] 4 2 3");
  EXPECT_VALUE(max(ties, 1).indices, "i64[2] 0 1");
  EXPECT_VALUE(min(x, 0, true).values, "f32[1, 3] 1.5 -2 -3");
  EXPECT_VALUE(cummax(ties, 1).indices, "i64[2, 4] 0 0 2 2 0 1 1 3");
  EXPECT_VALUE(cummin(ties, 1).values, "f32[2, 4] 3 1 1 1 0 nan nan nan");
  EXPECT_VALUE(logcumsumexp(flip(odd, 0), 0), "f32[5] -1 0.313262 0.313262 inf nan");
  EXPECT_VALUE(sort(odd).values, "f32[5] -inf -1 0 inf nan");
  EXPECT_VALUE(argsort(ties, 1, true), "i64[2, 4] 0 2 1 3 1 3 2 0");
  EXPECT_VALUE(topk(x, 2).indices, "i64[2, 2] 0 2 0 1");
  EXPECT_VALUE(topk(x, 1, 0, false).values, "f32[1, 3] 1.5 -2 -3");
  EXPECT_VALUE(kthvalue(x, 2).values, "f32[2] 0.25 0.5");
  EXPECT_VALUE(median(ties).values, "f32[2] 1 nan");
  EXPECT_VALUE(median(n).indices, "i64[] 2");
  EXPECT_VALUE(searchsorted(arange(graph, 4), x + 0.5, true), "i64[2, 3] 3 0 1 4 2 0");
}

TEST_F(Ops, Indexing) {
  EXPECT_VALUE(gather(x, 1, places), "f32[2, 2] 0.25 1.5 0.5 0.5");
  EXPECT_VALUE(gather(x, 0, narrow(places, 0, 1, 1)), "f32[1, 2] 4 0.5");
  EXPECT_VALUE(index_select(x, 1, ids), "f32[2, 3] 0.25 1.5 0.25 -3 4 -3");
  EXPECT_VALUE(embedding(places, transpose(x, 0, 1)), "f32[2, 2, 2] 0.25 -3 1.5 4 -2 0.5 -2 0.5");
  EXPECT_VALUE(scatter(x, 1, places, 9), "f32[2, 3] 9 -2 9 4 9 -3");
  EXPECT_VALUE(scatter(x, 1, places, -x), "f32[2, 3] 2 -2 -1.5 4 -0.5 -3");
  EXPECT_VALUE(scatter_add(x, 1, places, x), "f32[2, 3] -0.5 -2 1.75 4 5 -3");
  EXPECT_VALUE(index_copy(x, 1, select(places, 0, 0), narrow(x, 1, 0, 2)),
               "f32[2, 3] -2 -2 1.5 0.5 0.5 4");
  EXPECT_VALUE(index(cube, {places - 2}),
               "i64[2, 2, 3, 2] 0 1 2 3 4 5 0 1 2 3 4 5 6 7 8 9 10 11 6 7 8 9 10 11");
  EXPECT_VALUE(index(cube, {{}, ids, ids - 1}), "i64[2, 3] 5 1 5 11 7 11");
  EXPECT_VALUE(index(cube, {ids - 1, {}, 1 - ids}), "i64[3, 3] 7 9 11 7 9 11 7 9 11");
  EXPECT_VALUE(index_put(x, {{}, ids}, v, true), "f32[2, 3] 1 -2 5.25 3.5 0.5 2");
  EXPECT_VALUE(index_put(cube, {ids - 1, {}, 1 - ids}, ids),
               "i64[2, 3, 2] 0 1 2 3 4 5 6 2 8 0 10 2");
  EXPECT_VALUE(index_add(v, 0, ids, v), "f32[3] 1.5 -0.5 8");
  EXPECT_VALUE(index_fill(x, 1, ids, 9), "f32[2, 3] 9 -2 9 9 0.5 9");
  EXPECT_VALUE(scatter_reduce(x, 1, places, x, "prod"), "f32[2, 3] -3 -2 0.375 4 1 -3");
  EXPECT_VALUE(scatter_reduce(x, 1, places, x, "amin", false), "f32[2, 3] -2 -2 1.5 4 0.5 -3");
  EXPECT_VALUE(scatter_reduce(x, 1, places, x, "mean"), "f32[2, 3] -0.25 -2 0.875 4 1.66667 -3");
  EXPECT_VALUE(masked_scatter(x, b, odd), "f32[2, 3] nan -2 inf -inf 0.5 0");
  EXPECT_VALUE(one_hot(ids, 3), "i64[3, 3] 0 0 1 1 0 0 0 0 1");
}

TEST_F(Ops, Layers) {
  EXPECT_VALUE(matmul(v, v), "f32[] 13.25");
  EXPECT_VALUE(matmul(x, v), "f32[2] 4.75 -1.25");
  EXPECT_VALUE(matmul(v, transpose(x, 0, 1)), "f32[2] 4.75 -1.25");
  EXPECT_VALUE(matmul(x, to(cube, F32)), "f32[2, 2, 2] -3 -3.25 -11 -9.5 -4.5 -4.75 -2 -0.5");
  EXPECT_VALUE(matmul(cube, places), "i64[2, 3, 2] 1 1 7 3 13 5 19 7 25 9 31 11");
  EXPECT_VALUE(linear(x, x, select(x, 1, 0)), "f32[2, 2] 7.8125 8.25 5.75 29.25");
  EXPECT_VALUE(rms_norm(x, {3}, v, 0.5),
               "f32[2, 3] 1.85903 0.619677 0.464758 2.6791 -0.0837218 -3.01399");
  EXPECT_VALUE(rms_norm(x, {2, 3}),
               "f32[2, 3] 0.654005 -0.872007 0.109001 1.74401 0.218002 -1.30801");
  EXPECT_VALUE(layer_norm(x, {3}, v, -v, 0.5),
               "f32[2, 3] -0.0350666 1.09465 -2.37949 0.377782 0.5 -6.56667");
  EXPECT_VALUE(layer_norm(x, {2, 3}),
               "f32[2, 3] 0.565508 -0.966837 0.0182422 1.66004 0.127695 -1.40465");
  const Tensor target = tensor(graph, I64, {2}, {2, 1});
  EXPECT_VALUE(cross_entropy(x, target), "f32[] 2.52788");
  EXPECT_VALUE(cross_entropy(x, target, "sum"), "f32[] 5.05577");
  EXPECT_VALUE(cross_entropy(x, target, "none", 2), "f32[2] 0 3.53064");
  EXPECT_VALUE(cross_entropy(x, target, "mean", 1), "f32[] 1.52513");
  EXPECT_VALUE(cross_entropy(v, select(target, 0, 0)), "f32[] 0.335098");
  EXPECT_VALUE(einsum("ij, kj -> ki", {x, x + 1}), "f32[2, 2] 6.0625 5.75 4 26.75");
  EXPECT_VALUE(einsum("i...i", {cube}), "i64[3] 7 11 15");
  EXPECT_VALUE(einsum("ij,j,ik->", {x, v, x}), "f32[] -3.0625");
  EXPECT_VALUE(batch_norm(x, v, abs(v), -v, v),
               "f32[2, 3] 2.7071 -1.56065 7.76313 -0.82842 0.2071 13.3923");
  EXPECT_VALUE(batch_norm(x, {}, {}, v, {}, 0.5),
               "f32[2, 3] -1.74078 0.435194 2.75085 1.74078 -0.435194 -2.75085");
  EXPECT_VALUE(group_norm(x, 1, v, -v),
               "f32[2, 3] 0.186649 1.16175 -2.30948 0.449488 0.5 -6.67423");
  EXPECT_VALUE(instance_norm(unsqueeze(x, 0)),
               "f32[1, 2, 3] 1.09332 -1.3235 0.230174 1.22474 0 -1.22474");
  EXPECT_VALUE(normalize(x, 1), "f32[2, 3] 0.4 -0.533333 0.0666667 0.533333 0.0666667 -0.4");
}

TEST_F(Ops, Resampling) {
  const Tensor image = wave(graph, {1, 2, 3, 4}, 1);
  EXPECT_VALUE(max_pool(image, {2, 2}), "f32[1, 2, 1, 2] 0.91 -0.26 0.83 0.8");
  EXPECT_VALUE(max_pool_with_indices(image, {3, 3}, {.stride = {2}, .padding = {1}}).indices,
               "i64[1, 2, 2, 2] 1 1 8 5 5 5 5 10");
  EXPECT_VALUE(max_pool_with_indices(ties, {4}).indices, "i64[2, 1] 0 3");
  EXPECT_VALUE(avg_pool(x, {2}, {.ceil_mode = true}), "f32[2, 2] -0.25 0.25 2.25 -3");
  EXPECT_VALUE(avg_pool(x, {3}, {.padding = {1}, .count_include_pad = false}),
               "f32[2, 1] -0.25 2.25");
  EXPECT_VALUE(adaptive_avg_pool(image, {1, 3}),
               "f32[1, 2, 1, 3] 0.448333 0.138333 -0.241667 0.166667 0.456667 0.115");
  EXPECT_VALUE(adaptive_max_pool(image, {2, 1}), "f32[1, 2, 2, 1] 0.91 0.83 0.83 0.93");
  EXPECT_VALUE(interpolate(v, {5}), "f32[5] 2 2 -0.5 -0.5 3");
  EXPECT_VALUE(interpolate(v, {5}, {.mode = "nearest-exact"}), "f32[5] 2 2 -0.5 3 3");
  EXPECT_VALUE(interpolate(x, {3, 2}, {.mode = "linear"}),
               "f32[3, 2] 0.625 -0.3125 1.875 -1.21875 3.125 -2.125");
  EXPECT_VALUE(interpolate(x, {2, 4}, {.mode = "cubic", .align_corners = true}),
               "f32[2, 4] 1.5 -1.14815 -1.68056 0.25 4 1.99074 -0.99074 -3");
  EXPECT_VALUE(conv1d(x, reshape(x, {1, 2, 3}), {}, {.padding = {1}}), "f32[1, 3] -3 31.5625 -3");
}

TEST_F(Ops, Attention) {
  const Tensor q = wave(graph, {4, 2, 2}, 1), k = wave(graph, {2, 3, 2}, 2),
               w = wave(graph, {2, 3, 1}, 3);
  const auto attend = [&](const AttentionOptions& options) {
    return scaled_dot_product_attention(q, k, w, options);
  };
  EXPECT_VALUE(attend({}),
               "f32[4, 2, 1] 0.201876 -0.149529 0.339608 -0.0532265 -0.0301714 -0.0579292 "
               "-0.0474874 0.0124706");
  EXPECT_VALUE(attend({.is_causal = true, .scale = 2}),
               "f32[4, 2, 1] 0.14 -0.734026 0.14 -0.663204 -0.54 -0.194482 -0.54 -0.302092");
  EXPECT_VALUE(
      attend({.mask = x}),
      "f32[4, 2, 1] 0.21386 0.0558454 0.422646 0.0869131 -0.327113 -0.51917 -0.355006 -0.522571");
  EXPECT_VALUE(attend({.mask = x > 2}), "f32[4, 2, 1] 0 0.14 0 0.14 0 -0.54 0 -0.54");
}

TEST_F(Ops, RandomNumbersHaveTheirDistributionAndFollowTheirKeys) {
  const Tensor one = full(graph, {}, 1), two = full(graph, {}, 2);
  const Tensor flat = rand({4000}, one, one), bell = randn({4000}, one, one);
  EXPECT_VALUE(all((flat > 0) & (flat < 1)), "bool[] 1");
  EXPECT_VALUE(round(stack({mean(flat) * 10, var(flat) * 120})), "f32[2] 5 10");
  EXPECT_VALUE(round(stack({mean(bell), var(bell)}) * 5), "f32[2] 0 5");
  EXPECT_VALUE(all(flatten(rand({40, 100}, one, one)) == flat), "bool[] 1");
  EXPECT_VALUE(any(rand({4000}, one, two) == flat), "bool[] 0");
  EXPECT_VALUE(any(rand({4000}, two, one) == rand({4000}, one, two)), "bool[] 0");
  const Tensor dice = randint(-2, 4, {600}, one, one), order = randperm(200, one, one);
  EXPECT_VALUE(stack({amin(dice), amax(dice)}), "i64[2] -2 3");
  EXPECT_VALUE(all(sort(order).values == arange(graph, 200)), "bool[] 1");
  EXPECT_VALUE(sum(order == arange(graph, 200)) < 9, "bool[] 1");
  EXPECT_VALUE(round(mean(bernoulli(full_like(flat, 0.3), one, two)) * 10), "f32[] 3");
  EXPECT_VALUE(round(mean(dropout(ones_like(flat), 0.25, one, two)) * 10), "f32[] 10");
}

}  // namespace
