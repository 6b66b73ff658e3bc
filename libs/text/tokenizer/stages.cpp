#include "tokenizer/stages.hpp"

#include <fmt/core.h>

#include <array>
#include <nlohmann/json.hpp>
#include <snell/error.hpp>
#include <span>

#include "tokenizer/pattern.hpp"
#include "unicode.hpp"

namespace snell::text {
namespace {

using nlohmann::json;

[[noreturn]] void refuse(std::string_view what, std::string_view name) {
  throw Error(fmt::format("the {} '{}' is not supported", what, name));
}

Pattern make_pattern(const json& entry) {
  if (entry.contains("Regex")) return Pattern::regex(entry.at("Regex").get<std::string>());
  return Pattern::literal(entry.at("String").get<std::string>());
}

/// Byte-level vocabularies spell each byte as a visible character: its own in Latin-1 if it has
/// one, and otherwise the next free one from U+0100 on.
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

Normalizer normal_form(NormalForm form) {
  return [form](std::string_view text) { return normalize(text, form); };
}

Normalizer replace(Pattern pattern, std::string content) {
  return [=](std::string_view text) {
    std::string result;
    pattern.partition(text, [&](auto part, bool is_match) { result += is_match ? content : part; });
    return result;
  };
}

/// What becomes of the delimiters when text is split.
enum class Behavior { Removed, Isolated, MergedWithPrevious, MergedWithNext, Contiguous };

Behavior behavior_named(const std::string& name) {
  if (name == "Removed") return Behavior::Removed;
  if (name == "Isolated") return Behavior::Isolated;
  if (name == "MergedWithPrevious") return Behavior::MergedWithPrevious;
  if (name == "MergedWithNext") return Behavior::MergedWithNext;
  if (name == "Contiguous") return Behavior::Contiguous;
  refuse("split behavior", name);
}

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

PreTokenizer split(Pattern pattern, Behavior behavior, bool invert = false) {
  return [=](std::string_view text, const WordSink& emit) {
    std::string_view word;
    bool after_delimiter = false;
    pattern.partition(text, [&](std::string_view part, bool is_match) {
      const bool is_delimiter = is_match != invert;
      if (!word.empty() && stay_together(behavior, after_delimiter, is_delimiter)) {
        word = {word.data(), word.size() + part.size()};
      } else {
        if (!word.empty()) emit(word);
        word = is_delimiter && behavior == Behavior::Removed ? std::string_view() : part;
      }
      after_delimiter = is_delimiter;
    });
    if (!word.empty()) emit(word);
  };
}

void keep_whole(std::string_view text, const WordSink& emit) {
  if (!text.empty()) emit(text);
}

PreTokenizer byte_level(bool add_prefix_space, bool use_regex) {
  constexpr auto gpt2_words =
      R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
  const PreTokenizer cut =
      use_regex ? split(Pattern::regex(gpt2_words), Behavior::Isolated) : keep_whole;
  return [=](std::string_view text, const WordSink& emit) {
    const WordSink spell = [&](std::string_view word) { emit(spell_bytes(word)); };
    if (add_prefix_space && !text.empty() && text[0] != ' ') {
      cut(" " + std::string(text), spell);
    } else {
      cut(text, spell);
    }
  };
}

void cut_in_turn(std::span<const PreTokenizer> stages, std::string_view text,
                 const WordSink& emit) {
  if (stages.empty()) return keep_whole(text, emit);
  stages[0](text, [&](std::string_view word) { cut_in_turn(stages.subspan(1), word, emit); });
}

/// Stages call each other, so their number bounds the depth of the stack.
const json& members_of(const json& sequence, const char* key) {
  const json& members = sequence.at(key);
  if (members.size() > 100) throw Error(fmt::format("a Sequence has more than 100 {}", key));
  return members;
}

PostProcessor from_template(const json& entry) {
  PostProcessor processor;
  int texts = 0;
  for (const json& piece : entry.at("single")) {
    if (piece.contains("Sequence")) {
      ++texts;
      continue;
    }
    const std::string name = piece.at("SpecialToken").at("id");
    for (const json& id : entry.at("special_tokens").at(name).at("ids")) {
      (texts == 0 ? processor.before : processor.after).push_back(id);
    }
  }
  if (texts != 1) throw Error("a TemplateProcessing must hold the text exactly once");
  return processor;
}

}  // namespace

Normalizer make_normalizer(const json& entry) {
  if (entry.is_null()) return [](std::string_view text) { return std::string(text); };
  const std::string type = entry.at("type");
  if (type == "NFC") return normal_form(NormalForm::NFC);
  if (type == "NFD") return normal_form(NormalForm::NFD);
  if (type == "NFKC") return normal_form(NormalForm::NFKC);
  if (type == "NFKD") return normal_form(NormalForm::NFKD);
  if (type == "Lowercase") return to_lower;
  if (type == "ByteLevel") return spell_bytes;
  if (type == "StripAccents") return replace(Pattern::regex(R"(\p{M})"), "");
  if (type == "Replace") return replace(make_pattern(entry.at("pattern")), entry.at("content"));
  if (type == "Prepend") {
    return [prefix = entry.at("prepend").get<std::string>()](std::string_view text) {
      return text.empty() ? "" : prefix + std::string(text);
    };
  }
  if (type == "Strip") {
    const bool left = entry.at("strip_left");
    const bool right = entry.at("strip_right");
    return [=](std::string_view text) {
      if (left) text = strip_left(text, is_space);
      if (right) text = strip_right(text, is_space);
      return std::string(text);
    };
  }
  if (type == "Sequence") {
    std::vector<Normalizer> stages;
    for (const json& stage : members_of(entry, "normalizers")) {
      stages.push_back(make_normalizer(stage));
    }
    return [stages](std::string_view text) {
      std::string result(text);
      for (const Normalizer& stage : stages) result = stage(result);
      return result;
    };
  }
  refuse("normalizer", type);
}

PreTokenizer make_pre_tokenizer(const json& entry) {
  if (entry.is_null()) return keep_whole;
  const std::string type = entry.at("type");
  if (type == "ByteLevel") {
    return byte_level(entry.at("add_prefix_space"), entry.value("use_regex", true));
  }
  if (type == "Split") {
    return split(make_pattern(entry.at("pattern")), behavior_named(entry.at("behavior")),
                 entry.value("invert", false));
  }
  if (type == "Digits") {
    const bool individual = entry.at("individual_digits");
    // Here the reference asks Rust, which knows the numbers of Unicode 17 too.
    return split(Pattern::regex(R"([\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}])"),
                 individual ? Behavior::Isolated : Behavior::Contiguous);
  }
  if (type == "Punctuation") {
    return split(Pattern::regex(R"([!-/:-@\[-`{-~\p{P}])"),
                 behavior_named(entry.value("behavior", "Isolated")));
  }
  if (type == "Whitespace") {
    return split(Pattern::regex(R"([\w\u200C\u200D]+|[^\w\u200C\u200D\s]+)"), Behavior::Removed,
                 /*invert=*/true);
  }
  if (type == "WhitespaceSplit") return split(Pattern::regex(R"(\s)"), Behavior::Removed);
  if (type == "CharDelimiterSplit") {
    return split(Pattern::literal(entry.at("delimiter").get<std::string>()), Behavior::Removed);
  }
  if (type == "Sequence") {
    std::vector<PreTokenizer> stages;
    for (const json& stage : members_of(entry, "pretokenizers")) {
      stages.push_back(make_pre_tokenizer(stage));
    }
    return [stages](auto text, const WordSink& emit) { cut_in_turn(stages, text, emit); };
  }
  refuse("pre-tokenizer", type);
}

PostProcessor make_post_processor(const json& entry) {
  if (entry.is_null()) return {};
  const std::string type = entry.at("type");
  if (type == "ByteLevel") return {};  // it changes only offsets
  if (type == "TemplateProcessing") return from_template(entry);
  if (type == "RobertaProcessing" || type == "BertProcessing") {
    return {.before = {entry.at("cls").at(1).get<int32_t>()},
            .after = {entry.at("sep").at(1).get<int32_t>()}};
  }
  if (type == "Sequence") {
    PostProcessor all;
    for (const json& stage : entry.at("processors")) {
      const PostProcessor outer = make_post_processor(stage);
      all.before.insert(all.before.begin(), outer.before.begin(), outer.before.end());
      all.after.insert(all.after.end(), outer.after.begin(), outer.after.end());
    }
    return all;
  }
  refuse("post-processor", type);
}

Decoder make_decoder(const json& entry) {
  if (entry.is_null()) return nullptr;
  const std::string type = entry.at("type");
  if (type == "ByteLevel") return read_spelled_bytes;
  if (type == "Sequence" && entry.at("decoders").size() == 1) {
    return make_decoder(entry.at("decoders").at(0));
  }
  refuse("decoder", type);
}

}  // namespace snell::text
