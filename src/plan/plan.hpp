// A plan is a program cut into steps, and the storage that they work on.
#pragma once

#include "plan/region.hpp"

namespace snell {

/// Where a tensor lives. Tensors that are made in place share a slot.
struct Slot {
  enum class Kind : uint8_t {
    Input,
    Output,
    Constant,
    State,
    Folded,  ///< Made from constants alone, once.
    Scratch,
  };
  Kind kind;
  Param param;
  std::string name;
  Buffer data;    ///< A constant's or a state's.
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
};

struct Plan {
  Signature signature;
  std::vector<Slot> slots;
  std::vector<Step> steps;

  std::string str() const;
};

/// The limit is on the scratch slots that are alive at once. A plan may fail to keep to it.
Plan make_plan(const Graph& graph, const CostModel& cost,
               std::optional<size_t> memory_limit = std::nullopt);

}  // namespace snell
