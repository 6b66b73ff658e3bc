// Timing on a model of a GPU whose driver is slow to load kernels, and whose clocks drop meanwhile.
#include "search/trial.hpp"

#include <gtest/gtest.h>

#include <thread>

#include "runtime/system.hpp"

namespace snell {
namespace {

class DrowsyGpu : public Backend {
 public:
  explicit DrowsyGpu(bool says_so) : target_{.bandwidth = 1, .slows_when_idle = says_so} {}

  std::string name() const override { return "drowsy"; }
  std::string description() const override { return name(); }
  std::string compiler() const override { return name(); }
  const Target& target() const override { return target_; }
  double bandwidth() override { return 1; }
  bool shares_host_memory() const override { return false; }
  size_t free_bytes() override { return 0; }
  std::shared_ptr<void> allocate(size_t) override { return nullptr; }
  void copy(void*, const void*, size_t) override {}
  std::string compile(const std::string& source) const override { return source; }
  std::shared_ptr<const Function> load(const std::string&) override {
    std::this_thread::sleep_for(std::chrono::milliseconds(600));
    return std::make_shared<Function>();
  }
  std::unique_ptr<Batch> record(std::vector<Call>) override { return std::make_unique<Run>(*this); }

  static constexpr double awake = 1e-3, asleep = 3e-3;

 private:
  struct Run : Batch {
    explicit Run(DrowsyGpu& on) : gpu(on) {}
    double run(bool) override {
      if (std::exchange(gpu.idle_, {}).seconds() > 0.5) gpu.busy_ = {};
      return gpu.busy_.seconds() > 0.2 ? awake : asleep;
    }
    DrowsyGpu& gpu;
  };

  Target target_;
  Stopwatch idle_, busy_;
};

TEST(Trials, AreAllTimedAtFullClocks) {
  const Trial trial{.launches = {{"", {.jobs = 1}}}, .to_beat = 1};
  for (const bool says_so : {true, false}) {
    DrowsyGpu gpu(says_so);
    Stopwatch rest;
    Bench bench(gpu, {}, rest);
    for (int round = 0; round < 2; round++)
      EXPECT_EQ(bench.run(trial).seconds, says_so ? DrowsyGpu::awake : DrowsyGpu::asleep) << round;
  }
}

}  // namespace
}  // namespace snell
