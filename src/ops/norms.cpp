// Normalisation layers.
#include <algorithm>
#include <numeric>

#include "ops/moments.hpp"

namespace snell {
using namespace ops;
namespace {

std::vector<int> axes_from(int first, const Tensor& x) {
  std::vector<int> axes(x.dim() - first);
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

/// The last axes of `x`, which must have the given shape.
std::vector<int> normalized_axes(Name op, const Tensor& x, const Shape& last) {
  require_float(op, x);
  const Shape shape = x.shape();
  if (last.empty() || last.size() > shape.size() ||
      !std::equal(last.rbegin(), last.rend(), shape.rbegin())) {
    fail("{}: {} are not the last axes of {}", op, to_string(last), to_string(shape));
  }
  return axes_from(x.dim() - static_cast<int>(last.size()), x);
}

void require_channels(Name op, const Tensor& x) {
  require_float(op, x);
  if (x.dim() < 2) fail("{}: needs a batch and channels, not {}", op, to_string(x.shape()));
}

/// `given` has the shape of the axes of `x` from `begin` up to `end`, and is laid along them.
Tensor along(Name op, Name role, const Tensor& given, const Tensor& x, int begin, int end) {
  const Shape shape = x.shape();
  require_shape(op, role, given, {shape.begin() + begin, shape.begin() + end});
  return reshape(as_type(given, x.dtype()), splice(Shape(x.dim() - end, 1), 0, 0, given.shape()));
}

Tensor scale_and_shift(Name op, Tensor x, int begin, int end, const Tensor& weight,
                       const Tensor& bias) {
  if (weight.defined()) x = x * along(op, "weight", weight, x, begin, end);
  return bias.defined() ? x + along(op, "bias", bias, x, begin, end) : x;
}

Tensor standardize(const Tensor& x, const std::vector<int>& axes, double eps) {
  const Moments moments(x, axes);
  return moments.centred * rsqrt(moments.sum_of_squares / count_along(x, axes) + eps);
}

Tensor normalize_groups(Name op, const Tensor& x, const Dim& groups, const Tensor& weight,
                        const Tensor& bias, double eps) {
  if (!at_most(1, groups) || x.size(1) % groups != 0)
    fail("{}: cannot divide the channels of {} into {} groups", op, to_string(x.shape()),
         groups.str());
  const Tensor grouped = unflatten(widen(x), 1, {groups, x.size(1) / groups});
  const Tensor unit = flatten(standardize(grouped, axes_from(2, grouped), eps), 1, 2);
  return as_type(scale_and_shift(op, unit, 1, 2, weight, bias), x.dtype());
}

}  // namespace

Tensor rms_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight,
                std::optional<double> eps) {
  const std::vector<int> axes = normalized_axes("rms_norm", x, normalized_shape);
  const double epsilon = eps.value_or(x.dtype() == DType::F64 ? 0x1p-52 : 0x1p-23);
  const Tensor wide = widen(x);
  const Tensor unit = wide * rsqrt(mean(wide * wide, axes, true) + epsilon);
  return as_type(scale_and_shift("rms_norm", unit, axes[0], x.dim(), weight, {}), x.dtype());
}

Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight,
                  const Tensor& bias, double eps) {
  const std::vector<int> axes = normalized_axes("layer_norm", x, normalized_shape);
  const Tensor unit = standardize(widen(x), axes, eps);
  return as_type(scale_and_shift("layer_norm", unit, axes[0], x.dim(), weight, bias), x.dtype());
}

Tensor batch_norm(const Tensor& x, const Tensor& mean, const Tensor& var, const Tensor& weight,
                  const Tensor& bias, double eps) {
  constexpr Name op = "batch_norm";
  require_channels(op, x);
  if (mean.defined() != var.defined()) fail("{}: needs both a mean and a variance, or neither", op);
  const Tensor wide = widen(x);
  if (!mean.defined()) {
    std::vector<int> axes = axes_from(1, x);
    axes[0] = 0;
    return as_type(scale_and_shift(op, standardize(wide, axes, eps), 1, 2, weight, bias),
                   x.dtype());
  }
  const auto channels = [&](Name role, const Tensor& given) {
    return along(op, role, given, wide, 1, 2);
  };
  Tensor scale = rsqrt(channels("variance", var) + eps);
  if (weight.defined()) scale = scale * channels("weight", weight);
  // Subtract the mean before scaling: scaling a large mean separately would lose digits to
  // cancellation.
  const Tensor scaled = (wide - channels("mean", mean)) * scale;
  return as_type(bias.defined() ? scaled + channels("bias", bias) : scaled, x.dtype());
}

Tensor group_norm(const Tensor& x, const Dim& groups, const Tensor& weight, const Tensor& bias,
                  double eps) {
  require_channels("group_norm", x);
  return normalize_groups("group_norm", x, groups, weight, bias, eps);
}

Tensor instance_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  require_channels("instance_norm", x);
  return normalize_groups("instance_norm", x, x.size(1), weight, bias, eps);
}

Tensor normalize(const Tensor& x, double order, int axis, double eps) {
  require_float("normalize", x);
  checked_axes("normalize", x, axis);
  return as_type(widen(x) / maximum(vector_norm(widen(x), order, axis, true), eps), x.dtype());
}

}  // namespace snell
