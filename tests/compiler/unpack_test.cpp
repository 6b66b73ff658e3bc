// Products with packed weights run on matrix instructions with no copy of the weights, and keep
// their meaning under any schedule.
#include <gmock/gmock.h>

#include "graph_builder.hpp"
#include "host_cuda.hpp"
#include "random_schedules.hpp"
#include "snell/ops.hpp"
#include "snell/quantize.hpp"

namespace snell {
namespace {

using enum DType;
using enum Quantization;
using ::testing::HasSubstr;

/// The parts of random weights in a format.
Buffers quantised(Quantization format, int64_t rows, int64_t depth, uint64_t seed) {
  Graph graph;
  const Tensor values =
      graph.constant(RandomData{RandomData::Kind::Any, F32, {rows, depth}}.draw(seed, {}));
  for (const auto& [name, part] : quantize(values, format).parts) graph.output(name, part);
  return compile(graph, {.device = "cpu"}).run({});
}

Tensor weights(Graph graph, Quantization format, const Buffers& parts,
               const std::function<Tensor(const Tensor&)>& pick = std::identity()) {
  QuantizedMatrix matrix{format};
  for (const auto& [name, part] : parts) matrix.parts[name] = pick(graph.constant(part));
  return dequantize(matrix);
}

Tensor times(const Tensor& x, const Tensor& matrix, DType type) {
  return matmul(widen(to(x, type)), transpose(widen(to(matrix, type)), -2, -1));
}

using PackedProduct = std::function<void(GraphBuilder&, DType)>;

/// The last tiles of the rows and of the columns are not whole.
PackedProduct plain(Quantization format, int64_t depth) {
  return [=](GraphBuilder& b, DType type) {
    const Tensor x = b.input({b.symbol(11, 2), depth}, type);
    b.output(times(x, weights(b.result.graph, format, quantised(format, 72, depth, 0)), type));
  };
}

void gated_after_a_norm(GraphBuilder& b, DType type) {
  const Tensor x = rms_norm(b.input({5, 512}), {512});
  const auto half = [&](uint64_t seed) {
    return times(x, weights(b.result.graph, Q8_0, quantised(Q8_0, 64, 512, seed)), type);
  };
  const Tensor gate = half(0);
  b.output(gate * half(1));
}

void chosen_experts(GraphBuilder& b, DType type) {
  const Tensor ids = b.indices({2}, 3);
  const auto pick = [&](const Tensor& part) {
    return index_select(unflatten(part, 0, {3, 40}), 0, ids);
  };
  const Tensor matrices = weights(b.result.graph, Q4_0, quantised(Q4_0, 3 * 40, 256, 0), pick);
  b.output(times(b.input({2, 8, 256}, type), matrices, type));
}

/// Bytes in [least, least + count), with no order that a test could depend on.
Tensor bytes_from(GraphBuilder& b, const Shape& shape, int least, int count) {
  Graph graph;
  graph.output(
      "q",
      graph.constant(RandomData{RandomData::Kind::Any, U8, shape}.draw(0, {})) % count + least);
  return to(b.result.graph.constant(interpret(graph, {}).at("q")), F32);
}

/// The codes lie far from the middle of their range, and the inputs have one sign, so any error
/// that a block shares adds up.
void near_a_low_zero_point(GraphBuilder& b, DType type) {
  const auto per_block = [](const Tensor& x) { return repeat_interleave(x, 128, -1); };
  const Tensor scales = abs(widen(b.constant({64, 4}, F16))) * 0.0123;
  const Tensor matrix = (bytes_from(b, {64, 512}, 2, 5) - per_block(bytes_from(b, {64, 4}, 4, 1))) *
                        per_block(scales);
  b.output(times(abs(b.input({8, 512}, type)), matrix, type));
}

void with_large_scales(GraphBuilder& b, DType) {
  const Tensor matrix = (bytes_from(b, {64, 256}, 108, 41) - 128) * 600;
  b.output(times(b.input({8, 256}, F16) * 0.001, matrix, F16));
}

void rows_divided_by_a_symbol(GraphBuilder& b, DType type) {
  const Tensor keys = flatten(transpose(b.input({b.symbol(9, 2), 8, 128}, I8), 0, 1), 0, 1);
  b.output(times(b.input({8, 128}, type), to(keys, F32) * 0.01, type));
}

const std::map<std::string, PackedProduct>& packed_products() {
  static const std::map<std::string, PackedProduct> all = {
      {"q4_k", plain(Q4_K, 2048)},
      {"q6_k_with_unaligned_scales", plain(Q6_K, 768)},
      {"mxfp4", plain(MXFP4, 512)},
      {"fp8", plain(FP8_E4M3, 384)},
      {"q5_1_in_short_runs", plain(Q5_1, 192)},
      {"normed_and_gated", gated_after_a_norm},
      {"near_a_low_zero_point", near_a_low_zero_point},
      {"with_large_scales", with_large_scales},
      {"rows_divided_by_a_symbol", rows_divided_by_a_symbol},
      {"chosen_experts", chosen_experts}};
  return all;
}

/// The name of a program, a kind of device, and a seed.
using Unpacked = ::testing::TestWithParam<std::tuple<std::string, std::string, uint64_t>>;

auto unpacked_cases() {
  std::vector<Unpacked::ParamType> all;
  for (const auto& [name, program] : packed_products()) {
    for (const std::string kind : {"host_cuda", "gpu", "ampere_gpu"}) {
      for (const uint64_t seed : test_seeds(kind == "host_cuda" ? 1 : 6))
        all.emplace_back(name, kind, seed);
    }
  }
  return ::testing::ValuesIn(all);
}

INSTANTIATE_TEST_SUITE_P(Weights, Unpacked, unpacked_cases(), [](const auto& info) {
  return fmt::format("{}_{}_{}", std::get<0>(info.param), std::get<1>(info.param),
                     std::get<2>(info.param));
});

TEST_P(Unpacked, AgreeWithTheInterpreter) {
  const auto& [name, kind, number] = GetParam();
  const uint64_t seed = hash_text(name) % 1000 + number;
  const DType type = seed % 3 == 0 ? F16 : BF16;
  std::vector<Device> devices = devices_of_kind(kind);
  std::erase_if(devices, [](const Device& x) { return !x.backend()->target().rings.shared_bytes; });
  if (devices.empty()) GTEST_SKIP() << "there is no NVIDIA GPU";
  for (const Device& device : devices) {
    Target target = device.backend()->target();
    target.units = 3;
    GraphBuilder builder(device);
    packed_products().at(name)(builder, type);
    RandomSchedules schedules(builder.result.graph, target, seed, "unpack");
    SCOPED_TRACE(schedules.str());
    ASSERT_TRUE(schedules.uses("unpack"));
    EXPECT_TRUE(schedules.parse_back());
    const Buffers inputs = builder.result.inputs(3);
    const auto [output, expected] = *interpret(builder.result.graph, inputs).begin();
    EXPECT_LT(error_of(schedules.runner(device, true)(inputs).at(output), expected),
              type == F16 ? 0.006 : 0.05);
  }
}

Tensor blank_weights(Graph& graph, Quantization format, int64_t rows, int64_t depth) {
  Buffers parts;
  for (const auto& [name, part] : part_types(format, depth))
    parts[name] = Buffer(part.dtype, {rows, part.width.max()});
  return weights(graph, format, parts);
}

TEST(Unpacking, ProductsShareALaunchOnlyWhileItsArgumentsFit) {
  Graph graph;
  for (const int64_t rows : {4096, 2048, 1024, 512}) {
    const std::string name = std::to_string(rows);
    const Tensor x = graph.input("x" + name, {16, 2048}, BF16);
    const auto product = [&] { return times(x, blank_weights(graph, Q5_K, rows, 2048), BF16); };
    graph.output(name, product() * product());
  }
  const Target target = describe_cuda(h200());
  Space space(target);
  size_t most = 0;
  const auto cost = [&](const Kernel& kernel) { return space.cost(kernel); };
  const Plan plan = make_plan(graph, cost);
  for (const Step& step : plan.steps) {
    for (const Source& source : space.draft(step, space.first(step)).launches)
      most = std::max(most, source.maps.size());
  }
  EXPECT_THAT(most, testing::AllOf(testing::Gt(12), testing::Lt(4096 / 128)));
}

TEST(Unpacking, IsTheFirstPlanFromAFewRowsToAPrompt) {
  const Target target = describe_cuda(h200());
  for (const int64_t batch : {8, 256}) {
    Graph graph;
    const Tensor matrix = blank_weights(graph, Q4_K, 4096, 4096);
    graph.output("y", times(graph.input("x", {batch, 4096}), matrix, BF16));
    Space space(target);
    const Plan plan = make_plan(graph, [&](const Kernel& kernel) { return space.cost(kernel); });
    const Step& step = plan.steps.back();
    const Candidate first = space.first(step);
    EXPECT_TRUE(space.form(*step.kernels[0], first[0]).rules.contains("unpack"));
    // The codes and the four kinds of scale come through rings, and are unpacked in pairs.
    const Source product = space.draft(step, first).launches.at(1);
    EXPECT_GE(product.maps.size(), 6);
    EXPECT_THAT(product.text, HasSubstr("multiply_add_bf16s"));
    expect_nvrtc_builds({product.text}, h200());
  }
}

}  // namespace
}  // namespace snell
