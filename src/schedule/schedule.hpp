// A schedule splits each axis of a nest into digits, and gives each digit a place. From the most
// significant down, they are
//
//   job · serial loop (s) · warp (w) · register (r) · lane (l) · register (v)
//
// The first digit takes what the others leave: the job for a free axis, the serial loop for one
// that is folded or ordered. A value has the digits of the axes that it varies with, and is
// replicated over the other threads. A fold over a digit is a loop, an exchange through shared
// memory, a chain of operations or a shuffle, according to its place.
#pragma once

#include <array>

#include "schedule/nest.hpp"
#include "target/target.hpp"

namespace snell {

struct Digits {
  int serial = 1, warps = 1, registers = 1, lanes = 1, vector = 1;
  /// For a fold, how many tiles of its operands shared memory holds at once. Without matrix
  /// instructions, 1 means that each thread loads its own, and 2 that they are staged. For the rows
  /// of matrix instructions, the same for the loop over jobs: more than one keeps a job on each
  /// unit to the end. For their columns, more than one sends the results out through shared memory.
  int slots = 1;
  /// For the rows: this many tiles of them go through the columns together.
  int band = 1;
  /// For a staged fold: the depth of the row of `Target::instructions` that multiplies, or 1 for
  /// none.
  int instruction = 1;

  /// The digits' sizes, in the order above, and their letters.
  static constexpr std::array places = {&Digits::serial, &Digits::warps,      &Digits::registers,
                                        &Digits::lanes,  &Digits::vector,     &Digits::slots,
                                        &Digits::band,   &Digits::instruction};
  static constexpr std::string_view letters = "swrlvqbm";

  int points() const { return registers * vector; }  ///< In one thread.
  int64_t tile() const { return int64_t{warps} * registers * lanes * vector; }
  bool operator==(const Digits&) const = default;
};

/// By axis.
using Schedule = std::vector<Digits>;

/// "i0:w4r2 k1:l16 k2:l2v16". Digits of size 1 are left out.
std::string to_string(const Nest& nest, const Schedule& schedule);
/// Nothing if the text does not fit the nest.
std::optional<Schedule> parse_schedule(const Nest& nest, std::string_view text);

/// Which threads hold what. Axes that meet in some value get different threads, and others may use
/// the same ones.
struct Layout {
  struct Strides {
    int lane = 1, warp = 1;
  };
  std::vector<Strides> strides;  ///< By axis.
  int warps = 1;
  double statements = 0;  ///< Roughly, once the registers' digits are unrolled.
  /// In shared memory, where the rings come first, then the results' panels, then the barriers.
  struct Ring {
    int offset, slots, panels, rows;
    int slot_bytes() const { return panels * rows * MatrixUnit::panel_bytes; }
  };
  std::vector<Ring> rings;  ///< By channel.
  int outlet_offset = 0, barriers_offset = 0;
  double shared_bytes = 0;
  /// For each thread that fills the channels, and for each of the others.
  int producer_registers = 0, consumer_registers = 0;
  /// Two slots in shared memory, each for a tile of a staged operand.
  struct Buffer {
    const Nest::Operand* operand;
    int fold_axis;
    Term term;   ///< What is stored: the operand, or for a matrix instruction its narrow source.
    DType type;  ///< Of a word, which holds `packing` neighbours along the fold.
    int packing = 1;
    /// If a matrix instruction reads it: how, and which axis it takes as the operand's rows.
    const FragmentLayout* fragments = nullptr;
    int own_axis = -1;
    /// How the tile is spread over the threads that fill it. Its `lanes` count across warps.
    Schedule copy;
    std::vector<int> thread_strides;  ///< By axis, of those lanes.
    int threads = 1;                  ///< That take part in the copy.
    std::vector<int> strides;         ///< By axis, in elements.
    int elements = 0;                 ///< In a slot.

    int words() const { return elements / packing; }
  };
  std::vector<Buffer> buffers;
  /// A staged fold that runs on a matrix instruction, and the axes that the instruction takes.
  struct Multiplication {
    const Instruction* instruction;
    int depth, rows, columns;
  };
  std::vector<Multiplication> multiplications;
  /// Null if that fold has none.
  const Multiplication* multiplication(int fold_axis) const;
  /// The digits with which a value over these axes is computed: a staged operand has its copy's.
  const Schedule& digits_for(const Schedule& schedule, Axes axes) const;
  /// How often a thread's code holds an operation over these axes.
  double operations(const Schedule& schedule, Axes axes) const;
  /// For a stream. In shared memory come the locals, the folds' tables, the ring and its barriers.
  struct Copy {
    Nest::Rows rows;  ///< Their start is in terms of the tile's.
    int64_t offset;   ///< In a slot.
  };
  std::vector<Copy> copies;
  int64_t tiles = 1, stream_offset = 0, slots = 0, slot_bytes = 0;
  int round = 1;  ///< The tiles that are finished together.
  /// The limit that the schedule breaks, or null if it is legal.
  const char* problem = nullptr;
};
Layout lay_out(const Nest& nest, const Schedule& schedule, const Target& target);

/// Its part for the operands that are staged. Returns the problem.
const char* lay_out_buffers(const Nest& nest, const Schedule& schedule, const Target& target,
                            Layout& layout);
/// What the instruction would take for this factor of a product, or null if its type does not suit.
Term as_operand_of(const Instruction& instruction, const Term& factor);
/// Whether each of the fold's members is a sum of products of two operands that it can take.
bool suits(const Instruction& instruction, const Nest::Fold& fold);
/// Adds the fold's `Multiplication` to the layout. Returns the problem.
const char* choose_instruction(const Nest::Fold& fold, const Schedule& schedule,
                               const Target& target, Layout& layout);
/// Its part for a streamed form. Returns the problem.
const char* lay_out_stream(const Nest& nest, const Schedule& schedule, const Target& target,
                           Layout& layout);
/// Where the copy starts that a thread reads at this point of its registers.
Expr first_of_rows(const Nest& nest, const Schedule& schedule, const Nest::Rows& rows,
                   std::span<const int> point);

/// The error of a chain of additions grows with its length. So a long loop is cut into parts, which
/// are folded by themselves and then merged, and likewise the loop over the parts. Returns how many
/// steps a part has at each level, innermost first: nothing if the fold is short enough as it is.
std::vector<int64_t> levels_of(const Nest& nest, const Nest::Fold& fold, const Schedule& schedule,
                               const Target& target);

/// The least schedule: it is legal if any is.
Schedule least_schedule(const Nest& nest);

/// The registers that one thread needs for a value over these axes.
inline double points(const Schedule& schedule, Axes axes) {
  double count = 1;
  for_each_axis(axes, [&](int axis) { count *= schedule[axis].points(); });
  return count;
}

/// The product of one place's digits over these axes.
inline int places(const Schedule& schedule, Axes axes, int Digits::*place) {
  int count = 1;
  for_each_axis(axes, [&](int axis) { count *= schedule[axis].*place; });
  return count;
}

/// The results that a parked member has in a round of this many tiles.
inline int64_t parked_rows(const Schedule& schedule, const Nest::Member& member, int round) {
  int64_t rows = member.span.tile == 0 ? 1 : round;
  for_each_axis(member.span.tile, [&](int axis) { rows *= schedule[axis].tile(); });
  return rows;
}

}  // namespace snell
