#include "ops/promotion.hpp"

#include <algorithm>
#include <cmath>

namespace snell::ops {
namespace {

int kind_of(DType type) { return is_float(type) ? 2 : is_integer(type) ? 1 : 0; }

const Tensor* as_tensor(const TensorLike& x) { return std::get_if<Tensor>(&x.value); }

Graph graph_of(Name op, const std::vector<TensorLike>& arguments) {
  for (const TensorLike& x : arguments) {
    if (as_tensor(x)) return as_tensor(x)->graph();
  }
  fail("{}: at least one argument must be a tensor", op);
}

Shape shape_of(Name op, const std::vector<TensorLike>& arguments) {
  Shape shape;
  for (const TensorLike& x : arguments) {
    if (!as_tensor(x)) continue;
    const Shape next = as_tensor(x)->shape();
    const std::optional<Shape> both = common_shape(shape, next);
    if (!both) fail("{}: cannot broadcast {} with {}", op, to_string(shape), to_string(next));
    shape = *both;
  }
  return shape;
}

/// The promoted type. Tensors with axes decide it. Then 0-d tensors, and then numbers, change it
/// only if they are of a higher kind (bool, integer, float).
DType type_of(Name op, const std::vector<TensorLike>& arguments) {
  std::optional<DType> tiers[3];
  for (const TensorLike& x : arguments) {
    auto& tier = tiers[!as_tensor(x) ? 2 : as_tensor(x)->dim() == 0 ? 1 : 0];
    tier = tier ? promote(op, *tier, own_type(x)) : own_type(x);
  }
  DType type = DType::Bool;
  for (const auto& tier : tiers) {
    if (tier && kind_of(*tier) > kind_of(type)) type = *tier;
  }
  return type;
}

/// A number in the widest type of its kind.
std::pair<DType, Scalar> exact_value(const TensorLike& x) {
  if (const auto* real = std::get_if<double>(&x.value))
    return {DType::F64, Scalar::from_real(*real)};
  if (const auto* flag = std::get_if<bool>(&x.value)) return {DType::I64, {*flag}};
  return {DType::I64, {std::get<int64_t>(x.value)}};
}

Scalar convert(const TensorLike& number, DType type) {
  const auto [from, value] = exact_value(number);
  return apply(Op::Cast, type, from, std::span(&value, 1));
}

Tensor spread(const Graph& graph, const Shape& shape, const TensorLike& x, DType type) {
  if (as_tensor(x)) return broadcast(as_type(*as_tensor(x), type), shape);
  if (const auto* size = std::get_if<Dim>(&x.value)) return iota(graph, shape, *size, type);
  return add_node(graph, primitive::Literal{convert(x, type)}, type, shape);
}

}  // namespace

DType promote(Name op, DType a, DType b) {
  if (a == b) return a;
  if (kind_of(a) != kind_of(b)) return kind_of(a) > kind_of(b) ? a : b;
  if (size_of(a) < size_of(b)) std::swap(a, b);
  if (is_float(a)) return size_of(a) == size_of(b) ? DType::F32 : a;
  if (size_of(a) > size_of(b) && (is_signed(a) || !is_signed(b))) return a;
  if (size_of(a) == 8) fail("{}: no type holds both {} and {}", op, name_of(a), name_of(b));
  return size_of(a) == 1 ? DType::I16 : size_of(a) == 2 ? DType::I32 : DType::I64;
}

DType own_type(const TensorLike& x) {
  if (as_tensor(x)) return as_tensor(x)->dtype();
  if (std::holds_alternative<bool>(x.value)) return DType::Bool;
  return std::holds_alternative<double>(x.value) ? DType::F32 : DType::I64;
}

Common::Common(Name op, const std::vector<TensorLike>& arguments)
    : graph(graph_of(op, arguments)),
      shape(shape_of(op, arguments)),
      type(type_of(op, arguments)) {}

Tensor Common::as(const TensorLike& x, DType wanted) const {
  // An implicit promotion counts as a cast that the user wrote, so it rounds as `to` does.
  const bool is_promoted = as_tensor(x) && as_tensor(x)->dtype() != type;
  return spread(graph, shape, is_promoted ? as_written(*as_tensor(x)) : x, wanted);
}

Scalar fill_value(Name op, const TensorLike& number, DType type) {
  const auto [from, exact] = exact_value(number);
  const Scalar value = convert(number, type);
  const double given = to_double(from, exact);
  const double held = to_double(type, value);
  // A u64 above 2^63 arrives here as a negative number.
  const bool fits = is_float(type) ? std::isfinite(held) == std::isfinite(given)
                                   : type == DType::Bool || held == std::trunc(given) ||
                                         (type == DType::U64 && from == DType::I64);
  if (!fits) fail("{}: {} cannot hold {}", op, name_of(type), to_string(from, exact));
  return value;
}

Tensor filled(Name op, const Graph& graph, const Shape& shape, const TensorLike& value,
              DType type) {
  require_sizes(op, shape);
  if (as_tensor(value) && as_tensor(value)->dim() != 0)
    fail("{}: the value must have no axes, and is {}", op, describe(*as_tensor(value)));
  if (as_tensor(value) || std::holds_alternative<Dim>(value.value))
    return spread(graph, shape, value, type);
  return add_node(graph, primitive::Literal{fill_value(op, value, type)}, type, shape);
}

Operands prepare(Name op, const TensorLike& a, const TensorLike& b, bool as_floats) {
  const Common common(op, {a, b});
  const DType result = as_floats && !is_float(common.type) ? DType::F32 : common.type;
  return {common.as(a, working_type(result)), common.as(b, working_type(result)), result};
}

}  // namespace snell::ops
