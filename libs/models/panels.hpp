// A matrix in panels: each sixteen rows are interleaved in memory, a short run of elements apiece.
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
/// A constant that reads the panels in the original order. With `stack`, it has a leading axis for
/// that many stacked matrices.
Tensor from_panels(Graph& graph, const Buffer& matrix, int64_t run,
                   std::optional<int64_t> stack = {});

/// The `run` for a part of a quantised matrix: each lane takes four bytes of codes, or one scale.
inline int64_t panel_run(const std::string& part) { return part.starts_with("codes") ? 4 : 1; }

}  // namespace snell::models
