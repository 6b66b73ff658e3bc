// The first stage of a search: it overrules the planner's decisions, one at a time, and keeps each
// change with which the whole program runs faster.
#pragma once

#include "plan/decisions.hpp"
#include "search/search.hpp"

namespace snell {

struct Planned {
  Plan plan;
  Selections selections;
  size_t arena_bytes = 0;
};
/// Plans the graph, and lists what else it could decide. Throws Error if it cannot.
using Planner = std::function<Planned(Decisions& decisions)>;

/// The decisions that won the last search of the graph with this key, if there has been one.
std::optional<Decisions> stored_decisions(Hash key, Results& results);

/// Improves `decisions` for a share of the options' budget, and saves them under the key.
/// `goes_on` is made false if the caller has asked to stop.
SearchProgress search_plans(Decisions& decisions, Hash key, const Planner& planner, Space& space,
                            Results& results, const CompileOptions& options, const Device& device,
                            bool& goes_on);

}  // namespace snell
