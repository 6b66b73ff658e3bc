// A graph as loops, and which of them can be split together.
//
// Every primitive is a nest of loops: one for each axis of its result, and one for each axis that
// it folds. A loop runs along an axis of some operands. Loops that are tied in this way, from one
// primitive to the next, have one *colour*, and a split is a choice of colours.
#pragma once

#include <array>
#include <deque>

#include "snell/origin.hpp"

namespace snell::distributed {

/// An axis is divided among ranks in so many equal runs. A reshape of [heads, size] into one axis
/// keeps the heads as its units.
struct Units {
  Dim count;
  int64_t typical = 0;
};
bool divides(const Dim& a, const Dim& b);

struct Loop {
  Dim extent;
  std::array<int, 3> axes = {-1, -1, -1};  ///< Of each operand, if it runs along one.
  Dim units = extent;                      ///< The finest division that those axes share with it.
  bool splits = true;
  bool is_indexed = false;  ///< Its positions are data, which each rank must mask.
  int colour = -1;
};

/// A use of a heavy node, perhaps through light ones.
struct Read {
  int source;
  std::vector<int> axes;   ///< By the reader's loop: the axis of the source, or -1.
  std::vector<Dim> units;  ///< Likewise.
};

struct Node {
  enum class Kind : uint8_t {
    Input,
    Constant,
    State,
    Literal,
    Iota,
    View,
    Map,
    Scan,
    Reduce,
    Gather,
    Scatter,
    Result,  ///< An output or an update.
  };
  Kind kind;
  Tensor tensor;
  Origin origin;
  std::vector<int> operands;
  int target = -1;  ///< What a result updates.

  int rank = 0;
  std::vector<Loop> loops;                     ///< The result's axes come first.
  double elements = 0, bytes = 0, volume = 0;  ///< At typical sizes. The last is the loops'.
  /// A light node is never sent: it is made again from its sources, in any layout that is wanted.
  bool is_light = false;
  std::vector<Read> reads;
  /// A decision that comes from floats, whose rounding may differ from rank to rank.
  bool is_decision = false;

  bool is_buffer() const { return kind == Kind::Constant || kind == Kind::State; }
};

struct Colour {
  const Units* units = nullptr;
  std::vector<std::pair<int, int>> loops;  ///< Nodes and their loops, in order.
};

class Analysis {
 public:
  explicit Analysis(const Graph& graph);
  Analysis(const Analysis&) = delete;

  const Units* units_for(const Dim& count);
  /// The colours that an axis of any tensor has.
  std::vector<int> colours_of(int node, int axis) const;

  Graph graph;
  std::vector<Node> nodes;  ///< By the tensors' numbers, and then the results.
  std::vector<int> heavy;   ///< Those that are needed and not light, in order.
  std::vector<Colour> colours;

 private:
  void add_colours();

  std::deque<Units> units_;
};

}  // namespace snell::distributed
