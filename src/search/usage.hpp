// The first half of the cost model: a walk over a tile program that counts what it uses.
#pragma once

#include "tile/program.hpp"

namespace snell {

/// All that the second half knows of a program. It holds only numbers, so that it can be recorded
/// beside a timing. A flag is 0 or 1.
struct Usage {
  double jobs = 1;  ///< Each tile of a persistent loop counts as one, but not those of a stream.

  // For one warp of one job.
  double instructions = 15;
  double slow_functions = 0;  ///< Beside products: those that have no quick instruction.
  double divisions = 0;       ///< In indices.
  double addresses = 0;       ///< That are not a constant away from another.
  double epilogue = 0;        ///< The instructions after the last product.
  double requests = 0;        ///< Cycles of the nearest cache, or of shared memory.
  double stalls = 0;          ///< Waits for memory, one after another.
  double chain = 0;           ///< Cycles of operations that each need the one before.
  double registers = 0;
  double direct_loads = 0;    ///< Requests to memory, in a fold's loop beside rings.
  double product_cycles = 0;  ///< Of the unit's matrix instructions.
  double product_bytes = 0;   ///< That those read from shared memory.
  double product_waits = 0;   ///< How often the matrix instructions are waited for.
  double lagging_cycles = 0;  ///< Of the products by which its group lags behind the one before.
  double storing = 0;         ///< Requests after the last product.

  // For one job.
  double copied_bytes = 0;   ///< Into rings.
  double gathered_rows = 0;  ///< Of panels, by the producers.
  double gathered_runs = 0;  ///< How many more separate runs than rows those come from.
  double empty_rows = 0;     ///< Of panels, which a copy engine fills with zeros, and slowly.
  double early_bytes = 0;    ///< Of the rings that fill before the last launch has ended.
  double ring_fills = 0, ring_slots = 0;  ///< Of the ring that goes round most often.
  double refetched_bytes =
      0;                 ///< Lines that leave the nearest cache before a later round uses more.
  double job_bytes = 0;  ///< From the shared cache.

  double unit_bytes = 0;  ///< The same, once for each unit.
  double memory_bytes = 0;
  double read_runs = 0, written_runs = 0;  ///< How many separate stretches those lie in.
  double wasted_bytes = 0;  ///< As many take as long as stores lose by writing parts of sectors.
  double again_bytes = 0;   ///< That another access has read already.

  // From the layout.
  double jobs_on_unit = 1, warps = 0, register_limit = 0, statements = 0;
  double stream_slot_bytes = 0, stream_slots = 0, stream_tiles = 0;
  double stream_batch = 1;  ///< How many results each streamed element goes into.
  double has_rings = 0, threads_copy = 0, is_hosted = 0, has_products = 0, has_dots = 0;
  double widens_bytes = 0;
  double passes_result = 0;  ///< Its threads exchange their results through shared memory.
  double runs_ahead = 0;     ///< A persistent job's rings have room for its next tile.
  double is_uneven = 0;      ///< Persistent jobs take tiles of different lengths.
  double starts_late = 0;    ///< A stream cannot fill its ring before the last launch has ended.
  double runs_seldom = 0;    ///< Its jobs mostly leave at once.

  bool is_in_stream() const { return stream_slots > 0 || is_hosted > 0; }
};
Usage count_usage(const TileProgram& program, const Target& target);

}  // namespace snell
