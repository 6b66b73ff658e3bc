// Scans fuse with their neighbours, and the forms that spread a serial axis over jobs are right.
#include <gmock/gmock.h>

#include "devices.hpp"
#include "host_cuda.hpp"
#include "random_schedules.hpp"
#include "realistic_graphs.hpp"
#include "snell/snell.hpp"

namespace snell {
namespace {

using Body = std::function<Tensor(const Tensor& x)>;

size_t kernels_on_a_gpu(const Body& body) {
  Graph graph;
  graph.output("y", body(graph.input("x", {4096, 4096}, DType::BF16)));
  const Target target = describe_cuda(h200());
  Space space(target);
  size_t count = 0;
  for (const Step& step : make_plan(graph, [&](const Kernel& k) { return space.cost(k); }).steps)
    count += step.kernels.size();
  return count;
}

TEST(Scans, AreOneKernelWithTheirCastsMasksFlipsAndShifts) {
  const Body bodies[] = {[](const Tensor& x) { return exp(cumsum(x * (x > 0), 0)) + x; },
                         [](const Tensor& x) { return flip(cumprod(flip(x, 1), 1), 1); },
                         [](const Tensor& x) {
                           return pad(cumsum(narrow(x, 1, 0, 4095), 1), {1, 0});
                         },
                         [](const Tensor& x) { return cumsum(x, 1) / cumsum(abs(x), 1); }};
  for (const Body& body : bodies) EXPECT_EQ(kernels_on_a_gpu(body), 1) << &body - bodies;
}

TEST(Scans, AreStoredWhereNoKernelCouldRunThem) {
  const Body bodies[] = {
      [](const Tensor& x) { return cumsum(cumsum(x, 1), 1); },
      [](const Tensor& x) { return cumsum(x, 0) + cumsum(x, 1); },
      [](const Tensor& x) { return cumsum(x, 1) + flip(cumsum(flip(x, 1), 1), 1); },
      [](const Tensor& x) { return narrow(cumsum(x, 1), 1, 1, 4000); },
      [](const Tensor& x) { return sum(cumsum(x, 1), 1); }};
  for (const Body& body : bodies) EXPECT_EQ(kernels_on_a_gpu(body), 2) << &body - bodies;
}

TEST(Scans, KeepTheirAxisWholeAfterAStridedTransposedConvolution) {
  Graph graph;
  const Tensor x = graph.input("x", {1, 4, 20}), weight = graph.input("w", {4, 3, 4});
  graph.output("y", cumsum(convolution(x, weight, {}, {.stride = {2}, .transposed = true}), 2));
  const Plan plan = make_plan(graph, [](const Kernel&) { return 1.0; });
  const Kernel& kernel = *plan.steps.back().kernels[0];
  ASSERT_TRUE(kernel.root->has_scans && kernel.root->height > 0);
  for (const Form& form : derive_forms(kernel))
    EXPECT_EQ(extent_of(parts_of(form.stages.back(), Kind::Scan)[0]->index[0]), 42);
}

void expect_right_by(std::string_view rule, const std::string& name, const Device& device) {
  const RandomGraph random = realistic_graph(name, device);
  RandomSchedules schedules(random.graph, device.backend()->target(), 1, rule);
  SCOPED_TRACE(schedules.str());
  EXPECT_TRUE(schedules.uses(rule));
  const Runner runner = schedules.runner(device, true);
  for (uint64_t draw = 0; draw < 4; draw++) ASSERT_TRUE(agrees(random, runner, draw));
}

TEST(SerialAxes, AreSpreadOverJobs) {
  for (const Device& device : test_devices()) {
    expect_right_by("split-scan", "long_scans", device);
    if (device.backend()->target().atomic_bytes > 0) expect_right_by("atomic", "segments", device);
  }
}

}  // namespace
}  // namespace snell
