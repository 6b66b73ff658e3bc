// Pooling and interpolation. Each works on as many of the last axes as it is given sizes, so
// max_pool(x, {3, 3}) is PyTorch's max_pool2d.
#pragma once

#include "snell/ops/arguments.hpp"

namespace snell {

/// Each list is empty, has one entry for all the axes, or has one for each.
struct PoolOptions {
  /// By default the window's size.
  std::vector<int64_t> stride;
  std::vector<int64_t> padding;
  std::vector<int64_t> dilation;
  /// Keeps a last window that overhangs the end.
  bool ceil_mode = false;
  /// For averages: whether padding counts, and a divisor to use in place of the count.
  bool count_include_pad = true;
  std::optional<int64_t> divisor_override;
};

Tensor max_pool(const Tensor& x, const std::vector<int64_t>& window,
                const PoolOptions& options = {});
/// The indices are row-major positions in the pooled axes.
ValuesAndIndices max_pool_with_indices(const Tensor& x, const std::vector<int64_t>& window,
                                       const PoolOptions& options = {});
Tensor avg_pool(const Tensor& x, const std::vector<int64_t>& window,
                const PoolOptions& options = {});
Tensor adaptive_max_pool(const Tensor& x, const Shape& size);
ValuesAndIndices adaptive_max_pool_with_indices(const Tensor& x, const Shape& size);
Tensor adaptive_avg_pool(const Tensor& x, const Shape& size);

struct InterpolateOptions {
  /// "nearest", "nearest-exact", "linear" or "cubic", for any number of axes.
  std::string_view mode = "nearest";
  bool align_corners = false;
  /// For each axis, the factor that maps positions. By default it is the ratio of the sizes.
  std::vector<double> scales;
  /// For "linear" and "cubic": widens the filter when shrinking, as Pillow does.
  bool antialias = false;
};

Tensor interpolate(const Tensor& x, const Shape& size, const InterpolateOptions& options = {});

}  // namespace snell
