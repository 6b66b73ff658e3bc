// What the compiler's cost model expects of a graph.
#pragma once

#include "snell/program.hpp"

namespace snell {

/// The seconds of one run at the symbols' typical sizes, without its external calls. It plans and
/// schedules the kernels, but builds none and reads no data, so the device may be absent.
double estimate_seconds(const Graph& graph, const CompileOptions& options = {});

}  // namespace snell
