// One rank's part of a graph.
#pragma once

#include "collectives.hpp"
#include "placement.hpp"

namespace snell::distributed {

/// Gives this rank's shard of a constant or a state.
using ShardSource = std::function<Buffer(const Node&, const Place&)>;

/// Every rank goes through the same steps in the same order, and leaves out those of other stages.
/// So the collectives of any two ranks are in one order, and none can wait for ever.
Graph rank_graph(const Analysis& analysis, const std::vector<Place>& places,
                 const Collectives& collectives, const ShardSource& shard_of);

}  // namespace snell::distributed
