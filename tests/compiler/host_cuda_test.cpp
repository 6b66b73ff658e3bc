// Other tests trust the host's GPU to notice what a real one would punish, so it gets kernels that
// are wrong on purpose.
#include "host_cuda.hpp"

#include <gmock/gmock.h>

#include "graph/base.hpp"
#include "snell/buffer.hpp"

namespace snell {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;

const std::string waits = "wait_for_earlier_launches();";

/// Launches `body` twice, as two jobs of 64 threads, and returns the 128 integers at `p`.
std::vector<int32_t> run(const std::string& body) {
  Backend& backend = *host_cuda().backend();
  const Buffer data(DType::I32, {128}, host_cuda());
  const std::string source = fmt::format(
      "using Arguments = Words<1>;\n"
      "FUNCTION void run_job(i64 job, i32 thread, char* shared, const Arguments& arguments) {{\n"
      "  i32* p = pointer<i32>(arguments.at[0]);\n"
      "  i32* own = p + 64 * job + thread;\n"
      "  i32* table = (i32*)shared;\n"
      "  {}\n"
      "}}\n"
      "ENTRY(64, 256)\n",
      body);
  const Call call{
      backend.load(backend.compile(source)), {2, 64}, {reinterpret_cast<uintptr_t>(data.data())}};
  backend.record({call, call})->run();
  return data.values<int32_t>();
}

void expect_fault(const std::string& body, const std::string& message) {
  EXPECT_THAT([&] { run(body); }, ThrowsMessage<std::runtime_error>(HasSubstr(message))) << body;
}

TEST(HostCuda, WarpsSeeEachOthersWritesOnlyAfterABarrier) {
  const std::string write = waits + "table[thread] = swap_lanes<4>(thread);";
  const std::string read = "*own = table[thread ^ 32] == (thread ^ 36);";
  EXPECT_THAT(run(write + "barrier();" + read), Each(1));
  EXPECT_THAT(run(write + read), Not(Each(1)));
}

TEST(HostCuda, RefusesAnAccessOutsideItsBuffer) {
  expect_fault(waits + "own[1] = 0;", "a write is outside");
  expect_fault(waits + "table[thread] = own[-1];", "a read is outside");
  expect_fault(waits + "table[thread + 1] = 0;", "a write is outside");
}

TEST(HostCuda, RefusesAMisalignedPack) {
  expect_fault(waits + "load_pack<4, true>(p + 2);", "misaligned");
  expect_fault(waits + "store_pack(p + 1, 0, 0);", "misaligned");
}

TEST(HostCuda, RefusesThreadsThatMissAShuffleOrABarrier) {
  expect_fault("if (thread != 5) swap_lanes<1>(thread);", "ended or gone elsewhere");
  expect_fault("if (thread % 2) swap_lanes<1>(0); else swap_lanes<1>(1);", "gone elsewhere");
  expect_fault("if (thread < 32) barrier(); else barrier();", "different barriers");
}

TEST(HostCuda, RefusesToUseWhatChangesBeforeTheWait) {
  expect_fault("const i32 old = *own;" + waits + "*own = old + 1;", "before the wait");
  expect_fault("*own = 1;" + waits, "before the wait");
}

TEST(HostCuda, RefusesARaceBetweenJobs) { expect_fault(waits + "p[thread] = job;", "race"); }

/// A kernel that multiplies six tiles each by itself, in parts that a test can get wrong.
struct Pipeline {
  int steps = 6;
  std::string fill = "c.fill(maps, 0, 64 * step, 0);";
  std::string step = "multiply(c.take()); wait_for_products<1>(); c.release(1);";
  std::string end = "wait_for_products<0>(); c.release(0);";
  CopyMap map = {.box_rows = 64, .columns = 16, .rows = 6 * 64, .stride = 16};

  /// The operands are all ones, so every sum should be 16 for each step.
  std::vector<float> run() const {
    Backend& backend = *host_cuda().backend();
    const Buffer ones =
        Buffer(std::vector<int16_t>(6 * 64 * 16, 0x3f80), {6 * 64 * 16}).to(host_cuda());
    const Buffer sums(DType::F32, {8, 128}, host_cuda());
    const std::string source = fmt::format(
        "using Arguments = Words<18, 64>;\n"
        "FUNCTION void run_job(i64 job, i32 thread, char*, const Arguments& arguments) {{\n"
        "  const CopyMap* maps = reinterpret_cast<const CopyMap*>(arguments.at);\n"
        "  Ring<2, 1, 64, 2, false, 128> c(0, 16384, thread, 4);\n"
        "  start_rings();\n  wait_for_earlier_launches();\n"
        "  for (int step = 0; thread >= 128 && step < 6; step++) {{ {1} }}\n"
        "  if (thread >= 128) return;\n"
        "  f32 d[4] = {{}};\n"
        "  const auto multiply = [&](u32 slot) {{\n"
        "    begin_products();\n"
        "    wgmma<1, 2, 0, 0>(d, true, tile(slot, 0, 0, 8192), tile(slot, 0, 0, 8192));\n"
        "    commit_products();\n"
        "  }};\n"
        "  f32* own = pointer<f32>(arguments.at[17]) + 128 * job + thread;\n"
        "  for (int step = 0; step < {0}; step++) {{ {2} }}\n"
        "  {3}\n"
        "  *own += d[0];\n"
        "}}\n"
        "ENTRY_WITH_RINGS(1, 160)\n",
        steps, fill, step, end);
    const auto address = [](const Buffer& x) { return reinterpret_cast<uintptr_t>(x.data()); };
    const Grid grid{.jobs = 8, .threads = 160, .shared_bytes = 16384 + 32, .maps = {map}};
    backend.record({{backend.load(backend.compile(source)), grid, {address(ones), address(sums)}}})
        ->run();
    return sums.values<float>();
  }
};

void expect_refusal(const Pipeline& pipeline, const std::string& message) {
  EXPECT_THAT([&] { pipeline.run(); }, ThrowsMessage<std::runtime_error>(HasSubstr(message)));
}

TEST(HostCuda, ProductsReadTheirSlotsAndWriteTheirSumsLate) {
  EXPECT_THAT(Pipeline().run(), Each(96));
  EXPECT_THAT(Pipeline{.step = "multiply(c.take()); c.release(0); wait_for_products<1>();"}.run(),
              Not(Each(96)));
  EXPECT_THAT(Pipeline{.end = "*own = d[0]; wait_for_products<0>(); d[0] = 0;"}.run(), Each(80));
}

TEST(HostCuda, CopiesFillWithZerosPastTheMap) {
  EXPECT_THAT((Pipeline{.map = {0, 64, 11, 5 * 64, 16}}.run()), Each(55));
}

TEST(HostCuda, RefusesAPipelineThatIsOutOfStep) {
  expect_refusal({.steps = 7}, "deadlocked");
  expect_refusal({.step = "multiply(c.take()); wait_for_products<0>();"}, "deadlocked");
  expect_refusal({.end = ""}, "a product running");
  expect_refusal({.step = "multiply(c.take() ^ 8192); wait_for_products<0>(); c.release(0);"},
                 "before its operand has arrived");
}

TEST(HostCuda, RefusesACopyThatTheEngineCannotMake) {
  expect_refusal({.fill = "c.fill(maps, 0, 64 * step, 1);"}, "a read is outside");
  expect_refusal({.fill = "c.fill(maps, 4, 64 * step, 0);"}, "misaligned");
  expect_refusal({.map = {0, 64, 12, 64, 12}}, "misaligned");
  expect_refusal({.map = {0, 264, 16, 64, 16}}, "cannot take a map");
}

}  // namespace
}  // namespace snell
