// The planner's decisions: which tensors are stored and in what order, which kernels are joined,
// and which share a launch. The cost model makes each, unless the search has overruled it.
//
// A decision is named by the structure around it, so equal layers of a model are decided alike.
#pragma once

#include <map>

#include "graph/node.hpp"

namespace snell {

struct Decisions {
  /// The options for a tensor. From `Innermost` on: it is stored with axis 0, 1, ... contiguous.
  /// Any other decision has only `Estimated` and `Opposite`.
  enum Option : uint8_t { Estimated, Opposite, Stored = Opposite, Inlined, Innermost };
  using Change = std::pair<Hash, int>;  ///< A decision's name, and an option.

  /// What a change might gain.
  struct Stake {
    double seconds = 0;  ///< The estimate of the kernels that it would change.
    double bytes = 0;    ///< That it would add to memory's traffic.
  };

  std::map<Hash, int> overruled;
  /// Whether a tensor is stored unless it is overruled, is a view, or is a product of broadcasts.
  bool stores_all = false;
  std::map<Change, Stake> open;  ///< The planner lists here the options that it did not take.

  int option(Hash name) const {
    const auto found = overruled.find(name);
    return found == overruled.end() ? Estimated : found->second;
  }
  void offer(Hash name, int other, Stake stake);
  /// Makes a decision between two options, and offers the other.
  bool decide(Hash name, bool estimated, double seconds_at_stake);

  /// `overruled` and `stores_all` as one line of text, and back.
  std::string str() const;
  static Decisions parse(const std::string& text);
};

/// By node: the name of the decision about its tensor.
std::vector<Hash> tensor_names(const GraphData& graph);

}  // namespace snell
