// A plan with machine code for each step: what a Program runs.
#pragma once

#include <mutex>

#include "plan/plan.hpp"
#include "runtime/arena.hpp"
#include "runtime/chain.hpp"
#include "snell/program.hpp"

namespace snell {

/// A step that is about to run.
struct StepRun {
  const Plan& plan;
  const Step& step;
  const Routine& routine;
  const std::vector<int64_t>& symbols;
  const std::vector<void*>& addresses;  ///< By slot.
  std::function<void()> launch;         ///< Runs its kernels, and waits for them.
};
/// Launches a step, and may look at the memory before and after.
using StepRunner = std::function<void(const StepRun&)>;

class Executable {
 public:
  /// `routines` are by the steps' hashes. Runs the steps that need only constants. With a
  /// `step_runner`, those and the steps of every run go through it one by one.
  Executable(Plan plan, const Device& device, std::map<Hash, Routine> routines,
             StepRunner step_runner = {});

  Buffers run(const Buffers& inputs, const Buffers& outputs);
  /// As Program::start, but does nothing and returns an empty function if it would have to wait.
  std::function<Buffers()> start(const Buffers& inputs, const Buffers& outputs);
  void issue(const Invocation& invocation);
  /// The plan without the steps that ran at load.
  const Plan& plan() const { return plan_; }
  /// The plan including the steps that ran at load.
  Plan whole_plan() const;
  const std::map<Hash, Routine>& routines() const { return routines_; }
  const std::optional<Chain>& chain() const { return chain_; }
  /// From now on, whole runs take the steps that it has from it, and not from their routines.
  void set_chain(std::optional<Chain> chain);
  /// The arena's size for the intermediates alone.
  size_t scratch_bytes(const std::vector<int64_t>& symbols);

  // For the search and for reports. Tracing and timing change the state as a run does.

  /// It drops the chain, which has the step's old kernels in it.
  void replace(Hash step, Routine routine);
  /// Runs one step at a time. Before each, calls `visit` with the step and the addresses of all
  /// slots.
  void trace(const Buffers& inputs,
             const std::function<void(const Step&, const std::vector<void*>&)>& visit);
  /// The device's total seconds for one run on each set of inputs.
  double time(std::span<const Buffers> inputs);
  /// The device's seconds for each step of one run, in which each is started and awaited alone.
  std::vector<double> time_steps(const Buffers& inputs);
  /// The next run that needs one allocates it again.
  void free_arena();

 private:
  /// What a recorded batch depends on.
  struct Binding {
    std::vector<int64_t> symbols;
    std::vector<void*> outside;  ///< By slot: its address, or null if it is in the arena.
    bool operator==(const Binding&) const = default;
  };

  /// A batch for one asynchronous run. It has host memory of its own, so a later run cannot
  /// overwrite its inputs or its results.
  struct AsyncRun {
    struct OnHost {
      std::shared_ptr<void> memory;
      size_t bytes = 0;
    };
    std::map<int, OnHost> on_host;  ///< By slot: an input on its way, or a mailbox.
    std::shared_ptr<void> arena;
    std::vector<int64_t> symbols;
    std::vector<void*> addresses;
    std::unique_ptr<Batch> batch;  ///< For those symbols and addresses.

    void* reserve(int slot, size_t bytes, Backend& backend);
  };

  void run_steps_at_load();
  /// Buffers for all the outputs: those that are given, and new ones.
  Buffers results_for(const std::vector<int64_t>& symbols, const Buffers& outputs) const;
  void check_accesses(const std::vector<int64_t>& symbols);
  Binding binding_for(std::vector<int64_t> symbols, const Buffers& inputs,
                      const Buffers& outputs) const;
  Binding binding_for(const Buffers& inputs) const {
    return binding_for(plan_.signature.bind(inputs), inputs, {});
  }
  /// One lease for each slot, and then one for each temporary of each step, and a chain's counter.
  std::vector<Lease> leases(const Binding& binding) const;
  void lay_out_scratch(const std::vector<int64_t>& symbols);
  void bind(Binding binding, const Buffers& inputs);
  void use_mailbox(Binding& binding, const Buffers& results);
  std::shared_ptr<AsyncRun> idle_run(const std::vector<int64_t>& symbols);
  /// Whether a run's results are all where they belong once its batch has ended.
  bool needs_no_copies_after(const Binding& binding, const Buffers& inputs) const;
  bool is_updated(const Slot& slot) const;
  /// Passes each step and its calls to `visit`. `addresses` is indexed like the result of `leases`.
  void for_each_step(const std::vector<int64_t>& symbols, const std::vector<void*>& addresses,
                     const std::function<void(const Step&, std::vector<Call>&)>& visit) const;
  std::vector<Call> all_calls(const std::vector<int64_t>& symbols,
                              const std::vector<void*>& addresses) const;
  Batch* batch();
  void run_step_by_step(const std::vector<int64_t>& symbols, const std::vector<void*>& addresses);

  Plan plan_;
  std::vector<Step> steps_at_load_;
  Device device_;
  Backend& backend_;
  std::map<Hash, Routine> routines_;
  std::optional<Chain> chain_;
  StepRunner step_runner_;
  std::map<int, Buffer> resident_;  ///< By slot: constants and state, on the device.

  std::mutex mutex_;
  std::optional<std::vector<int64_t>> checked_symbols_;
  std::shared_ptr<void> arena_;
  size_t arena_bytes_ = 0;
  /// By slot: host memory that a kernel writes a small result straight into, since a copy from the
  /// device would take some 10 us.
  std::map<int, std::shared_ptr<void>> mailbox_;
  std::optional<Binding> bound_;
  std::vector<void*> addresses_;  ///< Indexed like the result of `leases`.
  /// The intermediates' offsets in the caller's scratch memory, for the latest values of the
  /// symbols.
  struct {
    std::optional<std::vector<int64_t>> symbols;
    std::vector<Lease> leases;
    size_t bytes = 0;
  } scratch_;
  std::unique_ptr<Batch> batch_;
  std::vector<std::shared_ptr<AsyncRun>> async_runs_;  ///< The longest unused first.
};

/// The size of a tensor for these values of the symbols.
size_t bytes_of(const Param& param, std::span<const int64_t> symbols);

}  // namespace snell
