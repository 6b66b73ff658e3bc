#include "backends/cpu/cpu.hpp"

#include <algorithm>
#include <cstring>

#include "backends/cpu/instruction_set.hpp"
#include "backends/cpu/pool.hpp"
#include "graph/base.hpp"
#include "runtime/library.hpp"
#include "runtime/system.hpp"

namespace snell {
namespace {

struct CpuFunction : Function {
  std::shared_ptr<void> entry;
};

class CpuBatch : public Batch {
 public:
  CpuBatch(std::shared_ptr<Pool> pool, std::vector<Call> calls, Team team = nullptr)
      : pool_(std::move(pool)), team_(team), calls_(std::move(calls)), tasks_(calls_.size()) {
    for (size_t i = 0; i < calls_.size(); i++) {
      if (dynamic_cast<const Library::Function*>(calls_[i].function.get())) continue;
      void* entry = static_cast<const CpuFunction&>(*calls_[i].function).entry.get();
      tasks_[i].entry = reinterpret_cast<decltype(Pool::Task::entry)>(entry);
      tasks_[i].arguments = calls_[i].arguments.data();
      tasks_[i].jobs = calls_[i].grid.jobs;
    }
  }

  double run(bool) override {
    const Stopwatch watch;
    size_t first = 0;
    for (size_t i = 0; i < tasks_.size(); i++) {
      if (tasks_[i].entry) continue;
      pool_->run(std::span(tasks_).subspan(first, i - first), team_);
      static_cast<const Library::Function&>(*calls_[i].function).launch(calls_[i], nullptr);
      first = i + 1;
    }
    pool_->run(std::span(tasks_).subspan(first), team_);
    return watch.seconds();
  }

 private:
  std::shared_ptr<Pool> pool_;
  Team team_;
  std::vector<Call> calls_;
  std::vector<Pool::Task> tasks_;
};

constexpr int64_t read_job_bytes = 1 << 16;

/// Reads memory to measure bandwidth. memchr uses the widest loads that the machine has.
void read_memory(const void* start, int64_t first, int64_t end) {
  const void* volatile found = std::memchr(static_cast<const char*>(start) + first * read_job_bytes,
                                           0, (end - first) * read_job_bytes);
  static_cast<void>(found);
}

const InstructionSet* find_instruction_set(std::string_view name) {
  const auto found = std::ranges::find(instruction_sets(), name, &InstructionSet::name);
  return found == instruction_sets().end() ? nullptr : &*found;
}

class Cpu : public Backend {
 public:
  Cpu(const InstructionSet& set, int threads)
      : set_(set),
        name_(&set == &host_instruction_set() ? "cpu" : fmt::format("cpu:{}", set.name)),
        target_(describe_cpu(set, threads)),
        options_(kernel_options(set)),
        pool_(std::make_shared<Pool>(threads)) {}

  std::string name() const override { return name_; }
  std::string description() const override { return target_.kind; }
  const Target& target() const override { return target_; }
  bool takes_external_calls() const override { return true; }

  std::string instruction_set() const override { return std::string(set_.name); }
  std::string obstacle(const std::string& name) const override {
    const InstructionSet* set = runs_here_ ? find_instruction_set(name) : &set_;
    if (set && (set == &set_ ? runs_here_ : set->runs_here())) return "";
    return fmt::format("this CPU cannot run code for {}", set ? set->name : name);
  }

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
    return fmt::format("{} {}", environment("SNELL_CXX"), join(options_, " "));
  }
  std::string compile(const std::string& source) const override {
    const bool crosses = !runs_here_ && set_.architecture != host_instruction_set().architecture;
    return compile_for_host(
        target_.prelude + source, options_,
        crosses ? fmt::format("{}-linux-gnu-g++", set_.architecture) : find_host_compiler());
  }

  std::shared_ptr<const Function> load(const std::string& binary) override {
    if (!runs_here_) return nullptr;
    auto function = std::make_shared<CpuFunction>();
    function->entry = load_code(binary, "snell_kernel");
    return function;
  }

  std::unique_ptr<Batch> record(std::vector<Call> calls) override {
    return std::make_unique<CpuBatch>(pool(), std::move(calls));
  }

  void issue(std::vector<Call> calls, const Invocation& caller) override {
    CpuBatch(pool(), std::move(calls), caller.team).run(false);
  }

 private:
  std::shared_ptr<Pool> pool() const {
    if (!runs_here_) fail("cannot run, since {}", obstacle(instruction_set()));
    return pool_;
  }

  const InstructionSet& set_;
  const bool runs_here_ = set_.runs_here();
  std::string name_;
  Target target_;
  std::vector<std::string> options_;
  std::shared_ptr<Pool> pool_;
};

}  // namespace

std::shared_ptr<Backend> open_cpu(int threads, std::optional<std::string_view> instruction_set) {
  const InstructionSet* set =
      instruction_set ? find_instruction_set(*instruction_set) : &host_instruction_set();
  if (!set) {
    fail("'{}' is not one of the CPUs' instruction sets: {}", *instruction_set,
         join(instruction_sets(), ", ", [](const InstructionSet& x) { return x.name; }));
  }
  return std::make_shared<Cpu>(*set, threads);
}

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

std::string compile_for_host(const std::string& source, const std::vector<std::string>& options,
                             const std::string& compiler) {
  const MemoryFile input(source);
  const MemoryFile output;
  std::vector<std::string> command = {compiler,     "-std=c++20", "-pipe",           "-shared",
                                      "-fPIC",      "-w",         "-fno-exceptions", "-xc++",
                                      input.path(), "-o",         output.path()};
  command.insert(command.end(), options.begin(), options.end());
  std::string message;
  const int status = Process(command, Process::Role::Tool).finish(message);
  std::string library = read_file(output.path()).value_or("");
  if (status != 0 || library.empty())
    fail("{} could not build a kernel:\n{}", command[0], message.substr(0, 4000));
  return library;
}

}  // namespace snell
