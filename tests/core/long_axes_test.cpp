// Sorts and scans that take several passes give what the standard library's algorithms do.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "devices.hpp"
#include "dice.hpp"
#include "snell/snell.hpp"

using namespace snell;
using enum DType;

namespace {

/// With many ties, and for floats with NaNs, infinities and zeros of both signs.
Buffer drawn(DType type, int64_t count) {
  Dice dice(count);
  std::vector<double> values(count);
  for (double& value : values) {
    value = static_cast<double>(dice.between(is_signed(type) ? -60 : 0, 60));
    if (size_of(type) == 8 && dice.chance(0.5)) value *= 0x1p26 * 1001;
    if (is_float(type) && dice.chance(0.1))
      value = dice.pick<double>({NAN, INFINITY, -INFINITY, -0.0});
  }
  return Buffer::from_doubles(type, {count}, values);
}

std::vector<int64_t> stable_order(const Buffer& data, bool descending, size_t count) {
  const std::vector<double> x = data.to_doubles();
  std::vector<int64_t> order(x.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int64_t a, int64_t b) {
    if (descending) std::swap(a, b);
    return x[a] < x[b] || (!std::isnan(x[a]) && std::isnan(x[b]));
  });
  order.resize(std::min(count, x.size()));
  return order;
}

TEST(LongAxes, SortStablyInEveryKindOfType) {
  for (const DType type : {Bool, I8, U8, U32, I64, U64, BF16, F32, F64}) {
    // A row that may be long is sorted by radix.
    for (const int64_t longest : {300, 5000}) {
      Graph graph;
      const Buffer data = drawn(type, 200);
      const bool descending = is_float(type) || type == U8;
      graph.output("order", argsort(graph.input("x", {graph.symbol("length", 1, longest)}, type), 0,
                                    descending));
      EXPECT_EQ(interpret(graph, {{"x", data}}).at("order").values<int64_t>(),
                stable_order(data, descending, 200))
          << name_of(type) << " up to " << longest;
    }
  }
}

TEST(LongAxes, SortAndPickTheTopAtAnyLengthWhenCompiled) {
  Graph graph;
  const Dim length = graph.symbol("length", 0, 5000, 5000);
  const Tensor x = graph.input("x", {length});
  graph.output("order", argsort(x));
  graph.output("top", topk(x, min(length, 150)).indices);
  for (const Device& device : test_devices()) {
    const Program program = compile(graph, {.device = device});
    for (const int64_t count : {0, 1, 129, 1700}) {
      const Buffer data = drawn(F32, count);
      const Buffers results = program.run({{"x", data}});
      EXPECT_EQ(results.at("order").values<int64_t>(), stable_order(data, false, count));
      EXPECT_EQ(results.at("top").values<int64_t>(), stable_order(data, true, 150));
    }
  }
}

TEST(LongAxes, PickAFewFromTheBestBlocks) {
  Graph graph;
  const Tensor x = graph.input("x", {graph.symbol("length", 20, 4000, 3000)});
  graph.output("top", topk(x, 20).indices);
  graph.output("bottom", topk(x, 3, 0, false).indices);
  for (const int64_t count : {20, 2999}) {
    const Buffer data = drawn(F32, count);
    const Buffers results = interpret(graph, {{"x", data}});
    EXPECT_EQ(results.at("top").values<int64_t>(), stable_order(data, true, 20));
    EXPECT_EQ(results.at("bottom").values<int64_t>(), stable_order(data, false, 3));
  }
}

TEST(LongAxes, PickTheFirstOfEqualKeysThroughSeveralLevels) {
  constexpr int64_t count = 20'001;
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; i++) values[i] = static_cast<float>(i * 7919 % 1999);
  const Buffer data(values, {count});
  Graph graph;
  graph.output("top", topk(graph.input("x", {count}), 25).indices);
  EXPECT_EQ(interpret(graph, {{"x", data}}).at("top").values<int64_t>(),
            stable_order(data, true, 25));
}

TEST(LongAxes, ScatterExtremesWithNaNsAndNegatives) {
  constexpr int64_t count = 3000, places = 400;
  const Buffer data = drawn(F32, count), start = drawn(F32, places);
  std::vector<int32_t> index(count);
  std::vector<double> least = start.to_doubles();
  for (size_t i = 0; const double x : data.to_doubles()) {
    double& own = least[index[i] = static_cast<int32_t>(i * 7 % (places - 9))];
    own = std::isnan(own) || own < x ? own : x;
    i++;
  }
  Graph graph;
  graph.output("least",
               scatter_reduce(graph.input("start", {places}), 0, graph.constant({index, {count}}),
                              graph.input("x", {count}), "amin"));
  for (const Device& device : test_devices()) {
    const Buffers results = compile(graph, {.device = device}).run({{"x", data}, {"start", start}});
    EXPECT_THAT(results.at("least").to_doubles(),
                testing::Pointwise(testing::NanSensitiveDoubleEq(), least));
  }
}

TEST(LongAxes, ScanInBlocks) {
  Graph graph;
  const Tensor x = graph.input("x", {graph.symbol("length", 0, unbounded, 100'000)}, I32);
  graph.output("sums", cumsum(x, 0));
  for (const Device& device : test_devices()) {
    const Program program = compile(graph, {.device = device});
    for (const int64_t count : {0, 64, 4200}) {
      const Buffer data = drawn(I32, count);
      const std::vector<int32_t> terms = data.values<int32_t>();
      std::vector<int64_t> sums(count);
      std::partial_sum(terms.begin(), terms.end(), sums.begin());
      EXPECT_EQ(program.run({{"x", data}}).at("sums").values<int64_t>(), sums);
    }
  }
}

}  // namespace
