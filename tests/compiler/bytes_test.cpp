// Contractions of bytes reach the dot instructions and the 8-bit matrix instructions, however they
// are spelled, and keep their meaning under any schedule.
#include <gmock/gmock.h>

#include "devices.hpp"
#include "dice.hpp"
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

// ---- Packings ----

/// Makes integers [rows, blocks, 32], or any shape with the same elements.
using Packing = std::function<Tensor(GraphBuilder&)>;

int width_of(DType type) { return static_cast<int>(8 * size_of(type)); }

/// The words that hold `bits` for each weight, as [rows, words, 1]. They are inputs, because the
/// planner may unpack a small constant at load.
Tensor packed(GraphBuilder& b, int bits, DType type = U8) {
  return b.input({rows, depth * bits / width_of(type), 1}, type);
}

/// Neighbouring weights share a word, from its low bits up.
Tensor neighbours(GraphBuilder& b, int bits, DType type = U8) {
  const Tensor shifts = arange(b.result.graph, 0, width_of(type), bits, type);
  return flatten((packed(b, bits, type) >> shifts) & ((1 << bits) - 1), 1);
}

Tensor high_nibble_first(GraphBuilder& b) {
  const Tensor bytes = packed(b, 4);
  return stack({bytes >> 4, bytes & 15}, 2);
}

Tensor shifted_by_index(GraphBuilder& b) {
  const Tensor k = arange(b.result.graph, depth, I32);
  const Tensor bytes = flatten(expand(packed(b, 4), {rows, depth / 2, 2}), 1);
  return (to(bytes, I32) >> ((k & 1) * 4)) & 15;
}

Tensor divided(GraphBuilder& b) {
  const Tensor bytes = packed(b, 4);
  return stack({bytes % 16, floor_divide(bytes, 16)}, 2);
}

Tensor sign_extended(GraphBuilder& b) {
  const Tensor bytes = packed(b, 4, I8);
  return stack({bytes << 4 >> 4, bytes >> 4}, 2);
}

Tensor concatenated(GraphBuilder& b) {
  const Tensor bytes = b.input({rows, blocks, 16}, U8);
  return cat({bytes & 15, bytes >> 4}, 2);
}

/// As GPTQ has them: the words of one row are far apart.
Tensor words_in_columns(GraphBuilder& b) {
  const Tensor shifts = unsqueeze(arange(b.result.graph, 0, 32, 4, I32), 1);
  const Tensor values = (b.input({depth / 8, 1, rows}, I32) >> shifts) & 15;
  return transpose(reshape(values, {depth, rows}), 0, 1) - 8;
}

/// As AWQ has them: a word's nibbles are the weights 0, 2, 4, 6, 1, 3, 5, 7.
Tensor even_ones_first(GraphBuilder& b) {
  return transpose(reshape(neighbours(b, 4, I32), {rows, -1, 2, 4}), 2, 3);
}

/// Each weight takes the next few bits of its row, so some lie in two bytes or in two words.
Tensor densely_packed(GraphBuilder& b, int bits) {
  const Tensor all = (packed(b, bits) >> arange(b.result.graph, 8, U8)) & 1;
  const Tensor own = reshape(all, {rows, depth, bits});
  Tensor value = select(own, 2, 0);
  for (int j = 1; j < bits; j++) value = value | select(own, 2, j) << j;
  return value;
}

Tensor planes_added(GraphBuilder& b) {
  const Tensor low = neighbours(b, 4);
  return low + 16 * neighbours(b, 1);
}

/// Entries of seven bits can be looked up eight at a time.
Tensor from_table(GraphBuilder& b, const Tensor& entries, bool is_short) {
  const Tensor found = embedding(entries, b.constant({16, 1}, I8));
  return is_short ? (found & 127) - 60 : found;
}

const std::map<std::string, Packing>& packings() {
  static const std::map<std::string, Packing> all = {
      {"high_nibble_first", high_nibble_first},
      {"shifted_by_index", shifted_by_index},
      {"divided", divided},
      {"sign_extended", sign_extended},
      {"concatenated", concatenated},
      {"words_in_columns", words_in_columns},
      {"signed_by_xor", [](auto& b) { return (to(neighbours(b, 4, I16), I32) ^ 8) - 8; }},
      {"two_bits", [](auto& b) { return neighbours(b, 2, I64); }},
      {"signs", [](auto& b) { return to(neighbours(b, 1), I8) * 2 - 1; }},
      {"five_bits", planes_added},
      {"dense_three_bits", [](auto& b) { return densely_packed(b, 3); }},
      {"short_table", [](auto& b) { return from_table(b, even_ones_first(b), true); }},
      {"signed_table", [](auto& b) { return from_table(b, sign_extended(b) + 8, false); }}};
  return all;
}

/// [rows, depth] numbers of so many bits, in words of any type and in any order of the binary
/// digits of their place in a block.
Tensor random_plane(GraphBuilder& b, int bits, Dice& dice) {
  const DType type = dice.pick({U8, U8, I8, I16, I32, I64});
  Tensor plane = reshape(neighbours(b, bits, type), {rows, blocks, 2, 2, 2, 2, 2});
  for (int turns = dice.below(4); turns > 0; turns--) {
    const int digit = 2 + dice.below(5);
    plane = dice.chance(0.3) ? flip(plane, {digit}) : transpose(plane, digit, 2 + dice.below(5));
  }
  return to(reshape(plane, {rows, depth}), I32);
}

Tensor random_packing(GraphBuilder& b, Dice dice) {
  const int bits = dice.pick({1, 2, 3, 4, 4, 4, 5, 6, 7});
  Tensor value;
  int low_bits = 0;
  for (const int own : {4, 2, 1}) {
    if ((bits & own) == 0) continue;
    const Tensor plane = random_plane(b, own, dice);
    value = low_bits == 0      ? plane
            : dice.chance(0.5) ? value | plane << low_bits
                               : value + plane * (1 << low_bits);
    low_bits += own;
  }
  if (bits == 4 && dice.chance(0.6)) return from_table(b, value, dice.chance(0.5));
  if (dice.chance(0.3)) return value << (32 - bits) >> (32 - bits);
  return value - dice.below(1 << bits);
}

/// Expects that a product with these integers reads them as they are packed, and is right.
void expect_narrowed(const Packing& packing, const std::string& kind, uint64_t seed) {
  const Device device = devices_of_kind(kind).at(0);
  Target target = device.backend()->target();
  if (!target.dots.exist) GTEST_SKIP() << target.kind << " lacks the instructions";
  target.dots.digits = seed % 2 == 1 ? 1 : 2;
  GraphBuilder builder(device);
  const Tensor values = to(reshape(packing(builder), {rows, blocks, 32}), F32);
  const Tensor weights = values * by_block(builder);
  builder.output(product(builder.input({1, depth}, F16), weights));
  RandomSchedules schedules(builder.result.graph, target, seed, "narrow");
  SCOPED_TRACE(schedules.str());
  ASSERT_TRUE(schedules.uses("narrow"));
  ASSERT_THAT(schedules.str(), ::testing::Not(::testing::HasSubstr("scratch")));
  const Buffers inputs = builder.result.inputs(2);
  const auto [name, expected] = *interpret(builder.result.graph, inputs).begin();
  EXPECT_LT(error_of(schedules.runner(device, true)(inputs).at(name), expected),
            target.dots.digits == 1 ? 0.06 : 0.005);
}

/// By kind of device.
using Packings = ::testing::TestWithParam<std::string>;

INSTANTIATE_TEST_SUITE_P(On, Packings, ::testing::Values("cpu", "host_cuda"),
                         [](const auto& info) { return info.param; });

TEST_P(Packings, AreReadFourAtATimeHoweverTheyAreSpelled) {
  for (const auto& [name, packing] : packings()) {
    SCOPED_TRACE(name);
    expect_narrowed(packing, GetParam(), hash_text(name));
  }
}

TEST_P(Packings, AreReadFourAtATimeInRandomLayouts) {
  for (const uint64_t seed : test_seeds(4)) {
    SCOPED_TRACE(seed);
    const Dice dice(hash_of(seed, hash_text(GetParam())));
    expect_narrowed([&](GraphBuilder& b) { return random_packing(b, dice); }, GetParam(), seed);
  }
}

TEST(Narrowing, DoesNotLoseTheCarriesOfFieldsThatOverlap) {
  const auto overlapping = [](GraphBuilder& b) {
    const Tensor low = fields(b, 4);
    return to(low + fields(b, 2) * 8, F32) * by_block(b);
  };
  EXPECT_LT(narrowed(overlapping, 16).second, 0.005);
}

TEST(Narrowing, PassesTheCheckWithWideWords) {
  if (!Device("cpu").backend()->target().dots.exist)
    GTEST_SKIP() << "this CPU lacks the instructions";
  GraphBuilder builder(Device("cpu"));
  const Tensor words = builder.constant({256, 32, 1}, I32);
  const Tensor values = (words >> arange(builder.result.graph, 0, 32, 4, I32)) & 15;
  builder.output(linear(builder.input({1, 256}), to(flatten(values, 1) - 8, F32)));
  const Program program =
      compile(builder.result.graph, {.device = "cpu", .activation_bits = 8, .check = true});
  EXPECT_THAT(program.report().str(), ::testing::HasSubstr("narrow"));
  EXPECT_NO_THROW(program.run(builder.result.inputs(2)));
}

}  // namespace
}  // namespace snell
