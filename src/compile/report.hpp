// Builds a program's Report: each kernel's terms, rules, schedule and time.
#pragma once

#include "search/search.hpp"

namespace snell {

Report make_report(Executable& executable, Space& space, const Selections& selections,
                   const Target& target);

}  // namespace snell
