// What a choice of colours means for each heavy node: its layout, its stage and its turn.
#pragma once

#include "mesh.hpp"

namespace snell::distributed {

struct Choice {
  Mesh mesh;
  std::vector<std::pair<int, Dimensions>> colours;  ///< The earlier ones prevail.
};

/// Where a buffer lives already.
struct Home {
  Layout layout;
  int stage = 0;
};
using Homes = std::map<int, Home>;

/// By node. `weights` says by node what the stages should have equal shares of.
std::vector<int> assign_stages(const Analysis& analysis, int count,
                               const std::vector<double>& weights, const Homes& homes = {});

struct Place {
  Layout loops;   ///< Those that are split.
  Layout layout;  ///< Of its value: the same, less the folded loops.
  int stage = 0;
  /// Micro-batch m is computed at tick + m. A value reaches other stages a tick after it is made.
  int tick = 0;
  int turns = 1;           ///< The micro-batches in which it is computed.
  bool is_shared = false;  ///< A result that one rank gives to all.

  /// The tick at which the last of its value is made.
  int last_tick() const { return tick + turns - 1; }
  Layout layout_for(const Read& read) const {
    return loops.mapped([&](const Cut& cut) { return read.axes[cut.axis]; });
  }
};

/// By node.
std::vector<Place> place(const Analysis& analysis, const Choice& choice,
                         const std::vector<int>& stages, const Homes& homes = {});

}  // namespace snell::distributed
