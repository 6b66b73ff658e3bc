// The tile IR: what one job does, as a tree of loops and operations on whole tiles. Every kernel is
// lowered to it, the cost model walks it, and the emitter spells it out for each register.
//
// Elementwise arithmetic has no operation of its own. It is the terms that the operations take.
#pragma once

#include "tile/layout.hpp"

namespace snell {

struct TileOp;
using TileOps = std::vector<TileOp>;

/// A set of places in shared memory: bit i is buffer i, and the higher bits are the folds' tables.
using Areas = uint64_t;
void for_each_buffer(Areas areas, const auto& visit) { for_each_axis(areas & UINT32_MAX, visit); }

struct TileOp {
  enum class Kind : uint8_t {
    // Loops, which have a `body`.
    Tiles,       ///< over the job's tiles of `axis`; for a packed operand, that is a fold's
    Persistent,  ///< over the tiles of all the free axes, taking one in every `units`
    Rounds,      ///< over a stream's share of those tiles, a round at a time
    Round,       ///< over the tiles of one round
    Steps,       ///< over the tiles of `fold`'s axis, carrying its states from their identities

    // On `members` of `fold`.
    Start,     ///< sets the states of a fold that has no loop to their identities
    Repair,    ///< corrects a state, after an earlier one has changed
    Fold,      ///< adds a tile of elements to the states, in each thread
    Contract,  ///< the same on the matrix instruction
    Merge,     ///< merges the lanes' states, or reads the instruction's sums
    Share,     ///< merges the lanes' states, and writes each warp's to the tables
    Collect,   ///< merges the warps' states from the tables

    // On `scan`.
    Scan,   ///< scans each warp's part of a tile, and writes the warps' totals to the table
    Carry,  ///< adds the totals of the earlier warps, and of the earlier tiles if `count` is 1

    // On `buffer`.
    Fetch,    ///< starts the loads of a Copy
    Copy,     ///< fills a slot, by its mover
    Take,     ///< waits until a ring's next slot is full
    Release,  ///< frees a ring's oldest slot, unless only `count` are held

    Follow,   ///< at the layout's lag before `fold`'s end, waits for the group before to Lead
    Lead,     ///< lets the next group of warps go on
    Leave,    ///< ends the job, unless the nest's condition holds
    Barrier,  ///< waits for all the threads that compute
    Wait,     ///< waits until only `count` Contracts are still running
    Regroup,  ///< gives each thread one result of the round, in place of its tile
    Store,    ///< runs `store`
  };

  Kind kind;
  const Nest::Fold* fold = nullptr;
  std::vector<size_t> members;
  int buffer = -1;
  int count = 0;  ///< Steps ahead for a Fetch or a Copy; what may remain for a Release or a Wait.
  Term store;
  const Nest::Scan* scan = nullptr;
  Areas reads = 0, writes = 0;  ///< For a loop, those of all its operations.

  int axis = -1;
  TileOps body;
  TileOps before;  ///< Of Steps: the copies for the first one.
  /// The error of a chain of additions grows with its length. So long Steps are cut into parts,
  /// which are folded by themselves and then merged, and likewise the loop over the parts. This is
  /// how many steps a part has at each level, innermost first.
  std::vector<int64_t> levels;
  bool peels = false;  ///< Whether the steps that need no mask have a loop of their own.

  bool is_loop() const { return kind <= Kind::Steps; }
};

struct TileProgram {
  const Nest& nest;
  Schedule schedule;
  Layout layout;
  TileOps ops;                 ///< None if the layout has a problem.
  double state_registers = 0;  ///< In a thread, for all the folds and their levels.

  Areas buffers_where(const std::function<bool(const Layout::Buffer&)>& holds) const;
  Areas rings() const { return buffers_where(&Layout::Buffer::is_ring); }
  bool fills_other_slot(const TileOp& op) const {
    return op.kind == TileOp::Kind::Copy && op.count > 0 && layout.buffers[op.buffer].slots > 1;
  }
};

/// lower.cpp
TileProgram lower(const Nest& nest, const Schedule& schedule, const Target& target);
/// barriers.cpp. Puts a Barrier wherever threads would otherwise race for one of these areas.
void place_barriers(TileProgram& program);
/// verify.cpp. Throws InternalError, naming the rule, unless the program is well formed.
void verify(const TileProgram& program, const Target& target);
/// print.cpp
std::string to_string(const TileProgram& program);

}  // namespace snell
