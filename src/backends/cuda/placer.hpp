// Keeps streamed kernels spread evenly over the SMs. The GPU puts a thread block on any SM that has
// room, and a launch starts while earlier ones still run. Two blocks of a streamed kernel could
// then share an SM and leave another idle, and every later streamed kernel would inherit the
// imbalance. That cannot happen as long as each launch puts exactly one block on every SM.
#pragma once

#include <algorithm>

#include "target/target.hpp"

namespace snell {

/// The shared memory that each thread block takes beyond what it asks for.
inline constexpr int reserved_shared_bytes = 1024;

/// Chooses the grid size and the shared memory of each launch of a batch, in order.
class Placer {
 public:
  struct Launch {
    int64_t jobs;
    int shared_bytes;
    bool waits;  ///< Whether it must wait for all earlier launches to end.
  };

  Placer(int units, bool has_streams) : units_(units), least_jobs_(has_streams ? units : 0) {}

  /// A launch with no more blocks than there are SMs is padded with idle blocks, and each block
  /// asks for over half of the shared memory that is left beside the last streamed kernel, so an SM
  /// takes only one. After a larger launch, the next streamed kernel waits until the GPU is empty.
  /// So it does after a streamed kernel with idle blocks, whose SMs come free before the others.
  Launch place(const Grid& grid, int declared_bytes) {
    constexpr int granule = 128;
    Launch launch{std::clamp<int64_t>(grid.jobs, least_jobs_, UINT32_MAX), grid.shared_bytes,
                  grid.has_stream() && !is_even_};
    is_even_ = launch.waits || (is_even_ && launch.jobs <= units_);
    const int own = reserved_shared_bytes + declared_bytes + grid.shared_bytes;
    if (grid.has_stream()) {
      room_ = own;
      is_even_ = grid.jobs >= units_;
    } else if (is_even_) {
      const int share = std::max((room_ / 2 + reserved_shared_bytes) / granule * granule, own);
      launch.shared_bytes += share - own;
      room_ -= share;
    }
    return launch;
  }

  /// Call this after a library's or an external launch, whose blocks may be anywhere.
  void lose_track() { is_even_ = false; }

 private:
  int units_, least_jobs_;
  bool is_even_ = false;
  int room_ = 0;  ///< The bytes of shared memory that are still free on each SM.
};

}  // namespace snell
