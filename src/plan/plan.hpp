// A plan is a program cut into steps, and the storage that they work on.
#pragma once

#include "plan/region.hpp"

namespace snell {

/// A tensor's storage. A tensor that is computed in place shares the slot of the one it overwrites.
struct Slot {
  enum class Kind : uint8_t {
    Input,
    Output,
    Constant,
    State,
    Folded,  ///< Computed from constants alone, once, at load.
    Scratch,
  };
  Kind kind;
  Param param;
  std::string name;
  Buffer data;    ///< The contents, for a constant or a state.
  int port = -1;  ///< Which of the user's inputs or outputs it is.
};

/// Independent kernels, which are launched together.
struct Step {
  std::vector<std::shared_ptr<const Kernel>> kernels;
  std::vector<int> slots;   ///< The parameters of each kernel in turn.
  std::vector<int> writes;  ///< The slots that are written.
  Hash hash = 0;
  bool at_load = false;
  /// The external calls that follow the launch, each on a slot that it wrote.
  std::vector<std::pair<int, std::shared_ptr<const ExternalCall>>> afterwards;
  std::vector<int> nodes;  ///< Those of the graph that it computes. A file does not keep them.
};

struct Plan {
  Signature signature;
  std::vector<Slot> slots;
  std::vector<Step> steps;

  std::string str() const;
};

/// Recomputes some regions, into new slots, until the scratch bytes that are live at once are under
/// the limit, or as near as it can get. The regions' tensors are indices into `slots`. The slots in
/// `exact` are never recomputed.
void keep_within(double limit, std::vector<Region>& order, std::vector<Slot>& slots,
                 std::set<int> exact, const CostModel& cost);

/// `memory_limit` bounds the bytes of the scratch slots that are live at once. It is a goal: the
/// plan may exceed it.
Plan make_plan(const Graph& graph, const CostModel& cost,
               std::optional<size_t> memory_limit = std::nullopt);
Plan make_plan(const Graph& graph, const CostModel& cost, std::optional<size_t> memory_limit,
               Decisions& decisions);

}  // namespace snell
