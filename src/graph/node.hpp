// The graph's representation: primitives in order of creation, each after its operands.
#pragma once

#include <set>
#include <unordered_map>
#include <variant>

#include "graph/expr.hpp"
#include "graph/scalar.hpp"
#include "snell/external.hpp"

namespace snell {

inline constexpr size_t max_rank = 16;

namespace primitive {

struct Input {
  std::string name;
};
struct Constant {
  Buffer data;
};
struct State {
  std::string name;
  Buffer data;
};
/// One value everywhere.
struct Literal {
  Scalar value;
};
/// An expression over the result's axes and the symbols.
struct Iota {
  Expr value;
};
/// A scalar function, on operands of the result's shape.
struct Map {
  Op op;
};
/// Add or Max along one axis, which is dropped.
struct Reduce {
  Op op;
  int axis;
  /// For a sum of products: whether f32 operands may be rounded to TF32, whatever the options say.
  std::optional<bool> tf32;
};
/// Every prefix of an Add, Mul or Max along one axis.
struct Scan {
  Op op;
  int axis;
};
/// result[axes] = operand[index(axes)] where every guard is at least 0, and `fill` elsewhere.
struct View {
  std::vector<Expr> index;
  std::vector<Expr> guards;
  Scalar fill;
};
/// (source, indices): result[i, j] = source[indices[i, j], j], for axis 0.
struct Gather {
  int axis;
};
/// (base, indices, values): a copy of base in which values[i, j] replaces, or is combined with, the
/// element [indices[i, j], j], in order of i, for axis 0.
struct Scatter {
  int axis;
  std::optional<Op> op;  ///< Add, Mul or Max; none to replace.

  std::string_view mode() const { return op ? info(*op).name : "set"; }
};
/// An identity that differentiation stops at.
struct Detach {};
/// A copy of its operand, which the call then changes.
struct External {
  std::shared_ptr<const ExternalCall> call;
};

}  // namespace primitive

using Primitive =
    std::variant<primitive::Input, primitive::Constant, primitive::State, primitive::Literal,
                 primitive::Iota, primitive::Map, primitive::Reduce, primitive::Scan,
                 primitive::View, primitive::Gather, primitive::Scatter, primitive::Detach,
                 primitive::External>;

struct Node {
  Primitive primitive;
  DType type;
  Shape shape;
  std::vector<int> operands;

  template <class P>
  const P* as() const {
    return std::get_if<P>(&primitive);
  }
};

struct GraphData {
  std::vector<Node> nodes;
  std::vector<Atom> symbols;  ///< By id.
  std::map<std::string, int> outputs;
  std::map<int, int> updates;           ///< From a state's node to its next value.
  std::unordered_map<Hash, int> known;  ///< Nodes by hash, so that equal nodes are merged.
  /// The conditions given to Graph::require, each a scalar bool's node, with their error messages.
  std::map<int, std::string> checks;
  /// What `named_op_of` tells libraries. Nothing below the tensor API reads it.
  struct OpName {
    std::string_view op;
    std::vector<int> operands;
    int axis;
  };
  std::map<int, OpName> names;
  /// The casts to a half that `to` made. Only the tensor API reads it.
  std::set<int> written_casts;
  /// If so, its index maps are untrusted and must be checked. Those that the ops build are in range
  /// by construction.
  bool from_file = false;
  /// Each applies from that node up to the next entry's.
  std::map<int, Label> labels;

  const Label& label_of(int node) const;
  /// For the nodes that are added from now on.
  void set_label(const Label& label);
  /// Verifies the node, and returns its number or that of an equal one.
  int add(Node node);
  /// Which nodes the outputs, updates, checks and external calls need.
  std::vector<bool> live() const;
};

/// Gives the tensor API and the compiler access to the internals of Graph and Tensor.
struct GraphAccess {
  static GraphData& data(const Graph& graph) { return *graph.data_; }
  static Graph graph(const Tensor& tensor);
  /// The tensor's number, after checking that it belongs to `graph`.
  static int node(const Graph& graph, const Tensor& tensor);
  static Tensor tensor(const Graph& graph, int node);
};

/// Adds a primitive. An op checks its arguments before it calls this, so that an error names the
/// op.
Tensor add_node(const Graph& graph, Primitive primitive, DType type, Shape shape,
                const std::vector<Tensor>& operands = {});

/// The index expressions that a node evaluates for each element of `shape`. All must fit in 64
/// bits, and index[i] must lie in [0, extents[i]) for each i that `extents` has.
struct Access {
  Shape shape;
  std::vector<Expr> index;
  Shape extents;

  /// Throws unless that is proved for these values of the symbols.
  void check(std::span<const int64_t> symbols) const;
};
std::vector<Access> accesses_of(const GraphData& graph);

inline constexpr const char* index_out_of_range =
    "a gather or a scatter was given an index out of range";

/// What a graph takes, and how its symbols follow from the inputs' shapes.
struct Signature {
  struct Port {
    std::string name;
    DType type;
    Shape shape;
    bool updated = false;
  };
  std::vector<Port> inputs;
  std::vector<Atom> symbols;
  std::vector<Access> accesses;  ///< To be checked before a run, if the graph is from a file.
  /// The messages of a failed run: for an index out of range, and then for each of the graph's
  /// checks.
  std::vector<std::string> check_messages = {index_out_of_range};

  Signature() = default;
  explicit Signature(const GraphData& graph);
  /// Checks the inputs, and returns the symbols' values by id.
  std::vector<int64_t> bind(const Buffers& given) const;
  /// Checks the symbols' values against their bounds.
  void check(const std::vector<int64_t>& values) const;
  std::vector<int64_t> typical_symbols() const;
};

/// The name of an output that is true unless a Gather or a Scatter met an index out of range, or
/// one of the graph's checks failed.
inline constexpr const char* in_range_output = "";
/// The name of an i32 output that gives the first failure's place in Signature::check_messages.
inline constexpr const char* failed_check_output = "<failed check>";
inline bool is_hidden_output(std::string_view name) {
  return name == in_range_output || name == failed_check_output;
}
/// A copy of the graph with `in_range_output` if it has anything to check, and with
/// `failed_check_output` if it has checks other than of indices.
GraphData with_check_outputs(const GraphData& graph);
/// A copy of the graph in which a failed run writes nothing that was computed after the failure to
/// its state or its inputs. Each update then has to wait for the checks before it.
GraphData with_guarded_updates(const GraphData& graph);

}  // namespace snell
