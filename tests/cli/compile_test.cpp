// `snell compile`, and `snell explain` of what it writes.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "command.hpp"
#include "host_cuda.hpp"
#include "snell/language_model.hpp"

namespace snell {
namespace {

class CliCompile : public testing::Test {
 protected:
  TinyModel tiny_;
  const fs::path file_ = tiny_.folder / "tiny.compiled";
};

TEST_F(CliCompile, AModelsProgramsGiveItsLogitsWithNoCompiler) {
  const Outcome compiled = snell_command(tiny_, on_model("compile", tiny_, {"-o", file_}));
  ASSERT_EQ(compiled.status, 0) << compiled.err;
  EXPECT_THAT(compiled.out, testing::HasSubstr("output logits: f32[272]"));
  const std::vector<int32_t> ids = ids_of("abcde");
  const std::vector<float> expected =
      LanguageModel(tiny_.folder.string(), {.device = Device(test_device())}).logits(ids);

  const EmptyCache empty;
  const ScopedVariable no_compiler("SNELL_CXX", "none"), no_nvrtc("SNELL_NVRTC", "none");
  const Programs programs = CompiledFile::load(file_);
  const auto run = [&](const char* name, int32_t first, int32_t count) {
    return programs.at(name).run({{"tokens", Buffer::wrap(DType::I32, {count}, &ids[first])},
                                  {"position", Buffer(std::vector{first}, {})}});
  };
  run("prefill", 0, 3);
  run("decode", 3, 1);
  EXPECT_THAT(run("decode", 4, 1).at("logits").values<float>(),
              testing::Pointwise(testing::FloatNear(1e-4F), expected));

  const Outcome explained = snell_command(tiny_, {"explain", file_, "--json"});
  EXPECT_EQ(nlohmann::json::parse(explained.out).at("decode").at("kernels").size(),
            programs.at("decode").report().kernels.size());
}

TEST_F(CliCompile, ExplainMeasuresAModelOrItsFileAndNamesTheKernels) {
  ASSERT_EQ(snell_command(tiny_, on_model("compile", tiny_, {"-o", file_})).status, 0);
  const Words flags = {"--summary", "--measure"};
  for (const Words& command :
       {on_model("explain", tiny_, flags), Words{"explain", file_, flags[0], flags[1]}}) {
    const Outcome outcome = snell_command(tiny_, command);
    EXPECT_THAT(outcome.out,
                testing::AllOf(testing::HasSubstr(" measured "),
                               testing::Not(testing::HasSubstr("estimated")),
                               testing::HasSubstr("attention"), testing::HasSubstr("layers.0.")))
        << outcome.err;
  }
}

TEST_F(CliCompile, QuantisedWeightsAreLaidOutForTheTarget) {
  const auto decode_for = [&](const Device& target) {
    const LanguageModel model(
        tiny_.folder.string(),
        {.device = "cpu", .dtype = DType::BF16, .quantize = Quantization::Q8_0, .target = target});
    return model.graphs()[0].graph.str();
  };
  EXPECT_EQ(decode_for("cpu:generic"), decode_for("cpu"));
  EXPECT_NE(decode_for(host_cuda()), decode_for("cpu"));
}

TEST_F(CliCompile, RefusesAWrongTargetOrPlaceBeforeAnyWork) {
  const Outcome target =
      snell_command(tiny_, {"compile", tiny_.folder, "-o", file_, "--target", "z80"});
  EXPECT_EQ(target.status, 1);
  EXPECT_THAT(target.err, testing::AllOf(testing::HasSubstr("'z80'"), testing::HasSubstr("avx2")));
  EXPECT_THAT(snell_command(tiny_, on_model("compile", tiny_, {"-o", file_ / "x"})).err,
              testing::HasSubstr("its folder does not exist"));
  EXPECT_FALSE(fs::exists(file_));
}

}  // namespace
}  // namespace snell
