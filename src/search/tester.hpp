// Checks and times the candidates for one step, in a worker process.
#pragma once

#include "search/search.hpp"
#include "search/test_data.hpp"
#include "search/worker.hpp"

namespace snell {

/// Thrown if a candidate ran, and its results differ from the reference.
class Deviation : public Error {
 public:
  Deviation(const std::string& message, double size) : Error(message), size(size) {}
  double size;  ///< The largest relative error.
};

/// The hash of a candidate's source and the target's prelude. It is stored with each result.
Hash code_hash(const Draft& draft, const Target& target);

/// The methods that take a selection throw Error, with the reason, if it is to be dropped.
class Tester {
 public:
  /// `tick` is called during all long work.
  Tester(Space& space, const Step& step, Setup setup, Worker& runner, Tick tick);

  /// Checks and times a selection on ordinary data, and sets its result. Returns the bytes of stack
  /// that each of its threads uses.
  int measure(Selection& selection, double to_beat = INFINITY, int most_stack_bytes = INT32_MAX,
              double time_limit = 30);
  /// Checks a measured selection on offsets, extreme scales and constant rows. It is judged only
  /// where the terms, in their own types, are finite and accurate.
  void check_on_hard_data(const Selection& selection);
  /// Excludes the hard cases that the last check failed on from all later checks.
  void forget_failed_data();

 private:
  void prepare_ordinary_data();
  void prepare_hard_data();
  Outcome run(const Selection& selection, Trial trial, double time_limit);

  Space& space_;
  const Step& step_;
  Setup setup_;
  Worker& runner_;
  Tick tick_;
  std::vector<Reference> references_;
  /// Their operands have a pattern only where it differs from that in `setup_`.
  std::optional<std::vector<HardCase>> hard_cases_;
  std::set<std::string> failed_;  ///< The hard cases that the last check failed on.
};

}  // namespace snell
