// What the tests of programs, devices, the search and the cache share.
#pragma once

#include <gmock/gmock.h>

#include <cmath>

#include "comparison.hpp"
#include "snell/error.hpp"
#include "snell/ops.hpp"
#include "surroundings.hpp"

namespace snell::runtime_support {

inline std::string device_label(const testing::TestParamInfo<Device>& info) {
  std::string name = info.param.name();
  std::erase(name, ':');
  return name;
}

/// Floats between -1 and 1 that differ with the seed.
inline Buffer waves(const std::vector<int64_t>& shape, int seed = 0) {
  std::vector<float> values(Buffer(DType::F32, shape).numel());
  for (size_t i = 0; i < values.size(); i++) values[i] = std::sin(seed + 0.7 * i);
  return {values, shape};
}

/// One kernel of one launch, with many schedules: y = x * x + 1.
struct Squares {
  Squares() {
    const Tensor x = graph.input("x", {96, 256});
    graph.output("y", x * x + 1);
  }

  Graph graph;
  Buffers inputs = {{"x", waves({96, 256})}};
};

/// A search of kernels that goes on until `done`, or for a minute. It keeps the first plan,
/// which the noise of timing might otherwise change.
inline CompileOptions search_until(const std::function<bool(const SearchProgress&)>& done,
                                   const Device& device = "cpu") {
  CompileOptions options{.search = std::chrono::seconds(60), .device = device};
  options.on_progress = [done](const SearchProgress& progress) { return !done(progress); };
  options.steering.keeps_plan = true;
  return options;
}

inline CompileOptions search_for(int candidates, const Device& device = "cpu") {
  return search_until([=](const SearchProgress& now) { return now.measured >= candidates; },
                      device);
}

/// Compiles, and keeps what that printed on the standard error.
struct Compiled {
  Compiled(const Graph& graph, const CompileOptions& options) {
    testing::internal::CaptureStderr();
    EXPECT_NO_THROW(program = compile(graph, options));
    warnings = testing::internal::GetCapturedStderr();
  }

  Program program;
  std::string warnings;
};

template <class Thrown = Error, class... Phrases>
auto throws(const Phrases&... phrases) {
  return testing::ThrowsMessage<Thrown>(testing::AllOf(testing::HasSubstr(phrases)...));
}

}  // namespace snell::runtime_support
