// The first half of the cost model: a walk over a tile program that counts what it uses.
#pragma once

#include "tile/program.hpp"

namespace snell {

struct Usage {
  double jobs = 1;  ///< Each tile of a persistent loop counts as one, but not those of a stream.

  // For one warp of one job.
  double instructions = 15;
  double requests = 0;  ///< Cycles of the nearest cache, or of shared memory.
  double stalls = 0;    ///< Waits for memory, one after another.
  double chain = 0;     ///< Cycles of operations that each need the one before.
  double registers = 0;
  double product_cycles = 0;  ///< Of the unit's matrix instructions.
  double product_bytes = 0;   ///< That those read from shared memory.
  double storing = 0;         ///< Cycles after the last product.

  // For one job.
  std::vector<double> fills;  ///< By buffer.
  double copied_bytes = 0;    ///< Into rings.
  double gathering = 0;       ///< The cycles that the producers take for that.
  double job_bytes = 0;       ///< From the shared cache.

  double unit_bytes = 0;  ///< The same, once for each unit.
  double memory_bytes = 0;
  double wasted_bytes = 0;  ///< As many take as long as the stores lose by writing parts of sectors.
  double again_bytes = 0;  ///< That another access has read already.
};
Usage count_usage(const TileProgram& program, const Target& target);

/// The bytes that the nest reads and writes, each counted once.
double touched_bytes(const Nest& nest);

}  // namespace snell
