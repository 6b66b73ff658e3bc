// The reference meaning of a graph. Each primitive's result is rounded to its type; sums are
// accumulated in f64 first.
#include <numeric>

#include "graph/node.hpp"

namespace snell {
namespace {

using namespace primitive;
using Index = std::vector<int64_t>;

int64_t count_of(const Index& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

int64_t offset_in(const Index& sizes, const Index& index) {
  int64_t offset = 0;
  for (size_t axis = 0; axis < sizes.size(); axis++) {
    ensure(index[axis] >= 0 && index[axis] < sizes[axis], "a view reads outside its operand");
    offset = offset * sizes[axis] + index[axis];
  }
  return offset;
}

template <class Visit>
void for_each_index(const Index& sizes, const Visit& visit) {
  Index index(sizes.size());
  for (int64_t offset = 0, count = count_of(sizes); offset < count; offset++) {
    visit(index, offset);
    for (size_t axis = sizes.size(); axis-- > 0 && ++index[axis] == sizes[axis];) index[axis] = 0;
  }
}

class Interpreter {
 public:
  Interpreter(const GraphData& graph, const Buffers& inputs)
      : graph_(graph),
        inputs_(inputs),
        symbols_(Signature(graph).bind(inputs)),
        values_(graph.nodes.size()) {
    for (const Access& access : Signature(graph).accesses) access.check(symbols_);
    const std::vector<bool> live = graph.live();
    for (size_t id = 0; id < graph.nodes.size(); id++) {
      if (live[id]) run(graph.nodes[id], values_[id]);
      const auto check = graph.checks.find(static_cast<int>(id));
      if (check != graph.checks.end() && at(check->first, {}).bits == 0)
        fail("run: {}", check->second);
    }
  }

  Buffer result(int id) {
    Buffer buffer(graph_.nodes[id].type, values_[id].sizes);
    for_each_index(buffer.shape(), [&](const Index& index, int64_t offset) {
      write_element(buffer.dtype(), buffer.data(), offset, at(id, index));
    });
    return buffer;
  }

 private:
  struct Value {
    Index sizes;
    std::optional<Buffer> data;  // Not for a view: a stored broadcast could be huge.
  };

  int64_t evaluate_at(const Expr& e, const Index& index) const {
    return evaluate(e, [&](const Atom& atom) {
      return atom.kind == Atom::Kind::Symbol ? symbols_[atom.id] : index[atom.id];
    });
  }

  Scalar at(int id, const Index& index) {
    const Node& node = graph_.nodes[id];
    const Value& value = values_[id];
    if (value.data)
      return read_element(node.type, value.data->data(), offset_in(value.sizes, index));
    const View& view = *node.as<View>();
    for (const Expr& guard : view.guards) {
      if (evaluate_at(guard, index) < 0) return view.fill;
    }
    Index source;
    for (const Expr& e : view.index) source.push_back(evaluate_at(e, index));
    return at(node.operands[0], source);
  }

  /// `index`, with the entry for `axis` taken from the node's indices.
  Index redirect(const Node& node, int axis, Index index) {
    index[axis] = at(node.operands[1], index).bits;
    if (index[axis] < 0 || index[axis] >= values_[node.operands[0]].sizes[axis])
      fail("run: {}", index_out_of_range);
    return index;
  }

  static Scalar combine(Op op, DType type, Scalar a, Scalar b) {
    return apply(op, type, type, std::array{a, b});
  }

  Scalar element(const Node& node, const Index& index) {
    return std::visit(
        Overloaded{
            [&](const Literal& p) { return p.value; },
            [&](const Iota& p) {
              const Scalar value[] = {{evaluate_at(p.value, index)}};
              return apply(Op::Cast, node.type, DType::I64, value);
            },
            [&](const Map& p) {
              Scalar x[3];
              for (size_t i = 0; i < node.operands.size(); i++) x[i] = at(node.operands[i], index);
              return apply(p.op, node.type, graph_.nodes[node.operands.back()].type,
                           std::span(x, node.operands.size()));
            },
            [&](const Reduce& p) {
              Index inner = index;
              inner.insert(inner.begin() + p.axis, 0);
              Scalar total = identity(p.op, node.type);
              for (; inner[p.axis] < values_[node.operands[0]].sizes[p.axis]; inner[p.axis]++) {
                total = combine(p.op, node.type, total, at(node.operands[0], inner));
              }
              return total;
            },
            [&](const Gather& p) { return at(node.operands[0], redirect(node, p.axis, index)); },
            [&](const auto&) { return at(node.operands[0], index); },
        },
        node.primitive);
  }

  void run(const Node& node, Value& value) {
    value.sizes = evaluate(node.shape, symbols_);
    if (const auto* p = node.as<Input>()) value.data = inputs_.at(p->name).to_host();
    if (const auto* p = node.as<Constant>()) value.data = p->data.to_host();
    if (const auto* p = node.as<State>()) value.data = p->data.to_host();
    if (value.data || node.as<View>()) return;

    std::vector<Scalar> out(count_of(value.sizes));
    for_each_index(value.sizes,
                   [&](const Index& index, int64_t offset) { out[offset] = element(node, index); });
    if (const auto* p = node.as<Scan>()) {
      const int64_t stride = count_of({value.sizes.begin() + p->axis + 1, value.sizes.end()});
      for_each_index(value.sizes, [&](const Index& index, int64_t offset) {
        if (index[p->axis] > 0)
          out[offset] = combine(p->op, node.type, out[offset - stride], out[offset]);
      });
    }
    if (const auto* p = node.as<Scatter>()) {
      for_each_index(values_[node.operands[1]].sizes, [&](const Index& index, int64_t) {
        Scalar& target = out[offset_in(value.sizes, redirect(node, p->axis, index))];
        const Scalar update = at(node.operands[2], index);
        target = p->op ? fit(node.type, combine(*p->op, node.type, target, update)) : update;
      });
    }
    value.data = Buffer(node.type, value.sizes);
    for (int64_t offset = 0; offset < std::ssize(out); offset++)
      write_element(node.type, value.data->data(), offset, out[offset]);
    if (const auto* p = node.as<External>(); p && numel(node.shape) != 0)
      (*p->call)(value.data->data(), value.data->bytes(), nullptr);
  }

  const GraphData& graph_;
  const Buffers& inputs_;
  std::vector<int64_t> symbols_;
  std::vector<Value> values_;
};

}  // namespace

Buffers interpret(const Graph& graph, const Buffers& inputs) {
  const GraphData& data = GraphAccess::data(graph);
  Interpreter interpreter(data, inputs);
  Buffers outputs;
  for (const auto& [name, node] : data.outputs) outputs[name] = interpreter.result(node);
  // Every next value is computed before any state changes.
  std::map<int, Buffer> updates;
  for (const auto& [state, node] : data.updates) updates[state] = interpreter.result(node);
  for (const auto& [state, next] : updates) {
    const Node& node = data.nodes[state];
    (node.as<State>() ? node.as<State>()->data : inputs.at(node.as<Input>()->name))
        .write(next.data(), next.bytes());
  }
  return outputs;
}

}  // namespace snell
