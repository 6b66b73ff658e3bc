// A machine whose GPU cannot be used: the command says why, and `auto` takes the CPU.
#include <dlfcn.h>
#include <gmock/gmock.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "backends/cuda/cuda.hpp"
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

TEST_F(CliMockDriver, AnNvrtcOlderThanTheGpu) {
  expect_fallback("12040 1 120 12", "cannot build for sm_120");
}

/// Its versions are above those of any real NVRTC that the machine has.
TEST_F(CliDevices, TheNewestNvrtcThatSuitsTheDriverAndTheGpuIsChosen) {
  const auto install = [&](const std::string& place, int major, const std::string& rest) {
    const fs::path folder = tiny_.folder / place;
    fs::create_directories(folder);
    fs::copy_file(SNELL_MOCK_NVIDIA, folder / ("libnvrtc.so." + std::to_string(major)));
    std::ofstream(folder / "version") << major << " " << rest;
  };
  install("toolkit/lib64", 12, "90 89");
  install("venv/lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib", 12, "91 90");
  install("venv/lib/python3.12/site-packages/nvidia/cu13/lib", 13, "90 90");
  const ScopedVariable toolkit("CUDA_HOME", tiny_.folder / "toolkit");
  const ScopedVariable venv("VIRTUAL_ENV", tiny_.folder / "venv");
  const ScopedVariable unchosen("SNELL_NVRTC", "");
  // In a process of its own: the loader would give an open mock to whoever asks for NVRTC by name.
  const auto print_choices = [] {
    for (const auto& [driver, capability] : {std::pair(12, 90), {12, 89}, {13, 90}})
      std::cerr << Nvrtc(driver, capability).description(capability).substr(0, 12);
    std::_Exit(0);
  };
  EXPECT_EXIT(print_choices(), testing::ExitedWithCode(0), "NVRTC 12.91 NVRTC 12.90 NVRTC 13.90");
}

TEST_F(CliMockDriver, NoNvrtc) {
  const ScopedVariable absent("SNELL_NVRTC", tiny_.folder / "absent");
  expect_fallback("12040 1 90 12", "NVRTC");
}

}  // namespace
}  // namespace snell
