#include "search/accesses.hpp"

#include <numeric>

namespace snell {

double covered_bytes(const Nest& nest, const Nest::Access& access, double granule) {
  const auto whole = [&](int axis) {
    return std::pair(static_cast<double>(nest.axes[axis].length), 1.0);
  };
  // The strides of an axis that is divided show only its lowest digit. A store has no repeats.
  const double least =
      access.term->kind == Kind::Store ? volume(access.term) * access.element_bytes : 0;
  return std::max(least, granule * blocks(access, access.element_bytes, granule, whole));
}

double touched_bytes(const Nest& nest, const Nest::Access& access, double granule) {
  return std::min(access.total_bytes, covered_bytes(nest, access, granule));
}

double touched_bytes(const Nest& nest) {
  std::vector<double> by_param(nest.params.size());
  for (const Nest::Access& access : nest.accesses) {
    by_param[access.term->id] =
        std::min(by_param[access.term->id] + touched_bytes(nest, access, access.element_bytes),
                 access.total_bytes);
  }
  return std::accumulate(by_param.begin(), by_param.end(), 0.0);
}

}  // namespace snell
