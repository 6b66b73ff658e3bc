// Padding tensors, joining them and cutting them up.
#include "ops/promotion.hpp"

namespace snell {
using namespace ops;
namespace {

/// `x` inside a tensor of `shape`, with its first element at `origin`.
Tensor place(const Tensor& x, const Shape& shape, const Shape& origin, Scalar fill) {
  if (numel(x.shape()) == 0) return add_node(x.graph(), primitive::Literal{fill}, x.dtype(), shape);
  primitive::View placed{make_axes(shape), {}, fill};
  for (int axis = 0; axis < x.dim(); axis++) {
    Expr& index = placed.index[axis];
    index = index - origin[axis];
    if (!at_most(origin[axis], 0)) placed.guards.push_back(index);
    if (!at_most(shape[axis], origin[axis] + x.size(axis)))
      placed.guards.push_back(x.size(axis) - 1 - index);
  }
  if (placed.guards.empty()) return view(x, shape, placed.index);
  return add_node(x.graph(), placed, x.dtype(), shape, {x});
}

Tensor concatenate(Name op, const std::vector<Tensor>& tensors, int axis) {
  // Every piece is looked at for every element of the result, so many are joined as a tree.
  if (tensors.size() > 4) {
    const auto middle = tensors.begin() + std::ssize(tensors) / 2;
    DType common = tensors[0].dtype();
    for (const Tensor& x : tensors) common = promote(op, common, x.dtype());
    std::vector<Tensor> halves[2];
    for (auto x = tensors.begin(); x != tensors.end(); ++x)
      halves[x >= middle].push_back(as_type(*x, common));
    return concatenate(op, {concatenate(op, halves[0], axis), concatenate(op, halves[1], axis)},
                       axis);
  }
  DType type = tensors[0].dtype();
  Shape shape = tensors[0].shape();
  shape[axis] = 0;
  for (const Tensor& x : tensors) {
    type = promote(op, type, x.dtype());
    shape[axis] = shape[axis] + x.size(axis);
  }
  const auto along = [&](const Expr& value) {
    return iota(tensors[0].graph(), shape, value, index_type(shape[axis]));
  };
  Shape origin(shape.size());
  Tensor result;
  for (const Tensor& x : tensors) {
    if (x.size(axis) == 0) continue;
    const Tensor piece = place(as_type(x, type), shape, origin, {});
    result = result.defined()
                 ? where(along(make_axis(axis, shape[axis])) < along(origin[axis]), result, piece)
                 : piece;
    origin[axis] = origin[axis] + x.size(axis);
  }
  return result.defined() ? result : zeros(tensors[0].graph(), shape, type);
}

int64_t constant_size(Name op, const Tensor& x, int axis) {
  const std::optional<int64_t> size = x.size(checked_axis(op, x, axis)).constant();
  if (!size) {
    fail("{}: the number of parts would vary with axis {} of {}; use split_with_sizes", op, axis,
         to_string(x.shape()));
  }
  return *size;
}

/// The shape of `x` when it is padded, and where its first element then is.
std::pair<Shape, Shape> padded(const Tensor& x, const std::vector<Dim>& widths) {
  const auto refuse = [&] {
    fail("pad: cannot pad {} by {}", to_string(x.shape()), to_string(widths));
  };
  if (widths.size() % 2 != 0 || std::ssize(widths) > 2 * x.dim()) refuse();
  Shape shape = x.shape();
  Shape origin(shape.size());
  for (size_t pair = 0; pair < widths.size() / 2; pair++) {
    const size_t axis = shape.size() - 1 - pair;
    origin[axis] = widths[2 * pair];
    const Dim size = widths[2 * pair] + shape[axis] + widths[2 * pair + 1];
    if (!at_most(0, size)) refuse();
    shape[axis] = max(size, 0);
  }
  return {shape, origin};
}

}  // namespace

Tensor pad(const Tensor& x, const std::vector<Dim>& widths, const TensorLike& value) {
  const auto [shape, origin] = padded(x, widths);
  if (!std::holds_alternative<Tensor>(value.value) && !std::holds_alternative<Dim>(value.value))
    return place(x, shape, origin, fill_value("pad", value, x.dtype()));
  const Tensor inside = place(ones(x.graph(), x.shape(), DType::Bool), shape, origin, {});
  return where(inside, place(x, shape, origin, {}),
               filled("pad", x.graph(), shape, value, x.dtype()));
}

Tensor pad(const Tensor& x, const std::vector<Dim>& widths, PadMode mode) {
  const auto [shape, origin] = padded(x, widths);
  std::vector<Expr> index = make_axes(shape);
  for (int axis = 0; axis < x.dim(); axis++) {
    const Dim last = x.size(axis) - 1;
    const Dim after = shape[axis] - x.size(axis) - origin[axis];
    const Expr at = index[axis] = index[axis] - origin[axis];
    if (at_most(origin[axis], 0) && at_most(after, 0)) continue;
    if (!at_most(0, last) ||
        (mode == PadMode::Reflect && !(at_most(origin[axis], last) && at_most(after, last)))) {
      fail("pad: axis {} of {} may be too short to pad by {} from its own elements", axis,
           to_string(x.shape()), to_string(widths));
    }
    index[axis] = mode == PadMode::Circular  ? at % x.size(axis)
                  : mode == PadMode::Reflect ? min(max(at, -at), 2 * last - at)
                                             : max(min(at, last), 0);
  }
  return view(x, shape, index);
}

Tensor cat(const std::vector<Tensor>& tensors, int axis) {
  if (tensors.empty()) fail("cat: needs at least one tensor");
  axis = checked_axis("cat", tensors[0], axis);
  for (const Tensor& x : tensors) {
    Shape expected = tensors[0].shape();
    if (x.dim() == tensors[0].dim()) expected[axis] = x.size(axis);
    if (x.shape() != expected) {
      fail("cat: cannot join {} and {} along axis {}", to_string(tensors[0].shape()),
           to_string(x.shape()), axis);
    }
  }
  return concatenate("cat", tensors, axis);
}

Tensor stack(const std::vector<Tensor>& tensors, int axis) {
  if (tensors.empty()) fail("stack: needs at least one tensor");
  axis = checked_axis("stack", tensors[0], axis, 1);
  std::vector<Tensor> layers;
  for (const Tensor& x : tensors) {
    if (x.shape() != tensors[0].shape()) {
      fail("stack: {} and {} must have the same shape", to_string(tensors[0].shape()),
           to_string(x.shape()));
    }
    layers.push_back(unsqueeze(x, axis));
  }
  return concatenate("stack", layers, axis);
}

std::vector<Tensor> split(const Tensor& x, int64_t size, int axis) {
  const int64_t total = constant_size("split", x, axis);
  if (size <= 0) fail("split: cannot cut {} into parts of {}", to_string(x.shape()), size);
  Shape sizes(total / size, size);
  if (total % size != 0 || total == 0) sizes.push_back(total % size);
  return split_with_sizes(x, sizes, axis);
}

std::vector<Tensor> split_with_sizes(const Tensor& x, const Shape& sizes, int axis) {
  axis = checked_axis("split_with_sizes", x, axis);
  Dim total = 0;
  bool none_negative = true;
  for (const Dim& size : sizes) {
    total = total + size;
    none_negative &= at_most(0, size);
  }
  if (total != x.size(axis) || !none_negative) {
    fail("split_with_sizes: cannot cut axis {} of {} into {}", axis, to_string(x.shape()),
         to_string(sizes));
  }
  std::vector<Tensor> parts;
  Dim start = 0;
  for (const Dim& size : sizes) {
    parts.push_back(narrow(x, axis, start, size));
    start = start + size;
  }
  return parts;
}

std::vector<Tensor> chunk(const Tensor& x, int64_t chunks, int axis) {
  const Dim total = x.size(checked_axis("chunk", x, axis));
  if (chunks <= 0) fail("chunk: cannot cut {} into {} parts", to_string(x.shape()), chunks);
  if (total % chunks == 0) return split_with_sizes(x, Shape(chunks, total / chunks), axis);
  return split(x, constant_size("chunk", x, axis) / chunks + 1, axis);
}

std::vector<Tensor> unbind(const Tensor& x, int axis) {
  std::vector<Tensor> parts(constant_size("unbind", x, axis));
  for (size_t i = 0; i < parts.size(); i++) parts[i] = select(x, axis, i);
  return parts;
}

Tensor slice_scatter(const Tensor& x, const Tensor& source, int axis,
                     const std::optional<Dim>& start, const std::optional<Dim>& end, int64_t step) {
  axis = checked_axis("slice_scatter", x, axis);
  require_same_type("slice_scatter", x, source);
  const Shape shape = x.shape();
  if (const Shape hole = slice(x, axis, start, end, step).shape(); hole != source.shape()) {
    fail("slice_scatter: the source for {} must be {}, not {}", to_string(shape), to_string(hole),
         to_string(source.shape()));
  }
  if (source.shape() == shape) return source;
  std::vector<Expr> index = make_axes(shape);
  const Expr past = index[axis] - (shape[axis] - slice(x, axis, start).size(axis));
  index[axis] = past / step;
  const auto placed = [&](const Tensor& piece) {
    return guarded_view(piece, shape, index, {}, {-(past % step)});
  };
  return where(placed(ones(x.graph(), source.shape(), DType::Bool)), placed(source), x);
}

}  // namespace snell
