// Interpolation, an axis at a time. Positions are worked out in floats, as PyTorch does: exact
// arithmetic would now and then pick another neighbour.
#include <bit>
#include <cmath>

#include "ops/reals.hpp"

namespace snell {
using namespace ops;
namespace {

/// Keys's cubic kernel with the parameter `a`, within 1 of its centre or from 1 to 2.
Tensor cubic(const Tensor& distance, double a, bool near) {
  return near ? polynomial(distance, {1, 0, -(a + 3), a + 2})
              : polynomial(distance, {-4 * a, 8 * a, -5 * a, a});
}

/// The weighted means of the `2 * reach + 1` elements around each centre.
Tensor filter(const Tensor& x, int axis, const Tensor& centres, const Tensor& step,
              const Dim& reach, bool is_linear) {
  const Dim given = x.size(axis);
  const DType type = index_type(given + reach);
  const Tensor taps =
      unsqueeze(as_type(floor(centres), type), 1) + arange(x.graph(), -reach, reach + 1, 1, type);
  const Tensor distance = abs(taps - unsqueeze(centres - 0.5, 1)) / unsqueeze(maximum(step, 1), 1);
  const Tensor raw = is_linear ? relu(1 - distance)
                               : where(distance < 1, cubic(distance, -0.5, true),
                                       where(distance < 2, cubic(distance, -0.5, false), 0));
  const Tensor inside = where((taps >= 0) & (taps < given), raw, 0);
  const Tensor weights =
      reshape(inside / sum(inside, 1, true), splice(Shape(x.dim() - axis, 1), 0, 1, taps.shape()));
  return sum(where(weights == 0, 0, take(x, axis, clamp_index(taps, given)) * weights), axis + 1);
}

Tensor resample(const Tensor& x, int axis, const Dim& size, double scale,
                const InterpolateOptions& options) {
  const Dim given = x.size(axis);
  const bool nearest = options.mode.starts_with("nearest");
  // A power of two is exact in floats too.
  const int64_t factor = (size / given).constant().value_or(0);
  if (size == given * factor && (scale == 0 || scale == static_cast<double>(factor)) &&
      (nearest ? std::has_single_bit(static_cast<uint64_t>(factor)) : factor == 1))
    return repeat_interleave(x, factor, axis);

  const Tensor at =
      arange(x.graph(), size, x.dtype() == DType::F64 && !nearest ? DType::F64 : DType::F32);
  const Tensor step = options.align_corners ? full_like(at, given - 1) / max(size - 1, 1)
                      : scale > 0           ? full_like(at, 1 / scale)
                                            : full_like(at, given) / size;
  if (options.antialias) {
    const bool is_linear = options.mode == "linear";
    const Dim widest = scale > 0 && !options.align_corners
                           ? Dim(static_cast<int64_t>(std::ceil(1 / scale)))
                           : ceil_div(given, max(size - (options.align_corners ? 1 : 0), 1));
    return filter(x, axis, (at + 0.5) * step, step, widest * (is_linear ? 1 : 2), is_linear);
  }
  Tensor position = (options.align_corners || options.mode == "nearest" ? at : at + 0.5) * step;
  if (!nearest && !options.align_corners) position = position - 0.5;
  if (options.mode == "linear") position = relu(position);
  const Tensor below = floor(position);
  const auto sample = [&](int tap) {
    return take(x, axis, clamp_index(as_type(below, index_type(given + 2)) + tap, given));
  };
  if (nearest) return sample(0);
  const Tensor fraction = reshape(position - below, splice(Shape(x.dim() - axis, 1), 0, 1, {size}));
  if (options.mode == "linear") return sample(0) * (1 - fraction) + sample(1) * fraction;
  return sample(-1) * cubic(1 + fraction, -0.75, false) + sample(0) * cubic(fraction, -0.75, true) +
         sample(1) * cubic(1 - fraction, -0.75, true) +
         sample(2) * cubic(2 - fraction, -0.75, false);
}

}  // namespace

Tensor interpolate(const Tensor& x, const Shape& size, const InterpolateOptions& options) {
  constexpr Name op = "interpolate";
  const bool nearest = options.mode == "nearest" || options.mode == "nearest-exact";
  if (!nearest && options.mode != "linear" && options.mode != "cubic") {
    fail("{}: the mode is \"nearest\", \"nearest-exact\", \"linear\" or \"cubic\", not \"{}\"", op,
         options.mode);
  }
  if (nearest && (options.align_corners || options.antialias))
    fail("{}: the nearest modes neither align corners nor antialias", op);
  if (!nearest) require_float(op, x);
  require_sizes(op, size);
  if (std::ssize(size) > x.dim())
    fail("{}: cannot resize {} to {}", op, to_string(x.shape()), to_string(size));
  if (!options.scales.empty() && options.scales.size() != size.size())
    fail("{}: {} scales do not suit the size {}", op, options.scales.size(), to_string(size));
  Tensor result = nearest ? x : widen(x);
  for (int back = 1; back <= std::ssize(size); back++) {
    const double scale = options.scales.empty() ? 0 : options.scales.end()[-back];
    result = resample(result, nonempty_axes(op, x, -back)[0], size.end()[-back], scale, options);
  }
  return as_type(result, x.dtype());
}

}  // namespace snell
