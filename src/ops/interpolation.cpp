// Interpolation, an axis at a time. Positions are worked out in floats, as PyTorch does: exact
// arithmetic would now and then pick another neighbour.
#include <bit>

#include "ops/reals.hpp"

namespace snell {
using namespace ops;
namespace {

/// Keys's cubic kernel with a = -0.75, for a sample that is `tap` places after the one below the
/// position, which is itself `fraction` past that one.
Tensor cubic_weight(const Tensor& fraction, int tap) {
  const Tensor distance = tap > 0 ? tap - fraction : fraction - tap;
  return tap == 0 || tap == 1 ? polynomial(distance, {1, 0, -2.25, 1.25})
                              : polynomial(distance, {3, -6, 3.75, -0.75});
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
  Tensor position = (options.align_corners || options.mode == "nearest" ? at : at + 0.5) * step;
  if (!nearest && !options.align_corners) position = position - 0.5;
  if (options.mode == "linear") position = relu(position);
  const Tensor below = floor(position);
  const auto sample = [&](int tap) {
    return take(x, axis, clamp_index(to(below, index_type(given + 2)) + tap, given));
  };
  if (nearest) return sample(0);
  const Tensor fraction = reshape(position - below, splice(Shape(x.dim() - axis, 1), 0, 1, {size}));
  if (options.mode == "linear") return sample(0) * (1 - fraction) + sample(1) * fraction;
  Tensor total = sample(-1) * cubic_weight(fraction, -1);
  for (int tap = 0; tap <= 2; tap++) total = total + sample(tap) * cubic_weight(fraction, tap);
  return total;
}

}  // namespace

Tensor interpolate(const Tensor& x, const Shape& size, const InterpolateOptions& options) {
  constexpr Name op = "interpolate";
  const bool nearest = options.mode == "nearest" || options.mode == "nearest-exact";
  if (!nearest && options.mode != "linear" && options.mode != "cubic") {
    fail("{}: the mode is \"nearest\", \"nearest-exact\", \"linear\" or \"cubic\", not \"{}\"", op,
         options.mode);
  }
  if (nearest && options.align_corners) fail("{}: the nearest modes cannot align corners", op);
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
  return to(result, x.dtype());
}

}  // namespace snell
