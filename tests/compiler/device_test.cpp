// Opening devices, and what they say when something is missing. tests/cli has the cases that need a
// stand-in for the NVIDIA driver.
#include "devices.hpp"
#include "runtime_support.hpp"

namespace snell {
namespace {

using namespace runtime_support;

TEST(Devices, AWrongNameOrNumberOfThreadsIsRefused) {
  for (const char* name :
       {"", "tpu", "CPU", "cuda:", "cuda:-1", "cuda:0x", "cuda:99999999999", "vulkan:", "vulkan0"})
    EXPECT_THAT([&] { return Device(name); }, throws("is not a device")) << name;
  EXPECT_THAT([] { return Device("cpu", -1); }, throws("threads", "-1"));
}

TEST(Devices, AnyNumberOfThreadsGivesTheRightAnswer) {
  const Squares squares;
  for (const int threads : {1, 7}) {
    const Program program = compile(squares.graph, {.device = Device("cpu", threads)});
    EXPECT_THAT(program.device().description(),
                testing::EndsWith(std::to_string(threads) + " threads"));
    EXPECT_TRUE(agrees(squares.graph, program, squares.inputs));
  }
}

TEST(Devices, OutOfMemoryGivesBothSizesAndTheDeviceStaysUsable) {
  for (const Device& device : test_devices()) {
    EXPECT_THAT(
        [&] {
          return Buffer(DType::F32, {1000000, 10000000}, device);
        },
        testing::ThrowsMessage<OutOfMemory>(
            testing::ContainsRegex("40000000000000 bytes are needed and [0-9]+ are free")));
    EXPECT_THROW(Buffer(DType::F64, {INT64_MAX, INT64_MAX}, device), OutOfMemory);
    EXPECT_EQ(Buffer(DType::I32, {3}, device).values<int>(), std::vector({0, 0, 0}));
  }
}

TEST(Devices, WithNoCompilerOnlyCachedKernelsRunAndTheCpuSaysWhatIsMissing) {
  const EmptyCache cache;
  const ScopedVariable unchosen("SNELL_CXX", "");
  const Squares squares;
  const auto compiling = [&] { return compile(squares.graph, {.device = "cpu"}); };
  compiling();
  const ScopedVariable path("PATH", cache.folder);
  EXPECT_TRUE(agrees(squares.graph, compiling(), squares.inputs));

  const EmptyCache cold;
  EXPECT_THAT(compiling, throws("needs a C++ compiler", "SNELL_CXX"));
  EXPECT_THAT(list_devices().at(0),
              testing::FieldsAre("cpu", false, testing::HasSubstr("needs a C++ compiler")));
}

TEST(Devices, ACompilerThatIsAbsentOrFailsIsNamed) {
  const EmptyCache cache;
  const auto compiling = [] { compile(Squares().graph, {.device = "cpu"}); };
  const ScopedVariable absent("SNELL_CXX", "no-such-c++");
  EXPECT_THAT(compiling, throws("no-such-c++", "SNELL_CXX"));
  const std::string script = cache.script("echo 'no such option' >&2; exit 1");
  const ScopedVariable failing("SNELL_CXX", script);
  EXPECT_THAT(compiling, throws(script, "no such option"));
}

TEST(Devices, ACompilerThatWritesNothingLeavesNothingInTheCache) {
  const EmptyCache cache;
  const Squares squares;
  const auto compiling = [&] { return compile(squares.graph, {.device = "cpu"}); };
  const std::string script = cache.script("exit 0");
  const ScopedVariable chosen("SNELL_CXX", script);
  EXPECT_THAT(compiling, throws(script, "could not build"));
  cache.script(R"(c++ "$@")");
  EXPECT_TRUE(agrees(squares.graph, compiling(), squares.inputs));
}

}  // namespace
}  // namespace snell
