// Steps that run as the stages of one kernel give what they give as launches, in any order of the
// blocks and the warps.
#include "graph_builder.hpp"
#include "host_cuda.hpp"
#include "random_schedules.hpp"
#include "snell/ops.hpp"

namespace snell {
namespace {

using enum DType;

Tensor dense(GraphBuilder& b, const Tensor& x, int64_t outputs) {
  return tanh(linear(x, to(b.constant({outputs, x.size(-1).max()}, F16), F32)) * 0.03125);
}

/// Their rows differ in length, and together go round the ring.
void stacked_streams(GraphBuilder& b) {
  Tensor x = b.input({1, 256});
  for (const int64_t width : {392, 520, 136, 256}) x = dense(b, x, width);
  b.output(x);
}

/// A state is written and read again between two streams.
void step_with_memory(GraphBuilder& b) {
  const Tensor query = dense(b, b.input({1, 512}), 64), before = b.state({40, 64}, F32);
  const Tensor after = index_copy(before, 0, b.indices({1}, 40), query);
  b.result.graph.update(before, after);
  b.output(dense(b, matmul(softmax(linear(query, after), 1), after), 200));
}

/// The warp that fills the ring must wait for the index too.
void chosen_matrix(GraphBuilder& b) {
  const Tensor x = dense(b, b.input({1, 256}), 256);
  const Tensor id = narrow(cumsum(b.indices({3}, 2), 0), 0, 2, 1);
  b.output(linear(x, to(squeeze(index_select(b.constant({4, 200, 256}, F16), 0, id), 0), F32)));
}

/// Each step has one job or a few, so that only some of them are waited for.
void small_rollout(GraphBuilder& b) {
  Tensor x = b.input({2, 16});
  const Tensor weights = b.input({16, 16});
  for (int step = 0; step < 2; step++) x = softmax(linear(x, weights), 1);
  b.output(cumsum(sum(x) * b.input({3000}), 0));
}

/// There are far more jobs than blocks, and how many is known only in a run.
void many_rows(GraphBuilder& b) {
  const Tensor x = layer_norm(b.input({b.symbol(300), 96}), {96});
  b.output(softmax(x - mean(x, 0), 1));
}

/// The product keeps its own launch, between two chains.
void around_a_product(GraphBuilder& b) {
  const auto centred = [](const Tensor& x) { return x - mean(softmax(x, 1) * x, 0); };
  const Tensor x = to(centred(b.input({128, 64})), BF16);
  b.output(centred(to(linear(x, b.input({128, 64}, BF16)), F32)));
}

const std::map<std::string, void (*)(GraphBuilder&)> chain_cases = {
    {"stacked_streams", stacked_streams},   {"step_with_memory", step_with_memory},
    {"small_rollout", small_rollout},       {"many_rows", many_rows},
    {"around_a_product", around_a_product}, {"chosen_matrix", chosen_matrix}};

std::vector<Device> devices_for_chains(const std::string& kind) {
  std::vector<Device> devices =
      kind == "gpu" ? devices_of_kind(kind) : std::vector{small_host_cuda()};
  std::erase_if(devices,
                [](const Device& x) { return x.backend()->target().streams.shared_bytes == 0; });
  return devices;
}

/// The name of a case, and a kind of device.
using Chains = ::testing::TestWithParam<std::tuple<std::string, std::string>>;

auto chain_parameters() {
  std::vector<Chains::ParamType> all;
  for (const auto& [name, build] : chain_cases) {
    for (const std::string kind : {"host_cuda", "gpu"}) all.emplace_back(name, kind);
  }
  return ::testing::ValuesIn(all);
}

INSTANTIATE_TEST_SUITE_P(Spelled, Chains, chain_parameters(), [](const auto& info) {
  return std::get<0>(info.param) + "_" + std::get<1>(info.param);
});

TEST_P(Chains, AgreeWithTheInterpreter) {
  const auto& [name, kind] = GetParam();
  const std::vector<Device> devices = devices_for_chains(kind);
  if (devices.empty()) GTEST_SKIP() << "there is no GPU with chains";
  GraphBuilder builder(devices[0]);
  chain_cases.at(name)(builder);
  const Program program =
      compile(builder.result.graph, {.device = devices[0], .steering = {.chains = true}});
  EXPECT_GE(program.report().chained_launches, 2);
  if (kind == "host_cuda") expect_nvrtc_builds({program.report().chain_source}, h200());
  for (const uint64_t draw : {3, 0}) EXPECT_TRUE(agrees(builder.result, program, draw));
}

TEST(Chain, RunsRandomGraphs) {
  for (const std::string kind : {"host_cuda", "gpu"}) {
    for (const Device& device : devices_for_chains(kind)) {
      for (const uint64_t seed : test_seeds(kind == "gpu" ? 40 : 2)) {
        const RandomGraph random = random_graph(seed, device);
        const Program program =
            compile(random.graph, {.device = device,
                                   .tf32 = random.tf32,
                                   .steering = {.stores_all = true, .chains = true}});
        EXPECT_TRUE(agrees(random, program, seed % 4));
      }
    }
  }
}

}  // namespace
}  // namespace snell
