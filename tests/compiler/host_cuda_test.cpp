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

}  // namespace
}  // namespace snell
