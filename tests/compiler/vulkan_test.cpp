// What is Vulkan's own. With SNELL_TEST_DEVICE=vulkan, the other tests run on it too.
#include "backends/vulkan/vulkan.hpp"

#include <numeric>

#include "devices.hpp"
#include "matrix_graphs.hpp"
#include "random_graph.hpp"
#include "random_schedules.hpp"
#include "realistic_graphs.hpp"
#include "runtime/system.hpp"
#include "runtime_support.hpp"
#include "snell/metal.hpp"

namespace snell {
namespace {

using namespace runtime_support;

class Vulkan : public testing::Test {
 protected:
  void SetUp() override {
    std::string reason;
    const std::vector<Device> found = vulkan_devices(&reason);
    if (found.empty()) GTEST_SKIP() << reason;
    device = found[0];
  }

  Device device = "cpu";
};

void drop_optional_types(VulkanHardware& hardware) {
  hardware.has_8_bits = hardware.has_16_bits = hardware.has_f64 = false;
}

TEST_F(Vulkan, ATypeThatTheDeviceLacksIsRefusedByName) {
  const Device plain = altered_vulkan(device, drop_optional_types);
  for (const DType type : {DType::F64, DType::BF16, DType::I16, DType::U8, DType::E4M3}) {
    Graph graph;
    graph.output("y", to(to(graph.input("x", {4}), type), DType::F32));
    EXPECT_THAT([&] { compile(graph, {.device = plain}); },
                throws(plain.description(), fmt::format("has no {}", name_of(type))));
  }
  Graph graph;
  graph.output("y", softmax(tanh(sin(graph.input("x", {5, 300}))), 1));
  EXPECT_TRUE(agrees(graph, compile(graph, {.device = plain}), {{"x", waves({5, 300})}}));
}

TEST_F(Vulkan, TheValidationLayersComplaintsAreErrors) {
  if (!has_validation_layer()) GTEST_SKIP() << "the validation layer is not installed";
  Backend& plain = *altered_vulkan(device, drop_optional_types).backend();
  const std::string binary = plain.compile(
      "void run_job(i64 job, i32 thread) { store_f64(ARGUMENT(0), f64(job)); }\n"
      "ENTRY(LANES, 16)\n");
  EXPECT_THAT([&] { plain.load(binary); }, throws("validation failed", "Float64"));
}

TEST_F(Vulkan, ALaunchMayHaveMoreJobsAndArgumentsThanOneDispatchTakes) {
  const Device narrow = altered_vulkan(device, [](VulkanHardware& hardware) {
    hardware.max_jobs = 3;
    hardware.pushed_bytes = 24;
  });
  Graph graph;
  const Dim n = graph.symbol("n", 1, 100'000, 64);
  graph.output("y", flip(graph.input("a", {n}), 0) * graph.input("b", {n}));
  EXPECT_TRUE(agrees(graph, compile(graph, {.device = narrow}),
                     {{"a", waves({20'001})}, {"b", waves({20'001}, 1)}}));
}

TEST_F(Vulkan, ALargeBufferArrivesWholeAndOneOverTheLimitIsRefused) {
  std::vector<int32_t> values(9'000'001);
  std::iota(values.begin(), values.end(), 7);
  EXPECT_TRUE(Buffer(values, {std::ssize(values)}).to(device).values<int32_t>() == values);
  const Device small =
      altered_vulkan(device, [](VulkanHardware& own) { own.max_buffer_bytes = 1 << 25; });
  EXPECT_THAT([&] { return Buffer(DType::U8, {1 << 26}, small); },
              throws<OutOfMemory>("67108864 bytes", "one buffer holds at most"));
}

TEST_F(Vulkan, AnAddressThatIsNoLongerItsOwnIsRefused) {
  const void* freed = Buffer(DType::I32, {4}, device).data();
  EXPECT_THAT([&] { Buffer::wrap(DType::I32, {4}, freed, device).to_host(); },
              throws("memory that is not its own"));
}

/// Lavapipe has no cooperative matrices, so this only compiles.
TEST_F(Vulkan, KernelsOnCooperativeMatricesCompileForTheKhronosExtension) {
  const Target target = describe_vulkan({.units = 3,
                                         .lanes = 32,
                                         .max_threads = 1024,
                                         .shared_bytes = 48 << 10,
                                         .pushed_bytes = 256,
                                         .has_8_bits = true,
                                         .has_16_bits = true,
                                         .has_matrices = true});
  std::vector<std::string> sources = {matrix_layout_check()};
  for (const char* name : {"product_tt", "causal_attention"}) {
    RandomSchedules schedules(matrix_graph(name, DType::F16, "cpu").graph, target, 1, "matrix");
    ASSERT_TRUE(schedules.uses("matrix"));
    std::ranges::copy_if(
        schedules.sources(), std::back_inserter(sources),
        [](const std::string& text) { return text.find("cooperative_") != text.npos; });
  }
  ASSERT_GE(sources.size(), 3);
  for (const std::string& source : sources) {
    const std::string binary = compile_glsl(target.prelude + source);
    EXPECT_THAT(binary, testing::HasSubstr(std::string(khr_matrices)));
    EXPECT_THAT(binary, testing::Not(testing::HasSubstr("SPV_NV")));
  }
}

TEST_F(Vulkan, ANumberPastTheLastDeviceIsRefused) {
  EXPECT_THAT([] { return Device("vulkan:63"); }, throws("there is no vulkan:63"));
}

TEST_F(Vulkan, PartsWithBarriersShareALaunchOnlyIfTheyHaveAllItsThreads) {
  const Expr axis = make_axis(0, 64);
  const Term total = fold(Op::Add, axis, load(1, DType::F32, {axis}));
  const Nest nest(Form{{{DType::F32, {}}, {DType::F32, {64}}},
                       {group({store(0, {0}, total, number(DType::Bool, 1))})}},
                  0);
  const auto shares = [&](int warps, int others) {
    const Target& target = device.backend()->target();
    return can_share_launch(
        {part_with(nest, {.warps = warps}, target), part_with(nest, {.warps = others}, target)},
        target);
  };
  EXPECT_TRUE(shares(4, 4));
  EXPECT_TRUE(shares(4, 1));
  EXPECT_FALSE(shares(4, 2));
}

TEST_F(Vulkan, ACompiledFileRunsWithNoCompiler) {
  const EmptyCache cache;
  const Squares squares;
  compile(squares.graph, {.device = device}).save(cache.folder / "squares");
  const ScopedVariable path("PATH", cache.folder);
  const Program loaded = Program::load(cache.folder / "squares");
  EXPECT_THAT(loaded.device().name(), testing::StartsWith("vulkan"));
  EXPECT_TRUE(agrees(squares.graph, loaded, squares.inputs));
  EXPECT_THAT([&] { return Device(device.name()); }, throws("no glslc"));
}

TEST_F(Vulkan, KernelsTranslateToMetal) {
  if (find_program("spirv-cross").empty()) GTEST_SKIP() << "spirv-cross is not installed";
  const auto count = [](const std::string& text, const std::string& word) {
    int found = 0;
    for (size_t at = 0; (at = text.find(word, at)) != std::string::npos; at++) found++;
    return found;
  };
  const Target& target = device.backend()->target();
  std::vector<std::string> texts;
  for (const std::string& name : realistic_graph_names())
    texts.push_back(
        join(RandomSchedules(realistic_graph(name, device).graph, target, 2).sources(), ""));
  for (const uint64_t seed : test_seeds(4))
    texts.push_back(
        join(RandomSchedules(random_graph(seed, device).graph, target, seed).sources(), ""));
  for (const std::string& text : texts) {
    const std::string metal = metal_source(device, text);
    EXPECT_EQ(count(metal, "kernel void"), count(text, "ENTRY(")) << text;
    // What SPIRV-Cross does not know it leaves as a comment.
    EXPECT_EQ(count(metal, "unimplemented"), 0) << text;
  }
  EXPECT_THAT([] { metal_source("cpu", ""); }, throws("only Vulkan's"));
}

}  // namespace
}  // namespace snell
