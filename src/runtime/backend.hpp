// What a backend provides: a description of the machine, memory, a compiler and a way to launch.
#pragma once

#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "snell/program.hpp"
#include "target/target.hpp"

namespace snell {

class Library;
using Libraries = std::vector<std::shared_ptr<const Library>>;

/// A loaded kernel.
struct Function {
  virtual ~Function() = default;
  int stack_bytes = 0;  ///< Local memory for each GPU thread: mostly spilled registers.
};

struct Call {
  std::shared_ptr<const Function> function;
  Grid grid;
  std::vector<uint64_t> arguments;  ///< Addresses, then the symbols' values.
  /// A chain's jobs must all run at once. Its first argument is the address of a u32 to be zeroed.
  bool is_chain = false;

  bool has_stream() const { return !is_chain && grid.has_stream(); }
};

/// A copy to the device, from the start of memory that `Backend::allocate_on_host` gave.
struct Upload {
  void* to;
  const void* from;
  size_t bytes;
};

/// Calls that are issued at once, and run in order.
struct Batch {
  virtual ~Batch() = default;
  /// Returns when they are done, with the seconds that they took if `timed`.
  virtual double run(bool timed = false) = 0;
  /// An asynchronous run: `start`, then `wait`. The uploads come after all earlier work on the
  /// device and before the calls. Later work, including copies, is ordered after it.
  virtual void start(std::span<const Upload> uploads) {
    for (const auto& [to, from, bytes] : uploads) std::memcpy(to, from, bytes);
    run();
  }
  virtual void wait() {}
};

/// Every method may be called from any thread.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string name() const = 0;
  virtual std::string description() const = 0;
  virtual const Target& target() const = 0;
  virtual double bandwidth() = 0;
  /// The vendor libraries that are installed. `compile` and `load` also accept the text of their
  /// offers.
  virtual Libraries libraries() const { return {}; }

  /// Whether a call's function may be a `Library::Function` that works in this device's memory.
  virtual bool takes_external_calls() const { return false; }

  /// What `compile` makes code for, such as "avx2" or "sm_90".
  virtual std::string instruction_set() const { return name(); }
  /// Why code for an instruction set cannot run here. Empty if it can.
  virtual std::string obstacle(const std::string& set) const {
    return set == instruction_set() ? "" : "its code is for " + set + ", not " + instruction_set();
  }

  /// Whether kernels work on the host's own memory.
  virtual bool shares_host_memory() const = 0;
  virtual size_t free_bytes() = 0;
  /// Zeroed, and aligned to 64 bytes at least. Throws OutOfMemory.
  virtual std::shared_ptr<void> allocate(size_t bytes) = 0;
  /// Host memory that kernels can write to, though slowly. Null if the device has none.
  virtual std::shared_ptr<void> allocate_on_host(size_t /*bytes*/) { return nullptr; }
  /// Either side may be the host's memory or the device's.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;

  /// Names the compiler and its options: with the source, it determines the machine code.
  virtual std::string compiler() const = 0;
  /// Builds the prelude followed by `source`. Needs no context on the device.
  virtual std::string compile(const std::string& source) const = 0;
  virtual std::shared_ptr<const Function> load(const std::string& binary) = 0;
  virtual std::unique_ptr<Batch> record(std::vector<Call> calls) = 0;
  /// Runs the calls in the caller's queue and does not wait, or else on the caller's threads.
  virtual void issue(std::vector<Call> calls, const Invocation& /*caller*/) {
    record(std::move(calls))->run();
  }
  /// Waits for all the work in a caller's queue. Returns false at once if the queue is being
  /// captured.
  virtual bool finish(void* /*queue*/) { return true; }
  /// The device's own queue, in which batches run and copies are made. Null if it has none.
  virtual void* own_queue() { return nullptr; }
};

/// Host memory with the guarantees of Backend::allocate.
std::shared_ptr<void> allocate_host(size_t bytes);

}  // namespace snell
