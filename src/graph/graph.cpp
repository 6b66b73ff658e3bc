// Building, verifying and printing graphs.
#include <algorithm>

#include "graph/node.hpp"

namespace snell {
namespace {

using namespace primitive;

std::string show(std::span<const Expr> list) { return to_string(Shape(list.begin(), list.end())); }

std::string describe(const Node& node) {
  return std::visit(
      Overloaded{
          [](const Input& p) { return "input " + p.name; },
          [](const Constant&) { return std::string("constant"); },
          [](const State& p) { return "state " + p.name; },
          [&](const Literal& p) { return "literal " + to_string(node.type, p.value); },
          [](const Iota& p) { return "iota " + p.value.str(); },
          [](const Map& p) { return std::string(info(p.op).name); },
          [](const Reduce& p) { return fmt::format("reduce {} {}", info(p.op).name, p.axis); },
          [](const Scan& p) { return fmt::format("scan {} {}", info(p.op).name, p.axis); },
          [&](const View& p) {
            const std::string guards =
                " where 0 <= " + show(p.guards) + " else " + to_string(node.type, p.fill);
            return "view " + show(p.index) + (p.guards.empty() ? "" : guards);
          },
          [](const Gather& p) { return fmt::format("gather {}", p.axis); },
          [](const Scatter& p) { return fmt::format("scatter {} {}", p.mode(), p.axis); },
          [](const Detach&) { return std::string("detach"); },
          [](const External&) { return std::string("external"); },
      },
      node.primitive);
}

Hash hash_node(const Node& node) {
  Hash result = std::visit(
      Overloaded{
          [](const Input& p) { return hash_text(p.name); },
          [](const Constant& p) { return hash_of(reinterpret_cast<uintptr_t>(p.data.data())); },
          [](const State& p) { return hash_text(p.name); },
          [](const Literal& p) { return hash_of(p.value.bits); },
          [](const Iota& p) { return hash(p.value); },
          [](const Map& p) { return hash_of(p.op); },
          [](const Reduce& p) { return hash_of(p.op, p.axis, p.tf32 ? 1 + *p.tf32 : 0); },
          [](const Scan& p) { return hash_of(p.op, p.axis); },
          [](const View& p) { return hash_of(hash(p.index), hash(p.guards), p.fill.bits); },
          [](const Gather& p) { return hash_of(p.axis); },
          [](const Scatter& p) { return hash_of(p.axis, hash_text(p.mode())); },
          [](const Detach&) { return Hash{0}; },
          [](const External& p) { return hash_of(reinterpret_cast<uintptr_t>(p.call.get())); },
      },
      node.primitive);
  for (const int operand : node.operands) result = mix(result, operand);
  return hash_of(result, node.primitive.index(), node.type, hash(node.shape));
}

bool map_is_typed(const Node& node, Op op, const std::vector<const Node*>& x) {
  if (static_cast<int>(x.size()) != info(op).arity) return false;
  const DType operand = x.back()->type;
  for (size_t i = 0; i < x.size(); i++) {
    const DType expected = op == Op::Select && i == 0 ? DType::Bool : operand;
    if (x[i]->shape != node.shape || x[i]->type != expected) return false;
  }
  if (op == Op::Cast) return true;
  if (op == Op::Bitcast) return size_of(operand) == size_of(node.type) && node.type != DType::Bool;
  const auto domain = info(op).domain;
  if (domain != OpInfo::Domain::Any && (domain == OpInfo::Domain::Float) != is_float(operand))
    return false;
  return node.type == (op == Op::LessThan || op == Op::Equal ? DType::Bool : operand);
}

bool accumulates(Op op) { return op == Op::Add || op == Op::Mul || op == Op::Max; }

bool is_well_formed(const Node& node, const std::vector<const Node*>& x) {
  const auto has = [&](size_t count, int axis) {
    return x.size() == count && x[0]->type == node.type && axis >= 0 &&
           axis < std::ssize(x[0]->shape);
  };
  const auto copies = [&] {
    return x.size() == 1 && x[0]->type == node.type && x[0]->shape == node.shape;
  };
  const auto indexes = [&] {
    return is_integer(x[1]->type) && x[1]->shape.size() == x[0]->shape.size();
  };
  return std::visit(
      Overloaded{
          [&](const Map& p) { return map_is_typed(node, p.op, x); },
          [&](const Reduce& p) {
            if (!has(1, p.axis) || (p.op != Op::Add && p.op != Op::Max)) return false;
            Shape rest = x[0]->shape;
            rest.erase(rest.begin() + p.axis);
            return rest == node.shape;
          },
          [&](const Scan& p) {
            return accumulates(p.op) && has(1, p.axis) && x[0]->shape == node.shape;
          },
          [&](const View& p) {
            return x.size() == 1 && x[0]->type == node.type && p.index.size() == x[0]->shape.size();
          },
          [&](const Gather& p) { return has(2, p.axis) && indexes() && x[1]->shape == node.shape; },
          [&](const Scatter& p) {
            return (!p.op || accumulates(*p.op)) && has(3, p.axis) && indexes() &&
                   x[0]->shape == node.shape && x[1]->shape == x[2]->shape &&
                   x[2]->type == node.type;
          },
          [&](const Detach&) { return copies(); },
          [&](const External&) { return copies(); },
          [&](const auto&) { return x.empty(); },
      },
      node.primitive);
}

void check_shape(const GraphData& graph, const Node& node) {
  if (node.shape.size() > max_rank)
    fail("a tensor has {} axes; the limit is {}", node.shape.size(), max_rank);
  for (const Dim& extent : node.shape) {
    if (extent.min() < 0)
      fail("{}: the shape {} can have a negative size", describe(node), to_string(node.shape));
    for_each_atom(extent, [&](const AtomPtr& atom) {
      if (atom->kind != Atom::Kind::Symbol) return;
      if (atom->id >= std::ssize(graph.symbols) || graph.symbols[atom->id].hash != atom->hash) {
        fail("the symbol {} belongs to another graph", atom->name);
      }
    });
  }
}

template <class P>
void check_new_name(const GraphData& graph, const char* what, const std::string& name) {
  for (const Node& node : graph.nodes) {
    if (node.as<P>() && node.as<P>()->name == name) fail("{}: the name '{}' is taken", what, name);
  }
}

Shape shape_of(const Buffer& data) { return {data.shape().begin(), data.shape().end()}; }

const Node& node_of(const Tensor& tensor) {
  const Graph graph = tensor.graph();
  return GraphAccess::data(graph).nodes[GraphAccess::node(graph, tensor)];
}

}  // namespace

int GraphData::add(Node node) {
  check_shape(*this, node);
  std::vector<const Node*> operands;
  for (const int operand : node.operands) operands.push_back(&nodes.at(operand));
  if (!is_well_formed(node, operands)) {
    const auto signature = [](const Node* x) {
      return std::string(name_of(x->type)) + to_string(x->shape);
    };
    fail("{} cannot make {} from ({})", describe(node), signature(&node),
         join(operands, ", ", signature));
  }
  const auto [entry, is_new] = known.try_emplace(hash_node(node), nodes.size());
  if (is_new) nodes.push_back(std::move(node));
  return entry->second;
}

const Label& GraphData::label_of(int node) const {
  static const Label none;
  const auto next = labels.upper_bound(node);
  return next == labels.begin() ? none : std::prev(next)->second;
}

void GraphData::set_label(const Label& label) {
  const auto next = static_cast<int>(nodes.size());
  labels.erase(next);
  if (label_of(next) != label) labels[next] = label;
}

std::vector<bool> GraphData::live() const {
  std::vector<bool> needed(nodes.size());
  for (const auto& [name, node] : outputs) needed[node] = true;
  for (const auto& [state, node] : updates) needed[state] = needed[node] = true;
  for (const auto& [node, message] : checks) needed[node] = true;
  for (size_t node = nodes.size(); node-- > 0;) {
    if (nodes[node].as<External>()) needed[node] = true;
    if (!needed[node]) continue;
    for (const int operand : nodes[node].operands) needed[operand] = true;
  }
  return needed;
}

Graph GraphAccess::graph(const Tensor& tensor) {
  if (!tensor.defined()) fail("a tensor is used before it has been given a value");
  return Graph(tensor.graph_);
}

int GraphAccess::node(const Graph& graph, const Tensor& tensor) {
  if (tensor.graph().data_ != graph.data_) fail("tensors of two different graphs are combined");
  return tensor.node_;
}

Tensor GraphAccess::tensor(const Graph& graph, int node) {
  Tensor result;
  result.graph_ = graph.data_;
  result.node_ = node;
  return result;
}

Tensor add_node(const Graph& graph, Primitive primitive, DType type, Shape shape,
                const std::vector<Tensor>& operands) {
  Node node{std::move(primitive), type, std::move(shape), {}};
  for (const Tensor& operand : operands) node.operands.push_back(GraphAccess::node(graph, operand));
  return GraphAccess::tensor(graph, GraphAccess::data(graph).add(std::move(node)));
}

Graph Tensor::graph() const { return GraphAccess::graph(*this); }
DType Tensor::dtype() const { return node_of(*this).type; }
Shape Tensor::shape() const { return node_of(*this).shape; }
int Tensor::dim() const { return static_cast<int>(node_of(*this).shape.size()); }

Dim Tensor::size(int axis) const {
  if (axis < -dim() || axis >= dim()) fail("size: {} has no axis {}", to_string(shape()), axis);
  return node_of(*this).shape[axis < 0 ? axis + dim() : axis];
}

Graph::Graph() : data_(std::make_shared<GraphData>()) {}

Dim Graph::symbol(const std::string& name, int64_t min, int64_t max, int64_t typical) {
  if (min < 0 || max < min) fail("symbol: '{}' cannot range from {} to {}", name, min, max);
  for (const Atom& symbol : data_->symbols) {
    if (symbol.name == name) fail("symbol: the name '{}' is taken", name);
  }
  if (typical == 0) typical = std::clamp<int64_t>(1024, min, max);
  if (typical < min || typical > max)
    fail("symbol: {} is not a value of '{}', {} to {}", typical, name, min, max);
  Dim symbol = make_symbol(static_cast<int>(data_->symbols.size()), name, min, max, typical);
  if (const Atom* atom = as_atom(symbol)) data_->symbols.push_back(*atom);
  return symbol;
}

Tensor Graph::input(const std::string& name, const Shape& shape, DType type) {
  check_new_name<Input>(*data_, "input", name);
  return add_node(*this, Input{name}, type, shape);
}

Tensor Graph::constant(const Buffer& data) {
  return add_node(*this, Constant{data}, data.dtype(), shape_of(data));
}

Tensor Graph::state(const std::string& name, const Buffer& data) {
  check_new_name<State>(*data_, "state", name);
  for (const Node& node : data_->nodes) {
    const auto* other = node.as<State>();
    if (other && other->data.data() == data.data())
      fail("state: '{}' and '{}' are the same buffer", other->name, name);
  }
  return add_node(*this, State{name, data}, data.dtype(), shape_of(data));
}

void Graph::update(const Tensor& state, const Tensor& value) {
  const Node& target = node_of(state);
  if (!target.as<State>() && !target.as<Input>())
    fail("update: the first argument is not a state or an input");
  const std::string& name =
      target.as<State>() ? target.as<State>()->name : target.as<Input>()->name;
  if (state.dtype() != value.dtype() || state.shape() != value.shape()) {
    fail("update: the state '{}' is {}{}, and the value {}{}", name, name_of(state.dtype()),
         to_string(state.shape()), name_of(value.dtype()), to_string(value.shape()));
  }
  if (!data_->updates.emplace(GraphAccess::node(*this, state), GraphAccess::node(*this, value))
           .second) {
    fail("update: the state '{}' already has a next value", name);
  }
}

void Graph::output(const std::string& name, const Tensor& value) {
  if (name.empty()) fail("output: the name is empty");
  if (is_hidden_output(name)) fail("output: the name '{}' is reserved", name);
  if (!data_->outputs.emplace(name, GraphAccess::node(*this, value)).second)
    fail("output: the name '{}' is taken", name);
}

Label Graph::label(const Label& label) {
  Label old = data_->label_of(static_cast<int>(data_->nodes.size()));
  data_->set_label(label);
  return old;
}

std::string Graph::str() const {
  std::string text;
  for (size_t id = 0; id < data_->nodes.size(); id++) {
    const Node& node = data_->nodes[id];
    text += fmt::format("%{}: {}{} = {}", id, name_of(node.type), to_string(node.shape),
                        describe(node));
    for (const int operand : node.operands) text += fmt::format(" %{}", operand);
    text += '\n';
  }
  for (const auto& [state, node] : data_->updates)
    text += fmt::format("update %{} = %{}\n", state, node);
  for (const auto& [name, node] : data_->outputs)
    text += fmt::format("output {} = %{}\n", name, node);
  for (const auto& [node, message] : data_->checks)
    text += fmt::format("require %{}: {}\n", node, message);
  return text;
}

}  // namespace snell
