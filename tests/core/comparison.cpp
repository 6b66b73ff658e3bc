#include "comparison.hpp"

#include <cmath>

#include "ops/primitives.hpp"

using namespace snell;
using ::testing::AssertionFailure;
using ::testing::AssertionResult;
using ::testing::AssertionSuccess;

namespace {

/// The greatest relative gap between neighbouring floats.
double epsilon(DType type) {
  using enum DType;
  return type == F16 ? 0x1p-10 : type == BF16 ? 0x1p-7 : type == F32 ? 0x1p-23 : 0x1p-52;
}

/// What underflow may lose. Hardware may flush f32's subnormals to zero.
double least(DType type) {
  return type == DType::F16 ? 0x1p-24 : type == DType::F64 ? 0x1p-1022 : 0x1p-126;
}

/// Adds to a graph, for each float, an f64 bound on how far a fair evaluation is from the true
/// value.
class ErrorBounds {
 public:
  ErrorBounds(const Graph& graph, bool tf32) : graph_(graph), tf32_(tf32) {
    const GraphData original = GraphAccess::data(graph);
    const std::vector<bool> live = original.live();
    bounds_.resize(original.nodes.size());
    for (int id = 0; id < std::ssize(original.nodes); id++) {
      if (!live[id] || !is_float(original.nodes[id].type)) continue;
      const Tensor bound = derive(original.nodes[id], id);
      const bool may_overflow = bound.defined() && !original.nodes[id].as<primitive::View>();
      bounds_[id] = may_overflow ? where(size(id) < INFINITY, bound, 0) : bound;
    }
  }

  bool exact(int id) const { return !bounds_[id].defined(); }
  Tensor of(int id) const { return exact(id) ? zeros(graph_, at(id).shape(), f64) : bounds_[id]; }

 private:
  static constexpr DType f64 = DType::F64;

  Tensor at(int id) const { return GraphAccess::tensor(graph_, id); }
  Tensor size(int id) const {
    const Tensor value = to(at(id), f64);
    return maximum(value, -value);
  }

  /// The node's own primitive, on other operands.
  Tensor again(const Node& node, const std::vector<Tensor>& operands) const {
    Primitive primitive = node.primitive;
    if (auto* view = std::get_if<primitive::View>(&primitive)) view->fill = {};
    return add_node(graph_, primitive, f64, node.shape, operands);
  }

  Tensor rounding(int id) const {
    return size(id) * epsilon(at(id).dtype()) + least(at(id).dtype());
  }

  /// Undefined for a value that has no error.
  Tensor derive(const Node& node, int id) const {
    using namespace primitive;
    const std::vector<int>& x = node.operands;
    if (node.as<Iota>()) return rounding(id);
    if (const auto* p = node.as<Map>()) return derive_map(p->op, x, id);
    if (const auto* p = node.as<Reduce>()) return derive_fold(node, p->op, p->axis, id);
    if (const auto* p = node.as<Scan>()) return derive_fold(node, p->op, p->axis, id);
    if (const auto* p = node.as<Scatter>(); p && p->op == Op::Add) {
      const Tensor steps = again(node, {of(x[0]) * 0, at(x[1]), ones_like(of(x[2]))});
      return again(node, {of(x[0]), at(x[1]), of(x[2])}) +
             again(node, {rounding(x[0]), at(x[1]), rounding(x[2])}) * steps;
    }
    if (const auto* p = node.as<Scatter>(); p && p->op == Op::Mul) {
      const auto most = [&](int operand) {
        return size(operand) + rounding(operand) + of(operand);
      };
      return again(node, {most(x[0]), at(x[1]), most(x[2])}) -
             again(node, {size(x[0]), at(x[1]), size(x[2])}) + rounding(id);
    }
    if (x.empty() || (exact(x[0]) && exact(x.back()))) return {};
    if (node.as<Scatter>()) return again(node, {of(x[0]), at(x[1]), of(x[2])});
    return node.as<Gather>() ? again(node, {of(x[0]), at(x[1])}) : again(node, {of(x[0])});
  }

  Tensor derive_fold(const Node& node, Op op, int axis, int id) const {
    const int x = node.operands[0];
    if (op == Op::Max) return exact(x) ? Tensor() : maximum(again(node, {of(x)}), 0);
    const double step = epsilon(ops::working_type(node.type));
    const double cut = tf32_ && node.type == DType::F32 ? 0x1p-10 : 0;
    if (op == Op::Mul) {
      return again(node, {size(x) * (1 + 2 * step) + of(x)}) - again(node, {size(x)}) +
             rounding(id);
    }
    // The roundings of a sum's steps mostly cancel, whatever their order.
    const Tensor steps = sqrt(full(graph_, {}, at(x).size(axis), f64)) + 1;
    return again(node, {of(x) + size(x) * (steps * step + cut)}) + rounding(id);
  }

  Tensor derive_map(Op op, const std::vector<int>& x, int id) const {
    const int a = x.front();
    const int b = x.back();
    // A library's or an instruction's function is a few steps from the best float.
    const double rough = 4 * epsilon(ops::working_type(at(id).dtype()));
    const auto inexact = [&](const Tensor& carried) {
      return carried + size(id) * rough + rounding(id);
    };
    switch (op) {
      case Op::Cast:
        if (is_float(at(a).dtype()) && size_of(at(a).dtype()) < size_of(at(id).dtype()))
          return bounds_[a];
        return of(a) + rounding(id);
      case Op::Select:
        return exact(x[1]) && exact(b) ? Tensor() : where(at(a), of(x[1]), of(b));
      case Op::Max:
        return exact(a) && exact(b) ? Tensor() : maximum(of(a), of(b));
      case Op::Add:
        return of(a) + of(b) + rounding(a) + rounding(b);
      case Op::Mul:
        if (exact(a) && exact(b)) return rounding(id);
        return of(a) * (size(b) + of(b)) + of(b) * size(a) + rounding(id);
      case Op::Div:
        return inexact((of(a) + size(id) * of(b)) / size(b));
      case Op::Recip:
      case Op::Rsqrt:
        return inexact(size(id) * of(a) / size(a));
      case Op::Sqrt:
        return inexact(of(a) / (sqrt(size(a) + of(a)) + least(f64)));
      case Op::Exp2:
        return inexact(size(id) * of(a) * exp2(minimum(of(a), 64)));
      case Op::Log2:
        return inexact(1.5 * of(a) / size(a) + rough);
      case Op::Sin:
      case Op::Cos:
      case Op::Tanh:
        return inexact(of(a) + rough);
      default:
        return {};
    }
  }

  Graph graph_;
  bool tf32_;
  std::vector<Tensor> bounds_;
};

std::string position(const std::vector<int64_t>& shape, int64_t offset) {
  std::vector<int64_t> index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; offset /= shape[axis])
    index[axis] = offset % shape[axis];
  return "[" + join(index, ", ") + "]";
}

std::string describe(const Buffer& buffer) {
  return fmt::format("{}[{}]", name_of(buffer.dtype()), join(buffer.shape(), ", "));
}

}  // namespace

AssertionResult matches(const Buffer& actual, const Buffer& expected,
                        const std::vector<double>& tolerances) {
  if (describe(actual) != describe(expected))
    return AssertionFailure() << "is " << describe(actual) << ", not " << describe(expected);
  const DType type = expected.dtype();
  const Buffer host[] = {actual.to_host(), expected.to_host()};
  const auto show = [&](Scalar x) {
    return is_float(type) ? fmt::format("{}", x.real()) : to_string(type, x);
  };
  int64_t wrong = 0;
  std::string examples;
  for (int64_t i = 0; i < expected.numel(); i++) {
    const Scalar a = read_element(type, host[0].data(), i);
    const Scalar b = read_element(type, host[1].data(), i);
    const double tolerance = tolerances.empty() || !std::isfinite(b.real()) ? 0 : tolerances[i];
    if (a == b) continue;
    if (is_float(type) && (std::abs(a.real() - b.real()) <= tolerance ||
                           (std::isnan(a.real()) && std::isnan(b.real())))) {
      continue;
    }
    if (wrong++ < 5) {
      examples += fmt::format("\n  {} is {}, not {} ± {:.3g}", position(expected.shape(), i),
                              show(a), show(b), tolerance);
    }
  }
  if (wrong == 0) return AssertionSuccess();
  return AssertionFailure() << describe(expected) << " is wrong in " << wrong << " of "
                            << expected.numel() << " places:" << examples;
}

AssertionResult agrees(const Graph& graph, const Runner& run, const Buffers& inputs, bool tf32) {
  // In a copy of the graph the states' next values are outputs, so interpreting changes nothing.
  const GraphData& original = GraphAccess::data(graph);
  Graph reference;
  GraphData& copy = GraphAccess::data(reference) = original;
  copy.updates.clear();
  Buffers actual;
  for (int id = 0; id < std::ssize(original.nodes); id++) {
    const auto* state = original.nodes[id].as<primitive::State>();
    if (!state) continue;
    const auto update = original.updates.find(id);
    copy.outputs["state " + state->name] = update == original.updates.end() ? id : update->second;
    actual["state " + state->name] = state->data;
  }
  const std::map<std::string, int> results = copy.outputs;
  const ErrorBounds bounds(reference, tf32);
  // The interpreter errs as well.
  for (const auto& [name, node] : results) reference.output("± " + name, bounds.of(node) * 2);
  const Buffers expected = interpret(reference, inputs);

  actual.merge(run(inputs));
  if (actual.size() > results.size()) return AssertionFailure() << "there are extra outputs";
  for (const auto& [name, node] : results) {
    if (!actual.contains(name)) return AssertionFailure() << "'" << name << "' is missing";
    const AssertionResult result =
        matches(actual.at(name), expected.at(name), expected.at("± " + name).values<double>());
    if (!result) return AssertionFailure() << "'" << name << "' " << result.message();
  }
  return AssertionSuccess();
}

AssertionResult agrees(const Graph& graph, const Program& program, const Buffers& inputs) {
  return agrees(
      graph, [&](const Buffers& given) { return program.run(given); }, inputs);
}
