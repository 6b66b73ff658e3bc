// Getting about among the schedules of one nest.
#pragma once

#include <random>

#include "schedule/schedule.hpp"

namespace snell {

using Random = std::mt19937_64;
inline size_t draw(Random& random, size_t count) { return random() % count; }

/// A few plausible schedules that are far apart.
std::vector<Schedule> starting_schedules(const Nest& nest, const Target& target, bool thorough);
/// The schedule that the cost model likes best, by descent from a few starts. `thorough` also tries
/// pairs of moves.
Schedule best_schedule(const Nest& nest, const Target& target, bool thorough);
/// A legal schedule that is a few random moves away.
Schedule wander(const Nest& nest, const Target& target, Schedule schedule, int moves,
                Random& random);

}  // namespace snell
