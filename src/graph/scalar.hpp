// Scalar values, and the one table of scalar functions with their exact meaning.
#pragma once

#include <bit>
#include <span>
#include <string>

#include "snell/dtype.hpp"

namespace snell {

enum class Op : uint8_t {
  Log2,
  Exp2,
  Sin,
  Sqrt,
  Recip,
  Add,
  Mul,
  Div,  ///< Integers: rounds toward zero, and gives 0 for a divisor of 0.
  Mod,  ///< Takes the dividend's sign. Integers: gives 0 for a divisor of 0.
  LessThan,
  Select,  ///< (condition, if true, if false)
  And,
  Or,
  Xor,
  ShiftLeft,
  ShiftRight,  ///< A count outside [0, bits) shifts everything out.
  // The modes of a cast.
  Cast,  ///< Rounds to a float, truncates or wraps to an integer. Unspecified for a float out of
         ///< range.
  Bitcast,
  Floor,
  Round,  ///< To the nearest whole number, ties to even.
  // Functions that have an instruction, or need their own accuracy.
  Max,    ///< Select(a < b, b, a), and NaN if either is.
  Equal,  ///< Neither is less than the other, nor NaN.
  Cos,    ///< Sin(x + pi / 2)
  Tanh,   ///< 1 - 2 * Recip(Exp2(2 * log2(e) * x) + 1)
  Rsqrt,  ///< Recip(Sqrt(x))
  // On words of four bytes. Only the rules make these.
  Dot,     ///< The sum of the bytes' products. They are signed in an i32; a u64 has four i16.
  Lookup,  ///< (two u64 that hold 16 bytes, a word of numbers under 16): those bytes.
  /// Lookup for the eight nibbles of a word, lowest first, giving a u64. No entry may exceed 127.
  LookupHalves,
  /// An f32 as a word of two equal f16, or of two equal bf16.
  TwoF16s,
  TwoBF16s,
  /// a·b + c with one rounding, for both f16, or both bf16, of three words.
  MultiplyAddF16s,
  MultiplyAddBF16s,
};

struct OpInfo {
  enum class Domain : uint8_t { Any, Float, Integer };
  std::string_view name;
  int arity;
  Domain domain;
  bool continuous;  ///< Whether a small error in a float operand stays small.
  int cost;         ///< Roughly, in instructions.
  /// Its value on floats, for an arithmetic function. One with a single operand ignores `b`.
  double (*on_floats)(double a, double b) = nullptr;
};
const OpInfo& info(Op op);

constexpr bool is_byte_float(DType type) { return is_float(type) && size_of(type) == 1; }

/// A double for the float types, else a 64-bit integer. Its type is known from its context.
struct Scalar {
  int64_t bits = 0;

  static Scalar from_real(double value) { return {std::bit_cast<int64_t>(value)}; }
  double real() const { return std::bit_cast<double>(bits); }
  bool operator==(const Scalar&) const = default;
};

/// The nearest value of `type`.
Scalar make_scalar(DType type, double value);
double to_double(DType type, Scalar value);
std::string to_string(DType type, Scalar value);
/// Rounds a float, or wraps an integer, to a value that `type` can hold.
Scalar fit(DType type, Scalar value);
/// The value that a fold with `op` (Add, Mul or Max) starts from.
Scalar identity(Op op, DType type);

/// `operand` is the type of the last operand. A float result has the precision of f64, except
/// that a cast rounds.
Scalar apply(Op op, DType result, DType operand, std::span<const Scalar> x);

Scalar read_element(DType type, const void* data, int64_t index);
void write_element(DType type, void* data, int64_t index, Scalar value);

}  // namespace snell
