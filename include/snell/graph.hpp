// A graph is a static tensor program: inputs, constants and state go in, and outputs and new state
// come out. The ops of snell/ops.hpp add to the graph that their operands belong to.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "snell/buffer.hpp"
#include "snell/dim.hpp"
#include "snell/dtype.hpp"

namespace snell {

struct GraphData;
class Graph;

/// A value in a graph. It holds no data, and never changes.
class Tensor {
 public:
  Tensor() = default;
  bool defined() const { return graph_ != nullptr; }
  DType dtype() const;
  Shape shape() const;
  int dim() const;
  /// A negative axis counts from the end.
  Dim size(int axis) const;
  Graph graph() const;

 private:
  friend struct GraphAccess;
  std::shared_ptr<GraphData> graph_;
  int node_ = -1;
};

/// Where in the user's program some work comes from. Any part may be empty.
struct Label {
  std::string op;      ///< Such as "linear".
  std::string module;  ///< Such as "layers.0.mlp".
  std::string line;    ///< Such as "model.py:31".
  auto operator<=>(const Label&) const = default;
};

/// A shared handle: copies refer to the same graph. Build a graph on one thread at a time.
class Graph {
 public:
  Graph();
  bool operator==(const Graph&) const = default;

  /// A size that is known only when the program runs, where it is read off the inputs' shapes.
  /// Schedules are tuned for `typical`; 0 picks a value within the bounds.
  Dim symbol(const std::string& name, int64_t min = 1, int64_t max = unbounded,
             int64_t typical = 0);
  Tensor input(const std::string& name, const Shape& shape, DType type = DType::F32);
  /// Data that does not change once the graph is compiled. Programs share a buffer that is already
  /// on their device; they copy any other.
  Tensor constant(const Buffer& data);
  /// Data that lasts between runs. The tensor is its value when a run starts. It lives in `data`,
  /// which must be on the program's device, so that several programs can share it.
  Tensor state(const std::string& name, const Buffer& data);

  /// Sets what `state` holds after a run. If `value` is made from it by scatters, they are done in
  /// place. It may be an input too, and then each run overwrites the buffer that it was given.
  void update(const Tensor& state, const Tensor& value);
  void output(const std::string& name, const Tensor& value);
  /// Makes a run fail with `message` unless every element of `condition`, a tensor of bools, is
  /// true. If several checks fail, the run reports the one that was computed first.
  void require(const Tensor& condition, const std::string& message);

  /// Gives the ops that are added from now on this label, by which a report names the kernels that
  /// compute them. Returns the label that it replaces. Labels never change what is compiled.
  Label label(const Label& label);

  /// The primitives, one to a line.
  std::string str() const;

  /// Writes the graph, with its constants and its state as they stand, to one file. A file that is
  /// there already is replaced all at once.
  void save(const std::filesystem::path& path) const;
  /// Its constants and state are put on `device`, or else on the host.
  static Graph load(const std::filesystem::path& path, const std::optional<Device>& device = {});

 private:
  friend struct GraphAccess;
  explicit Graph(std::shared_ptr<GraphData> data) : data_(std::move(data)) {}
  std::shared_ptr<GraphData> data_;
};

using Buffers = std::map<std::string, Buffer>;

/// Runs a graph one primitive at a time on the host, and updates its state. Slow, and the reference
/// for what a compiled program must give.
Buffers interpret(const Graph& graph, const Buffers& inputs);

}  // namespace snell
