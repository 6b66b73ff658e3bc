// How a machine is described to the scheduler, the cost model and the code generator.
//
// A job runs on one unit (a core, a multiprocessor) as `warps` groups of `lanes` lanes. On a GPU
// the lanes are threads; on a CPU there is one warp, and its lanes are those of a SIMD register.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "snell/dtype.hpp"
#include "target/instruction.hpp"

namespace snell {

struct Syntax;

/// Rings in shared memory that producer warps fill with tiles of matrices, for a job that has a
/// unit to itself, or half of one. A tile lies in panels, whose rows are 128 bytes wide. A panel is
/// swizzled: the number of each 16 bytes in a row is XORed with the low three bits of the row's.
struct Rings {
  static constexpr int producer_warps = 4, panel_bytes = 128;
  static constexpr int longest_side = 256;  ///< Of a tile.
  static constexpr int narrow_bytes = 32;   ///< Of the rows of a tile that is one plain panel.

  int shared_bytes = 0;           ///< For a job; 0 if there are no rings.
  int half_shared_bytes = 0;      ///< For each of two.
  bool trades_registers = false;  ///< Whether the producers give their registers to the others.
};

/// Instructions that add four products of bytes to each lane's sum. One operand's are signed.
struct DotUnit {
  bool exist = false;
  /// Whether the other's may be signed too. If so, unsigned ones must be under 128.
  bool takes_signed = false;
  bool takes_shorts = false;     ///< Whether the other's may be four i16, in a u64.
  bool looks_up_halves = false;  ///< Whether there is `Op::LookupHalves`.
  int digits = 0;  ///< How many bytes the caller allows an operand to be cut to; 0 if it does not.
};

/// A ring that one warp fills with whole rows of constants, for a job that has half a unit to
/// itself. The next launch has the other half, and fills its own ring meanwhile.
struct Streams {
  static constexpr int warps = 8;  ///< That compute. One more fills the ring.
  static constexpr int registers = 96;

  int shared_bytes =
      0;  ///< For a job; 0 if there are no such copies, and then there are no chains.
  int flight_bytes = 0;  ///< How much a unit must have on its way to keep memory busy.
};

/// A matrix in memory, as the copy engine is told of it. A kernel's arguments start with
/// 16 words for each.
struct CopyMap {
  int argument = 0;  ///< Which address it starts at.
  int box_rows = 0;  ///< How many rows one copy moves.
  int64_t columns = 0, rows = 0, stride = 0;
  int64_t element_bytes = 2;
  int64_t box_bytes = Rings::panel_bytes;  ///< How much of each row one copy moves.
};

/// What a launch needs besides its code and its arguments.
struct Grid {
  int64_t jobs = 0;
  int threads = 1;
  int shared_bytes = 0;  ///< Beyond what the code declares.
  std::vector<CopyMap> maps;
  std::vector<int64_t> sizes;  ///< For a library's kernel.

  bool has_stream() const { return shared_bytes > 0 && maps.empty(); }
  void fields(auto& visit) { visit(jobs, threads, shared_bytes, maps, sizes); }
};

struct Target {
  /// Search results and compiled kernels are shared among devices of one kind.
  std::string kind;
  /// The source that defines the functions that generated code calls.
  std::string prelude;
  const Syntax* syntax = nullptr;  ///< Null for C++.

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
  int atomic_bytes = 0;    ///< The widest element that has an atomic maximum.
  /// Whether every thread of a launch must reach a barrier, and not just those that are left.
  bool whole_barriers = false;
  std::vector<DType> missing_types;

  std::vector<Instruction> instructions;
  DotUnit dots;
  Rings rings;
  Streams streams;
  bool allows_tf32 = false;            ///< By the caller.
  std::vector<std::string> rules_off;  ///< By the caller.

  // Speeds, for the cost model.
  double cycle_seconds = 0;
  double issue_rate = 1;      ///< Warp instructions in a cycle on a unit.
  double cache_rate = 0;      ///< Bytes in a cycle from the shared cache to a unit.
  double cache_bytes = 0;     ///< The shared cache's size.
  double bandwidth = 0;       ///< Bytes in a second from memory.
  double memory_latency = 0;  ///< Cycles that a warp stalls for its loads.
  double launch_seconds = 0;
  double job_seconds = 0;        ///< From the start of one job to that of the next, on any unit.
  double load_seconds = 0;       ///< That a driver may take to compile what it loads.
  bool slows_when_idle = false;  ///< Whether its clocks drop, and take a while to come back.

  /// The first row for operands of this type, or null. A row for f32 rounds them to TF32.
  const Instruction* instruction_for(DType type) const {
    const auto found = std::ranges::find(instructions, type, &Instruction::operand);
    return found == instructions.end() ? nullptr : &*found;
  }
};

}  // namespace snell
