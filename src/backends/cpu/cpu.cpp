#include "backends/cpu/cpu.hpp"

#include <cstring>
#include <numeric>

#include "backends/cpu/pool.hpp"
#include "backends/prelude/preludes.hpp"
#include "graph/base.hpp"
#include "runtime/system.hpp"

namespace snell {
namespace {

/// Contraction is off so that only the generator decides where a rounding is skipped.
const std::vector<std::string> kernel_options = {"-O2",
                                                 "-march=native",
                                                 "-ffp-contract=off",
                                                 "-fno-math-errno",
                                                 "-fno-trapping-math",
                                                 "-fno-tree-vectorize",
                                                 "-nostdlib",
                                                 "-lm"};

Target describe_cpu(int threads) {
  Target target{.units = threads, .lanes = 4, .registers = 32};
#if defined(__x86_64__)
  const bool wide = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  target.lanes = wide ? 16 : __builtin_cpu_supports("avx2") ? 8 : 4;
  target.registers = wide ? 32 : 16;
  target.dots = {.exist = wide ? __builtin_cpu_supports("avx512vnni") != 0 : target.lanes == 8,
                 .takes_signed = !wide};
#endif
  target.kind = fmt::format("{}, {} lanes, {} threads", host_model(), target.lanes, threads);
  std::vector<int> numbers(target.lanes);
  std::iota(numbers.begin(), numbers.end(), 0);
  target.prelude = fmt::format(
      "#define FUNCTION inline __attribute__((always_inline))\n#define LANES {}\n#define "
      "LANE_NUMBERS {{{}}}\n{}{}{}",
      target.lanes, join(numbers, ", "), prelude::scalar, prelude::simd, prelude::bytes);
  target.cycle_seconds = 1 / 3e9;
  target.issue_rate = 2;
  target.cache_rate = 24;
  target.cache_bytes = 32 << 20;
  target.bandwidth = std::min(15e9 * threads, 100e9);
  target.launch_seconds = 0.5e-6;
  return target;
}

struct CpuFunction : Function {
  std::shared_ptr<void> entry;
};

class CpuBatch : public Batch {
 public:
  CpuBatch(std::shared_ptr<Pool> pool, std::vector<Call> calls)
      : pool_(std::move(pool)), calls_(std::move(calls)), tasks_(calls_.size()) {
    for (size_t i = 0; i < calls_.size(); i++) {
      void* entry = static_cast<const CpuFunction&>(*calls_[i].function).entry.get();
      tasks_[i].entry = reinterpret_cast<decltype(Pool::Task::entry)>(entry);
      tasks_[i].arguments = calls_[i].arguments.data();
      tasks_[i].jobs = calls_[i].grid.jobs;
    }
  }

  double run(bool) override {
    const Stopwatch watch;
    pool_->run(tasks_);
    return watch.seconds();
  }

 private:
  std::shared_ptr<Pool> pool_;
  std::vector<Call> calls_;
  std::vector<Pool::Task> tasks_;
};

constexpr int64_t read_job_bytes = 1 << 16;

/// The library's search for a byte reads with the widest loads that the machine has.
void read_memory(const void* start, int64_t first, int64_t end) {
  const void* volatile found = std::memchr(static_cast<const char*>(start) + first * read_job_bytes,
                                           0, (end - first) * read_job_bytes);
  static_cast<void>(found);
}

class Cpu : public Backend {
 public:
  explicit Cpu(int threads)
      : target_(describe_cpu(threads)), pool_(std::make_shared<Pool>(threads)) {}

  std::string name() const override { return "cpu"; }
  std::string description() const override { return target_.kind; }
  const Target& target() const override { return target_; }

  double bandwidth() override {
    const size_t bytes = std::min(size_t{1} << 30, host_free_bytes() / 4);
    const std::shared_ptr<void> memory = allocate_host(bytes);
    std::memset(memory.get(), 1, bytes);
    Pool::Task task{read_memory, memory.get(), static_cast<int64_t>(bytes) / read_job_bytes};
    double best = 0;
    for (int round = 0; round < 8; round++) {
      const Stopwatch watch;
      pool_->run({&task, 1});
      best = std::max(best, static_cast<double>(bytes) / watch.seconds());
    }
    return best;
  }

  bool shares_host_memory() const override { return true; }
  size_t free_bytes() override { return host_free_bytes(); }
  std::shared_ptr<void> allocate(size_t bytes) override { return allocate_host(bytes); }
  void copy(void* to, const void* from, size_t bytes) override { std::memmove(to, from, bytes); }

  std::string compiler() const override {
    return fmt::format("{} {} {}", environment("SNELL_CXX"), join(kernel_options, " "),
                       host_features());
  }
  std::string compile(const std::string& source) const override {
    return compile_for_host(target_.prelude + source, kernel_options);
  }

  std::shared_ptr<const Function> load(const std::string& binary) override {
    auto function = std::make_shared<CpuFunction>();
    function->entry = load_code(binary, "snell_kernel");
    return function;
  }

  std::unique_ptr<Batch> record(std::vector<Call> calls) override {
    return std::make_unique<CpuBatch>(pool_, std::move(calls));
  }

 private:
  Target target_;
  std::shared_ptr<Pool> pool_;
};

}  // namespace

std::shared_ptr<Backend> open_cpu(int threads) { return std::make_shared<Cpu>(threads); }

std::string find_host_compiler() {
  if (const std::string chosen = environment("SNELL_CXX"); !chosen.empty()) {
    if (find_program(chosen).empty())
      fail("cannot find the C++ compiler '{}' that SNELL_CXX names", chosen);
    return chosen;
  }
  for (const char* name : {"c++", "g++", "clang++"}) {
    if (!find_program(name).empty()) return name;
  }
  fail(
      "the CPU needs a C++ compiler, and there is no c++, g++ or clang++ on PATH: install one, or "
      "set SNELL_CXX");
}

std::string compile_for_host(const std::string& source, const std::vector<std::string>& options) {
  const MemoryFile input(source);
  const MemoryFile output;
  std::vector<std::string> command = {
      find_host_compiler(), "-std=c++20", "-pipe",      "-shared", "-fPIC",      "-w",
      "-fno-exceptions",    "-xc++",      input.path(), "-o",      output.path()};
  command.insert(command.end(), options.begin(), options.end());
  std::string message;
  const int status = Process(command, Process::Role::Tool).finish(message);
  std::string library = read_file(output.path()).value_or("");
  if (status != 0 || library.empty())
    fail("{} could not build a kernel:\n{}", command[0], message.substr(0, 4000));
  return library;
}

}  // namespace snell
