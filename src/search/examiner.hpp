// Checks and times the candidates for one step, in a worker process.
#pragma once

#include "search/search.hpp"
#include "search/test_data.hpp"
#include "search/worker.hpp"

namespace snell {

/// A candidate ran, and its results were not those of its terms.
class Deviation : public Error {
 public:
  Deviation(const std::string& message, double size) : Error(message), size(size) {}
  double size;  ///< The largest relative error.
};

/// Names a candidate's code, with the prelude that it is built on. Results are stored with it.
Hash code_hash(const Draft& draft, const Target& target);

/// The methods that take a selection throw Error, with the reason, if it is to be dropped.
class Examiner {
 public:
  /// `tick` is called during all long work.
  Examiner(Space& space, const Step& step, Setup setup, Worker& runner, Tick tick);

  /// Checks a selection on ordinary data, and sets its result. Returns the bytes of its stack.
  int measure(Selection& selection, double to_beat, int most_stack_bytes, double time_limit);
  /// Checks a measured selection on offsets, extreme scales and constant rows. It is judged only
  /// where the terms, in their own types, are finite and accurate.
  void check_on_hard_data(const Selection& selection);
  /// Leaves the data that the last check found a fault on out of all later checks.
  void forget_failed_data();

 private:
  struct Case {
    std::string name;
    std::vector<Reference> references;  ///< By kernel.
    Setup changes;  ///< The probes, and the patterns that differ from the ordinary ones.
  };

  void prepare_ordinary_data();
  void prepare_hard_data();
  Outcome run(const Selection& selection, Trial trial, double time_limit);

  Space& space_;
  const Step& step_;
  Setup setup_;
  Worker& runner_;
  Tick tick_;
  std::vector<Reference> references_;
  std::optional<std::vector<Case>> hard_cases_;
  std::set<std::string> failed_;  ///< The cases that the last check found a fault on.
};

}  // namespace snell
