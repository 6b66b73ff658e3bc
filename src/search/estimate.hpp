// The cost model. It orders candidates and supplies the first plan; the clock has the last word.
#pragma once

#include "tile/layout.hpp"

namespace snell {

/// The seconds that a nest takes, without its launch. Infinite if the schedule is not legal.
double estimate(const Nest& nest, const Schedule& schedule, const Target& target);

}  // namespace snell
