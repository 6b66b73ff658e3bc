// Reading and writing at computed indices.
#include "ops/promotion.hpp"
#include "snell/origin.hpp"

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

void require_writable(Name op, const Tensor& x, int axis, const Tensor& index,
                      const TensorLike& source) {
  require_integer(op, "index", index);
  require_within(op, index, x, axis);
  if (const auto* tensor = std::get_if<Tensor>(&source.value)) {
    require_same_type(op, x, *tensor);
    require_within(op, index, *tensor);
  }
}

Tensor write_at(Name op, const Tensor& x, int axis, const Tensor& index, const TensorLike& source,
                std::optional<Op> combiner) {
  axis = checked_axis(op, x, axis);
  require_writable(op, x, axis, index, source);
  const auto* tensor = std::get_if<Tensor>(&source.value);
  const Tensor values = tensor ? corner(*tensor, index.shape())
                               : filled(op, x.graph(), index.shape(), source, x.dtype());
  // A scatter of one element into each row of a literal becomes a select, which need not be stored.
  Shape one_each = x.shape();
  one_each[axis] = 1;
  if (combiner.value_or(Op::Add) == Op::Add && primitive_of(x).op == "literal" &&
      index.shape() == one_each && numel(x.shape()).min() > 0) {
    const Tensor places = iota(x.graph(), x.shape(), make_axis(axis, x.size(axis)), DType::I64);
    // The gather is there so that the run checks the indices' range.
    return where(places == gather(places, axis, index), combiner ? x + values : values, x);
  }
  return add_node(x.graph(), primitive::Scatter{axis, combiner}, x.dtype(), x.shape(),
                  {x, index, values});
}

Tensor write_slices(Name op, const Tensor& x, int axis, const Tensor& index, const Tensor& source,
                    std::optional<Op> combiner) {
  const Tensor everywhere = spread_list(op, x, checked_axis(op, x, axis), index);
  if (source.shape() != everywhere.shape()) {
    fail("{}: the source for {} must be {}, not {}", op, to_string(x.shape()),
         to_string(everywhere.shape()), to_string(source.shape()));
  }
  return write_at(op, x, axis, everywhere, source, combiner);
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
  return take(weight, 0, ids);
}

Tensor scatter(const Tensor& x, int axis, const Tensor& index, const TensorLike& source) {
  return write_at("scatter", x, axis, index, source, {});
}

Tensor scatter_add(const Tensor& x, int axis, const Tensor& index, const TensorLike& source) {
  return write_at("scatter_add", x, axis, index, source, Op::Add);
}

Tensor scatter_reduce(const Tensor& x, int axis, const Tensor& index, const Tensor& source,
                      std::string_view reduction, bool include_self) {
  constexpr Name op = "scatter_reduce";
  axis = checked_axis(op, x, axis);
  require_writable(op, x, axis, index, source);
  const bool adds = reduction == "sum" || reduction == "mean";
  if (!adds && reduction != "prod" && reduction != "amax" && reduction != "amin") {
    fail("{}: the reduction is \"sum\", \"prod\", \"mean\", \"amax\" or \"amin\", not \"{}\"", op,
         reduction);
  }
  const Op combiner = adds ? Op::Add : reduction == "prod" ? Op::Mul : Op::Max;
  const auto combine = [&](Tensor base, const TensorLike& terms) {
    if (!include_self) {
      // Unlike a scatter that replaces, one that takes a maximum needs no order.
      const Tensor hits =
          write_at(op, zeros(x.graph(), x.shape(), DType::I32), axis, index, 1, Op::Max);
      const Tensor empty = add_node(x.graph(), primitive::Literal{identity(combiner, base.dtype())},
                                    base.dtype(), x.shape());
      base = where(hits > 0, empty, base);
    }
    return write_at(op, base, axis, index, terms, combiner);
  };
  if (combiner == Op::Max) {
    // A GPU has atomic maxima only for whole words.
    const DType type =
        is_float(x.dtype()) || size_of(x.dtype()) >= 4 ? working_type(x.dtype()) : DType::I32;
    const auto ordered = [&](const Tensor& y) {
      return reduction == "amin" ? reverse_order(y) : y;
    };
    return as_type(ordered(combine(ordered(as_type(x, type)), ordered(as_type(source, type)))),
                   x.dtype());
  }
  const Tensor total = combine(widen(x), widen(source));
  if (reduction != "mean") return as_type(total, x.dtype());
  const Tensor count = combine(ones(x.graph(), x.shape(), DType::I64), 1);
  // No count is zero, and the clamp shows that, so the division needs no run-time check.
  return as_type(is_float(x.dtype()) ? total / count : floor_divide(total, clamp(count, 1)),
                 x.dtype());
}

Tensor index_copy(const Tensor& x, int axis, const Tensor& index, const Tensor& source) {
  return write_slices("index_copy", x, axis, index, source, {});
}

Tensor index_add(const Tensor& x, int axis, const Tensor& index, const Tensor& source) {
  return write_slices("index_add", x, axis, index, source, Op::Add);
}

Tensor index_fill(const Tensor& x, int axis, const Tensor& index, const TensorLike& value) {
  constexpr Name op = "index_fill";
  const Tensor everywhere = spread_list(op, x, checked_axis(op, x, axis), index);
  return write_at(op, x, axis, everywhere,
                  filled(op, x.graph(), everywhere.shape(), value, x.dtype()), {});
}

Tensor masked_scatter(const Tensor& x, const Tensor& mask, const Tensor& source) {
  require_bool("masked_scatter", "mask", mask);
  require_same_type("masked_scatter", x, source);
  const Tensor chosen = Common("masked_scatter", {x, mask}).as(mask, DType::Bool);
  // The padding in front is read by the positions before the first true element of the mask.
  const Tensor turns = cumsum(flatten(chosen), 0, index_type(numel(chosen.shape())));
  return where(chosen, reshape(gather(pad(flatten(source), {1, 0}), 0, turns), chosen.shape()), x);
}

Tensor one_hot(const Tensor& ids, const Dim& classes) {
  require_integer("one_hot", "ids", ids);
  require_sizes("one_hot", {classes});
  // The lookup is there so that the run checks the ids' range.
  const Tensor all = arange(ids.graph(), classes);
  return as_type(embedding(ids, unsqueeze(all, 1)) == all, DType::I64);
}

}  // namespace snell
