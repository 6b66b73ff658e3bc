#include "tokenizer/character_map.hpp"

#include <openssl/evp.h>
#include <utf8proc.h>

#include <cstring>

#include "tokenizer/limits.hpp"
#include "unicode.hpp"

namespace snell::text {
namespace {

Error damaged_map() { return Error("the 'precompiled_charsmap' is damaged"); }

std::string from_base64(std::string_view text) {
  std::string bytes(text.size() / 4 * 3, 0);
  const int length = EVP_DecodeBlock(reinterpret_cast<uint8_t*>(bytes.data()),
                                     reinterpret_cast<const uint8_t*>(text.data()), text.size());
  if (length < 0) throw damaged_map();
  bytes.resize(length - text.ends_with('=') - text.ends_with("=="));
  return bytes;
}

/// In bytes: the character that a reader sees at the start of `text`, with its marks.
size_t grapheme_length(std::string_view text) {
  size_t end = 0;
  int32_t state = 0;
  for (char32_t last = next_character(text, end); end < text.size();) {
    size_t after = end;
    const char32_t next = next_character(text, after);
    if (utf8proc_grapheme_break_stateful(last, next, &state)) break;
    last = next;
    end = after;
  }
  return end;
}

}  // namespace

CharacterMap::CharacterMap(std::string_view base64) {
  const std::string table = from_base64(base64);
  uint32_t trie_bytes = 0;
  if (table.size() >= 4) std::memcpy(&trie_bytes, table.data(), 4);
  if (trie_bytes == 0 || trie_bytes % 4 != 0 || trie_bytes > table.size() - 4) throw damaged_map();
  trie_.resize(trie_bytes / 4);
  std::memcpy(trie_.data(), &table[4], trie_bytes);
  replacements_ = table.substr(4 + size_t{trie_bytes});
  require_utf8(replacements_, "the text in 'precompiled_charsmap'");
}

std::string_view CharacterMap::replacement_at(size_t place) const {
  if (place >= trie_.size()) throw damaged_map();
  const size_t start = trie_[place] & 0x7FFF'FFFF;
  const bool starts_character =
      start < replacements_.size() && (replacements_[start] & 0xC0) != 0x80;
  if (!starts_character) throw damaged_map();
  const std::string_view replacement = &replacements_[start];
  require_at_most(replacement.size(), limits::inserted_bytes, "bytes in a replacement");
  return replacement;
}

std::optional<std::string_view> CharacterMap::find(std::string_view text) const {
  // A node's children are at its own place, XOR its offset, XOR their byte. Byte 0 has its value.
  const auto offset = [](uint32_t node) { return node >> 10 << (node & 0x200 ? 8 : 0); };
  constexpr uint32_t label_bits = 0x8000'00FF, ends_key = 0x100;
  size_t place = offset(trie_[0]);
  for (const uint8_t byte : text) {
    place ^= byte;
    if (byte == 0 || place >= trie_.size() || (trie_[place] & label_bits) != byte) break;
    const uint32_t node = trie_[place];
    place ^= offset(node);
    if (node & ends_key) return replacement_at(place);
  }
  return std::nullopt;
}

/// SentencePiece replaces the longest key. This does what the `tokenizers` library does instead:
/// it replaces a short grapheme as a whole, and any other character by character.
std::string CharacterMap::operator()(std::string_view text) const {
  constexpr size_t longest_whole = 5;
  std::string result;
  while (!text.empty()) {
    const std::string_view grapheme = text.substr(0, grapheme_length(text));
    text.remove_prefix(grapheme.size());
    if (const auto whole = grapheme.size() <= longest_whole ? find(grapheme) : std::nullopt) {
      result += *whole;
      continue;
    }
    for (size_t start = 0, end = 0; start < grapheme.size(); start = end) {
      next_character(grapheme, end);
      const std::string_view character = grapheme.substr(start, end - start);
      result += find(character).value_or(character);
    }
  }
  return result;
}

}  // namespace snell::text
