// Where a scan may stand in a kernel. It runs along a free axis, outside every fold and every other
// scan, and all the scans of a kernel run along one axis in one direction.
#pragma once

#include "algebra/term.hpp"

namespace snell {

/// Whether the scans of a kernel's root, if it has any, are placed like that.
bool can_run_scans(const Term& root);
/// `substitute` for a term that may have scans. Null unless each scan's axis becomes an index that
/// visits its positions in turn from the first, as a flip, a shift or a padding does.
Term substitute_in_scans(const Term& term, const std::map<int, Expr>& axes);

}  // namespace snell
