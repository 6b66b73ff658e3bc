// How a machine is described to the scheduler, the cost model and the code generator.
//
// A job runs on one unit (a core, a multiprocessor) as `warps` groups of `lanes` lanes. On a GPU
// the lanes are threads; on a CPU there is one warp, and its lanes are those of a SIMD register.
#pragma once

#include <string>

namespace snell {

struct Target {
  /// Search results and compiled kernels are shared among devices of one kind.
  std::string kind;
  /// The source that defines the functions that generated code calls.
  std::string prelude;

  // Places.
  int units = 1;
  int lanes = 1;
  bool lanes_are_threads = false;
  int max_warps = 1;  ///< In a job.

  // Limits.
  int registers = 16;      ///< For a lane, in 32-bit words.
  int unit_registers = 0;  ///< For all the threads on a unit.
  int resident_warps = 1;  ///< On a unit at once.
  int shared_bytes = 0;    ///< For a job.
  int access_bytes = 0;    ///< The most that one thread loads at once.

  // Speeds, for the cost model.
  double cycle_seconds = 0;
  double issue_rate = 1;      ///< Warp instructions in a cycle on a unit.
  double cache_rate = 0;      ///< Bytes in a cycle from the shared cache to a unit.
  double cache_bytes = 0;     ///< The shared cache's size.
  double bandwidth = 0;       ///< Bytes in a second from memory.
  double memory_latency = 0;  ///< Cycles that a warp stalls for its loads.
  double launch_seconds = 0;
};

}  // namespace snell
