// Reverse mode: find what lies between the xs and y, and take the gradient back through it.
#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "rules.hpp"
#include "snell/autograd.hpp"
#include "snell/error.hpp"
#include "snell/ops.hpp"

namespace snell {
namespace {

struct Link {
  Tensor result;
  Origin origin;
  const autograd::Rule* rule;
};

std::string type_and_shape(const Tensor& x) {
  return std::string(name_of(x.dtype())) + to_string(x.shape());
}

Link link_of(const Tensor& x) {
  std::optional<Origin> origin = named_op_of(x);
  if (!origin || !autograd::find_rule(origin->op)) origin = primitive_of(x);
  const autograd::Rule* rule = autograd::find_rule(origin->op);
  if (!rule) origin->operands.clear();
  return {x, *origin, rule};
}

/// The links that depend on `reached`, each after its operands. They are added to `reached`.
std::vector<Link> links_to(const Tensor& y, std::unordered_set<int64_t>& reached) {
  std::vector<Link> ordered;
  std::unordered_set<int64_t> seen = {number_of(y)};
  std::vector<std::pair<Link, size_t>> path = {{link_of(y), 0}};
  while (!path.empty()) {
    auto& [link, next] = path.back();
    if (next < link.origin.operands.size()) {
      const Tensor operand = link.origin.operands[next++];
      if (is_float(operand.dtype()) && seen.insert(number_of(operand)).second)
        path.emplace_back(link_of(operand), 0);
      continue;
    }
    if (std::ranges::any_of(link.origin.operands,
                            [&](const Tensor& x) { return reached.contains(number_of(x)); })) {
      reached.insert(number_of(link.result));
      ordered.push_back(std::move(link));
    }
    path.pop_back();
  }
  return ordered;
}

/// The links that use each tensor.
class Users {
 public:
  explicit Users(const std::vector<Link>& links) {
    for (const Link& link : links) {
      for (const Tensor& operand : link.origin.operands)
        users_[number_of(operand)].push_back(&link);
    }
  }

  /// The matrix product whose rows are linear in those of `x`, if `x` goes into nothing else.
  std::optional<Tensor> product_of_rows(Tensor x) const {
    while (follow(x, "cast") || follow(x, "mul")) continue;
    const Tensor matrix = x;
    if (!follow(x, "view")) return std::nullopt;
    const Tensor lifted = x;
    if (!follow(x, "view")) return std::nullopt;
    const Tensor spread = x;
    if (!follow(x, "mul") || !follow(x, "reduce add") || x.dim() != matrix.dim())
      return std::nullopt;
    // The terms end in the depth and the columns, in either order.
    const int columns = 2 * x.dim() - 1 - primitive_of(x).axis;
    if (columns > x.dim() || number_of(lifted) != number_of(unsqueeze(matrix, columns)))
      return std::nullopt;
    Shape shape = lifted.shape();
    shape[columns] = x.size(-1);
    if (number_of(spread) != number_of(expand(lifted, shape))) return std::nullopt;
    follow(x, "cast");
    return x;
  }

 private:
  /// Moves on to its only user, if that is this op.
  bool follow(Tensor& x, std::string_view op) const {
    const auto found = users_.find(number_of(x));
    if (found == users_.end() || found->second.size() > 1 || found->second[0]->origin.op != op)
      return false;
    x = found->second[0]->result;
    return true;
  }

  std::unordered_map<int64_t, std::vector<const Link*>> users_;
};

}  // namespace

std::vector<Tensor> grad(const Tensor& y, const std::vector<Tensor>& xs, const Tensor& weights) {
  if (!is_float(y.dtype())) throw Error("grad: cannot differentiate " + type_and_shape(y));
  if (weights.defined() ? weights.shape() != y.shape() : numel(y.shape()) != 1)
    throw Error("grad: " + type_and_shape(y) + " needs weights of its shape, or one element");
  std::unordered_set<int64_t> reached;
  for (const Tensor& x : xs) {
    if (!is_float(x.dtype()))
      throw Error("grad: cannot differentiate with respect to " + type_and_shape(x));
    if (x.graph() != y.graph()) throw Error("grad: a tensor belongs to another graph");
    if (primitive_of(x).op == "literal") {
      throw Error("grad: " + type_and_shape(x) +
                  " is filled with a number, and so is one tensor with every other use of that "
                  "number: make it an input or a constant");
    }
    reached.insert(number_of(x));
  }

  std::unordered_map<int64_t, Tensor> totals;
  totals[number_of(y)] = weights.defined() ? to(weights, y.dtype()) : ones_like(y);
  const std::vector<Link> links = links_to(y, reached);
  const Users users(links);
  for (auto link = links.rbegin(); link != links.rend(); ++link) {
    const Tensor g = totals.at(number_of(link->result));
    // A linear map keeps that sum, and a product's rows may be far shorter than its operand's.
    const auto sum_of_g_times_y = [&](int axis) {
      const Tensor& own = link->result;
      const bool is_last = axis == -1 || axis == own.dim() - 1;
      const Tensor x = is_last ? users.product_of_rows(own).value_or(own) : own;
      return sum(to(totals.at(number_of(x)), g.dtype()) * to(x, g.dtype()), axis, true);
    };
    for (size_t i = 0; i < link->origin.operands.size(); i++) {
      const Tensor& operand = link->origin.operands[i];
      if (!reached.contains(number_of(operand))) continue;
      const Tensor share = (*link->rule)({link->origin, link->result, g, i, sum_of_g_times_y});
      Tensor& total = totals[number_of(operand)];
      total = total.defined() ? total + share : share;
    }
  }
  std::vector<Tensor> results;
  for (const Tensor& x : xs) {
    const Tensor& total = totals[number_of(x)];
    results.push_back(total.defined() ? total : zeros_like(x));
  }
  return results;
}

Tensor grad(const Tensor& y, const Tensor& x, const Tensor& weights) {
  return grad(y, std::vector{x}, weights)[0];
}

Tensors grad(const Tensor& y, const Tensors& xs, const Tensor& weights) {
  std::vector<Tensor> list;
  for (const auto& [name, x] : xs) list.push_back(x);
  list = grad(y, list, weights);
  Tensors results;
  for (const auto& [name, x] : xs) results.emplace(name, list[results.size()]);
  return results;
}

}  // namespace snell
