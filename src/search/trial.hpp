// Runs one step on its own, on test data. A Setup describes the data, a Trial is one candidate to
// run on it, and a Bench holds the data on a device and runs the trials.
#pragma once

#include "graph/scalar.hpp"
#include "runtime/backend.hpp"
#include "runtime/system.hpp"

namespace snell {

struct Operand {
  enum class Use : uint8_t {
    Read,
    ReadCold,  ///< A real run finds it outside the cache.
    Filled,    ///< Every element is written.
    Updated,   ///< Only some elements are written.
  };
  DType type = DType::F32;
  Use use = Use::Read;
  int64_t count = 0;
  std::string pattern;          ///< Bytes that are repeated to fill the tensor.
  std::vector<int64_t> probes;  ///< The elements to report after a run.

  size_t bytes() const { return static_cast<size_t>(count) * size_of(type); }
  void fields(auto& visit) { visit(type, use, count, pattern, probes); }
};

struct Setup {
  std::vector<Operand> operands;
  std::vector<int64_t> symbols;
  void fields(auto& visit) { visit(operands, symbols); }
};

/// A candidate within this factor of the best gets more timed runs, and has its large outputs too
/// compared between two runs.
inline constexpr double near_best = 1.15;

struct Trial {
  struct Launch {
    std::string binary;
    Grid grid;
    void fields(auto& visit) { visit(binary, grid); }
  };
  std::vector<Launch> launches;
  std::vector<size_t> temporaries;   ///< Their bytes.
  double to_beat = 0;                ///< The best candidate's seconds so far.
  int most_stack_bytes = INT32_MAX;  ///< A candidate with more is not run.
  /// If there are any, the candidate is not timed, but is run once on each, for its probes. An
  /// operand with no pattern keeps its values.
  std::vector<Setup> other_data;
  void fields(auto& visit) { visit(launches, temporaries, to_beat, most_stack_bytes, other_data); }
};

struct Outcome {
  double seconds = 0;
  std::vector<Scalar> probed;
  int stack_bytes = 0;
  void fields(auto& visit) { visit(seconds, probed, stack_bytes); }
};

/// A setup in a device's memory.
class Bench {
 public:
  /// `idle` is the time since the device last ran anything, for this bench or an earlier one.
  Bench(Backend& backend, Setup setup, Stopwatch& idle);
  /// Throws Error if the candidate leaves an element unwritten, or two runs differ.
  Outcome run(const Trial& trial);

 private:
  void fill(void* memory, const std::string& pattern, size_t bytes);
  /// The calls of one run, on copy `round` of the cold operands.
  std::vector<Call> calls(const std::vector<Call>& launches, size_t round) const;
  /// The operand's bytes. If there are more than `most_bytes`, pieces that are spread evenly from
  /// its first byte to its last.
  std::string excerpt(size_t operand, size_t most_bytes);
  std::vector<Scalar> check(Batch& once, bool is_near_best);
  /// Runs on `data` in place of the setup's, and appends its probes' values.
  void probe(Batch& once, const Setup& data, std::vector<Scalar>& probed);
  Scalar read(size_t operand, int64_t index);
  std::vector<Call> load(const Trial& trial);
  double time(const std::vector<Call>& launches, double once, double to_beat);

  Backend& backend_;
  Setup setup_;
  Stopwatch& idle_;
  std::vector<std::vector<std::shared_ptr<void>>> copies_;  ///< By operand.
  std::vector<std::shared_ptr<void>> temporaries_;
  std::unique_ptr<Batch> last_timed_;  ///< Must be destroyed before `temporaries_`.
};

}  // namespace snell
