// The cost model. It orders candidates and supplies the first plan; the clock has the last word.
#pragma once

#include "search/usage.hpp"

namespace snell {

/// What the counts of a Usage are multiplied by.
struct Weights {
#define WEIGHT(name, gpu, stream, cpu) double name;
#include "search/weights.def"
#undef WEIGHT
};
const Weights& weights_for(const Target& target, bool is_in_stream = false);

/// The seconds that a program takes, without its launch.
double estimate(const Usage& usage, const Weights& weights, const Target& target);
/// The same for a nest, with the target's weights. Infinite if the schedule is not legal.
double estimate(const Nest& nest, const Schedule& schedule, const Target& target);
/// Seconds that no schedule of the nest is expected to beat. It is much quicker than a descent.
double least_seconds(const Nest& nest, const Target& target);

}  // namespace snell
