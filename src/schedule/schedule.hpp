// A schedule splits each axis of a nest into digits, and gives each digit a place. From the most
// significant down, they are
//
//   job · serial loop (s) · warp (w) · register (r) · lane (l) · register (v)
//
// The first digit takes what the others leave: the job for a free axis, the serial loop for one
// that is folded or ordered. A value has the digits of the axes that it varies with, and is
// replicated over the other threads. A fold over a digit is a loop, an exchange through shared
// memory, a chain of operations or a shuffle, according to its place.
//
// A schedule also says how each operand reaches the threads that use it.
#pragma once

#include <array>

#include "schedule/nest.hpp"

namespace snell {

struct Digits {
  int serial = 1, warps = 1, registers = 1, lanes = 1, vector = 1;
  int band = 1;  ///< For a product's rows: this many tiles of them go through the columns together.

  /// The digits' sizes, in the order above, and their letters.
  static constexpr std::array places = {&Digits::serial, &Digits::warps,  &Digits::registers,
                                        &Digits::lanes,  &Digits::vector, &Digits::band};
  static constexpr std::string_view letters = "swrlvb";

  int points() const { return registers * vector; }  ///< In one thread.
  int64_t tile() const { return int64_t{warps} * registers * lanes * vector; }
  bool operator==(const Digits&) const = default;
};

/// Digits for each axis.
struct Tiling {
  std::vector<Digits> digits;

  Digits& operator[](size_t axis) { return digits[axis]; }
  const Digits& operator[](size_t axis) const { return digits[axis]; }
  bool operator==(const Tiling&) const = default;

  /// The product over these axes of a digit, or of any member of Digits.
  double product(Axes axes, const auto& of) const {
    double count = 1;
    for_each_axis(axes,
                  [&](int axis) { count *= static_cast<double>(std::invoke(of, digits[axis])); });
    return count;
  }
  /// The registers that one thread needs for a value over these axes.
  double points(Axes axes) const { return product(axes, &Digits::points); }
  int warps(Axes axes) const { return static_cast<int>(product(axes, &Digits::warps)); }
  int lanes(Axes axes) const { return static_cast<int>(product(axes, &Digits::lanes)); }
};

struct Staging {
  enum class Way : uint8_t {
    Direct,  ///< Each thread loads or computes what it uses.
    Shared,  ///< The job's threads copy each tile to one slot of shared memory, or to two in turn.
    Packed,  ///< They copy all its tiles along a fold at once, outside the loops that it lacks.
    Ring,    ///< Producer warps copy its tiles, up to `slots` of them ahead.
  };
  static constexpr std::string_view letters = "-maq";

  Way way = Way::Direct;
  int slots = 1;
  bool operator==(const Staging&) const = default;
};

struct Schedule : Tiling {
  std::vector<Staging> operands;
  bool persistent = false;  ///< One job on each unit takes tile after tile.
  /// Two jobs with rings share a unit, so that one's epilogue overlaps the other's products.
  bool doubled = false;
  /// Each group of warps keeps a few steps behind the one before it, so that one group's epilogue
  /// overlaps another's products.
  bool lags = false;
  /// The form's stages are one launch, which is a stream. Each job of the last stage first runs
  /// the earlier ones for itself, and the temporaries lie in its shared memory.
  bool hosted = false;

  explicit Schedule(const Nest& nest)
      : Tiling{std::vector<Digits>(nest.axes.size())}, operands(nest.operands.size()) {}
  int jobs_on_unit() const { return doubled ? 2 : 1; }
  bool operator==(const Schedule&) const = default;
};

/// "i0:w4r2 k1:l16 x0:q4 p". Digits of size 1 and direct operands are left out.
std::string to_string(const Nest& nest, const Schedule& schedule);
/// Nothing if the text does not fit the nest.
std::optional<Schedule> parse_schedule(const Nest& nest, std::string_view text);

}  // namespace snell
