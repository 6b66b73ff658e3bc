// The codebooks of ggml's IQ1, IQ2 and IQ3 types. One code stands for 4 or 8 neighbouring weights.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "snell/buffer.hpp"

namespace snell::quant {

struct Codebook {
  /// The weights in an entry.
  int width = 8;
  /// The values that a weight of an entry can have.
  std::array<int8_t, 8> levels{};
  /// Whether each weight has a sign bit of its own. If not, a code has one more bit, on top, which
  /// takes 1 from all of the entry's weights when it is set and adds 1 when it is not.
  bool has_signs = true;
  /// Four hex digits for each entry. Those 16 bits are shared evenly by its weights, from the low
  /// bits up, and each weight's bits choose one of `levels`.
  std::string_view entries;

  /// i8 [entries, 8]: each entry's weights, from column `first` on, and zeros in the other columns.
  Buffer table(int first) const;
};

extern const Codebook iq1_book, iq2_xxs_book, iq2_xs_book, iq2_s_book, iq3_xxs_book, iq3_s_book;

}  // namespace snell::quant
