#include "tokenizer/stages.hpp"

#include <fmt/core.h>

#include <array>
#include <charconv>
#include <snell/error.hpp>
#include <span>

#include "tokenizer/limits.hpp"
#include "unicode.hpp"

namespace snell::text {
namespace {

/// A byte is spelled as its own character in Latin-1 if that is visible, and otherwise as the next
/// free one from U+0100 on.
struct ByteAlphabet {
  std::array<char32_t, 256> character_of{};
  std::array<int, 512> byte_of{};  // -1 for other characters

  constexpr ByteAlphabet() {
    byte_of.fill(-1);
    char32_t next_free = 0x100;
    for (int byte = 0; byte < 256; ++byte) {
      const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      character_of[byte] = visible ? byte : next_free++;
      byte_of[character_of[byte]] = byte;
    }
  }
};
constexpr ByteAlphabet alphabet;

bool stay_together(Behavior behavior, bool left_is_delimiter, bool right_is_delimiter) {
  switch (behavior) {
    case Behavior::MergedWithPrevious:
      return !left_is_delimiter && right_is_delimiter;
    case Behavior::MergedWithNext:
      return left_is_delimiter && !right_is_delimiter;
    case Behavior::Contiguous:
      return left_is_delimiter == right_is_delimiter;
    default:
      return false;
  }
}

void cut(std::span<const PreTokenizer> stages, Word word, const WordSink& emit) {
  if (stages.empty()) return emit(word);
  stages[0](word, [&](Word part) { cut(stages.subspan(1), part, emit); });
}

}  // namespace

Rewrite in_turn(std::vector<Rewrite> stages) {
  return [stages = std::move(stages)](std::string_view text) {
    std::string result(text);
    for (const Rewrite& stage : stages) {
      result = stage(result);
      if (result.size() > limits::growth * text.size() + limits::inserted_bytes) {
        throw Error(fmt::format("a text grows to more than {} times its length", limits::growth));
      }
    }
    return result;
  };
}

Rewrite replace(Pattern pattern, std::string content) {
  require_at_most(content.size(), limits::inserted_bytes, "bytes in a replacement");
  return [=](std::string_view text) {
    std::string result;
    pattern.partition(text, [&](auto part, bool is_match) { result += is_match ? content : part; });
    return result;
  };
}

Rewrite prepend(std::string prefix) {
  require_at_most(prefix.size(), limits::inserted_bytes, "bytes in a prefix");
  return [=](std::string_view text) { return text.empty() ? "" : prefix + std::string(text); };
}

Rewrite strip(std::string character, size_t left, size_t right) {
  return [=](std::string_view text) {
    const size_t size = character.size();
    for (size_t i = 0; i < left && text.starts_with(character); ++i) text.remove_prefix(size);
    for (size_t i = 0; i < right && text.ends_with(character); ++i) text.remove_suffix(size);
    return std::string(text);
  };
}

std::string spell_bytes(std::string_view bytes) {
  std::string spelled;
  for (uint8_t byte : bytes) append_character(spelled, alphabet.character_of[byte]);
  return spelled;
}

/// A token with characters outside the alphabet, as added tokens have, stands for itself.
std::string read_spelled_bytes(std::string_view token) {
  std::string bytes;
  for (size_t position = 0; position < token.size();) {
    const char32_t character = next_character(token, position);
    const int byte = character < alphabet.byte_of.size() ? alphabet.byte_of[character] : -1;
    if (byte < 0) return std::string(token);
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

std::string byte_token(char byte) { return fmt::format("<0x{:02X}>", static_cast<uint8_t>(byte)); }

std::string read_byte_token(std::string_view token) {
  uint8_t byte = 0;
  const bool is_byte = token.size() == 6 && token.starts_with("<0x") && token.ends_with('>') &&
                       std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5];
  return is_byte ? std::string(1, static_cast<char>(byte)) : std::string(token);
}

PreTokenizer cut_in_turn(std::vector<PreTokenizer> stages) {
  return [stages = std::move(stages)](Word word, const WordSink& emit) { cut(stages, word, emit); };
}

PreTokenizer split(Pattern pattern, Behavior behavior, bool invert) {
  return [=](Word whole, const WordSink& emit) {
    std::string_view word;
    const auto end_word = [&] {
      if (!word.empty()) emit({word, whole.is_at_start && word.data() == whole.text.data()});
    };
    bool after_delimiter = false;
    pattern.partition(whole.text, [&](std::string_view part, bool is_match) {
      const bool is_delimiter = is_match != invert;
      if (!word.empty() && stay_together(behavior, after_delimiter, is_delimiter)) {
        word = {word.data(), word.size() + part.size()};
      } else {
        end_word();
        word = is_delimiter && behavior == Behavior::Removed ? std::string_view() : part;
      }
      after_delimiter = is_delimiter;
    });
    end_word();
  };
}

PreTokenizer byte_level(bool add_prefix_space, bool use_regex) {
  std::vector<PreTokenizer> stages;
  if (add_prefix_space) stages.push_back(metaspace(" ", PrependScheme::Always, false));
  if (use_regex) stages.push_back(split(Pattern::regex(gpt2_words)));
  stages.emplace_back([](Word word, const WordSink& emit) {
    emit({spell_bytes(word.text), word.is_at_start});
  });
  return cut_in_turn(std::move(stages));
}

PreTokenizer metaspace(const std::string& mark, PrependScheme scheme, bool split_at_marks) {
  const Rewrite mark_spaces = replace(Pattern::literal(" "), mark);
  PreTokenizer marking = [=](Word word, const WordSink& emit) {
    std::string marked = mark_spaces(word.text);
    const bool needs_mark =
        scheme == PrependScheme::Always || (scheme == PrependScheme::First && word.is_at_start);
    if (needs_mark && !marked.starts_with(mark)) marked.insert(0, mark);
    emit({marked, word.is_at_start});
  };
  if (!split_at_marks) return marking;
  return cut_in_turn({marking, split(Pattern::literal(mark), Behavior::MergedWithNext)});
}

}  // namespace snell::text
