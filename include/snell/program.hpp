// Compiling a graph, and running the result.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "snell/graph.hpp"

namespace snell {

struct SearchProgress {
  double elapsed_seconds = 0;
  double budget_seconds = 0;
  int measured = 0;          ///< Candidates that were right, and were timed.
  int dropped = 0;           ///< Candidates that failed to build, faulted, hung or were wrong.
  double first_seconds = 0;  ///< The kernels' total time for one run, when the search began.
  double best_seconds = 0;   ///< The same with the winners so far.
  int plans = 0;  ///< Plans that were timed: ways to fuse the graph, and to lay out and launch it.
};

/// Overrules the compiler, to study it. The names and the schedules' notation are not stable.
struct Steering {
  std::set<std::string> rules_off;
  /// Fixed schedules by kernel name, both spelled as in a report. These kernels are not searched.
  std::map<std::string, std::string> pins;
  /// Whether to start from the plan that fuses nothing. Only a search then leaves that plan.
  bool stores_all = false;
  /// Whether a search keeps the plan that it starts from, and tries only its kernels' schedules.
  bool keeps_plan = false;
  /// Whether a Hopper GPU runs the steps as one persistent kernel. If unset, a search decides.
  std::optional<bool> chains;
};

struct CompileOptions {
  /// How long to measure candidates. With none, stored winners and the cost model decide.
  std::chrono::duration<double> search{0};
  /// By default, the GPU that holds the graph's constants or state, else "auto".
  std::optional<Device> device;
  /// Whether the search may choose a vendor's kernel, where its library is installed.
  bool libraries = true;
  /// Whether products of f32 matrices may round their operands to TF32's 11 significant bits.
  bool tf32 = false;
  /// With 16 or 8, activations that multiply integer-quantised weights may be rounded to integers
  /// of that width, block by block, so that dot instructions can be used. With 0 they may not.
  int activation_bits = 0;
  /// The most bytes that intermediates may take, at the symbols' typical sizes. To keep to it, some
  /// are freed and recomputed later. If that is not enough, compile throws OutOfMemory.
  std::optional<size_t> memory_limit;
  /// Inputs like the real ones: the search takes sizes, indices and masks from them, and from the
  /// state as it stands. The search leaves the state as it found it.
  Buffers examples;
  /// Called at least five times a second during a search. Returning false ends the search.
  std::function<bool(const SearchProgress&)> on_progress;
  Steering steering;
  /// Whether every run compares each kernel with its terms in f64, on the run's own data, and
  /// throws Error with the name of one that deviates. It is slow. SNELL_CHECK=1 turns it on too.
  bool check = false;
};

/// One launch: a kernel, or several independent ones that start together.
struct KernelReport {
  std::string name;                ///< The hash of its canonical form.
  int count = 0;                   ///< How often one run launches it.
  std::string terms;               ///< What it computes, in index notation.
  std::vector<std::string> rules;  ///< The rewrites that led to it.
  std::string schedule;
  double estimated_seconds = 0;
  std::optional<double> measured_seconds;  ///< Known after a search, or `Program::measure`.
  std::optional<double> deviation;  ///< Its relative error against the unoptimised terms in f64.
  double limit_seconds = 0;         ///< Its bytes over the device's bandwidth.
  double bytes = 0;                 ///< What one launch reads and writes, each byte counted once.
  double operations = 0;            ///< Arithmetic in one launch; a multiply-add counts as two.
  /// Whether a loop's bounds depend on data. If so, every figure but the measured time assumes that
  /// the loop runs halfway.
  bool work_varies = false;
  std::vector<size_t> feeds;  ///< The kernels that read what it writes, by place in the list.
  std::vector<std::string> tensors;  ///< The inputs, outputs and state that it uses, by name.
  std::string source;
  std::string tiles;          ///< Its stages in the tile IR. A file does not keep it.
  std::vector<Label> labels;  ///< Those of the ops that its launches compute, each once.
  /// Whether this compilation's search ended before it had timed a second candidate for it.
  bool missed_by_search = false;

  /// The time of all its launches in one run: as measured, or else as estimated.
  double total_seconds() const { return count * measured_seconds.value_or(estimated_seconds); }
  /// Its labels in one line, shortened.
  std::string origin() const;
};

struct Report {
  std::vector<KernelReport> kernels;  ///< In the order of their first launches.
  /// For each launch of a run in turn, its kernel's place in that list. A file does not keep it.
  std::vector<size_t> launches;
  size_t chained_launches = 0;  ///< How many of those are stages of a persistent kernel instead.
  std::string chain_source;     ///< Of that kernel. A file does not keep it.
  /// The device's peak rates in the cost model, per second: bytes from memory, ordinary operations,
  /// and operations on matrix or dot instructions (0 if it has none).
  double bandwidth = 0, plain_rate = 0, product_rate = 0;
  size_t scratch_bytes = 0;  ///< The arena of intermediates, at the symbols' typical sizes.
  SearchProgress search;     ///< How this compilation's search ended.
  /// Where a run's time goes: a table of the `most` slowest kernels, and what a search left out.
  std::string summary(size_t most = 20) const;
  /// An account of each kernel, with its source if asked, and then the summary.
  std::string str(bool with_source = false) const;
};

/// Calls `work(data)` on up to so many threads, and waits for them, as OpenMP's `GOMP_parallel`
/// does.
using Team = void (*)(void (*work)(void*), void* data, unsigned threads, unsigned flags);

/// A run on the caller's memory and in the caller's queue, which is how a framework calls a
/// program. Tensors are dense and on the program's device, and on a GPU they are aligned to 16
/// bytes. What is written overlaps nothing else. None of this is checked.
struct Invocation {
  std::vector<int64_t> symbols;  ///< In the order of their declaration, without the fixed ones.
  std::vector<void*> inputs;     ///< In the order of their declaration. Null if it is empty.
  std::vector<void*> outputs;    ///< In the order of their names.
  void* scratch = nullptr;       ///< Of `scratch_bytes`, aligned to 256 bytes on a GPU.
  /// If `checks_indices`: a byte that becomes 1 if every index was in range and every other check
  /// passed, and else 0.
  void* in_range = nullptr;
  void* stream = nullptr;  ///< A CUDA stream, which may be capturing.
  /// Optional: an int32_t that holds 0. If `in_range` becomes 0, this is then the place of the
  /// reason in `check_messages`.
  void* failed_check = nullptr;
  /// Optional, on a CPU: the framework's own threads, which then work in place of Snell's. Its
  /// threads spin for a while after its own work, and would else compete for the cores.
  Team team = nullptr;
};

struct Port {
  std::string name;
  DType type = DType::F32;
  Shape shape;
};

struct Ports {
  std::vector<Port> inputs, outputs;  ///< In the orders of an Invocation.
  std::vector<Port> updates;          ///< The state and the inputs that a run overwrites.
};

/// A shared handle to a compiled graph. Runs from several threads take turns.
class Program {
 public:
  /// Returns when the run is done. The results are new buffers on the host, except for those named
  /// in `outputs`, which are written there. Buffers on the program's device are used in place.
  Buffers run(const Buffers& inputs = {}, const Buffers& outputs = {}) const;
  /// Begins a run, and returns a function that waits for it, and gives its results or throws its
  /// error. On a GPU this waits for nothing, if no result on the host is over 4 KB. Inputs on the
  /// host may be changed at once. Runs on one device take place in the order of their starts.
  [[nodiscard]] std::function<Buffers()> start(const Buffers& inputs = {},
                                               const Buffers& outputs = {}) const;
  /// On a GPU it returns once the launches are in the stream, and waits for nothing.
  void issue(const Invocation& invocation) const;
  Ports ports() const;
  /// Checks the inputs' types and shapes, and gives the symbols' values. It reads no data.
  std::vector<int64_t> symbols(const Buffers& inputs) const;
  std::vector<std::vector<int64_t>> output_shapes(const std::vector<int64_t>& symbols) const;
  size_t scratch_bytes(const std::vector<int64_t>& symbols) const;
  /// Whether a run checks any data: indices that may be out of range, integer divisors that may be
  /// zero, or a condition given to Graph::require.
  bool checks_indices() const;
  /// The reasons that a failed check can give. The first is always an index out of range.
  std::vector<std::string> check_messages() const;
  /// The device's total seconds for one run on each of these inputs, issued back to back. The state
  /// is updated by each run, and the results are dropped.
  double time(const std::vector<Buffers>& inputs) const;
  const Report& report() const;
  /// The report with every kernel's time as measured now, in the order of a run. Inputs that
  /// `examples` lacks are zeros, at the symbols' typical sizes. The state and the updated inputs
  /// are put back afterwards, so no other run may be under way.
  Report measure(const Buffers& examples = {}) const;
  Device device() const;
  /// False for one that was neither compiled nor loaded.
  explicit operator bool() const { return data_ != nullptr; }

  /// A CompiledFile of this program alone.
  void save(const std::filesystem::path& path) const;
  static Program load(const std::filesystem::path& path, std::string_view device = "auto",
                      int threads = 0);

 private:
  friend Program compile(const Graph& graph, const CompileOptions& options);
  friend struct CompiledFile;
  struct Data;
  Data& data() const;
  std::shared_ptr<Data> data_;
};

Program compile(const Graph& graph, const CompileOptions& options = {});

using Programs = std::map<std::string, Program>;

/// Programs in one file, with their graphs, weights, plans and machine code. Loading one runs that
/// code, so trust it as you would a shared library.
struct CompiledFile {
  /// State is saved as it stands. What the programs share is saved once, and is shared again when
  /// they are loaded. A file that is there already is replaced all at once.
  static void save(const std::filesystem::path& path, const Programs& programs);
  /// Needs no compiler, unless the device cannot run the code: the graphs are then compiled again.
  /// `device` and `threads` are as for Device, but "auto" prefers the kind that the code is for.
  static Programs load(const std::filesystem::path& path, std::string_view device = "auto",
                       int threads = 0);
  /// Reads no weights, and needs no device.
  static CompiledFile inspect(const std::filesystem::path& path);

  std::string instruction_set;  ///< Such as "avx2" or "sm_90".
  std::string hardware;
  std::map<std::string, Report> reports;

 private:
  struct Parts;
};

}  // namespace snell
