// A convolution is one sum of products of two views: each output's window, and the weights.
#include "snell/convolution.hpp"

#include <numeric>

#include "ops/primitives.hpp"

namespace snell {

using namespace ops;

namespace {

/// How the windows move along one spatial axis.
struct Sweep {
  int64_t stride, padding, dilation, output_padding;
};

Sweep sweep_of(Name op, const ConvolutionOptions& options, int axis, int axes) {
  const auto entry = [&](Name name, const std::vector<int64_t>& list, int64_t least) {
    if ((list.size() != 1 && std::ssize(list) != axes) || list[axis % list.size()] < least) {
      fail("{}: the {} must be 1 or {} numbers of at least {}, not [{}]", op, name, axes, least,
           join(list, ", "));
    }
    return list[axis % list.size()];
  };
  return {entry("stride", options.stride, 1), entry("padding", options.padding, 0),
          entry("dilation", options.dilation, 1),
          entry("output padding", options.output_padding, 0)};
}

Tensor sum_last_axis(const Tensor& products, const ConvolutionOptions& options) {
  const int last = products.dim() - 1;
  return add_node(products.graph(), primitive::Reduce{Op::Add, last, options.tf32},
                  products.dtype(), splice(products.shape(), last, last + 1, {}), {products});
}

/// A transposed convolution that multiplies no padding, which beside an infinite weight would give
/// NaN. Each place of the input is multiplied with every tap, and each output then adds up the
/// products that land on it. `shape` is [batch, places..., group, out].
Tensor overlap_and_add(Name op, const Tensor& x, const Tensor& weight, Shape shape,
                       const ConvolutionOptions& options) {
  const int axes = x.dim() - 2;
  const Shape image = x.shape(), kernel = weight.shape();
  const Shape window(kernel.begin() + 2, kernel.end());
  const Dim in = kernel[0] / options.groups;
  const Dim& out = kernel[1];

  // The products are [batch, places..., group, tap and out, in].
  Shape all = splice(image, 1, 2, {});
  all.insert(all.end(), {options.groups, numel(window) * out, in});
  std::vector<Expr> at = make_axes(all);
  const Expr channel = at[axes + 1] * in + at.back();
  const std::vector<Expr> column = unflatten(at[axes + 2], splice(window, axes, axes, {out}));
  const Tensor products =
      view(widen(x), all, splice({at.begin(), at.begin() + axes + 1}, 1, 1, {channel})) *
      view(widen(weight), all,
           splice({column.begin(), column.end() - 1}, 0, 0, {channel, column.back()}));
  const Tensor columns = widen(as_type(sum_last_axis(products, options), x.dtype()));

  // Without dilation, only every stride-th tap reaches an output.
  const auto step_of = [](const Sweep& sweep) { return sweep.dilation == 1 ? sweep.stride : 1; };
  Shape reaching;
  for (int axis = 0; axis < axes; axis++)
    reaching.push_back(ceil_div(window[axis], step_of(sweep_of(op, options, axis, axes))));
  shape.push_back(numel(reaching));
  at = make_axes(shape);
  std::vector<Expr> taps = unflatten(at.back(), reaching);
  std::vector<Expr> index = {at[0]}, guards;
  for (int axis = 0; axis < axes; axis++) {
    const Sweep sweep = sweep_of(op, options, axis, axes);
    const Expr padded = at[axis + 1] + sweep.padding;
    const int64_t step = step_of(sweep);
    const Expr distance = padded / step - taps[axis] * sweep.dilation;
    index.push_back(distance / (sweep.stride / step));
    guards.push_back(-(distance % (sweep.stride / step)));
    taps[axis] = taps[axis] * step + padded % step;
    guards.push_back(window[axis] - 1 - taps[axis]);
  }
  index.insert(index.end(), {at[axes + 1], flatten(taps, window) * out + at[axes + 2]});
  return reduce(Op::Add, guarded_view(columns, shape, index, {}, guards), {axes + 3}, false);
}

Tensor convolve(Name op, const Tensor& x, const Tensor& weight, const Tensor& bias,
                const ConvolutionOptions& options, int axes) {
  const auto refuse = [&](Name reason) {
    fail("{}: cannot convolve {} with {}: {}", op, describe(x), describe(weight), reason);
  };
  if (axes < 1 || axes > 3 || weight.dim() != axes + 2) refuse("the weight has the wrong rank");
  if (x.dim() == axes + 1)
    return select(convolve(op, unsqueeze(x, 0), weight, bias, options, axes), 0, 0);
  if (x.dim() != axes + 2) refuse("their ranks differ");
  require_same_type(op, x, weight);
  if (x.dtype() == DType::Bool) refuse("it needs numbers");
  const bool transposed = options.transposed;
  const int64_t groups = options.groups;
  if (groups < 1 || weight.size(0) % groups != 0) refuse("the groups do not divide the channels");
  const Dim in = transposed ? weight.size(0) / groups : weight.size(1);
  const Dim out = transposed ? weight.size(1) : weight.size(0) / groups;
  if (x.size(1) != in * groups) refuse("the channels differ");

  // The products are [batch, places..., group, out, window].
  Shape shape = {x.size(0)};
  Shape window, zeros_before(axes);
  for (int axis = 0; axis < axes; axis++) {
    const auto [stride, padding, dilation, extra] = sweep_of(op, options, axis, axes);
    const Dim reach = (window.emplace_back(weight.size(axis + 2)) - 1) * dilation;
    const Dim last = x.size(axis + 2) - 1;
    const Dim final_place = transposed ? last * stride - 2 * padding + reach + extra
                                       : (last + 2 * padding - reach) / stride;
    if (final_place.max() < 0) refuse("the window is larger than the padded input");
    shape.push_back(max(final_place + 1, 0));
    if (!transposed || !options.multiplies_zeros || dilation > 1) continue;
    // With a whole number of strides in the window, each run of `stride` outputs reads the same
    // inputs. If there are zeros enough to put before the weights, those runs are aligned too.
    const Dim whole = ceil_div(window.back(), stride) * stride;
    const int64_t aligning = (stride - padding % stride) % stride;
    if (at_most(aligning, whole - window.back())) zeros_before[axis] = aligning;
    window.back() = whole;
  }
  // In the window, channels go last so that they can be read with vector loads, if their number is
  // a multiple of 8.
  const int channel = known_divisor(in) % 8 == 0 ? axes : 0;
  window.insert(window.begin() + channel, in);
  shape.insert(shape.end(), {groups, out, numel(window)});

  const std::vector<Expr> at = make_axes(shape);
  std::vector<Expr> taps = unflatten(at.back(), window);
  const Expr source = taps[channel];
  taps.erase(taps.begin() + channel);
  const Expr& group = at[axes + 1];
  const Expr& target = at[axes + 2];
  primitive::View windows{{at[0], group * in + source}};
  std::vector<Expr> weights = transposed ? std::vector{group * in + source, target}
                                         : std::vector{group * out + target, source};
  for (int axis = 0; axis < axes; axis++) {
    const auto [stride, padding, dilation, extra] = sweep_of(op, options, axis, axes);
    const Expr shift = taps[axis] * dilation - padding - zeros_before[axis];
    const Expr place = transposed ? (at[axis + 1] - shift) / stride : at[axis + 1] * stride + shift;
    const Expr aligned = transposed ? -((at[axis + 1] - shift) % stride) : 0;
    for (const Expr& guard : {place, x.size(axis + 2) - 1 - place, aligned}) {
      if (!at_most(0, guard)) windows.guards.push_back(guard);
    }
    windows.index.push_back(place);
    weights.push_back(taps[axis] - zeros_before[axis]);
  }
  const Tensor wide = widen(x);
  const Tensor products = add_node(x.graph(), windows, wide.dtype(), shape, {wide}) *
                          guarded_view(widen(weight), shape, weights, {});
  Tensor result = sum_last_axis(products, options);
  if (transposed && !options.multiplies_zeros && numel(result.shape()) != 0)
    result = same_as(result, overlap_and_add(op, x, weight, result.shape(), options));
  result = flatten(result, -2);
  if (bias.defined()) {
    if (bias.shape() != Shape{out * groups}) refuse("the bias is " + describe(bias));
    require_same_type(op, x, bias);
    result = result + widen(bias);
  }
  std::vector<int> order(axes + 2);
  std::iota(order.begin() + 1, order.end(), 0);
  order[1] = axes + 1;
  return permute(as_type(result, x.dtype()), order);
}

}  // namespace

Tensor convolution(const Tensor& x, const Tensor& weight, const Tensor& bias,
                   const ConvolutionOptions& options) {
  return convolve("convolution", x, weight, bias, options, weight.dim() - 2);
}

Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias,
              const ConvolutionOptions& options) {
  return convolve("conv1d", x, weight, bias, options, 1);
}

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
              const ConvolutionOptions& options) {
  return convolve("conv2d", x, weight, bias, options, 2);
}

Tensor conv3d(const Tensor& x, const Tensor& weight, const Tensor& bias,
              const ConvolutionOptions& options) {
  return convolve("conv3d", x, weight, bias, options, 3);
}

}  // namespace snell
