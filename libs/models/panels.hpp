// A matrix in panels: sixteen rows take turns in memory, a short run of elements each.
//
// A SIMD register then holds the same columns of many rows, and their scales in another, so that a
// product needs no sum across lanes. To the compiler it is only a view.
#pragma once

#include "snell/graph.hpp"

namespace snell::models {

inline constexpr int64_t panel_rows = 16;

/// In place, on the host. The matrix keeps its shape, and must be whole panels and whole runs.
/// A run is 1, 2 or 4 bytes.
void arrange_in_panels(const Buffer& matrix, int64_t run);
/// The matrix as it was, as a constant; or as a `stack` of so many, along one more axis.
Tensor from_panels(Graph& graph, const Buffer& matrix, int64_t run,
                   std::optional<int64_t> stack = {});

}  // namespace snell::models
