#include "runtime/arena.hpp"

#include <algorithm>
#include <map>

namespace snell {

size_t place(std::vector<Lease>& leases) {
  constexpr size_t alignment = 256;
  std::multimap<int, Lease*> by_start;
  for (Lease& lease : leases) {
    if (lease.bytes > 0) by_start.emplace(lease.first, &lease);
  }
  std::map<size_t, const Lease*> alive;  // by offset
  size_t total = 0;
  for (const auto& entry : by_start) {
    Lease& lease = *entry.second;
    lease.bytes = (std::max<size_t>(lease.bytes, 1) + alignment - 1) / alignment * alignment;
    std::erase_if(alive, [&](const auto& other) { return other.second->last < lease.first; });
    lease.offset = 0;
    for (const auto& [offset, other] : alive) {
      if (lease.offset + lease.bytes <= offset) break;
      lease.offset = offset + other->bytes;
    }
    alive[lease.offset] = &lease;
    total = std::max(total, lease.offset + lease.bytes);
  }
  return total;
}

}  // namespace snell
