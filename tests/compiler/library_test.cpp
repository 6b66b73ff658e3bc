// A vendor's kernel is offered for the products that it can do, and for nothing else.
#include "graph_builder.hpp"
#include "host_cuda.hpp"
#include "random_schedules.hpp"
#include "runtime/binaries.hpp"
#include "runtime_support.hpp"

namespace snell {
namespace {

using enum DType;
using Build = std::function<Tensor(GraphBuilder&)>;

const std::map<std::string, Build> products = {
    {"plain",
     [](GraphBuilder& b) {
       return matmul(b.input({70, 24}, F16), b.input({24, 40}, F16));
     }},
    {"symbolic",
     [](GraphBuilder& b) {
       return linear(b.input({b.symbol(90), 33}, BF16), b.input({17, 33}, BF16));
     }},
    {"transposed",
     [](GraphBuilder& b) {
       return matmul(transpose(b.input({24, 70}), 0, 1), b.input({24, 40}));
     }},
    {"batched",
     [](GraphBuilder& b) {
       return matmul(b.input({3, 9, 24}), b.input({3, 24, 40}));
     }},
    {"one_row",
     [](GraphBuilder& b) {
       return linear(b.input({1, 64}, BF16), b.input({48, 64}, BF16));
     }},
};

class Cublas : public testing::Test {
 protected:
  void SetUp() override {
    if (!libraries_[0]) GTEST_SKIP() << "cuBLASLt is not installed";
  }

  /// The one step of the graph, and the library's candidate for it.
  std::optional<Candidate> offered(const Graph& graph) {
    plan_ = make_plan(graph, [](const Kernel&) { return 1.0; });
    EXPECT_EQ(plan_->steps.size(), 1U);
    for (const Candidate& candidate : space_.alternatives(plan_->steps[0])) {
      if (space_.print(plan_->steps[0], candidate).ends_with("cuBLASLt")) return candidate;
    }
    return std::nullopt;
  }

  Libraries libraries_ = {find_cublas(13)};
  Target target_ = describe_cuda(h200());
  Space space_{target_, libraries_};
  std::optional<Plan> plan_;
};

TEST_F(Cublas, IsOfferedButIsNeverTheFirstPlan) {
  for (const auto& [name, build] : products) {
    GraphBuilder builder("cpu");
    builder.output(build(builder));
    const auto candidate = offered(builder.result.graph);
    ASSERT_TRUE(candidate) << name;
    const Step& step = plan_->steps[0];
    EXPECT_FALSE(space_.draft(step, space_.first(step)).calls_library);
    EXPECT_TRUE(space_.parse(step, space_.print(step, *candidate)));
    EXPECT_NE(space_.key(step), Space(target_).key(step));
  }
}

TEST_F(Cublas, IsNotOfferedForAnythingMore) {
  const std::vector<Build> others = {
      [](GraphBuilder& b) {
        return relu(matmul(b.input({70, 24}), b.input({24, 40})));
      },
      [](GraphBuilder& b) {
        return matmul(relu(b.input({70, 24})), b.input({24, 40}));
      },
      [](GraphBuilder& b) {
        return matmul(narrow(b.input({70, 25}), 1, 1, 24), b.input({24, 40}));
      },
      [](GraphBuilder& b) {
        return sum(b.input({70, 24}) * b.input({70, 24}), 1);
      },
      [](GraphBuilder& b) {
        return matmul(b.input({70, 24}, F64), b.input({24, 40}, F64));
      }};
  for (const Build& build : others) {
    GraphBuilder builder("cpu");
    builder.output(build(builder));
    EXPECT_FALSE(offered(builder.result.graph)) << builder.result.graph.str();
  }
}

TEST_F(Cublas, AgreesWithTheInterpreter_gpu) {
  if (devices_of_kind("gpu").empty()) GTEST_SKIP() << why_missing("gpu");
  const Device device = devices_of_kind("gpu")[0];
  for (const auto& [name, build] : products) {
    GraphBuilder builder(device);
    builder.output(build(builder));
    const Candidate candidate = offered(builder.result.graph).value();
    const Step& step = plan_->steps[0];
    const Draft draft = space_.draft(step, candidate);
    const std::vector<std::string> binaries =
        get_binaries(*device.backend(), {draft.launches[0].text});
    Executable executable(*plan_, device, {{step.hash, draft.load(*device.backend(), binaries)}});
    const Runner run = [&](const Buffers& inputs) { return executable.run(inputs, {}); };
    for (uint64_t draw = 0; draw < 3; draw++)
      EXPECT_TRUE(agrees(builder.result, run, draw)) << name;
  }
}

}  // namespace
}  // namespace snell
