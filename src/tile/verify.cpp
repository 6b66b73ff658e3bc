// What a valid tile program is. The verifier runs the program on no data: it follows each loop
// round twice, and keeps track of what is ready.
#include "tile/program.hpp"

namespace snell {
namespace {

using enum TileOp::Kind;

class Verifier {
 public:
  Verifier(const TileProgram& program, bool has_threads)
      : program_(program), rings_(program.rings()), guarded_(has_threads ? ~rings_ : 0) {
    int64_t end = 0;
    for (const Layout::Buffer& buffer : program.layout.buffers) {
      require(buffer.offset >= end, "buffers overlap");
      end = buffer.offset + buffer.slots * buffer.slot_bytes;
    }
    require(end <= program.layout.shared_bytes, "a buffer is outside shared memory");
    run(program.ops);
    require(taken_ == 0, "a ring's slot is never released");
  }

 private:
  void require(bool holds, std::string_view problem) const {
    if (!holds) ensure(false, fmt::format("{} in\n{}", problem, to_string(program_)).c_str());
  }

  void run(const TileOps& ops) {
    for (const TileOp& op : ops) {
      if (op.kind == Start || op.kind == Steps) started_ |= only(op.fold->axis);
      op.is_loop() ? run_loop(op) : run(op);
    }
  }

  void run_loop(const TileOp& loop) {
    run(loop.before);
    for (int round = 0; round < 2; round++) {
      read_earlier_ |= read_ & program_.buffers_where(
                                   [&](const Layout::Buffer& x) { return x.loop == loop.axis; });
      run(loop.body);
    }
  }

  void run(const TileOp& op) {
    const Areas own = op.buffer < 0 ? 0 : only(op.buffer);
    require((op.reads & ~filled_) == 0, "shared memory is read before it is filled");
    require((op.reads & rings_ & ~taken_) == 0, "a ring is read without a slot");
    require((op.reads & written_ & guarded_) == 0, "a read has no barrier after the write");
    require((op.writes & (program_.fills_other_slot(op) ? read_earlier_ : read_) & guarded_) == 0,
            "a write has no barrier after the read");
    require(!op.fold || has(started_, op.fold->axis), "a fold's state is used before it starts");
    if (op.kind == Take) require((own & taken_) == 0, "a ring's slot is never released");
    if (op.kind == Take) require((own & filled_) != 0, "a slot is taken that nobody fills");
    if (op.kind == Release)
      require((own & (op.count > 0 ? running_earlier_ : running_)) == 0,
              "a slot is freed while a product reads it");
    if (op.kind == Copy && !program_.fills_other_slot(op))
      require((own & running_ & ~rings_) == 0, "a slot is filled while a product reads it");
    if (op.kind == Merge && op.fold->members[op.members.back()].multiplies())
      require(running_ == 0, "a product's sums are read while it runs");

    filled_ |= op.writes;
    written_ |= op.writes;
    read_ |= op.reads;
    if (op.kind == Barrier) read_ = read_earlier_ = written_ = 0;
    if (op.kind == Take) taken_ |= own;
    if (op.kind == Release) taken_ &= ~own;
    if (op.kind == Contract && program_.nest.instruction->is_asynchronous) {
      running_earlier_ = running_;
      last_running_ = op.reads & program_.buffers_where(&Layout::Buffer::is_matrix);
      running_ |= last_running_;
    }
    if (op.kind == Wait) read_ |= running_;
    if (op.kind == Wait) running_ &= op.count == 0 ? 0 : last_running_;
    if (op.kind == Wait) running_earlier_ = 0;
  }

  const TileProgram& program_;
  Areas rings_, guarded_;
  Axes started_ = 0;
  Areas filled_ = 0, taken_ = 0, running_ = 0;
  Areas last_running_ = 0, running_earlier_ = 0;  ///< What the last Contract reads, and the others.
  Areas read_ = 0, written_ = 0;                  ///< Since the last barrier.
  Areas read_earlier_ = 0;                        ///< The same, in an earlier round of a loop.
};

}  // namespace

void verify(const TileProgram& program, const Target& target) {
  const Verifier verifier(program, target.lanes_are_threads);
}

}  // namespace snell
