// The CUDA driver, called by name. Handles are void*, and the constants are those of cuda.h.
#pragma once

#include <string_view>

namespace snell::driver {

/// Throws Error if there is no driver, or if it lacks the function.
void* find(const char* name);
/// Throws Error with the driver's description unless `status` is 0.
void check(int status, std::string_view name);

/// The arguments' types must be those of the function's parameters.
template <class... Args>
int attempt(const char* name, Args... args) {
  return reinterpret_cast<int (*)(Args...)>(find(name))(args...);
}

template <class... Args>
void call(const char* name, Args... args) {
  check(attempt(name, args...), name);
}

inline constexpr int out_of_memory = 2;
inline constexpr unsigned non_blocking_stream = 1, untimed_event = 2;
inline constexpr int relaxed_capture = 2;
inline constexpr int static_shared_bytes = 1, local_bytes = 3, dynamic_shared_limit = 8;
// For cuTensorMapEncodeTiled.
inline constexpr int eight_bits = 0, sixteen_bits = 1, rounded_to_tf32 = 11, not_interleaved = 0,
                     not_swizzled = 0, swizzle_128 = 3, promote_128 = 2, fill_zeros = 0;

enum class Attribute : int {  // NOLINT(performance-enum-size): the driver takes an int
  ClockKilohertz = 13,
  Multiprocessors = 16,
  MemoryKilohertz = 36,
  MemoryBusBits = 37,
  CacheBytes = 38,
  ResidentThreads = 39,
  CapabilityMajor = 75,
  CapabilityMinor = 76,
  MostSharedBytes = 97,
};

/// CUlaunchAttribute, for one that is switched on.
struct LaunchAttribute {
  int id;
  alignas(8) int value[16] = {1};
};
/// CU_LAUNCH_ATTRIBUTE_COOPERATIVE: all its blocks run at once, or the launch fails.
inline constexpr LaunchAttribute all_at_once{2};
/// CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: a launch may start before the previous
/// one ends.
inline constexpr LaunchAttribute early_start{6};

/// CUlaunchConfig
struct Launch {
  unsigned grid[3], block[3];
  unsigned shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

}  // namespace snell::driver
