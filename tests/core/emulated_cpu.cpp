#include "emulated_cpu.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "backends/cpu/instruction_set.hpp"
#include "graph/base.hpp"
#include "runtime/backend.hpp"
#include "runtime/system.hpp"

using namespace snell;

namespace {

/// Both sides map the memory here, so addresses mean the same to them.
constexpr uint64_t shared_address = 0x200000000000, shared_size = uint64_t{1} << 32;

/// Its arguments are the memory's file, the number of jobs, and the kernel's own.
constexpr std::string_view launcher = R"(
extern "C" {{
int open(const char*, int, ...);
u64 mmap(u64, u64, int, int, int, i64);
u64 strtoull(const char*, char**, int);
}}
int main(int count, char** words) {{
  if (mmap({0}, {1}, 3, 1, open(words[1], 2), 0) != {0}) return 2;
  u64 given[sizeof(Arguments) / 8 + 1];
  for (int i = 3; i < count; i++) given[i - 3] = strtoull(words[i], nullptr, 10);
  snell_kernel(reinterpret_cast<const Arguments*>(given), 0, strtoull(words[2], nullptr, 10));
}}
)";

class SharedMemory {
 public:
  SharedMemory() {
    const int descriptor = open(file_.path().c_str(), O_RDWR);
    void* const wanted = std::bit_cast<void*>(shared_address);
    if (ftruncate(descriptor, shared_size) != 0 ||
        mmap(wanted, shared_size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0) != wanted)
      fail("cannot map the emulated CPU's memory");
    close(descriptor);
  }

  std::string path() const { return file_.path(); }
  size_t free_bytes() const { return shared_size - used_; }
  /// It is never reused, and so is zero.
  void* take(size_t bytes) {
    const uint64_t start = used_.fetch_add(bytes / 64 * 64 + 64);
    if (start + bytes > shared_size) fail("the emulated CPU's memory is used up");
    return std::bit_cast<void*>(shared_address + start);
  }

 private:
  MemoryFile file_;
  std::atomic<uint64_t> used_ = 0;
};

SharedMemory& shared_memory() {
  static SharedMemory memory;
  return memory;
}

void run_tool(const std::vector<std::string>& command) {
  std::string message;
  if (const int status = Process(command, Process::Role::Tool).finish(message); status != 0)
    fail("{} ended with status {}:\n{}", command[0], status, message.substr(0, 4000));
}

struct Launchable : Function {
  explicit Launchable(const std::string& binary) : file(binary) {}
  MemoryFile file;
};

struct Launches : Batch {
  double run(bool) override {
    for (const Call& call : calls) {
      std::vector<std::string> command = emulator;
      command.insert(command.end(), {static_cast<const Launchable&>(*call.function).file.path(),
                                     shared_memory().path(), std::to_string(call.grid.jobs)});
      for (const uint64_t word : call.arguments) command.push_back(std::to_string(word));
      run_tool(command);
    }
    return 0;
  }

  std::vector<std::string> emulator;
  std::vector<Call> calls;
};

class EmulatedCpu : public Backend {
 public:
  EmulatedCpu(const InstructionSet& set, std::string compiler, std::vector<std::string> emulator)
      : set_(set),
        target_(describe_cpu(set, 2)),
        compiler_(std::move(compiler)),
        emulator_(std::move(emulator)) {}

  std::string name() const override { return std::string(set_.name); }
  std::string description() const override { return target_.kind; }
  const Target& target() const override { return target_; }
  double bandwidth() override { return target_.bandwidth; }

  bool shares_host_memory() const override { return false; }
  size_t free_bytes() override { return shared_memory().free_bytes(); }
  std::shared_ptr<void> allocate(size_t bytes) override {
    return {shared_memory().take(bytes), [](void*) {}};
  }
  void copy(void* to, const void* from, size_t bytes) override { std::memmove(to, from, bytes); }

  std::string compiler() const override { return fmt::format("{} for {}", compiler_, set_.name); }
  std::string compile(const std::string& source) const override {
    const MemoryFile input(target_.prelude + source +
                           fmt::format(launcher, shared_address, shared_size));
    const MemoryFile output;
    std::vector<std::string> command = {compiler_,    "-std=c++20", "-w",         "-xc++",
                                        input.path(), "-o",         output.path()};
    std::ranges::remove_copy(kernel_options(set_), std::back_inserter(command), "-nostdlib");
    run_tool(command);
    return read_file(output.path()).value_or("");
  }
  std::shared_ptr<const Function> load(const std::string& binary) override {
    return std::make_shared<Launchable>(binary);
  }
  std::unique_ptr<Batch> record(std::vector<Call> calls) override {
    auto launches = std::make_unique<Launches>();
    launches->emulator = emulator_;
    launches->calls = std::move(calls);
    return launches;
  }

 private:
  InstructionSet set_;
  Target target_;
  std::string compiler_;
  std::vector<std::string> emulator_;
};

}  // namespace

std::optional<Device> emulated_cpu(std::string_view instruction_set) {
  const InstructionSet& set =
      *std::ranges::find(instruction_sets(), instruction_set, &InstructionSet::name);
  if (set.runs_here())
    return Device(std::make_shared<EmulatedCpu>(set, "g++", std::vector<std::string>{"env"}));
  const std::string compiler = find_program("aarch64-linux-gnu-g++");
  if (set.architecture != "aarch64" || compiler.empty() || find_program("qemu-aarch64").empty())
    return std::nullopt;
  // Each runs on a core that has nothing more.
  const std::vector<std::string> emulator = {"qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu",
                                             set.features.empty() ? "cortex-a53" : "neoverse-n1"};
  return Device(std::make_shared<EmulatedCpu>(set, compiler, emulator));
}
