// Constants that are read once arrive through a ring, whatever is done with them, and the results
// keep their meaning under any schedule and on any number of units.
#include "backends/cuda/placer.hpp"
#include "graph_builder.hpp"
#include "host_cuda.hpp"
#include "random_schedules.hpp"
#include "snell/ops.hpp"
#include "snell/quantize.hpp"

namespace snell {
namespace {

using enum DType;

Tensor times_halves(GraphBuilder& b, const Tensor& x, int64_t outputs) {
  return linear(x, to(b.constant({outputs, x.size(-1).max()}, F16), F32));
}

Tensor times_blocks(GraphBuilder& b, const Tensor& x, int64_t outputs, Quantization format) {
  QuantizedMatrix matrix{format};
  for (const auto& [name, part] : part_types(format, x.size(-1)))
    matrix.parts[name] = b.constant({outputs, part.width.max()}, part.dtype);
  return linear(widen(to(x, F16)), widen(to(dequantize(matrix), F16)));
}

/// More rows than one round finishes, and a last tile that is ragged.
void tall_with_bias(GraphBuilder& b) {
  const Tensor y = times_halves(b, b.input({1, 40}), 701);
  b.output(y + b.constant({701}, F32));
}

void normed_pair(GraphBuilder& b) {
  const Tensor x = rms_norm(b.input({1, 256}), {256});
  const Tensor gate = times_blocks(b, x, 150, Quantization::Q8_0);
  b.output(silu(gate) * times_blocks(b, x, 150, Quantization::Q8_0));
}

/// They share a launch, and have planes, sub-scales and a table among them.
void three_formats(GraphBuilder& b) {
  const Tensor x = b.input({1, 512});
  b.output(times_blocks(b, x, 40, Quantization::Q4_K));
  b.output(times_blocks(b, x, 24, Quantization::Q6_K));
  b.output(times_blocks(b, x, 33, Quantization::NVFP4));
}

void centred_input(GraphBuilder& b) {
  b.output(times_halves(b, layer_norm(b.input({1, 96}), {96}), 200));
}

/// Each output needs two rows that lie apart.
void partner_rows(GraphBuilder& b) {
  const Tensor halves = reshape(times_halves(b, b.input({1, 64}), 120), {3, 2, 20});
  b.output(halves * b.input({2, 20}) + flip(halves, 1));
}

void greatest_difference(GraphBuilder& b) {
  const Tensor points = b.constant({300, 24}, F32);
  b.output(amax(abs(points - b.input({24})), 1));
}

void leading_columns(GraphBuilder& b) {
  const Dim count = b.symbol(64);
  b.output(sum(narrow(b.constant({90, 64}, F32), 1, 0, count) * b.input({count}), 1));
}

/// Each row arrives once, for all three sequences.
void small_batch(GraphBuilder& b) {
  b.output(times_blocks(b, b.input({3, 256}), 70, Quantization::Q8_0));
}

/// An earlier launch works out which matrices are read, and each has an input of its own.
void chosen_matrices(GraphBuilder& b) {
  const Tensor ids = cumsum(b.indices({3}, 2), 0);
  const Tensor matrices = to(index_select(b.constant({5, 50, 64}, F16), 0, ids), F32);
  b.output(matmul(b.input({3, 1, 64}), transpose(matrices, 1, 2)));
}

const std::map<std::string, void (*)(GraphBuilder&)> stream_cases = {
    {"small_batch", small_batch},        {"chosen_matrices", chosen_matrices},
    {"tall_with_bias", tall_with_bias},  {"normed_pair", normed_pair},
    {"three_formats", three_formats},    {"centred_input", centred_input},
    {"partner_rows", partner_rows},      {"greatest_difference", greatest_difference},
    {"leading_columns", leading_columns}};

/// The name of a case, a kind of device, and a seed.
using Streams = ::testing::TestWithParam<std::tuple<std::string, std::string, uint64_t>>;

auto stream_parameters() {
  std::vector<Streams::ParamType> all;
  for (const auto& [name, build] : stream_cases) {
    for (const std::string kind : {"host_cuda", "gpu"}) {
      for (const uint64_t seed : test_seeds(kind == "gpu" ? 6 : 1))
        all.emplace_back(name, kind, seed);
    }
  }
  return ::testing::ValuesIn(all);
}

INSTANTIATE_TEST_SUITE_P(Spelled, Streams, stream_parameters(), [](const auto& info) {
  return fmt::format("{}_{}_{}", std::get<0>(info.param), std::get<1>(info.param),
                     std::get<2>(info.param));
});

TEST_P(Streams, AgreeWithTheInterpreter) {
  const auto& [name, kind, number] = GetParam();
  const uint64_t seed = hash_text(name + kind) % 1000 + number;
  const std::vector<Device> devices = devices_of_kind(kind);
  if (devices.empty()) GTEST_SKIP() << why_missing(kind);
  for (const Device& device : devices) {
    Target target = device.backend()->target();
    if (target.streams.shared_bytes == 0) GTEST_SKIP() << target.kind << " has no streams";
    target.dots.digits = 2;
    // So that these small rings go round.
    target.units = static_cast<int>(3 + seed % 3);
    target.streams = {.shared_bytes = 16 << 10, .flight_bytes = 2 << 10};
    GraphBuilder builder(device);
    stream_cases.at(name)(builder);
    RandomSchedules schedules(builder.result.graph, target, seed, "stream");
    SCOPED_TRACE(schedules.str());
    ASSERT_TRUE(schedules.uses("stream"));
    EXPECT_TRUE(schedules.parse_back());
    const Buffers inputs = builder.result.inputs(2);
    const Buffers actual = schedules.runner(device, true)(inputs);
    for (const auto& [output, expected] : interpret(builder.result.graph, inputs))
      EXPECT_LT(error_of(actual.at(output), expected), 0.005);
    if (kind == "host_cuda") expect_nvrtc_builds(schedules.sources(), h200());
  }
}

TEST(Stream, LeavesRoomForOneJobOfEachShortLaunch) {
  const Target target = describe_cuda(h200());
  const Grid stream{target.units, 288, target.streams.shared_bytes};
  Placer placer(target.units, true);
  EXPECT_TRUE(placer.place(stream, 0).waits);
  int room = stream.shared_bytes + reserved_shared_bytes;
  EXPECT_EQ(2 * room, h200().shared_bytes + reserved_shared_bytes);
  for (const int declared : {4160, 16, 16}) {
    const Placer::Launch launch = placer.place({32, 128}, declared);
    EXPECT_EQ(launch.jobs, target.units);
    const int taken = reserved_shared_bytes + declared + launch.shared_bytes;
    EXPECT_EQ(room / taken, 1);
    room -= taken;
  }
  EXPECT_FALSE(placer.place(stream, 0).waits);
  EXPECT_EQ(placer.place({target.units + 1, 128}, 16).shared_bytes, 0);
  EXPECT_TRUE(placer.place(stream, 0).waits);
  Grid with_idle_jobs = stream;
  with_idle_jobs.jobs = target.units - 4;
  EXPECT_FALSE(placer.place(with_idle_jobs, 0).waits);
  EXPECT_TRUE(placer.place(stream, 0).waits);
}

TEST(Stream, AProductBesideItToleratesIdleJobs) {
  GraphBuilder b(host_cuda());
  const Tensor x = b.input({256, 64}, BF16);
  const Tensor y = linear(x, b.input({256, 64}, BF16));
  b.output(y);
  b.output(linear(to(select(y, 0, 3), F32), b.constant({64, 256}, F32)));
  CompileOptions options{.device = host_cuda()};
  const std::vector<KernelReport> kernels = compile(b.result.graph, options).report().kernels;
  ASSERT_EQ(kernels.size(), 2);
  options.steering.pins = {{kernels[0].name, "f1 i0:w4r2l8 i1:r16l4v2 k2:r8l4v2 x0:q1 x1:q1"},
                           {kernels[1].name, "f0 i0:w8 k1:l32v8 x1:q4 p"}};
  const Program program = compile(b.result.graph, options);
  ASSERT_THAT(program.report().kernels[1].source, testing::HasSubstr("ENTRY_WITH_STREAM"));
  EXPECT_TRUE(agrees(b.result, program, 0));
}

TEST(Stream, NeedsAFixedNumberOfRows) {
  for (const bool is_fixed : {true, false}) {
    GraphBuilder b(host_cuda());
    const Dim rows = is_fixed ? Dim(200) : b.symbol(300);
    b.output(sum(narrow(b.constant({300, 64}, F32), 0, 0, rows) * b.input({64}), 1));
    EXPECT_EQ(RandomSchedules(b.result.graph, describe_cuda(h200()), 1, "stream").uses("stream"),
              is_fixed);
  }
}

}  // namespace
}  // namespace snell
