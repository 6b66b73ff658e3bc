// Choosing a mesh, and the colours to split across it.
#pragma once

#include "workload.hpp"

namespace snell::distributed {

struct Candidate {
  Choice choice;
  Cost cost;
};

/// The best few that fit, the fastest first. If none does, throws OutOfMemory.
std::vector<Candidate> search_splits(const Workload& workload, const Cluster& cluster);

/// Throws Error for one that does not suit the graph or the number of devices.
Choice choice_of(const Analysis& analysis, const Split& split, int devices);
Plan plan_of(const Analysis& analysis, const Candidate& candidate);

}  // namespace snell::distributed
