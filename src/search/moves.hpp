// Getting about among the schedules of one nest.
#pragma once

#include <random>

#include "tile/layout.hpp"

namespace snell {

using Random = std::mt19937_64;
inline size_t draw(Random& random, size_t count) { return random() % count; }

/// How a form's stages are launched. All of their schedules must agree on that, so no move of one
/// schedule changes it.
enum class Launching : uint8_t {
  Plain,
  Streamed,  ///< The last stage is a stream.
  Hosted,    ///< It also runs the earlier stages.
};

// starts.cpp
/// Whether no axis has digits for much more than its extent.
bool is_snug(const Nest& nest, const Target& target, const Schedule& schedule);
/// A few plausible, legal schedules that are far apart.
std::vector<Schedule> starting_schedules(const Nest& nest, const Target& target, bool thorough,
                                         Launching launching = Launching::Plain);

// moves.cpp
/// The schedule that the cost model likes best, by descent from those starts. `thorough` also tries
/// pairs of moves. There is always a plain one.
std::optional<Schedule> best_schedule(const Nest& nest, const Target& target, bool thorough,
                                      Launching launching = Launching::Plain);
/// Makes the moves that lower the estimate, until none does.
Schedule descend(const Nest& nest, const Target& target, Schedule schedule);
/// The legal schedules that are one move away.
std::vector<Schedule> neighbours(const Nest& nest, const Target& target, const Schedule& schedule);
/// A legal schedule that is a few random moves away.
Schedule wander(const Nest& nest, const Target& target, Schedule schedule, int moves,
                Random& random);

}  // namespace snell
