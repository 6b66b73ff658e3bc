// Ops that are one view: a new shape, and where each of its elements comes from.
#include <algorithm>
#include <numeric>

#include "ops/primitives.hpp"

namespace snell {
using namespace ops;
namespace {

Shape part(const Shape& shape, size_t begin, size_t end) {
  return {shape.begin() + static_cast<int>(begin), shape.begin() + static_cast<int>(end)};
}

/// `wanted` with its -1 worked out, if it can have as many elements as `given`.
Shape complete(Name op, const Shape& given, const Shape& wanted) {
  Shape shape = wanted;
  const Dim count = numel(given);
  if (const auto open = std::find(shape.begin(), shape.end(), -1); open != shape.end()) {
    *open = 1;
    const Dim rest = numel(shape);
    *open = rest.max() > 0 ? count / rest : -1;
  }
  const auto may_be_negative = [](const Dim& extent) { return extent.min() < 0; };
  if (numel(shape) != count || std::any_of(shape.begin(), shape.end(), may_be_negative))
    fail("{}: cannot arrange {} as {}", op, to_string(given), to_string(wanted));
  return shape;
}

/// Runs of axes that hold the same elements on both sides are mapped apart from the others, which
/// keeps unrelated symbols out of the divisions.
Tensor rearrange(const Tensor& x, const Shape& shape) {
  const Shape source = x.shape();
  std::vector<Expr> index(source.size());
  if (numel(shape) == 0) return view(x, shape, index);
  const std::vector<Expr> axes = make_axes(shape);
  size_t source_begin = 0;
  size_t begin = 0;
  for (size_t source_end = 1; source_end <= source.size(); source_end++) {
    const Shape run = part(source, source_begin, source_end);
    for (size_t end = begin; end <= shape.size(); end++) {
      if (numel(part(shape, begin, end)) != numel(run)) continue;
      const Expr offset = flatten(part(axes, begin, end), part(shape, begin, end));
      for (const Expr& digit : unflatten(offset, run)) index[source_begin++] = digit;
      begin = end;
      break;
    }
  }
  return view(x, shape, index);
}

/// Element i of the result along `axis` is element start + i * step of `x`.
Tensor strided(const Tensor& x, int axis, const Dim& start, const Dim& length, int64_t step) {
  Shape shape = x.shape();
  shape[axis] = max(length, 0);
  std::vector<Expr> index = make_axes(shape);
  index[axis] = start + index[axis] * step;
  return view(x, shape, index);
}

/// A negative position counts from the end.
Dim from_start(Name op, const Tensor& x, int axis, const Dim& position) {
  if (position.max() < 0) return position + x.size(axis);
  if (!at_most(0, position)) {
    fail("{}: the position {} may count from either end of axis {} of {}", op, position.str(), axis,
         to_string(x.shape()));
  }
  return position;
}

}  // namespace

Tensor reshape(const Tensor& x, const Shape& shape) {
  return rearrange(x, complete("reshape", x.shape(), shape));
}

Tensor flatten(const Tensor& x, int first_axis, int last_axis) {
  const int extra = x.dim() == 0 ? 1 : 0;
  const int begin = checked_axis("flatten", x, first_axis, extra);
  const int end = checked_axis("flatten", x, last_axis, extra) + 1 - extra;
  const Shape shape = x.shape();
  if (begin >= end + extra)
    fail("flatten: axis {} of {} comes after axis {}", first_axis, to_string(shape), last_axis);
  return rearrange(x, splice(shape, begin, end, {numel(part(shape, begin, end))}));
}

Tensor unflatten(const Tensor& x, int axis, const Shape& sizes) {
  axis = checked_axis("unflatten", x, axis);
  const Shape middle = complete("unflatten", {x.size(axis)}, sizes);
  return rearrange(x, splice(x.shape(), axis, axis + 1, middle));
}

Tensor permute(const Tensor& x, const std::vector<int>& axes) {
  if (std::ssize(axes) != x.dim())
    fail("permute: [{}] is not an order of the axes of {}", join(axes, ", "), to_string(x.shape()));
  checked_axes("permute", x, axes);
  Shape shape;
  for (const int axis : axes) shape.push_back(x.size(axis));
  std::vector<Expr> index(axes.size());
  for (int i = 0; i < x.dim(); i++)
    index[checked_axis("permute", x, axes[i])] = make_axis(i, shape[i]);
  return view(x, shape, index);
}

Tensor transpose(const Tensor& x, int axis0, int axis1) {
  std::vector<int> axes(x.dim());
  std::iota(axes.begin(), axes.end(), 0);
  std::swap(axes[checked_axis("transpose", x, axis0)], axes[checked_axis("transpose", x, axis1)]);
  return permute(x, axes);
}

Tensor movedim(const Tensor& x, int source, int destination) {
  source = checked_axis("movedim", x, source);
  std::vector<int> axes(x.dim());
  std::iota(axes.begin(), axes.end(), 0);
  axes.erase(axes.begin() + source);
  axes.insert(axes.begin() + checked_axis("movedim", x, destination), source);
  return permute(x, axes);
}

Tensor unsqueeze(const Tensor& x, int axis) {
  return restore_axes(x, {checked_axis("unsqueeze", x, axis, 1)});
}

Tensor squeeze(const Tensor& x, const AxisList& axes) {
  const std::vector<int> chosen = checked_axes("squeeze", x, axes);
  Shape shape = x.shape();
  for (auto axis = chosen.rbegin(); axis != chosen.rend(); ++axis) {
    if (shape[*axis] == 1) shape.erase(shape.begin() + *axis);
  }
  return rearrange(x, shape);
}

Tensor expand(const Tensor& x, const Shape& shape) {
  Shape result = shape;
  for (int back = 1; back <= x.dim() && back <= std::ssize(shape); back++) {
    if (shape.end()[-back] == -1) result.end()[-back] = x.size(-back);
  }
  require_sizes("expand", result);
  if (!broadcasts_to(x.shape(), result))
    fail("expand: cannot broadcast {} to {}", to_string(x.shape()), to_string(shape));
  return broadcast(x, result);
}

Tensor narrow(const Tensor& x, int axis, const Dim& start, const Dim& length) {
  axis = checked_axis("narrow", x, axis);
  const Dim first = from_start("narrow", x, axis, start);
  if (!at_most(0, first) || !at_most(0, length) || !at_most(first + length, x.size(axis))) {
    fail("narrow: {} elements from {} may not fit in axis {} of {}", length.str(), start.str(),
         axis, to_string(x.shape()));
  }
  return strided(x, axis, first, length, 1);
}

Tensor slice(const Tensor& x, int axis, const std::optional<Dim>& start,
             const std::optional<Dim>& end, int64_t step) {
  axis = checked_axis("slice", x, axis);
  if (step <= 0) fail("slice: the step through {} is {}", to_string(x.shape()), step);
  const Dim size = x.size(axis);
  const auto clamped = [&](const Dim& position) {
    const Dim counted = from_start("slice", x, axis, position);
    const Dim raised = at_most(0, counted) ? counted : max(counted, 0);
    return at_most(raised, size) ? raised : min(raised, size);
  };
  const Dim first = start ? clamped(*start) : 0;
  return strided(x, axis, first, ceil_div((end ? clamped(*end) : size) - first, step), step);
}

Tensor select(const Tensor& x, int axis, const Dim& index) {
  axis = checked_axis("select", x, axis);
  const Dim position = from_start("select", x, axis, index);
  if (!at_most(0, position) || !at_most(position + 1, x.size(axis)))
    fail("select: {} may be outside axis {} of {}", index.str(), axis, to_string(x.shape()));
  const Shape shape = splice(x.shape(), axis, axis + 1, {});
  return view(x, shape, splice(make_axes(shape), axis, axis, {position}));
}

Tensor flip(const Tensor& x, const AxisList& axes) {
  std::vector<Expr> index = make_axes(x.shape());
  for (const int axis : checked_axes("flip", x, axes)) index[axis] = x.size(axis) - 1 - index[axis];
  return view(x, x.shape(), index);
}

Tensor roll(const Tensor& x, const Dim& shift, int axis) {
  axis = checked_axis("roll", x, axis);
  if (x.size(axis) == 0) return x;
  std::vector<Expr> index = make_axes(x.shape());
  index[axis] = (index[axis] - shift) % x.size(axis);
  return view(x, x.shape(), index);
}

Tensor diagonal(const Tensor& x, int64_t offset, int axis0, int axis1) {
  if (x.dim() < 2) fail("diagonal: needs two axes or more, not {}", to_string(x.shape()));
  const std::vector<int> pair = checked_axes("diagonal", x, {axis0, axis1});
  if (checked_axis("diagonal", x, axis0) != pair[0]) offset = -offset;
  const Dim row = std::max<int64_t>(-offset, 0), column = std::max<int64_t>(offset, 0);
  Shape shape = splice(splice(x.shape(), pair[1], pair[1] + 1, {}), pair[0], pair[0] + 1, {});
  shape.push_back(max(min(x.size(pair[0]) - row, x.size(pair[1]) - column), 0));
  std::vector<Expr> index = make_axes(shape);
  const Expr along = index.back();
  index.pop_back();
  index = splice(index, pair[0], pair[0], {along + row});
  return view(x, shape, splice(index, pair[1], pair[1], {along + column}));
}

Tensor diag_embed(const Tensor& x, int64_t offset) {
  const int last = checked_axis("diag_embed", x, -1);
  const Dim side = x.size(last) + std::abs(offset);
  const Shape shape = splice(x.shape(), last, last + 1, {side, side});
  const std::vector<Expr> axes = make_axes(shape);
  const Expr away = axes[last + 1] - axes[last] - offset;
  return guarded_view(x, shape, splice(axes, last, last + 2, {axes[offset < 0 ? last + 1 : last]}),
                      {}, {away, -away});
}

Tensor as_strided(const Tensor& x, const Shape& shape, const std::vector<Dim>& strides,
                  const Dim& offset) {
  require_sizes("as_strided", shape);
  bool fits = strides.size() == shape.size() && at_most(0, offset);
  Expr place = offset;
  Expr furthest = offset;
  for (int axis = 0; fits && axis < std::ssize(shape); axis++) {
    fits = at_most(0, strides[axis]);
    place = place + make_axis(axis, shape[axis]) * strides[axis];
    furthest = furthest + (shape[axis] - 1) * strides[axis];
  }
  if (!fits || (numel(shape) != 0 && !at_most(furthest + 1, numel(x.shape())))) {
    fail("as_strided: {} with strides {} from {} may not fit in {}", to_string(shape),
         to_string(strides), offset.str(), to_string(x.shape()));
  }
  return view(x, shape, unflatten(place, x.shape()));
}

Tensor unfold(const Tensor& x, int axis, const Dim& size, int64_t step) {
  axis = checked_axis("unfold", x, axis);
  if (step <= 0) fail("unfold: the step through {} is {}", to_string(x.shape()), step);
  if (size.min() < 0 || !at_most(size, x.size(axis))) {
    fail("unfold: a window of {} may not fit in axis {} of {}", size.str(), axis,
         to_string(x.shape()));
  }
  Shape shape = x.shape();
  shape[axis] = max(shape[axis] - size, 0) / step + 1;
  shape.push_back(size);
  std::vector<Expr> index = make_axes(shape);
  index[axis] = index[axis] * step + index.back();
  index.pop_back();
  return view(x, shape, index);
}

Tensor repeat_interleave(const Tensor& x, const Dim& repeats, int axis) {
  axis = checked_axis("repeat_interleave", x, axis);
  if (repeats.min() < 0)
    fail("repeat_interleave: cannot repeat {} {} times", to_string(x.shape()), repeats.str());
  Shape shape = x.shape();
  shape[axis] = shape[axis] * repeats;
  std::vector<Expr> index = make_axes(shape);
  index[axis] = repeats == 0 || x.size(axis) == 1 ? 0 : index[axis] / repeats;
  return view(x, shape, index);
}

Tensor tile(const Tensor& x, const std::vector<Dim>& counts) {
  const auto may_be_negative = [](const Dim& count) { return count.min() < 0; };
  if (std::ranges::any_of(counts, may_be_negative))
    fail("tile: cannot repeat {} {} times", to_string(x.shape()), to_string(counts));
  Shape shape = splice(counts, 0, 0, Shape(std::max<int64_t>(x.dim() - std::ssize(counts), 0), 1));
  const int extra = static_cast<int>(shape.size()) - x.dim();
  for (int axis = 0; axis < x.dim(); axis++)
    shape[extra + axis] = shape[extra + axis] * x.size(axis);
  std::vector<Expr> index = splice(make_axes(shape), 0, extra, {});
  for (int axis = 0; axis < x.dim(); axis++) index[axis] = index[axis] % max(x.size(axis), 1);
  return view(x, shape, index);
}

}  // namespace snell
