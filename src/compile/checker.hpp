// The option `check`: every kernel of a run is compared with its terms, on the caller's own data.
#pragma once

#include "runtime/executable.hpp"

namespace snell {

/// Whether $SNELL_CHECK turns the option on for every program.
bool environment_asks_for_checks();

/// The returned function runs a step, and throws Error with the kernel's name if its results
/// deviate from the reference. `target` says which roundings the caller permits.
StepRunner make_checker(const Device& device, const Target& target);

}  // namespace snell
