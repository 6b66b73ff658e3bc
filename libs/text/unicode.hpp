// UTF-8 and the few facts about characters that tokenizers and templates need.
//
// Text is checked once, where it enters the library. Functions that do not speak of invalid bytes
// take it to be valid.
#pragma once

#include <string>
#include <string_view>

namespace snell::text {

/// Throws Error, naming `what` and the offset of the first bad byte, unless `text` is UTF-8.
void require_utf8(std::string_view text, std::string_view what);

/// Removes and returns the text in `bytes`, with U+FFFD for each invalid sequence. A character
/// that more bytes could still finish is left behind, unless `at_end`.
std::string take_text(std::string& bytes, bool at_end);

/// The character that starts at `position`, which moves past it.
char32_t next_character(std::string_view text, size_t& position);
/// The character that ends at `position`, which moves to its start.
char32_t previous_character(std::string_view text, size_t& position);

void append_character(std::string& text, char32_t character);
std::u32string to_utf32(std::string_view text);
std::string to_utf8(std::u32string_view characters);
size_t count_characters(std::string_view text);

/// Like `text.find`, but linear in the worst case.
size_t find_text(std::string_view text, std::string_view needle, size_t from = 0);

bool is_space(char32_t character);  // Unicode's White_Space
bool is_letter(char32_t character);
bool is_digit(char32_t character);
bool is_mark(char32_t character);
bool is_word(char32_t character);       // what \w matches
bool is_printable(char32_t character);  // as Python has it

std::string to_lower(std::string_view text);
std::string to_upper(std::string_view text);

enum class NormalForm { NFC, NFD, NFKC, NFKD };
std::string normalize(std::string_view text, NormalForm form);

/// `text` without the characters at its start for which `drop` holds.
template <typename Predicate>
std::string_view strip_left(std::string_view text, Predicate drop) {
  size_t start = 0;
  for (size_t next = 0; next < text.size() && drop(next_character(text, next));) start = next;
  return text.substr(start);
}

template <typename Predicate>
std::string_view strip_right(std::string_view text, Predicate drop) {
  size_t end = text.size();
  for (size_t next = end; next > 0 && drop(previous_character(text, next));) end = next;
  return text.substr(0, end);
}

}  // namespace snell::text
