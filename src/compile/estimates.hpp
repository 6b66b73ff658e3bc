// Spreads the cost model's work for a large graph over the host's cores.
//
// Planning asks for one kernel's cost after another, and most of its time goes into the answers.
// The functions here only put answers into a Space beforehand, so they never change a plan.
#pragma once

#include "search/search.hpp"

namespace snell {

/// Fuses parts of the graph side by side, and keeps the costs that they asked for. Most of fusion's
/// decisions are local, so the plan of the whole graph then finds most of its costs there.
void estimate_costs_in_parallel(const Graph& graph, Space& space);

/// Finds the cost model's choice of form and schedule for each kernel of the steps that are not
/// `chosen`.
void find_first_choices_in_parallel(const Plan& plan, const Selections& chosen, Space& space);

}  // namespace snell
