// However a graph is fused, rewritten and scheduled, it computes the same, on every kind of device.
#include "host_cuda.hpp"
#include "random_graph.hpp"
#include "random_schedules.hpp"
#include "realistic_graphs.hpp"

namespace snell {
namespace {

constexpr uint64_t draws = 4;

void expect_agreement(const RandomGraph& random, const Device& device, uint64_t seed) {
  RandomSchedules schedules(random.graph, device.backend()->target(), seed, {},
                            seed % 3 == 2 ? Staged::Anyhow : Staged::ByChance);
  SCOPED_TRACE(schedules.str());
  EXPECT_TRUE(schedules.parse_back());
  const Runner runners[] = {schedules.runner(device, true), schedules.runner(device, false)};
  for (uint64_t draw = 0; draw < draws; draw++)
    ASSERT_TRUE(agrees(random, runners[draw == 1], draw));
}

void expect_cuda_builds(const Graph& graph, uint64_t seed) {
  CudaHardware hardware = h200();
  if (seed % 4 == 3) hardware.capability = 80;
  expect_nvrtc_builds(RandomSchedules(graph, describe_cuda(hardware), seed).sources(), hardware);
}

/// A kind of device, and a seed.
class OnDevices : public ::testing::TestWithParam<std::tuple<std::string, uint64_t>> {
 protected:
  void SetUp() override {
    devices = devices_of_kind(std::get<0>(GetParam()));
    if (devices.empty()) GTEST_SKIP() << why_missing(std::get<0>(GetParam()));
  }

  const uint64_t seed = std::get<1>(GetParam());
  std::vector<Device> devices;
};

auto on_devices(uint64_t seeds) {
  return ::testing::Combine(::testing::Values("cpu", "host_cuda", "gpu"),
                            ::testing::ValuesIn(test_seeds(seeds)));
}

std::string device_and_seed(const ::testing::TestParamInfo<OnDevices::ParamType>& info) {
  return fmt::format("{}_{}", std::get<0>(info.param), std::get<1>(info.param));
}

using RandomlyScheduled = OnDevices;
INSTANTIATE_TEST_SUITE_P(RandomGraph, RandomlyScheduled, on_devices(20), device_and_seed);
INSTANTIATE_TEST_SUITE_P(OtherCpus, RandomlyScheduled,
                         ::testing::Combine(::testing::Values("neon_dotprod", "avx2", "sse2"),
                                            ::testing::ValuesIn(test_seeds(3))),
                         device_and_seed);

TEST_P(RandomlyScheduled, AgreesWithTheInterpreter) {
  for (const Device& device : devices) expect_agreement(random_graph(seed, device), device, seed);
}

using FirstPlan = OnDevices;
INSTANTIATE_TEST_SUITE_P(RandomGraph, FirstPlan, on_devices(8), device_and_seed);

TEST_P(FirstPlan, AgreesWithTheInterpreter) {
  for (const Device& device : devices) {
    const RandomGraph random = random_graph(seed, device);
    const Program program = compile(random.graph, {.device = device});
    SCOPED_TRACE(program.report().str());
    for (uint64_t draw = 0; draw < draws; draw++) ASSERT_TRUE(agrees(random, program, draw));
  }
}

using AsCuda = ::testing::TestWithParam<uint64_t>;
INSTANTIATE_TEST_SUITE_P(RandomGraph, AsCuda, ::testing::ValuesIn(test_seeds(8)),
                         ::testing::PrintToStringParamName());

TEST_P(AsCuda, BuildsWithNvrtc) { expect_cuda_builds(random_graph(GetParam()).graph, GetParam()); }

/// The name of a graph, a kind of device or "nvrtc", and a seed.
using Scheduling = ::testing::TestWithParam<std::tuple<std::string, std::string, uint64_t>>;
INSTANTIATE_TEST_SUITE_P(RealisticGraph, Scheduling,
                         ::testing::Combine(::testing::ValuesIn(realistic_graph_names()),
                                            ::testing::Values("cpu", "host_cuda", "gpu", "nvrtc"),
                                            ::testing::ValuesIn(test_seeds(1))),
                         [](const auto& info) {
                           return fmt::format("{}_{}_{}", std::get<0>(info.param),
                                              std::get<1>(info.param), std::get<2>(info.param));
                         });

/// Seed 0 stands for compile()'s own choice.
TEST_P(Scheduling, KeepsItsMeaning) {
  const auto& [name, kind, seed] = GetParam();
  if (kind == "nvrtc") return expect_cuda_builds(realistic_graph(name, host_cuda()).graph, seed);
  const std::vector<Device> devices = devices_of_kind(kind);
  if (devices.empty()) GTEST_SKIP() << why_missing(kind);
  for (const Device& device : devices) {
    const RandomGraph random = realistic_graph(name, device);
    if (seed > 0) {
      expect_agreement(random, device, seed);
      continue;
    }
    const Program program = compile(random.graph, {.device = device});
    SCOPED_TRACE(program.report().str());
    for (uint64_t draw = 0; draw < draws; draw++) ASSERT_TRUE(agrees(random, program, draw));
  }
}

}  // namespace
}  // namespace snell
