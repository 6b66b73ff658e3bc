// How much a tokenizer's file may ask for. Real ones stay far below each limit.
#pragma once

#include <cstddef>
#include <snell/error.hpp>
#include <string>
#include <string_view>

namespace snell::text {
namespace limits {

inline constexpr size_t file_bytes = 256 << 20;
inline constexpr size_t nesting = 32;
inline constexpr size_t settings = 10'000;  // JSON values besides tokens and merges
inline constexpr size_t tokens = 1 << 22;   // ids index arrays, so this bounds them too
inline constexpr size_t token_bytes = 4096;
inline constexpr size_t stages = 32;          // of each kind
inline constexpr size_t inserted_bytes = 64;  // by one replacement or prefix
inline constexpr size_t growth = 32;          // of a text, by all rewriting together
inline constexpr size_t special_ids = 1024;   // around a text
inline constexpr size_t padding = 1 << 20;
inline constexpr size_t word_bytes = 1 << 30;

}  // namespace limits

inline void require_at_most(size_t count, size_t limit, std::string_view what) {
  if (count <= limit) return;
  throw Error("there are more than " + std::to_string(limit) + " " + std::string(what));
}

}  // namespace snell::text
