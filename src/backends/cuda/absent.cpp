// A backend for cross-compiling: it builds code for a GPU in another machine, and cannot run it.
#include <cstring>

#include "backends/cuda/cuda.hpp"
#include "graph/base.hpp"

namespace snell {
namespace {

class AbsentGpu : public Backend {
 public:
  explicit AbsentGpu(const CudaHardware& hardware)
      : hardware_(hardware), target_(describe_cuda(hardware)) {}

  std::string name() const override { return "cuda:" + instruction_set(); }
  std::string description() const override { return hardware_.name; }
  const Target& target() const override { return target_; }
  double bandwidth() override { return hardware_.bandwidth; }
  std::string instruction_set() const override { return hardware_.instruction_set(); }
  std::string obstacle(const std::string&) const override {
    return name() + " stands for another machine's GPU";
  }

  bool shares_host_memory() const override { return true; }
  size_t free_bytes() override { return SIZE_MAX; }
  std::shared_ptr<void> allocate(size_t bytes) override { return allocate_host(bytes); }
  void copy(void* to, const void* from, size_t bytes) override { std::memmove(to, from, bytes); }

  std::string compiler() const override { return nvrtc_.description(hardware_.capability); }
  std::string compile(const std::string& source) const override {
    return nvrtc_.compile(target_.prelude + source, hardware_.capability);
  }
  std::shared_ptr<const Function> load(const std::string&) override { return nullptr; }
  std::unique_ptr<Batch> record(std::vector<Call>) override {
    fail("cannot run, since {}", obstacle(""));
  }

 private:
  static constexpr int newest_cuda = 13;
  CudaHardware hardware_;
  Target target_;
  Nvrtc nvrtc_{newest_cuda, hardware_.capability};
};

}  // namespace

std::shared_ptr<Backend> open_absent_gpu(std::string_view instruction_set) {
  // The cost model uses one representative card for each generation.
  const CudaHardware cards[] = {
      {"sm_80, as an A100", 80, 108, 2048, 1.41e9, 40 << 20, 2039e9, 163 << 10},
      {"sm_86, as an A10", 86, 72, 1536, 1.695e9, 6 << 20, 600e9, 99 << 10},
      {"sm_89, as an L40S", 89, 142, 1536, 2.52e9, 96 << 20, 864e9, 99 << 10},
      {"sm_90, as an H100", 90, 132, 2048, 1.98e9, 50 << 20, 3350e9, 227 << 10}};
  for (const CudaHardware& card : cards) {
    if (card.instruction_set() == instruction_set) return std::make_shared<AbsentGpu>(card);
  }
  fail("'{}' is not one of the GPUs' instruction sets: {}", instruction_set,
       join(cards, ", ", [](const CudaHardware& card) { return card.instruction_set(); }));
}

}  // namespace snell
