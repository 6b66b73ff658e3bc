// Measuring candidates, and putting the fastest right ones in place.
#pragma once

#include "search/results.hpp"
#include "search/space.hpp"
#include "snell/program.hpp"

namespace snell {

/// A way to run a step.
struct Selection {
  Candidate candidate;
  Draft draft;
  std::vector<std::string> binaries;  ///< By launch.
  std::optional<Result> result;       ///< If it has been measured.
};
/// By the steps' hashes.
using Selections = std::map<Hash, Selection>;

/// Improves `selections` and the executable that was made from them, until the budget is spent or
/// the caller says to stop. Results are saved as they come.
SearchProgress search(Executable& executable, Space& space, Selections& selections,
                      Results& results, const CompileOptions& options, const Device& device);

}  // namespace snell
