// Reads packed integers four at a time. It works out which bit in memory each bit of each integer
// is, so the result depends on the packing, and not on how the unpacking was written.
#pragma once

#include "algebra/rules.hpp"

namespace snell {

/// A block of integers from `least` to `most`, as words of four bytes.
struct Bytes {
  Term word;
  uint32_t flips = 0;  ///< Bits of `word` to invert. They are kept apart so that they can cancel.
  int64_t least = 0, most = 0;
  Expr position;  ///< Of element `within`, among the bytes of the block's words.

  /// A u32 in which each byte is its integer minus `least`.
  Term value() const { return flips == 0 ? word : map(Op::Xor, {word, number(DType::U32, flips)}); }
};

/// The integers `term` along the axis `within`, whose extent is a power of two, as words along the
/// axis `word`. Returns nothing unless they have at most 8 bits, and those are either loaded, or
/// come from a table of 16 bytes that loaded bits index.
std::optional<Bytes> as_bytes(const Term& term, const Expr& within, const Expr& word,
                              const Derivation& derivation);

}  // namespace snell
