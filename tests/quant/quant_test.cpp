// What the formats promise besides their values, which tests/reference compares with others'.
#include <gmock/gmock.h>

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "../core/expect_error.hpp"
#include "models/matrix_maker.hpp"
#include "models/quantization_config.hpp"
#include "snell/ops.hpp"

namespace snell::models {
namespace {

using enum DType;
using enum Quantization;
using testing::HasSubstr;

/// As files have them.
const std::map<Quantization, double> bits_per_weight = {
    {Q8_0, 8.5},    {Q4_0, 4.5},  {Q4_1, 5},     {Q5_0, 5.5},    {Q5_1, 6},     {Q2_K, 2.625},
    {Q3_K, 3.4375}, {Q4_K, 4.5},  {Q5_K, 5.5},   {Q6_K, 6.5625}, {IQ4_NL, 4.5}, {IQ4_XS, 4.25},
    {MXFP4, 4.25},  {NVFP4, 4.5}, {FP8_E4M3, 8}, {FP8_E5M2, 8}};

Device device() {
  const char* name = std::getenv("SNELL_TEST_DEVICE");
  return {name ? name : "cpu", 1};
}

TEST(Quantize, Q8_0ScalesByTheLargestMagnitudeAndRoundsTiesAwayFromZero) {
  std::vector<float> matrix(64);  // The second block stays zero.
  std::ranges::copy(std::vector{-254.0f, 1.0f, -5.0f, 0.99999994f, 201.2f}, matrix.begin());
  Graph graph;
  const QuantizedMatrix quantized = quantize(graph.input("matrix", {1, 64}), Q8_0);
  graph.output("scales", quantized.parts.at("scales"));
  graph.output("restored", dequantize(quantized));
  const Buffers result = interpret(graph, {{"matrix", Buffer(matrix, {1, 64})}});

  std::vector<float> expected(64);
  std::ranges::copy(std::vector{-254.0f, 2.0f, -6.0f, 0.0f, 202.0f}, expected.begin());
  EXPECT_THAT(result.at("scales").to_doubles(), testing::ElementsAre(2, 0));
  EXPECT_EQ(result.at("restored").values<float>(), expected);
}

TEST(Quantize, Q8_0IsDequantisedByOneProductAndNothingElse) {
  Graph general;
  Graph plain;
  const Tensor codes = general.input("codes", {8, 64}, I8);
  dequantize({Q8_0, {{"codes", codes}, {"scales", general.input("scales", {8, 2}, F16)}}});
  const Tensor values = plain.input("codes", {8, 64}, I8);
  const Tensor scales = plain.input("scales", {8, 2}, F16);
  const Tensor blocks = unflatten(to(values, F32), 1, {2, 32});
  reshape(blocks * unsqueeze(to(scales, F32), 2), {8, 64});
  EXPECT_EQ(general.str(), plain.str());
}

TEST(Quantize, MistakesAreRefusedWithTheFormatAndTheShapes) {
  Graph graph;
  const Tensor matrix = graph.input("matrix", {4, 96});
  const Tensor bytes = graph.input("bytes", {4, 48}, U8);
  expect_error([&] { quantize(matrix, Q4_K); }, {"q4_k", "[4, 96]", "256"});
  expect_error([&] { quantize(flatten(matrix), Q4_0); }, {"q4_0", "[384]"});
  expect_error([&] { quantize(matrix, Q4_K_M); }, {"q4_k_m", "not the format of a matrix"});
  expect_error([&] { quantize(matrix, Q4_0, ScaleTile{}); }, {"q4_0", "tile"});
  expect_error([&] { quantize(matrix, FP8_E4M3, ScaleTile{1, 0}); }, {"blocks of 0"});
  expect_error([&] { quantize(matrix, FP8_E4M3, ScaleTile{-1, 8}); }, {"-1 rows"});
  expect_error([&] { from_ggml_blocks(bytes, Q4_0); }, {"q4_0", "18", "u8[4, 48]"});
  expect_error([&] { from_ggml_blocks(bytes, INT4); }, {"int4"});
  expect_error([&] { quantize(matrix, INT4); }, {"int4", "cannot round"});
  expect_error([&] { pack_codes(bytes, INT4); }, {"int4", "u8[4, 48]"});
  expect_error([&] { from_mxfp4(bytes, bytes); }, {"columns / 32", "u8[4, 48]"});

  QuantizedMatrix broken = quantize(matrix, Q5_0);
  broken.parts["scales"] = matrix;
  expect_error([&] { dequantize(broken); }, {"scales", "f16[4, 3]", "f32[4, 96]"});
  broken.parts.erase("scales");
  expect_error([&] { dequantize(broken); }, {"q5_0", "'scales'"});
}

TEST(Quantize, EveryFormatHasANameAndTakesWithin3PercentOfItsSizeInAFile) {
  const MatrixMaker maker(F32, device().is_cpu(), device());
  for (const auto& [name, format] : quantization_names()) {
    if (format == Q4_K_M) continue;
    const double bits = 8 * maker.bytes_needed({2, 1024}, format) / 2048;
    EXPECT_THAT(bits / bits_per_weight.at(format),
                testing::AllOf(testing::Ge(1), testing::Le(1.03)))
        << name;
  }
  EXPECT_EQ(quantization_names().size(), bits_per_weight.size() + 2);
}

TEST(Mix, Q4_K_MGivesMoreBitsToTheMatricesThatLlamaCppDoes) {
  std::vector<int> favoured;
  for (int layer = 0; layer < 32; layer++) {
    if (format_for(Q4_K_M, Role::Down, layer, 32) == Q6_K) favoured.push_back(layer);
    EXPECT_EQ(format_for(Q4_K_M, Role::Value, layer, 32),
              format_for(Q4_K_M, Role::Down, layer, 32));
    EXPECT_EQ(format_for(Q4_K_M, Role::Other, layer, 32), Q4_K);
  }
  EXPECT_EQ(favoured, std::vector({0, 1, 2, 3, 6, 9, 12, 15, 18, 21, 24, 27, 28, 29, 30, 31}));
  EXPECT_EQ(format_for(Q4_K_M, Role::Head, 0, 32), Q6_K);
  EXPECT_EQ(format_for(Q4_0, Role::Head, 0, 32), Q4_0);
}

TEST(Mix, RowsThatAreNotWholeBlocksTakeSmallerBlocksOrStayFloats) {
  const MatrixMaker maker(BF16, device().is_cpu(), device());
  const auto bits = [&](Quantization format, int64_t columns) {
    return 8 * maker.bytes_needed({1, columns}, format) / static_cast<double>(columns);
  };
  EXPECT_EQ(bits(Q4_K, 576), bits_per_weight.at(Q5_0));
  EXPECT_EQ(bits(Q6_K, 576), bits_per_weight.at(Q8_0));
  EXPECT_EQ(bits(Q4_K, 40), 16);
}

TEST(QuantizationConfig, WhatCannotBeReadIsRefusedByName) {
  const auto check = [](const std::string& text) {
    read_quantization_config(nlohmann::json::parse(text), "quantization_config", "config.json");
  };
  const auto compressed = [](const std::string& weights, const std::string& more = "") {
    return R"({"quant_method": "compressed-tensors", )" + more +
           R"("config_groups": {"group_0": {"weights": {)" + weights + "}}}}";
  };
  const std::string fp8 = R"("type": "float", "num_bits": 8)";
  for (const std::string& text : std::vector<std::string>{
           R"({"quant_method": "fp8", "weight_block_size": [128, 128]})",
           R"({"quant_method": "fbgemm_fp8"})", R"({"quant_method": "mxfp4"})",
           R"({"quant_method": "modelopt", "quant_algo": "NVFP4"})",
           R"({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "FP8"}}})",
           R"({"quant_method": "awq", "version": "GEMM", "modules_to_not_convert": null})",
           R"({"quant_method": "gptq", "bits": 3, "group_size": -1, "dynamic": {"-:a": {}}})",
           compressed(fp8 + R"(, "strategy": "block", "block_structure": "128x128")"),
           compressed(fp8, R"("format": "float-quantized", "transform_config": {}, )"),
           compressed(R"("type": "float", "num_bits": 4, "group_size": 16)")}) {
    EXPECT_NO_THROW(check(text)) << text;
  }
  const std::pair<std::string, std::string> refused[] = {
      {R"({"quant_method": "bitsandbytes"})", "bitsandbytes"},
      {R"({"quant_method": "awq", "version": "gemv"})", "version is \"gemv\""},
      {R"({"quant_method": "awq", "zero_point": false})", "zero_point is false"},
      {R"({"quant_method": "awq", "group_size": 0})", "group_size is 0"},
      {R"({"quant_method": "gptq"})", "bits is missing"},
      {R"({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"})", "marlin"},
      {R"({"quant_method": "gptq", "bits": 4, "is_marlin_format": true})", "is_marlin_format"},
      {R"({"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq", "format": "gptq_v2"})",
       "format is \"gptq_v2\""},
      {R"({"quant_method": "gptq", "bits": 4, "dynamic": {"a": {"bits": 5}}})",
       "dynamic.a.bits is 5"},
      {R"({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}})",
       "a.quant_algo is \"MXFP8\""},
      {R"({"bits": 4})", "quant_method is missing"},
      {"[]", "not an object"},
      {R"({"quant_method": "fp8", "weight_block_size": [96, 0]})", "[96,0]"},
      {R"({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"})", "W4A8_AWQ"},
      {compressed(R"("type": "int", "num_bits": 5)"), "group_0.weights.num_bits is 5"},
      {compressed(fp8, R"("sparsity_config": {"format": "sparse-24-bitmask"}, )"), "sparse-24"},
      {compressed(fp8 + R"(, "symmetric": false)"), "symmetric"},
      {compressed(fp8, R"("format": "marlin-24", )"), "format is \"marlin-24\""},
      {compressed(fp8, R"("transform_config": {"config_groups": 1}, )"), "transform_config"}};
  for (const auto& item : refused) {
    expect_error([&] { check(item.first); }, {"config.json", item.second});
  }
}

class EveryFormat : public testing::TestWithParam<Quantization> {
 protected:
  void SetUp() override {
    const char* extent = std::getenv("SNELL_TEST_MODELS");
    if (GetParam() != Q4_K && !(extent && std::string_view(extent) == "whole")) {
      GTEST_SKIP() << "compiling every format is slow: set SNELL_TEST_MODELS=whole";
    }
  }
};

TEST_P(EveryFormat, AProductAndALookupReadThePartsThemselvesAndAgree) {
  constexpr int64_t rows = 384;
  constexpr int64_t columns = 1024;
  const Weight weight =
      MatrixMaker(F32, device().is_cpu(), device()).random({rows, columns}, GetParam());
  ASSERT_EQ(weight.format(), GetParam());
  const auto compile_frugal = [&](const Graph& graph) {
    Program program = compile(graph, {.device = device()});
    // Whatever was worked out from a part at load would be read in its place.
    for (const auto& [name, part] : part_types(GetParam(), columns)) {
      EXPECT_THAT(program.report().str(),
                  HasSubstr(std::string(name_of(part.dtype)) + to_string({rows, part.width})));
    }
    EXPECT_LT(program.report().scratch_bytes, rows * columns / 8);
    return program;
  };

  Graph lookup;
  lookup.output("rows", weight.rows(lookup.input("ids", {1, 2}, I32)));
  const std::vector<int32_t> ids = {rows - 1, 5};
  const auto picked =
      compile_frugal(lookup).run({{"ids", Buffer(ids, {1, 2})}}).at("rows").values<float>();
  const std::vector<float> x(picked.begin(), picked.begin() + columns);
  Graph product;
  product.output("y", linear(product.input("x", {1, columns}), weight.matrix(product, F32)));
  const auto y =
      compile_frugal(product).run({{"x", Buffer(x, {1, columns})}}).at("y").values<float>();

  for (size_t i = 0; i < ids.size(); i++) {
    double expected = 0;
    for (int64_t j = 0; j < columns; j++) expected += x[j] * picked[i * columns + j];
    EXPECT_NEAR(y[ids[i]], expected, 1e-5);
  }
  EXPECT_NEAR(y[ids[0]], 1, 0.25);  // A random row's length.
}

INSTANTIATE_TEST_SUITE_P(, EveryFormat,
                         testing::Values(Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K,
                                         IQ4_NL, IQ4_XS, MXFP4, NVFP4, FP8_E4M3, FP8_E5M2),
                         [](const auto& info) { return std::string(name_of(info.param)); });

}  // namespace
}  // namespace snell::models
