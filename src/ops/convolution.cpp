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
    if (!transposed || dilation > 1) continue;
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
  const auto sum = [&](const Tensor& addends) {
    return add_node(x.graph(), primitive::Reduce{Op::Add, axes + 3, options.tf32}, addends.dtype(),
                    splice(shape, axes + 3, axes + 4, {}), {addends});
  };
  Tensor result = sum(products);
  if (transposed) {
    // Its zeros are not part of its meaning, as padding is: an infinity must meet none of them.
    std::vector<Expr> guards = windows.guards;
    for (int axis = 2; axis < axes + 2; axis++)
      guards.insert(guards.end(), {weights[axis], weight.size(axis) - 1 - weights[axis]});
    result = same_as(result, sum(guarded_view(products, shape, at, {}, guards)));
  }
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
