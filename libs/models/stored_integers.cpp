#include "stored_integers.hpp"

#include <algorithm>
#include <cstring>
#include <thread>

namespace snell::models {
namespace {

/// Where a row or a column starts. A number's place is the sum of its row's and its column's.
struct BitPlace {
  int64_t word = 0;
  int shift = 0;
};

/// Of each row, and each column, that is read.
struct BitPlaces {
  std::vector<BitPlace> rows, columns;
  int64_t next_word = 0;  ///< How far it is to the rest of a number that crosses a word's end.
};

/// A square at a time stays in the cache, whichever way the tensor lies.
constexpr size_t unpacked_square = 64;

template <class Word>
void unpack_rows(const StoredIntegers& stored, const BitPlaces& places, size_t first, size_t end,
                 uint8_t* numbers) {
  constexpr int word_bits = 8 * sizeof(Word);
  // Copies, since a store to `numbers` might otherwise change them.
  const auto word_at = [bytes = stored.words.bytes.data(),
                        added = stored.added_to_words](int64_t at) {
    Word word = 0;
    std::memcpy(&word, bytes + at * sizeof(Word), sizeof(Word));
    return word + added;
  };
  const int bits = stored.bits;
  const int added = stored.added_to_numbers;
  const std::span<const BitPlace> columns = places.columns;
  for (size_t left = 0; left < columns.size(); left += unpacked_square) {
    const size_t right = std::min(left + unpacked_square, columns.size());
    for (size_t row = first; row < end; row++) {
      const BitPlace start = places.rows[row];
      for (size_t column = left; column < right; column++) {
        const int64_t at = start.word + columns[column].word;
        const int shift = start.shift + columns[column].shift;
        uint32_t number = word_at(at) >> shift;
        if (shift + bits > word_bits)
          number |= word_at(at + places.next_word) << (word_bits - shift);
        numbers[row * columns.size() + column] =
            static_cast<uint8_t>((number + added) & ((1U << bits) - 1));
      }
    }
  }
}

}  // namespace

std::vector<int64_t> StoredIntegers::shape_for(int64_t rows, int64_t columns) const {
  const auto word_bits = static_cast<int64_t>(8 * size_of(words.dtype));
  int64_t& packed = packs_rows ? rows : columns;
  packed = (packed * bits + word_bits - 1) / word_bits;
  return is_transposed ? std::vector{columns, rows} : std::vector{rows, columns};
}

Buffer StoredIntegers::read(int64_t first_row, int64_t rows, int64_t columns,
                            std::span<const int32_t> order) const {
  const auto word_bits = static_cast<int64_t>(8 * size_of(words.dtype));
  const auto place = [&](int64_t index, bool is_packed, int64_t stride) -> BitPlace {
    if (!is_packed) return {index * stride, 0};
    if (is_interleaved) index = index / 8 * 8 + index % 2 * 4 + index % 8 / 2;
    return {index * bits / word_bits * stride, static_cast<int>(index * bits % word_bits)};
  };
  const int64_t row_stride = is_transposed ? 1 : words.shape[1];
  const int64_t column_stride = is_transposed ? words.shape[1] : 1;
  BitPlaces places{.next_word = packs_rows ? row_stride : column_stride};
  for (int64_t row = 0; row < rows; row++)
    places.rows.push_back(place(first_row + row, packs_rows, row_stride));
  for (int64_t column = 0; column < columns; column++)
    places.columns.push_back(
        place(order.empty() ? column : order[column], !packs_rows, column_stride));

  const Buffer numbers(DType::U8, {rows, columns});
  constexpr int64_t worth_a_thread = 1 << 20;
  const auto threads = static_cast<size_t>(std::clamp<int64_t>(
      rows * columns / worth_a_thread, 1, std::max(std::thread::hardware_concurrency(), 1U)));
  const auto work = [&](size_t thread) {
    const auto unpack = word_bits == 8 ? unpack_rows<uint8_t> : unpack_rows<uint32_t>;
    const size_t end = places.rows.size();
    for (size_t row = thread * unpacked_square; row < end; row += threads * unpacked_square)
      unpack(*this, places, row, std::min(row + unpacked_square, end),
             static_cast<uint8_t*>(numbers.data()));
  };
  std::vector<std::jthread> others;
  for (size_t thread = 1; thread < threads; thread++) others.emplace_back(work, thread);
  work(0);
  others.clear();
  return numbers;
}

}  // namespace snell::models
