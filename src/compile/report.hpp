// The account that a compiled program gives of itself.
#pragma once

#include "search/search.hpp"

namespace snell {

Report make_report(Executable& executable, Space& space, const Selections& selections,
                   const Target& target);

}  // namespace snell
