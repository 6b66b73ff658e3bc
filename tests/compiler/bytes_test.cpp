// Contractions of bytes reach the dot instructions and the 8-bit matrix instructions, however they
// are spelled, and keep their meaning under any schedule.
#include "devices.hpp"
#include "graph_builder.hpp"
#include "host_cuda.hpp"
#include "random_schedules.hpp"
#include "snell/ops.hpp"

namespace snell {
namespace {

using enum DType;
using Spelling = std::function<void(GraphBuilder&)>;

constexpr int64_t rows = 48, blocks = 6, depth = 32 * blocks;

Tensor by_block(GraphBuilder& b) { return to(b.constant({rows, blocks, 1}, F16), F32); }

/// [rows, blocks, 32] numbers of this many bits.
Tensor fields(GraphBuilder& b, int bits) {
  const Tensor bytes = b.constant({rows, blocks, 1, 4 * bits}, U8);
  const Tensor shifts = unsqueeze(arange(b.result.graph, 8 / bits, U8) * bits, 1);
  return flatten((bytes >> shifts) & ((1 << bits) - 1), 2);
}

Tensor product(const Tensor& x, const Tensor& weights) {
  return linear(widen(to(x, F16)), widen(to(reshape(weights, {rows, -1}), F16)));
}

Spelling with_weights(const std::function<Tensor(GraphBuilder&)>& weights) {
  return [=](GraphBuilder& b) {
    const Tensor x = b.input({b.symbol(9), depth}, F16);
    b.output(product(x, weights(b)));
  };
}

Tensor signed_bytes(GraphBuilder& b) {
  const Tensor values = to(b.constant({rows, blocks, 32}, I8), F32);
  return values * by_block(b);
}

Tensor nibbles_with_minimum(GraphBuilder& b) {
  const Tensor values = to(fields(b, 4), F32);
  const Tensor scaled = values * by_block(b);
  return scaled - by_block(b) * 8;
}

Tensor two_planes(GraphBuilder& b) {
  const Tensor low = fields(b, 4);
  const Tensor values = to(to(low | fields(b, 2) << 4, I8) - 32, F32);
  return by_block(b) * values;
}

Tensor looked_up(GraphBuilder& b) {
  const Tensor entries = fields(b, 4);
  const Tensor values = to(embedding(entries, b.constant({16, 1}, I8)), F32);
  return squeeze(values, 3) * by_block(b);
}

Tensor short_entries(GraphBuilder& b) {
  const Tensor entries = fields(b, 4);
  const Tensor values = to(embedding(entries, b.constant({16, 1}, U8)) & 127, F32) - 60;
  return squeeze(values, 3) * by_block(b);
}

Tensor zero_points(GraphBuilder& b) {
  const Tensor values = to(b.constant({rows, depth}, U8), F32);
  const Tensor centred = values - to(b.constant({rows, 1}, U8), F32);
  return centred * b.constant({rows, 1}, F32);
}

/// Sixteen rows take turns, four bytes at a time.
Tensor interleaved(GraphBuilder& b) {
  const Tensor values = permute(b.constant({rows / 16, depth / 4, 16, 4}, I8), {0, 2, 1, 3});
  const Tensor scales = transpose(b.constant({rows / 16, blocks, 16}, F16), 1, 2);
  return to(reshape(values, {rows, blocks, 32}), F32) * reshape(scales, {rows, blocks, 1});
}

void one_block(GraphBuilder& b) {
  const Tensor x = b.input({3, 32}, F16);
  const Tensor values = to(b.constant({rows, 32}, I8), F32);
  b.output(product(x, values * b.constant({rows, 1}, F32)));
}

void normed_and_gated(GraphBuilder& b) {
  const Tensor x = rms_norm(b.input({1, depth}), {depth});
  const Tensor gate = product(x, nibbles_with_minimum(b));
  b.output(gate * product(x, nibbles_with_minimum(b)));
}

Tensor floats(GraphBuilder& b, const Shape& shape, DType type = E4M3) {
  return to(b.input(shape, type), F32);
}

Spelling byte_product(int64_t deep, DType type) {
  return [=](GraphBuilder& b) {
    const Tensor x = floats(b, {b.symbol(70), deep}, type);
    b.output(matmul(x, transpose(floats(b, {40, deep}, type), 0, 1)));
  };
}

/// Quantises by rows, and multiplies by an operand that has to be transposed first.
void scaled_by_rows(GraphBuilder& b) {
  const Tensor x = b.input({70, 80});
  const Tensor scales = b.input({70, 1});
  const Tensor left = to(to(x * 64, E4M3), F32) * scales;
  const Tensor right = floats(b, {80, 24});
  b.output(matmul(left, right * b.input({24})));
}

void scaled_by_blocks(GraphBuilder& b) {
  const Tensor x = floats(b, {66, 3, 128});
  const Tensor left = flatten(x * b.input({66, 3, 1}), 1);
  const Tensor weights = floats(b, {2, 32, 3, 128});
  b.output(linear(left, reshape(weights * b.input({2, 1, 3, 1}), {64, 384})));
}

struct Case {
  std::string rule;
  Spelling build;
};

const std::map<std::string, Case>& cases() {
  static const std::map<std::string, Case> all = {
      {"signed_bytes", {"narrow", with_weights(signed_bytes)}},
      {"nibbles_with_minimum", {"narrow", with_weights(nibbles_with_minimum)}},
      {"two_planes", {"narrow", with_weights(two_planes)}},
      {"looked_up", {"narrow", with_weights(looked_up)}},
      {"short_entries", {"narrow", with_weights(short_entries)}},
      {"zero_points", {"narrow", with_weights(zero_points)}},
      {"interleaved", {"narrow", with_weights(interleaved)}},
      {"one_block", {"narrow", one_block}},
      {"normed_and_gated", {"narrow", normed_and_gated}},
      {"short_e5m2", {"matrix-8", byte_product(200, E5M2)}},
      {"long_e4m3", {"matrix-8", byte_product(768, E4M3)}},
      {"scaled_by_rows", {"matrix-8", scaled_by_rows}},
      {"scaled_by_blocks", {"matrix-8", scaled_by_blocks}}};
  return all;
}

/// The name of a case, a kind of device, and a seed.
using Bytes = ::testing::TestWithParam<std::tuple<std::string, std::string, uint64_t>>;

auto parameters() {
  std::vector<Bytes::ParamType> all;
  for (const auto& [name, each] : cases()) {
    for (const std::string kind : {"cpu", "host_cuda", "gpu", "avx2", "neon", "neon_dotprod"}) {
      for (const uint64_t seed : test_seeds(kind == "gpu" ? 4 : 1)) {
        if (kind == "host_cuda" || kind == "gpu" || each.rule == "narrow")
          all.emplace_back(name, kind, seed);
      }
    }
  }
  return ::testing::ValuesIn(all);
}

INSTANTIATE_TEST_SUITE_P(Spelled, Bytes, parameters(), [](const auto& info) {
  return fmt::format("{}_{}_{}", std::get<0>(info.param), std::get<1>(info.param),
                     std::get<2>(info.param));
});

/// The rules behind a product with these weights, and its error.
std::pair<bool, double> narrowed(const std::function<Tensor(GraphBuilder&)>& weights, int bits) {
  GraphBuilder builder(Device("cpu"));
  with_weights(weights)(builder);
  const Program program = compile(builder.result.graph, {.device = "cpu", .activation_bits = bits});
  const Buffers inputs = builder.result.inputs(2);
  const auto [name, expected] = *interpret(builder.result.graph, inputs).begin();
  return {program.report().str().find("narrow") != std::string::npos,
          error_of(program.run(inputs).at(name), expected)};
}

TEST(Narrowing, NeedsLeave) {
  EXPECT_FALSE(narrowed(signed_bytes, 0).first);
  EXPECT_THROW(narrowed(signed_bytes, 4), Error);
}

TEST(Narrowing, DoesNotCarryAFractionThroughACastToIntegers) {
  const auto truncated = [](GraphBuilder& b) {
    const Tensor values = to(to(to(fields(b, 4), F32) + 0.5, I32), F32);
    return values * by_block(b);
  };
  EXPECT_LT(narrowed(truncated, 16).second, 0.005);
}

TEST_P(Bytes, AgreeWithTheInterpreter) {
  const auto& [name, kind, number] = GetParam();
  const auto& [rule, build] = cases().at(name);
  const uint64_t seed = hash_text(name + kind) % 1000 + number;
  const std::vector<Device> devices = devices_of_kind(kind);
  if (devices.empty()) GTEST_SKIP() << why_missing(kind);
  for (Device device : devices) {
    // Vulkan has the instructions everywhere, and they are otherwise used only where they are fast.
    if (device.name().starts_with("vulkan"))
      device = altered_vulkan(device, [](VulkanHardware& own) { own.has_dots = true; });
    Target target = device.backend()->target();
    if (rule == "narrow" ? !target.dots.exist : !target.instruction_for(E4M3))
      GTEST_SKIP() << target.kind << " lacks the instructions";
    target.dots.digits = seed % 2 == 1 ? 1 : 2;
    GraphBuilder builder(device);
    build(builder);
    RandomSchedules schedules(builder.result.graph, target, seed, rule);
    SCOPED_TRACE(schedules.str());
    ASSERT_TRUE(schedules.uses(rule));
    const Runner runner = schedules.runner(device, true);
    for (const uint64_t draw : {2, 3}) {
      const Buffers inputs = builder.result.inputs(draw);
      for (const auto& [output, expected] : interpret(builder.result.graph, inputs)) {
        const bool is_coarse = rule == "narrow" && target.dots.digits == 1;
        EXPECT_LT(error_of(runner(inputs).at(output), expected), is_coarse ? 0.06 : 0.005);
      }
    }
    if (kind != "host_cuda") continue;
    target.instructions = describe_cuda(h200()).instructions;
    expect_nvrtc_builds(RandomSchedules(builder.result.graph, target, seed, rule).sources(),
                        h200());
  }
}

}  // namespace
}  // namespace snell
