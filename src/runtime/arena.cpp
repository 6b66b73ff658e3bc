#include "runtime/arena.hpp"

#include <algorithm>

namespace snell {

/// Greedy by size: the largest lease goes first, each into the lowest gap among the leases whose
/// lifetimes overlap its own.
size_t place(std::vector<Lease>& leases) {
  constexpr size_t alignment = 256;
  std::vector<Lease*> order;
  int last = 0;
  for (Lease& lease : leases) {
    lease.bytes = (lease.bytes + alignment - 1) / alignment * alignment;
    if (lease.bytes > 0) order.push_back(&lease);
    last = std::max(last, lease.last);
  }
  std::ranges::stable_sort(order, {},
                           [](const Lease* x) { return std::pair(~x->bytes, x->first); });
  std::vector<std::vector<const Lease*>> alive(last + 1);  // by step
  size_t total = 0;
  for (Lease* lease : order) {
    const size_t bytes = lease->bytes;
    std::vector<const Lease*> others = alive[lease->first];
    for (int step = lease->first + 1; step <= lease->last; step++) {
      std::ranges::copy_if(alive[step], std::back_inserter(others),
                           [&](const Lease* other) { return other->first == step; });
    }
    std::ranges::sort(others, {}, &Lease::offset);
    lease->offset = 0;
    for (const Lease* other : others) {
      if (lease->offset + bytes <= other->offset) break;
      lease->offset = std::max(lease->offset, other->offset + other->bytes);
    }
    for (int step = lease->first; step <= lease->last; step++) alive[step].push_back(lease);
    total = std::max(total, lease->offset + bytes);
  }
  return total;
}

}  // namespace snell
