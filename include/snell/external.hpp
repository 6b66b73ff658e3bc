// Calling the user's own code, such as a collective, as a step of a program.
#pragma once

#include <functional>

#include "snell/graph.hpp"

namespace snell {

/// Changes a dense row-major tensor in place, in its device's memory. On a CPU it is called in
/// every run, on the run's thread, and `stream` is null. On a CUDA GPU it must only put work in
/// `stream`, which is usually being captured: that work is then replayed without another call.
using ExternalCall = std::function<void(void* data, size_t bytes, void* stream)>;

/// A copy of `x`, after `call` has changed it. A run makes all of its graph's calls, in the order
/// in which they were added, even if nothing uses their results, but none for a shape that is
/// always empty. A search and Program::time leave them out. Such a graph cannot be saved.
Tensor external(const Tensor& x, ExternalCall call);

}  // namespace snell
