// The GPU puts a job wherever there is room, and a launch starts while those before it still run.
// Two jobs of a stream could then share a unit and leave another idle, as would those of every
// stream after it. That cannot happen while each launch puts exactly one job on every unit.
#pragma once

#include <algorithm>

#include "target/target.hpp"

namespace snell {

/// What a job takes of a unit's shared memory beyond what it asks for.
inline constexpr int reserved_shared_bytes = 1024;

/// Sizes the launches of a batch, in their order.
class Placer {
 public:
  struct Launch {
    int64_t jobs;
    int shared_bytes;
    bool waits;  ///< Until the GPU is empty.
  };

  Placer(int units, bool has_streams) : units_(units), least_jobs_(has_streams ? units : 0) {}

  /// A short launch gets idle jobs, and over half of the room that is left beside the last stream.
  /// After a long one, a stream waits.
  Launch place(const Grid& grid, int declared_bytes) {
    constexpr int granule = 128;
    Launch launch{std::clamp<int64_t>(grid.jobs, least_jobs_, UINT32_MAX), grid.shared_bytes,
                  grid.has_stream() && !is_even_};
    is_even_ = launch.waits || (is_even_ && launch.jobs <= units_);
    const int own = reserved_shared_bytes + declared_bytes + grid.shared_bytes;
    if (grid.has_stream()) {
      room_ = own;
    } else if (is_even_) {
      const int share = std::max((room_ / 2 + reserved_shared_bytes) / granule * granule, own);
      launch.shared_bytes += share - own;
      room_ -= share;
    }
    return launch;
  }

  /// For a launch of another's making.
  void lose_track() { is_even_ = false; }

 private:
  int units_, least_jobs_;
  bool is_even_ = false;
  int room_ = 0;  ///< Bytes of shared memory, on every unit.
};

}  // namespace snell
