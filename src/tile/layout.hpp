// Where a schedule puts things: which threads hold each value, and what lies where in shared
// memory. A schedule is legal if it has a layout.
#pragma once

#include "schedule/schedule.hpp"
#include "target/target.hpp"

namespace snell {

struct Layout {
  /// Axes that meet in some value get different threads, and others may use the same ones.
  struct Strides {
    int lane = 1, warp = 1;
  };

  enum class Mover : uint8_t {
    Threads,  ///< The threads that compute.
    Engine,   ///< A copy engine, a tile at a time.
    Gather,   ///< The producer warps, 16 bytes for each thread at a time.
    Stream,   ///< A copy engine, in whole rows of several operands.
  };

  /// Slots in shared memory, each for one tile of an operand. Unless the threads fill it, it is a
  /// ring: each slot has a barrier that says it is full, and one that says it is free.
  struct Buffer {
    const Nest::Operand* operand;
    Mover mover;
    DType type;
    int slots;
    int loop;  ///< The innermost fold whose loop it changes in; -1 if none.
    bool is_packed = false;
    bool is_ahead = false;  ///< Whether the threads load each tile during the step before its own.
    int period = 1;         ///< For a strip: how many steps one slot serves.
    /// Whether a warp of its own fills it with constants, from before the last launch has ended.
    bool is_early = false;
    int64_t offset = 0, slot_bytes = 0, barriers = 0;

    int along = -1, across = -1;  ///< The contiguous axis, and for a matrix the other one.
    std::vector<int> strides;     ///< By axis, in elements.
    bool swizzled = false;
    int pitch = 0;  ///< The bytes of a panel if it is swizzled, else of a row.

    /// How the tile is spread over the threads that fill it, with `lanes` that count across warps.
    /// For a result, how it is spread over the threads that store it.
    Tiling copy;
    std::vector<int> thread_strides;  ///< By axis, of those lanes.
    int threads = 1;                  ///< That take part in the copy.

    bool is_ring() const { return mover != Mover::Threads; }
    bool is_result() const { return operand->use == Nest::Operand::Use::Result; }
    /// Of a ring's panel.
    int row_bytes() const { return swizzled ? Rings::panel_bytes : Rings::narrow_bytes; }
    int64_t panels() const { return swizzled ? slot_bytes / pitch : 1; }
    int panel_rows() const {
      return static_cast<int>((swizzled ? pitch : slot_bytes) / row_bytes());
    }
    bool is_matrix() const { return operand->products > 0; }
    /// A copy engine rounds f32 to TF32. What is wide and is not to be rounded, it moves as pairs
    /// of bytes.
    DType moved_type() const {
      const bool rounds =
          type == DType::F32 && is_matrix() && !(operand->window && operand->window->is_truncated);
      return size_of(type) == 1 || rounds ? type : DType::U16;
    }
    int moved_words() const { return static_cast<int>(size_of(type) / size_of(moved_type())); }
    /// Where the element with these coordinates lies in a slot, before the swizzle.
    auto byte_of(const auto& coordinate) const {
      const auto bytes = static_cast<int>(size_of(type));
      const auto first = coordinate(along) * bytes;
      auto sum = swizzled ? first / Rings::panel_bytes * pitch + first % Rings::panel_bytes : first;
      for (const int axis : operand->order) {
        if (axis != along) sum = sum + coordinate(axis) * (strides[axis] * bytes);
      }
      return sum;
    }
  };

  /// One copy into a stream's slot.
  struct RowCopy {
    Nest::Rows rows;  ///< Their start is in terms of the tile's.
    int64_t offset;   ///< In the slot.
  };

  std::vector<Strides> strides;  ///< By axis.
  int warps = 1;                 ///< That compute.
  int producer_warps = 0;
  int registers = 0, producer_registers = 0;  ///< For each thread.
  double statements = 0;                      ///< Roughly, once the registers' digits are unrolled.
  Axes looping_folds = 0;

  std::vector<Buffer> buffers;
  std::vector<int> buffer_numbers;  ///< By operand; -1 if it is direct.
  /// Where warps exchange a member's parts: a column of the tile's results from each of them.
  std::map<const Nest::Member*, int64_t> tables;
  std::map<const Nest::Scan*, int64_t> scan_tables;  ///< The same for the warps' totals.
  std::map<int, int64_t> temporaries;  ///< By parameter: its place, if the schedule is hosted.
  /// If groups of warps lag: each waits `lag` steps before the end of `lagging_fold`, until the
  /// group before it has started its last product.
  int lag = 0, lagging_fold = -1;
  int64_t turns = 0;  ///< Where the barriers lie at which they wait.
  int64_t shared_bytes = 0;

  /// For a stream. Its folds are merged across warps only once in each `round` of tiles.
  std::vector<RowCopy> row_copies;
  int64_t tiles = 1;
  int round = 1;

  /// The limit that the schedule breaks, or null if it is legal.
  const char* problem = nullptr;

  bool streams() const { return !row_copies.empty(); }
  int64_t bytes_before_stream() const { return streams() ? buffers[0].offset : shared_bytes; }
  /// Whether a stream's rows are chosen by a loaded index, which an earlier launch may write.
  bool looks_up_rows() const {
    return std::ranges::any_of(row_copies,
                               [](const RowCopy& x) { return x.rows.chosen.has_value(); });
  }
  bool has_rings() const { return producer_warps > 0 && !streams(); }
  bool threads_copy() const {
    return std::ranges::any_of(buffers,
                               [](const Buffer& x) { return !x.is_ring() && !x.is_result(); });
  }
  bool gathers() const { return std::ranges::count(buffers, Mover::Gather, &Buffer::mover) > 0; }
  bool starts_early() const { return std::ranges::any_of(buffers, &Buffer::is_early); }
  /// Null if the operand is direct, or is -1.
  const Buffer* buffer_for(int operand) const {
    return operand < 0 || buffer_numbers[operand] < 0 ? nullptr : &buffers[buffer_numbers[operand]];
  }
  /// How often a thread's code holds an operation.
  double operations(const Nest& nest, const Schedule& schedule, const Nest::Work& work) const;
};

// layout.cpp
Layout lay_out(const Nest& nest, const Schedule& schedule, const Target& target);
/// A thread's operations on totals in one tile of a scan: across lanes, runs, warps and tiles.
double operations_on_totals(const Nest::Scan& scan, const Tiling& tiling);
/// The least schedule: it is legal if any is.
Schedule least_schedule(const Nest& nest, const Target& target);
/// The folds that take more than one step, or may take none.
Axes looping_folds(const Nest& nest, const Tiling& tiling);

// buffers.cpp. These return the problem.
const char* add_buffers(const Nest& nest, const Schedule& schedule, const Target& target,
                        Layout& layout);
/// Where the copy starts that a thread reads at this point of its registers.
Expr first_of_rows(const Nest& nest, const Tiling& tiling, const Nest::Rows& rows,
                   std::span<const int> point);

}  // namespace snell
