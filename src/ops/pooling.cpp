// Pooling: a view of each result's window, and a fold over it.
#include "ops/primitives.hpp"

namespace snell {
using namespace ops;
namespace {

/// The windows along one axis, in terms of the result's index along it.
struct Slide {
  Dim count, width;
  Expr first;
  int64_t dilation = 1;
  Expr end;      ///< No position from here on is in the window.
  Expr divisor;  ///< This axis's factor in the divisor of an average.
};

int first_pooled_axis(Name op, const Tensor& x, size_t axes) {
  if (axes == 0 || axes > static_cast<size_t>(x.dim()))
    fail("{}: cannot pool {} axes of {}", op, axes, to_string(x.shape()));
  return x.dim() - static_cast<int>(axes);
}

std::vector<Slide> sliding(Name op, const Tensor& x, const std::vector<int64_t>& window,
                           const PoolOptions& options) {
  const int begin = first_pooled_axis(op, x, window.size());
  std::vector<Slide> slides;
  for (size_t i = 0; i < window.size(); i++) {
    const auto entry = [&](Name role, const std::vector<int64_t>& list, int64_t usual,
                           int64_t least) {
      const int64_t value = list.empty() ? usual : list[i % list.size()];
      if ((list.size() > 1 && list.size() != window.size()) || value < least) {
        fail("{}: the {} must be 1 or {} numbers of at least {}, not [{}]", op, role, window.size(),
             least, join(list, ", "));
      }
      return value;
    };
    const int64_t width = entry("window", window, 1, 1),
                  stride = entry("stride", options.stride, width, 1);
    const int64_t padding = entry("padding", options.padding, 0, 0);
    const int64_t dilation = entry("dilation", options.dilation, 1, 1);
    const int axis = begin + static_cast<int>(i);
    const Dim size = x.size(axis);
    const int64_t reach = (width - 1) * dilation + 1;
    const Dim room = size + 2 * padding - reach;
    // A window that would start in the padding behind is left out.
    const Dim last = options.ceil_mode ? min(ceil_div(room, stride), (size + padding - 1) / stride)
                                       : room / stride;
    if (last.max() < 0 || 2 * padding > reach) {
      fail("{}: a window of {} with padding {} does not suit axis {} of {}", op, reach, padding,
           axis, to_string(x.shape()));
    }
    const Dim count = max(last + 1, 0);
    const Expr first = make_axis(axis, count) * stride - padding;
    const int64_t margin = options.count_include_pad ? padding : 0;
    const Expr skipped = ceil_div(max(-margin - first, 0), dilation);
    const Expr reached = margin == padding && !options.ceil_mode
                             ? width
                             : min(ceil_div(size + margin - first, dilation), width);
    slides.push_back({count, width, first, dilation, first + reach, reached - skipped});
  }
  return slides;
}

std::vector<Slide> adaptive(Name op, const Tensor& x, const Shape& counts) {
  require_sizes(op, counts);
  int axis = first_pooled_axis(op, x, counts.size());
  std::vector<Slide> slides;
  for (const Dim& count : counts) {
    nonempty_axes(op, x, axis);
    const Dim size = x.size(axis), parts = max(count, 1);
    const Expr place = make_axis(axis++, count);
    const Expr first = place * size / parts, end = ceil_div((place + 1) * size, parts);
    const Dim width = size % parts == 0 ? size / parts : ceil_div(size, parts) + 1;
    slides.push_back({count, width, first, 1, end, end - first});
  }
  return slides;
}

/// The result's shape, and the window as one more axis. What is outside `x` is `fill`.
Tensor windows(const Tensor& x, const std::vector<Slide>& slides, Scalar fill) {
  const size_t begin = x.dim() - slides.size();
  Shape shape = x.shape(), window;
  for (size_t i = 0; i < slides.size(); i++) {
    shape[begin + i] = slides[i].count;
    window.push_back(slides[i].width);
  }
  shape.push_back(numel(window));
  std::vector<Expr> index = make_axes(shape), guards;
  const std::vector<Expr> taps = unflatten(index.back(), window);
  index.pop_back();
  for (size_t i = 0; i < slides.size(); i++) {
    index[begin + i] = slides[i].first + taps[i] * slides[i].dilation;
    guards.push_back(slides[i].end - 1 - index[begin + i]);
  }
  return guarded_view(x, shape, index, fill, guards);
}

/// Reduces the last axis. A small window is unrolled, which makes its pooling elementwise.
Tensor fold_window(Op op, const Tensor& x) {
  constexpr int64_t small = 9;
  const std::optional<int64_t> size = x.size(-1).constant();
  if (!size || *size > small) return reduce(op, x, {x.dim() - 1}, false);
  Tensor result = select(x, -1, 0);
  for (int64_t i = 1; i < *size; i++) result = map(op, {result, select(x, -1, i)});
  return result;
}

ValuesAndIndices greatest(const Tensor& x, const std::vector<Slide>& slides) {
  const Tensor seen = windows(x, slides, identity(Op::Max, x.dtype()));
  const Tensor values = fold_window(Op::Max, seen);
  const size_t begin = x.dim() - slides.size();
  const Shape plane = splice(x.shape(), 0, begin, {});
  const Expr offset = flatten(splice(make_axes(x.shape()), 0, begin, {}), plane);
  const DType type = index_type(numel(plane));
  const Tensor place = windows(iota(x.graph(), x.shape(), offset, type), slides, {-1});
  // Compare with a real reduction and not the unrolled one: only then are both sides sure to have
  // the same bits.
  const Tensor wins = (seen == reduce(Op::Max, seen, {x.dim()}, true)) & (place >= 0);
  // The last NaN wins, else the first of the greatest values.
  const Tensor rank = where(isnan(seen), place, where(wins, ~place, identity(Op::Max, type).bits));
  const Tensor best = fold_window(Op::Max, rank);
  const Tensor indices = as_type(where(best < 0, ~best, best), DType::I64);
  const auto planes = [&](const Tensor& y) { return flatten(y, static_cast<int>(begin)); };
  return {same_as(reshape(gather(planes(x), -1, planes(indices)), values.shape()), values),
          indices};
}

Tensor average(Name op, const Tensor& x, const std::vector<Slide>& slides,
               std::optional<int64_t> divisor = {}) {
  require_float(op, x);
  if (divisor == 0) fail("{}: the divisor for {} is 0", op, to_string(x.shape()));
  const Tensor total = fold_window(Op::Add, windows(widen(x), slides, {}));
  Expr count = 1;
  for (const Slide& slide : slides) count = count * slide.divisor;
  if (divisor) count = *divisor;
  return as_type(total / iota(x.graph(), total.shape(), count, total.dtype()), x.dtype());
}

}  // namespace

ValuesAndIndices max_pool_with_indices(const Tensor& x, const std::vector<int64_t>& window,
                                       const PoolOptions& options) {
  return greatest(x, sliding("max_pool", x, window, options));
}

Tensor max_pool(const Tensor& x, const std::vector<int64_t>& window, const PoolOptions& options) {
  return max_pool_with_indices(x, window, options).values;
}

Tensor avg_pool(const Tensor& x, const std::vector<int64_t>& window, const PoolOptions& options) {
  return average("avg_pool", x, sliding("avg_pool", x, window, options), options.divisor_override);
}

ValuesAndIndices adaptive_max_pool_with_indices(const Tensor& x, const Shape& size) {
  return greatest(x, adaptive("adaptive_max_pool", x, size));
}

Tensor adaptive_max_pool(const Tensor& x, const Shape& size) {
  return adaptive_max_pool_with_indices(x, size).values;
}

Tensor adaptive_avg_pool(const Tensor& x, const Shape& size) {
  return average("adaptive_avg_pool", x, adaptive("adaptive_avg_pool", x, size));
}

}  // namespace snell
