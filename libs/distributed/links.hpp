// Timing the ranks together.
#pragma once

#include "snell/distributed.hpp"

namespace snell::distributed {

/// Each rank's number, by rank.
std::vector<double> gather_numbers(double own);

/// The least time of several calls, on the slowest rank. `prepare` comes before each, untimed.
double time_together(const std::function<void()>& call, const std::function<void()>& prepare);

/// From sums in a compiled program, as a split makes them. `groups` is as for `open_channel`.
Link measure_link(const Device& device, const std::vector<int>& groups);

}  // namespace snell::distributed
