// Builds a program's Report: each kernel's terms, rules, schedule and time.
#pragma once

#include "search/search.hpp"

namespace snell {

Report make_report(const Graph& graph, Executable& executable, Space& space,
                   const Selections& selections, const SearchProgress& search);

}  // namespace snell
