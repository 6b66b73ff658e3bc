// A matrix of small integers as a checkpoint packs it. One description covers the codes and the
// zero points of AWQ, GPTQ and compressed-tensors.
#pragma once

#include <span>

#include "snell/buffer.hpp"
#include "snell/formats.hpp"

namespace snell::models {

struct StoredIntegers {
  /// A matrix of i32 words, which are filled from the low bits up with no gaps, or one of i8.
  StoredTensor words;
  int bits = 8;
  bool is_transposed = false;   ///< Whether the tensor's first axis is the matrix's columns.
  bool packs_rows = false;      ///< Whether a word holds neighbouring rows, rather than columns.
  bool is_interleaved = false;  ///< AWQ: a word holds numbers 0, 2, 4, 6, 1, 3, 5, 7.
  uint32_t added_to_words = 0;
  int added_to_numbers = 0;  ///< A sum wraps around within `bits`.

  /// What `words` must have, for a matrix of this size.
  std::vector<int64_t> shape_for(int64_t rows, int64_t columns) const;
  /// u8 [rows, columns], from `first_row` on. With an `order`, column i is the stored one order[i].
  Buffer read(int64_t first_row, int64_t rows, int64_t columns,
              std::span<const int32_t> order = {}) const;
};

}  // namespace snell::models
