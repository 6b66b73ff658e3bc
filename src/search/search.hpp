// The search: it times candidates for each step, and installs the fastest that passes its checks.
#pragma once

#include <cmath>

#include "search/results.hpp"
#include "search/space.hpp"
#include "snell/program.hpp"

namespace snell {

/// A candidate for a step, with its source, its machine code and its timing.
struct Selection {
  Candidate candidate;
  Draft draft;
  std::vector<std::string> binaries;  ///< By launch.
  std::optional<Result> result;       ///< If it has been measured.
  bool was_searched = false;          ///< The search has timed a rival, or has none to time.

  double seconds() const { return result ? result->seconds : INFINITY; }
};
/// By the steps' hashes.
using Selections = std::map<Hash, Selection>;

/// The stored winners for the plan's steps, but not for those in `pinned`.
///
/// A winner whose code is what was checked on this machine is taken as it is. One that was
/// imported, or whose code has changed since, is first checked and timed as a search would, and
/// is stored again if it passes. If it cannot be checked, it is not used.
Selections stored_winners(const Plan& plan, Space& space, Results& results, Backend& backend,
                          const std::map<std::string, std::string>& pinned);

/// Improves `selections` and the executable that was made from them, until the budget is spent or
/// the caller says to stop. Results are saved as they come. `before` is what the search of plans
/// has spent and found.
SearchProgress search(Executable& executable, Space& space, Selections& selections,
                      Results& results, const CompileOptions& options, const Device& device,
                      const SearchProgress& before = {});

}  // namespace snell
