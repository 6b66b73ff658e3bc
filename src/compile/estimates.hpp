// Spreads the cost model's work for a large graph over the host's cores.
//
// Planning asks for one kernel's cost after another, and most of its time goes into the answers.
// The functions here only put answers into a Space beforehand, so they never change a plan.
#pragma once

#include "search/search.hpp"

namespace snell {

/// Rehearses fusion in rounds. Each round finds the costs that it needs next all over the graph,
/// and estimates those side by side.
void estimate_costs_in_parallel(const Graph& graph, Space& space);

/// Finds the cost model's choice of form and schedule for each kernel.
void find_first_choices_in_parallel(const Plan& plan, Space& space);

}  // namespace snell
