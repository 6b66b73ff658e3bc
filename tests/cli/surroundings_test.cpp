// What surrounds a run: the Hub, other people's files in the cache, and a container's limits.
#include <gmock/gmock.h>

#include "command.hpp"
#include "formats/mock_hub.hpp"
#include "runtime/cgroup.hpp"

namespace snell {
namespace {

class Surroundings : public testing::Test {
 protected:
  fs::path put(const fs::path& name, const std::string& text) const {
    fs::path path = cache_.folder / name;
    fs::create_directories(path.parent_path());
    std::ofstream(path) << text;
    return path;
  }

  TinyModel tiny_;
  EmptyCache cache_;
};

TEST_F(Surroundings, OnlyALargeDownloadHasABar) {
  MockHub hub;
  hub.files["tokenizer_config.json"] = "{}";
  hub.files["tokenizer.json"] =
      R"({"model": {"vocab": {"a": 7}, "merges": []}})" + std::string(2'000'000, ' ');
  const ScopedVariable endpoint("HF_ENDPOINT", hub.endpoint()), direct("no_proxy", "*");
  const ScopedVariable models("HF_HUB_CACHE", cache_.folder), online("HF_HUB_OFFLINE", "0");
  const ScopedVariable no_token("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
  const Outcome large = snell_command(tiny_, {"tokenize", "acme/tiny"}, "a");
  EXPECT_THAT(large.err, testing::HasSubstr("of 2.0 MB"));

  hub.commit = std::string(40, 'd');
  hub.files["tokenizer.json"].resize(100);
  const Outcome small = snell_command(tiny_, {"tokenize", "acme/tiny"}, "a");
  EXPECT_EQ(small.out, "[7]\n");
  EXPECT_EQ(small.err, "");
}

TEST_F(Surroundings, PruningTheCacheRemovesOnlySnellsOwnFiles) {
  const std::string hash(32, 'a');
  const fs::path kernels = cache_.path / "kernels";
  put(kernels / std::string(32, 'b'), "snell kernel 1 0123456789abcdef\ncode");
  put(kernels / (std::string(32, 'b') + ".123"), "snell kernel 1 0123");
  put(kernels / "split-0123456789abcdef", "2 parts");
  put(kernels / "snell-0123456789abcdef-0123456789abcdef.partial", "snell");
  std::vector<fs::path> theirs = {put(kernels / "matmul.cu", "mine"), put(kernels / hash, "mine"),
                                  put(kernels / "split-k.cu", "mine"), kernels / "empty folder",
                                  kernels / std::string(32, 'c')};
  fs::create_directory(theirs[3]);
  fs::create_symlink(put("elsewhere", "snell kernel 1"), theirs[4]);

  EXPECT_EQ(snell_command(tiny_, {"cache", "prune"}).status, 0);
  EXPECT_EQ(std::distance(fs::directory_iterator(kernels), {}), 9);
  EXPECT_EQ(snell_command(tiny_, {"cache", "prune", "--days", "0"}).status, 0);
  const std::vector<fs::path> left(fs::directory_iterator(kernels), {});
  EXPECT_THAT(left, testing::UnorderedElementsAreArray(theirs));
}

TEST_F(Surroundings, TheTightestLimitOfAControlGroupAndItsParentsCounts) {
  put("proc/self/cgroup", "0::/job/step\n");
  put("sys/fs/cgroup/job/step/memory.max", "max\n");
  put("sys/fs/cgroup/job/step/cpu.max", "max 100000\n");
  EXPECT_EQ(cgroup_free_bytes(cache_.folder), std::nullopt);
  EXPECT_EQ(cgroup_cores(cache_.folder), std::nullopt);

  put("sys/fs/cgroup/memory.max", "9000\n");
  put("sys/fs/cgroup/job/memory.max", "1000\n");
  put("sys/fs/cgroup/job/memory.current", "900\n");
  put("sys/fs/cgroup/job/memory.stat", "anon 300\nfile 600\ninactive_file 400\nactive_file 100\n");
  put("sys/fs/cgroup/job/cpu.max", "150000 100000\n");
  EXPECT_EQ(cgroup_free_bytes(cache_.folder), 600);
  EXPECT_EQ(cgroup_cores(cache_.folder), 1.5);
}

TEST_F(Surroundings, AContainerOfVersionOneSeesItsOwnGroupAsTheTopOne) {
  put("proc/self/cgroup", "4:memory:/docker/abc\n3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  put("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(cgroup_free_bytes(cache_.folder), std::nullopt);
  EXPECT_EQ(cgroup_cores(cache_.folder), std::nullopt);

  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n");
  put("sys/fs/cgroup/memory/memory.usage_in_bytes", "900\n");
  put("sys/fs/cgroup/memory/memory.stat", "inactive_file 50\ntotal_inactive_file 200\n");
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n");
  EXPECT_EQ(cgroup_free_bytes(cache_.folder), 300);
  EXPECT_EQ(cgroup_cores(cache_.folder), 2);
}

TEST_F(Surroundings, AModelMustFitTheContainersMemory) {
  const ScopedVariable groups("MOCK_CGROUP", put("memory.max", "12345\n").parent_path());
  const ScopedVariable mock("LD_PRELOAD", SNELL_CONTAINER);
  const ScopedVariable despite_the_mock("ASAN_OPTIONS", "verify_asan_link_order=0");
  const Outcome outcome =
      snell_command(tiny_, {"run", tiny_.folder, "--device", "cpu", "--dtype", "f16"}, "a");
  EXPECT_THAT(outcome.err, testing::HasSubstr("and 12345 are free"));
}

}  // namespace
}  // namespace snell
