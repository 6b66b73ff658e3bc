// SentencePiece's normalizer, which tokenizer.json calls Precompiled: a table of replacements.
//
// The table is a 32-bit count of bytes, a double-array trie of that size in the layout of the
// Darts-clone library, and then the replacements, each ended by a NUL.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace snell::text {

class CharacterMap {
 public:
  /// Throws Error if the table is damaged.
  explicit CharacterMap(std::string_view base64);

  std::string operator()(std::string_view text) const;

 private:
  /// The replacement of the shortest key that `text` starts with.
  std::optional<std::string_view> find(std::string_view text) const;
  std::string_view replacement_at(size_t place) const;

  std::vector<uint32_t> trie_;
  std::string replacements_;
};

}  // namespace snell::text
