// Placing intermediates in one block of memory, by lifetime.
#pragma once

#include <cstddef>
#include <vector>

namespace snell {

struct Lease {
  size_t bytes = 0;
  int first = 0, last = 0;  ///< The first and last steps that use it.
  size_t offset = 0;
};

/// Sets the offsets so that leases which are alive together do not overlap, and returns the size.
size_t place(std::vector<Lease>& leases);

}  // namespace snell
