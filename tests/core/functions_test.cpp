// The functions of real numbers agree with the C library's long doubles, interpreted and compiled.
#include <gtest/gtest.h>

#include <cmath>
#include <numbers>

#include "devices.hpp"
#include "dice.hpp"
#include "host_cuda.hpp"
#include "snell/snell.hpp"

using namespace snell;
using enum DType;

namespace {

using Real = long double;

struct Function {
  std::string name;
  std::function<Tensor(const Tensor&)> op;
  std::function<Real(Real)> exact;
  Real floor = 0;  ///< The error is relative to at least this.
};

Real inverse_erf(Real y) {
  if (!(std::abs(y) < 1) || y == 0) return std::abs(y) == 1 || y == 0 ? y / (1 - y * y) : NAN;
  Real x = 0;
  for (int step = 0; step < 60; step++) {
    const Real excess =
        std::abs(y) < 0.5 ? std::erf(x) - std::abs(y) : 1 - std::abs(y) - std::erfc(x);
    x -= excess * std::exp(x * x) / (2 * std::numbers::inv_sqrtpi_v<Real>);
  }
  return std::copysign(x, y);
}

/// Moved far out by ψ(x) = ψ(x + 1) - 1 / x, where three terms of the series are enough.
Real slope_of_lgamma(Real x) {
  if (x < 0 && x == std::floor(x)) return NAN;
  Real total = 0;
  for (; x < 0 && x < -1e4; x = 1 - x)
    total -= std::numbers::pi_v<Real> / std::tan(std::numbers::pi_v<Real> * std::fmod(x, 1));
  for (; x < 1e4; x++) total -= 1 / x;
  return total + std::log(x) - 1 / (2 * x) - 1 / (12 * x * x);
}

#define SAME_NAME(f)                                                           \
  Function {                                                                   \
#f, [](const Tensor& x) { return f(x); }, [](Real x) { return std::f(x); } \
  }
#define WITH(f, ...)                                                                               \
  Function {                                                                                       \
#f "(" #__VA_ARGS__ ")",                                                                       \
        [](const Tensor& x) { return f(__VA_ARGS__); }, [](Real x) { return std::f(__VA_ARGS__); } \
  }

std::vector<Function> functions() {
  const auto exact_gelu = [](Real x) {
    return x * std::erfc(-x / std::numbers::sqrt2_v<Real>) / 2;
  };
  return {
      SAME_NAME(expm1),
      SAME_NAME(log1p),
      SAME_NAME(log10),
      SAME_NAME(tan),
      SAME_NAME(asin),
      SAME_NAME(acos),
      SAME_NAME(atan),
      SAME_NAME(sinh),
      SAME_NAME(cosh),
      SAME_NAME(asinh),
      SAME_NAME(acosh),
      SAME_NAME(atanh),
      SAME_NAME(erf),
      SAME_NAME(erfc),
      SAME_NAME(trunc),
      WITH(atan2, x, -2),
      WITH(atan2, -0.0, x),
      WITH(atan2, x, -x),
      WITH(hypot, x, 3),
      WITH(copysign, 2, x),
      {"erfinv", erfinv, inverse_erf},
      {"lgamma", [](const Tensor& x) { return lgamma(x); }, [](Real x) { return std::lgamma(x); }},
      {"digamma", digamma, slope_of_lgamma, 1},
      {"gelu", [](const Tensor& x) { return gelu(x); }, exact_gelu, 0.1}};
}

Buffer arguments(DType type) {
  std::vector<double> values = {NAN};
  Dice dice(1);
  for (const double x : {0.0, 0.5, 1.0, 2.0, 3.0, 9.0, 89.0, 1e30, 1 - 0x1p-24, double{INFINITY}})
    values.insert(values.end(), {x, -x});
  for (int i = 0; i < 100; i++) {
    const double scaled = std::exp2(dice.real(-40, 40));
    values.insert(values.end(), {dice.real(-1, 1), dice.real(-10, 10), i % 2 ? scaled : -scaled});
  }
  return Buffer::from_doubles(type, {std::ssize(values)}, values);
}

/// Allows a few roundings of the result, and the effect of a few roundings of the argument.
void expect_close(const Function& f, DType type, Real x, double actual) {
  const Real unit = type == F32 ? 0x1p-24 : 0x1p-53;
  const Real exact = f.exact(x);
  const double rounded = type == F32 ? static_cast<float>(exact) : static_cast<double>(exact);
  if (std::isnan(rounded)
          ? std::isnan(actual)
          : actual == rounded && (x != 0 || std::signbit(actual) == std::signbit(rounded)))
    return;
  const Real drift = std::abs(f.exact(x * (1 - 4 * unit)) - exact);
  const Real underflow = x == 0 ? 0 : type == F32 ? 0x1p-120 : 0x1p-1020;
  const Real allowed = 8 * unit * std::max(std::abs(exact), f.floor) + drift + underflow;
  EXPECT_TRUE(std::isfinite(rounded) && std::abs(actual - exact) < allowed)
      << fmt::format("{} at {} in {} is {}, not {}", f.name, static_cast<double>(x), name_of(type),
                     actual, rounded);
}

class Functions : public ::testing::TestWithParam<DType> {
 protected:
  Functions() {
    const Tensor x = graph.input("x", {given.numel()}, GetParam());
    for (const Function& f : functions()) graph.output(f.name, f.op(x));
  }

  void expect_accurate(const Buffers& results) const {
    const std::vector<double> x = given.to_doubles();
    for (const Function& f : functions()) {
      const std::vector<double> y = results.at(f.name).to_doubles();
      for (size_t i = 0; i < x.size(); i++) expect_close(f, GetParam(), x[i], y[i]);
    }
  }

  Graph graph;
  Buffer given = arguments(GetParam());
};

INSTANTIATE_TEST_SUITE_P(Floats, Functions, ::testing::Values(F32, F64));

TEST_P(Functions, AreAccurateWhenInterpreted) { expect_accurate(interpret(graph, {{"x", given}})); }

TEST_P(Functions, AreAccurateWhenCompiled) {
  for (const Device& device : test_devices()) {
    if (device.name() == host_cuda().name()) continue;  // Its library is the host's.
    expect_accurate(compile(graph, {.device = device}).run({{"x", given}}));
  }
}

}  // namespace
