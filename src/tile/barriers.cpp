// Barriers from dependencies. Rings have barriers of their own, so this is for the other buffers
// and the tables.
#include <utility>

#include "tile/program.hpp"

namespace snell {
namespace {

/// What some thread may have touched since the last barrier.
struct Touched {
  Areas read = 0, written = 0;
  Areas running = 0;  ///< What products read until they are waited for, whatever barriers pass.
  Touched operator|(const Touched& other) const {
    return {read | other.read, written | other.written, running | other.running};
  }
};

Touched place(TileOps& ops, Touched touched, const TileProgram& program) {
  const Areas guarded = ~program.rings();
  for (size_t i = 0; i < ops.size(); i++) {
    // The other slot is the one that the last step read. The barrier that lets this step read its
    // own slot has ended those reads.
    const Areas overwritten = program.fills_other_slot(ops[i]) ? 0 : ops[i].writes & touched.read;
    if ((((ops[i].reads & touched.written) | overwritten) & guarded) != 0) {
      ops.insert(ops.begin() + static_cast<ptrdiff_t>(i++), {TileOp::Kind::Barrier});
      touched = {.running = touched.running};
    }
    TileOp& op = ops[i];
    if (op.kind == TileOp::Kind::Barrier) touched = {.running = touched.running};
    if (op.kind == TileOp::Kind::Contract && program.nest.instruction->is_asynchronous)
      touched.running |= op.reads;
    if (op.kind == TileOp::Kind::Wait) touched.read |= std::exchange(touched.running, 0);
    if (!op.is_loop()) touched = touched | Touched{op.reads, op.writes};
    if (!op.is_loop() || ((op.reads | op.writes) & guarded) == 0) continue;
    // A loop may run no times, or again after itself, and so may a whole part of Steps.
    for (int part = op.peels || !op.levels.empty() ? 2 : 1; part > 0; part--) {
      touched = place(op.before, touched, program);
      for (int round = 0; round < 2; round++) touched = touched | place(op.body, touched, program);
    }
  }
  return touched;
}

}  // namespace

void place_barriers(TileProgram& program) { place(program.ops, {}, program); }

}  // namespace snell
