// Overruling the compiler from the command line, and the command on Vulkan.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "command.hpp"
#include "snell/ops.hpp"

namespace snell {
namespace {

using nlohmann::json;
using testing::HasSubstr;

class CliSteering : public testing::Test {
 protected:
  CliSteering() {
    Graph graph;
    graph.output("y", logsumexp(graph.input("x", {64, 100}), 1));
    graph.save(file_);
  }

  Outcome explain(Words flags, const std::string& device = "cpu") const {
    flags.insert(flags.begin(), {"explain", file_, "--device", device, "--json"});
    return snell_command(tiny_, flags);
  }

  static json kernel_of(const Outcome& outcome) {
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return json::parse(outcome.out).at("graph").at("kernels").at(0);
  }

  TinyModel tiny_;
  const std::string file_ = tiny_.folder / "graph";
};

TEST_F(CliSteering, APinnedScheduleIsUsedAndAWrongOneIsExplained) {
  const std::string name = kernel_of(explain({})).at("name");
  EXPECT_EQ(kernel_of(explain({"--pin", name + "=f0 i0:r3"})).at("schedule"), "f0 i0:r3");
  const Outcome illegal = explain({"--pin", name + "=f0 i0:l3"});
  EXPECT_EQ(illegal.status, 1);
  EXPECT_THAT(illegal.err, HasSubstr("not a legal schedule"));
  EXPECT_EQ(explain({"--pin", "f0 i0:r3"}).status, 2);
  EXPECT_THAT(explain({"--pin", "0123456789abcdef=f0 -"}).err, HasSubstr("0123456789abcdef"));
}

TEST_F(CliSteering, ARuleThatIsOffLeadsToNoKernelOfAModel) {
  const auto rules = [&](const Words& flags) {
    const Outcome outcome = snell_command(tiny_, on_model("explain", tiny_, flags));
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome.out;
  };
  EXPECT_THAT(rules({}), HasSubstr("shrink"));
  EXPECT_THAT(rules({"--rule-off", "shrink", "--rule-off", "shrink-select"}),
              testing::Not(HasSubstr("shrink")));
  EXPECT_THAT(explain({"--rule-off", "shrunk"}).err, HasSubstr("not one of the rules"));
}

class CliVulkan : public CliSteering {
 protected:
  void SetUp() override {
    for (const json& device : json::parse(snell_command(tiny_, {"devices", "--json"}).out)) {
      if (!device.at("name").get<std::string>().starts_with("vulkan")) continue;
      if (!device.at("usable")) GTEST_SKIP() << device.at("description");
      return;
    }
  }

  ScopedVariable lavapipe_{"SNELL_TEST_LAVAPIPE", "1"};
};

TEST_F(CliVulkan, AModelGivesTheCpusGreedyTokens) {
  if (!runs_slow_tests()) GTEST_SKIP() << "slow: set SNELL_TEST_MODELS=whole";
  const auto answer = [&](const char* device) {
    const Outcome outcome = snell_command(
        tiny_, {"run", tiny_.folder, "--device", device, "--raw", "--prompt", "abcde",
                "--temperature", "0", "--max-tokens", "8", "--no-speculation", "--json"});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return json::parse(outcome.out);
  };
  const json result = answer("vulkan");
  EXPECT_EQ(result.at("device"), "vulkan:0");
  EXPECT_EQ(result.at("output_ids").size(), 8);
  EXPECT_EQ(result.at("output_ids"), answer("cpu").at("output_ids"));
}

TEST_F(CliVulkan, TheSoftwareDriverThatMiscomputesIsRefused) {
  if (snell_command(tiny_, {"devices"}).out.find("llvmpipe") == std::string::npos)
    GTEST_SKIP() << "lavapipe is not installed";
  const ScopedVariable as_a_user("SNELL_TEST_LAVAPIPE", "");
  // Software devices come last.
  const json last = json::parse(snell_command(tiny_, {"devices", "--json"}).out).back();
  EXPECT_EQ(last.at("usable"), false);
  const Outcome outcome =
      snell_command(tiny_, {"run", tiny_.folder, "--device", last.at("name").get<std::string>(),
                            "--prompt", "a", "--max-tokens", "1"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("wrong results"));
}

TEST_F(CliVulkan, KernelsAreShownAsMetal) {
  EXPECT_EQ(explain({"--metal"}).status, 2);
  const Outcome outcome = explain({"--metal"}, "vulkan");
  if (outcome.err.find("no spirv-cross") != std::string::npos) GTEST_SKIP() << outcome.err;
  EXPECT_THAT(kernel_of(outcome).at("source").get<std::string>(), HasSubstr("kernel void"));
}

}  // namespace
}  // namespace snell
