// Reading and writing at computed indices.
#include "ops/promotion.hpp"

namespace snell {
using namespace ops;
namespace {

/// Checks that `index` is no larger than `x`, except perhaps along `free_axis`.
void require_within(Name op, const Tensor& index, const Tensor& x, int free_axis = -1) {
  bool fits = index.dim() == x.dim();
  for (int axis = 0; fits && axis < x.dim(); axis++)
    fits = axis == free_axis || at_most(index.size(axis), x.size(axis));
  if (!fits) {
    fail("{}: an index of shape {} does not fit {}", op, to_string(index.shape()),
         to_string(x.shape()));
  }
}

/// The first elements of `x` along each axis.
Tensor corner(const Tensor& x, const Shape& shape) { return view(x, shape, make_axes(shape)); }

/// A list of indices laid along `axis`, and repeated across the other axes of `x`.
Tensor spread_list(Name op, const Tensor& x, int axis, const Tensor& index) {
  require_integer(op, "index", index);
  if (index.dim() > 1) fail("{}: the index must be a list, not {}", op, describe(index));
  Shape shape = x.shape();
  shape[axis] = numel(index.shape());
  return view(index, shape, std::vector<Expr>(index.dim(), make_axis(axis, shape[axis])));
}

Tensor write_at(Name op, const Tensor& x, int axis, const Tensor& index, const TensorLike& source,
                bool add) {
  axis = checked_axis(op, x, axis);
  require_integer(op, "index", index);
  require_within(op, index, x, axis);
  const auto* tensor = std::get_if<Tensor>(&source.value);
  if (tensor) {
    require_same_type(op, x, *tensor);
    require_within(op, index, *tensor);
  }
  const Tensor values = tensor ? corner(*tensor, index.shape())
                               : filled(op, x.graph(), index.shape(), source, x.dtype());
  return add_node(x.graph(), primitive::Scatter{axis, add}, x.dtype(), x.shape(),
                  {x, index, values});
}

}  // namespace

Tensor gather(const Tensor& x, int axis, const Tensor& index) {
  axis = checked_axis("gather", x, axis);
  require_integer("gather", "index", index);
  require_within("gather", index, x, axis);
  Shape used = index.shape();
  used[axis] = x.size(axis);
  return add_node(x.graph(), primitive::Gather{axis}, x.dtype(), index.shape(),
                  {corner(x, used), index});
}

Tensor index_select(const Tensor& x, int axis, const Tensor& index) {
  axis = checked_axis("index_select", x, axis);
  return gather(x, axis, spread_list("index_select", x, axis, index));
}

Tensor embedding(const Tensor& ids, const Tensor& weight) {
  require_integer("embedding", "ids", ids);
  if (weight.dim() != 2)
    fail("embedding: the weight must have two axes, not {}", to_string(weight.shape()));
  if (ids.dim() == 0) return select(embedding(unsqueeze(ids, 0), weight), 0, 0);
  Shape shape = ids.shape();
  shape.push_back(weight.size(1));
  Shape repeated = shape;
  repeated[0] = weight.size(0);
  const std::vector<Expr> axes = make_axes(repeated);
  return gather(view(weight, repeated, {axes.front(), axes.back()}), 0,
                broadcast(unsqueeze(ids, -1), shape));
}

Tensor scatter(const Tensor& x, int axis, const Tensor& index, const TensorLike& source) {
  return write_at("scatter", x, axis, index, source, false);
}

Tensor scatter_add(const Tensor& x, int axis, const Tensor& index, const TensorLike& source) {
  return write_at("scatter_add", x, axis, index, source, true);
}

Tensor index_copy(const Tensor& x, int axis, const Tensor& index, const Tensor& source) {
  axis = checked_axis("index_copy", x, axis);
  const Tensor everywhere = spread_list("index_copy", x, axis, index);
  if (source.shape() != everywhere.shape()) {
    fail("index_copy: the source for {} must be {}, not {}", to_string(x.shape()),
         to_string(everywhere.shape()), to_string(source.shape()));
  }
  return write_at("index_copy", x, axis, everywhere, source, false);
}

}  // namespace snell
