// Spreads the cost model's work for a large graph over the host's cores.
//
// This only puts answers into a Space before they are asked for, so it never changes a plan.
#pragma once

#include "search/search.hpp"

namespace snell {

/// Finds the cost model's choice of form and schedule for each kernel of the steps that are not
/// `chosen`.
void find_first_choices_in_parallel(const Plan& plan, const Selections& chosen, Space& space);

}  // namespace snell
