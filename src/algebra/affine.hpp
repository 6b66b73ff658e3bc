// A block of quantised weights as small integers with one scale and one offset.
#pragma once

#include "algebra/bits.hpp"

namespace snell {

/// For the axes of the blocks, of a block's elements and of its words. A Rewriter uses lower ones.
inline constexpr int block_id = 600, within_id = 601, word_id = 602;

/// scale·bytes + offset, where only the bytes vary within a block. `offset` may be null.
struct Affine {
  Bytes bytes;
  Term scale = number(DType::F32, 1), offset;
};

/// The f32 or integer `term` in that form. The axes are as for `as_bytes`.
std::optional<Affine> as_affine(const Term& term, const Expr& within, const Expr& word,
                                const Derivation& derivation);

}  // namespace snell
