// A machine whose GPU cannot be used: the command says why, and `auto` takes the CPU.
#include <dlfcn.h>
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "command.hpp"

namespace snell {
namespace {

using nlohmann::json;
using testing::HasSubstr;

class CliDevices : public testing::Test {
 protected:
  Outcome run_on(const std::string& device) const {
    return snell_command(
        tiny_, {"run", tiny_.folder, "--device", device, "--max-tokens", "1", "--json"}, "a");
  }

  json last_of_cuda() const {
    json last;
    for (const json& device : json::parse(snell_command(tiny_, {"devices", "--json"}).out)) {
      if (device.at("name").get<std::string>().starts_with("cuda")) last = device;
    }
    return last;
  }

  /// Returns what `auto` printed on stderr.
  std::string expect_unusable(const std::string& reason) const {
    EXPECT_EQ(last_of_cuda().at("usable"), false);
    EXPECT_THAT(last_of_cuda().at("description").get<std::string>(), HasSubstr(reason));
    const Outcome insisting = run_on("cuda");
    EXPECT_EQ(insisting.status, 1);
    EXPECT_THAT(insisting.err, HasSubstr(reason));
    const Outcome flexible = run_on("auto");
    EXPECT_EQ(json::parse(flexible.out).at("device"), "cpu");
    return flexible.err;
  }

  TinyModel tiny_;
};

TEST_F(CliDevices, WithNoDriverAutoTakesTheCpuQuietly) {
  if (dlopen("libcuda.so.1", RTLD_LAZY)) GTEST_SKIP() << "this machine has an NVIDIA driver";
  EXPECT_THAT(expect_unusable("no NVIDIA driver"), testing::Not(HasSubstr("warning")));
}

class CliMockDriver : public CliDevices {
 protected:
  void expect_fallback(const std::string& machine, const std::string& reason) const {
    const ScopedVariable described("MOCK_NVIDIA", machine);
    EXPECT_THAT(expect_unusable(reason),
                testing::AllOf(HasSubstr("warning: using the CPU"), HasSubstr(reason)));
  }

  ScopedVariable driver_{"LD_LIBRARY_PATH", fs::path(SNELL_MOCK_NVIDIA).parent_path()};
  ScopedVariable nvrtc_{"SNELL_NVRTC", SNELL_MOCK_NVIDIA};
};

TEST_F(CliMockDriver, AWholeMachineListsItsGpusAndNoOthers) {
  const ScopedVariable described("MOCK_NVIDIA", "12040 2 90 12");
  EXPECT_EQ(last_of_cuda(),
            json({{"name", "cuda:1"}, {"usable", true}, {"description", "Mock GPU"}}));
  EXPECT_THAT(run_on("cuda:2").err, HasSubstr("has 2 GPU"));
}

TEST_F(CliMockDriver, NoGpu) { expect_fallback("12040 0 90 12", "no device is detected"); }
TEST_F(CliMockDriver, AnOldDriver) { expect_fallback("11080 1 90 12", "CUDA 11.8"); }
TEST_F(CliMockDriver, AnOldGpu) { expect_fallback("12040 1 75 12", "sm_75"); }
TEST_F(CliMockDriver, AnNvrtcNewerThanTheDriver) {
  expect_fallback("12040 1 90 13", "for CUDA 13");
}

TEST_F(CliMockDriver, NoNvrtc) {
  const ScopedVariable absent("SNELL_NVRTC", tiny_.folder / "absent");
  expect_fallback("12040 1 90 12", "NVRTC");
}

}  // namespace
}  // namespace snell
