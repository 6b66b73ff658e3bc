#include "unicode.hpp"

#include <fmt/core.h>
#include <utf8proc.h>

#include <algorithm>
#include <cstring>
#include <snell/error.hpp>
#include <vector>

namespace snell::text {
namespace {

bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

size_t length_from_lead(uint8_t lead) {
  if (lead < 0x80) return 1;
  if (lead < 0xE0) return 2;
  return lead < 0xF0 ? 3 : 4;
}

/// The longest start of some bytes that is, or could become, one character. At least one byte.
struct Sequence {
  size_t length;
  enum { Whole, Unfinished, Invalid } state;
};

Sequence first_sequence(std::string_view bytes) {
  const uint8_t lead = bytes[0];
  if (lead < 0x80) return {1, Sequence::Whole};
  if (lead < 0xC2 || lead > 0xF4) return {1, Sequence::Invalid};

  // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
  const uint8_t lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const uint8_t highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  const size_t length = length_from_lead(lead);
  for (size_t i = 1; i < length; ++i) {
    if (i == bytes.size()) return {i, Sequence::Unfinished};
    const uint8_t byte = bytes[i];
    const bool fits = i == 1 ? lowest <= byte && byte <= highest : is_continuation(byte);
    if (!fits) return {i, Sequence::Invalid};
  }
  return {length, Sequence::Whole};
}

bool in_categories(char32_t character, utf8proc_category_t first, utf8proc_category_t last) {
  const auto category = utf8proc_category(character);
  return first <= category && category <= last;
}

int combining_class(int32_t character) { return utf8proc_get_property(character)->combining_class; }

/// utf8proc's own ordering of marks is quadratic in the length of a run.
void order_marks(std::vector<int32_t>& characters) {
  auto run = characters.begin();
  while ((run = std::find_if(run, characters.end(), combining_class)) != characters.end()) {
    const auto end = std::find_if_not(run, characters.end(), combining_class);
    std::ranges::stable_sort(run, end, {}, combining_class);
    run = end;
  }
}

}  // namespace

void require_utf8(std::string_view text, std::string_view what) {
  for (size_t position = 0; position < text.size();) {
    const Sequence sequence = first_sequence(text.substr(position));
    if (sequence.state != Sequence::Whole) {
      throw Error(fmt::format("{} is not valid UTF-8: byte 0x{:02X} at offset {}", what,
                              static_cast<uint8_t>(text[position]), position));
    }
    position += sequence.length;
  }
}

std::string take_text(std::string& bytes, bool at_end) {
  std::string text;
  std::string_view rest = bytes;
  while (!rest.empty()) {
    const Sequence sequence = first_sequence(rest);
    if (sequence.state == Sequence::Unfinished && !at_end) break;
    text += sequence.state == Sequence::Whole ? rest.substr(0, sequence.length) : "\uFFFD";
    rest.remove_prefix(sequence.length);
  }
  bytes.erase(0, bytes.size() - rest.size());
  return text;
}

char32_t next_character(std::string_view text, size_t& position) {
  const uint8_t lead = text[position++];
  if (lead < 0x80) return lead;
  const size_t length = length_from_lead(lead);
  char32_t character = lead & (0x7F >> length);
  for (size_t i = 1; i < length && position < text.size(); ++i) {
    character = character << 6 | (text[position++] & 0x3F);
  }
  return character;
}

char32_t previous_character(std::string_view text, size_t& position) {
  --position;
  while (position > 0 && is_continuation(text[position])) --position;
  size_t start = position;
  return next_character(text, start);
}

void append_character(std::string& text, char32_t character) {
  if (character < 0x80) return text.push_back(static_cast<char>(character));
  uint8_t bytes[4];
  text.append(reinterpret_cast<char*>(bytes), utf8proc_encode_char(character, bytes));
}

std::u32string to_utf32(std::string_view text) {
  std::u32string characters;
  for (size_t position = 0; position < text.size();) characters += next_character(text, position);
  return characters;
}

std::string to_utf8(std::u32string_view characters) {
  std::string text;
  for (char32_t character : characters) append_character(text, character);
  return text;
}

size_t count_characters(std::string_view text) {
  return text.size() - std::ranges::count_if(text, is_continuation);
}

size_t find_text(std::string_view text, std::string_view needle, size_t from) {
  if (from + needle.size() > text.size()) return std::string_view::npos;
  if (needle.empty()) return from;
  const void* found = memmem(text.data() + from, text.size() - from, needle.data(), needle.size());
  return found ? static_cast<const char*>(found) - text.data() : std::string_view::npos;
}

bool is_space(char32_t character) {
  return (character >= '\t' && character <= '\r') || character == 0x85 ||
         in_categories(character, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_letter(char32_t character) {
  return in_categories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool is_digit(char32_t character) { return utf8proc_category(character) == UTF8PROC_CATEGORY_ND; }

bool is_mark(char32_t character) {
  return in_categories(character, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME);
}

bool is_word(char32_t character) {
  const bool is_joiner = character == 0x200C || character == 0x200D;
  return is_joiner || in_categories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
         utf8proc_category(character) == UTF8PROC_CATEGORY_PC;
}

bool is_printable(char32_t character) {
  return character == ' ' || in_categories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

std::string to_lower(std::string_view text) {
  std::string lower;
  for (char32_t character : to_utf32(text)) {
    append_character(lower, utf8proc_tolower(character));
    if (character == U'İ') lower += "\u0307";  // the only lower case of two characters
  }
  return lower;
}

std::string to_upper(std::string_view text) {
  std::string upper;
  for (char32_t character : to_utf32(text)) {
    if (character == U'ß') {
      upper += "SS";
    } else {
      append_character(upper, utf8proc_toupper(character));
    }
  }
  return upper;
}

std::string normalize(std::string_view text, NormalForm form) {
  const bool compatible = form == NormalForm::NFKC || form == NormalForm::NFKD;
  const bool composed = form == NormalForm::NFC || form == NormalForm::NFKC;

  const auto options = utf8proc_option_t(UTF8PROC_DECOMPOSE | (compatible ? UTF8PROC_COMPAT : 0));
  std::vector<int32_t> characters;
  for (size_t position = 0; position < text.size();) {
    int32_t parts[32];  // the longest decomposition has 18
    const auto count = utf8proc_decompose_char(next_character(text, position), parts,
                                               std::size(parts), options, nullptr);
    characters.insert(characters.end(), parts, parts + count);
  }
  order_marks(characters);

  // U+11A7 composes with nothing, but some utf8proc versions swallow it after a Hangul syllable.
  std::string normal;
  for (auto start = characters.begin(); start != characters.end();) {
    const auto end = std::find(start + 1, characters.end(), 0x11A7);
    auto count = end - start;
    if (composed) {
      const auto compose = utf8proc_option_t(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
      count = utf8proc_normalize_utf32(&*start, count, compose);
    }
    std::for_each_n(start, count, [&](int32_t character) { append_character(normal, character); });
    start = end;
  }
  return normal;
}

}  // namespace snell::text
