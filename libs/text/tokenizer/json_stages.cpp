#include "tokenizer/json_stages.hpp"

#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <set>
#include <snell/error.hpp>

#include "tokenizer/character_map.hpp"
#include "unicode.hpp"

namespace snell::text {
namespace {

using nlohmann::json;

[[noreturn]] void refuse(std::string_view what, std::string_view name) {
  throw Error(fmt::format("the {} '{}' is not supported", what, name));
}

/// The stages of an entry in order, taken out of any Sequences, which list them under `key`.
std::vector<const json*> stages_of(const json& entry, const char* key) {
  if (entry.is_null()) return {};
  if (entry.at("type") != "Sequence") return {&entry};
  std::vector<const json*> stages;
  for (const json& member : entry.at(key)) {
    for (const json* stage : stages_of(member, key)) stages.push_back(stage);
    require_at_most(stages.size(), limits::stages, key);
  }
  return stages;
}

int32_t read_id(const json& value) { return read_count(value, limits::tokens - 1, "a token's id"); }

std::string read_character(const json& entry, const char* key) {
  std::string text = entry.at(key);
  if (count_characters(text) != 1) throw Error(fmt::format("'{}' must be one character", key));
  return text;
}

Pattern make_pattern(const json& entry) {
  if (entry.contains("Regex")) return Pattern::regex(entry.at("Regex").get<std::string>());
  return Pattern::literal(entry.at("String").get<std::string>());
}

bool is_on_left(const json& entry) {
  const std::string direction = entry.value("direction", "Right");
  if (direction != "Left" && direction != "Right") refuse("direction", direction);
  return direction == "Left";
}

Behavior behavior_named(const std::string& name) {
  if (name == "Removed") return Behavior::Removed;
  if (name == "Isolated") return Behavior::Isolated;
  if (name == "MergedWithPrevious") return Behavior::MergedWithPrevious;
  if (name == "MergedWithNext") return Behavior::MergedWithNext;
  if (name == "Contiguous") return Behavior::Contiguous;
  refuse("split behavior", name);
}

PrependScheme prepend_scheme(const json& metaspace) {
  const json older = metaspace.value("add_prefix_space", json());
  const std::string name = metaspace.value("prepend_scheme", older == false ? "never" : "always");
  if (name == "always") return PrependScheme::Always;
  if (name == "first") return PrependScheme::First;
  if (name == "never") return PrependScheme::Never;
  refuse("prepend_scheme", name);
}

Rewrite normal_form(NormalForm form) {
  return [form](std::string_view text) { return normalize(text, form); };
}

Rewrite space_out_chinese() {
  const Pattern chinese =
      Pattern::regex(R"([\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}\x{20000}-\x{2A6DF})"
                     R"(\x{2A700}-\x{2B81F}\x{2B920}-\x{2CEAF}\x{2F800}-\x{2FA1F}])");
  return [=](std::string_view text) {
    std::string result;
    chinese.partition(text, [&](std::string_view part, bool is_match) {
      result += fmt::format("{0}{1}{0}", is_match ? " " : "", part);
    });
    return result;
  };
}

Rewrite bert_normalizer(const json& entry) {
  std::vector<Rewrite> stages;
  if (entry.at("clean_text").get<bool>()) {
    stages.push_back(replace(Pattern::regex(R"((?![\t\n\r])[\p{Cc}\p{Cf}\p{Co}\uFFFD])"), ""));
    stages.push_back(replace(Pattern::regex(R"(\s)"), " "));
  }
  if (entry.at("handle_chinese_chars").get<bool>()) stages.push_back(space_out_chinese());
  const bool lowercase = entry.at("lowercase");
  const json strip_accents = entry.value("strip_accents", json());
  if (strip_accents.is_null() ? lowercase : strip_accents.get<bool>()) {
    stages.push_back(normal_form(NormalForm::NFD));
    stages.push_back(replace(Pattern::regex(R"(\p{Mn})"), ""));
  }
  if (lowercase) stages.emplace_back(to_lower);
  return in_turn(std::move(stages));
}

Rewrite normalizer_stage(const json& entry) {
  const std::string type = entry.at("type");
  if (type == "NFC") return normal_form(NormalForm::NFC);
  if (type == "NFD") return normal_form(NormalForm::NFD);
  if (type == "NFKC") return normal_form(NormalForm::NFKC);
  if (type == "NFKD") return normal_form(NormalForm::NFKD);
  if (type == "Lowercase") return to_lower;
  if (type == "ByteLevel") return spell_bytes;
  if (type == "BertNormalizer") return bert_normalizer(entry);
  if (type == "Precompiled")
    return CharacterMap(entry.at("precompiled_charsmap").get<std::string>());
  if (type == "StripAccents") return replace(Pattern::regex(R"(\p{M})"), "");
  if (type == "Replace") return replace(make_pattern(entry.at("pattern")), entry.at("content"));
  if (type == "Prepend") return prepend(entry.at("prepend"));
  if (type == "Strip") {
    const bool left = entry.at("strip_left");
    const bool right = entry.at("strip_right");
    return [=](std::string_view text) {
      if (left) text = strip_left(text, is_space);
      if (right) text = strip_right(text, is_space);
      return std::string(text);
    };
  }
  refuse("normalizer", type);
}

PreTokenizer pre_tokenizer_stage(const json& entry) {
  const auto at_spaces = [] { return split(Pattern::regex(R"(\s)"), Behavior::Removed); };
  const auto at_punctuation = [](Behavior behavior) {
    return split(Pattern::regex(R"([!-/:-@\[-`{-~\p{P}])"), behavior);
  };
  const std::string type = entry.at("type");
  if (type == "ByteLevel") {
    return byte_level(entry.at("add_prefix_space"), entry.value("use_regex", true));
  }
  if (type == "Metaspace") {
    return metaspace(read_character(entry, "replacement"), prepend_scheme(entry),
                     entry.value("split", true));
  }
  if (type == "Split") {
    return split(make_pattern(entry.at("pattern")), behavior_named(entry.at("behavior")),
                 entry.value("invert", false));
  }
  if (type == "Digits") {
    const bool individual = entry.at("individual_digits");
    return split(Pattern::regex(any_digit), individual ? Behavior::Isolated : Behavior::Contiguous);
  }
  if (type == "Whitespace") {
    return split(Pattern::regex(R"([\w\u200C\u200D]+|[^\w\u200C\u200D\s]+)"), Behavior::Removed,
                 /*invert=*/true);
  }
  if (type == "CharDelimiterSplit") {
    return split(Pattern::literal(read_character(entry, "delimiter")), Behavior::Removed);
  }
  if (type == "WhitespaceSplit") return at_spaces();
  if (type == "Punctuation") {
    return at_punctuation(behavior_named(entry.value("behavior", "Isolated")));
  }
  if (type == "BertPreTokenizer") {
    return cut_in_turn({at_spaces(), at_punctuation(Behavior::Isolated)});
  }
  refuse("pre-tokenizer", type);
}

/// Empty unless the template under `key` holds each of its `texts` exactly once.
Layout layout_of_template(const json& entry, const char* key, int texts) {
  using enum Slot::Holds;
  Layout layout;
  for (const json& piece : entry.value(key, json::array())) {
    const bool is_text = piece.contains("Sequence");
    const json& named = piece.at(is_text ? "Sequence" : "SpecialToken");
    const std::string name = named.at("id");
    const int32_t type = read_count(named.value("type_id", json(0U)), INT32_MAX, "a 'type_id'");
    if (is_text) {
      layout.push_back({name == "A" ? FirstText : SecondText, type});
      continue;
    }
    for (const json& id : entry.at("special_tokens").at(name).at("ids")) {
      layout.push_back(Slot::token(read_id(id), type));
      require_at_most(layout.size(), limits::special_ids, "special tokens in a TemplateProcessing");
    }
  }
  const bool is_whole = std::ranges::count(layout, FirstText, &Slot::holds) == 1 &&
                        std::ranges::count(layout, SecondText, &Slot::holds) == texts - 1;
  return is_whole ? layout : Layout();
}

Layouts post_processor_stage(const json& entry) {
  using enum Slot::Holds;
  const std::string type = entry.at("type");
  if (type == "TemplateProcessing") {
    Layouts layouts{layout_of_template(entry, "single", 1), layout_of_template(entry, "pair", 2)};
    if (layouts.single.empty()) throw Error("a TemplateProcessing must hold the text exactly once");
    return layouts;
  }
  if (type != "RobertaProcessing" && type != "BertProcessing") refuse("post-processor", type);
  const Slot cls = Slot::token(read_id(entry.at("cls").at(1)));
  const Slot sep = Slot::token(read_id(entry.at("sep").at(1)));
  return {{cls, {FirstText}, sep},
          type == "BertProcessing"
              ? Layout{cls, {FirstText}, sep, {SecondText, 1}, Slot::token(sep.id, 1)}
              : Layout{cls, {FirstText}, sep, sep, {SecondText}, sep}};
}

void add_word_piece_decoder(const json& entry, Decoder& decoder) {
  decoder.later.emplace_back([prefix = entry.at("prefix").get<std::string>()](auto token) {
    return token.starts_with(prefix) ? std::string(token.substr(prefix.size()))
                                     : " " + std::string(token);
  });
  if (entry.at("cleanup").get<bool>()) {
    decoder.add(replace(Pattern::regex(" (?=[.?!,])"), ""));
    decoder.add(replace(Pattern::literal(" ' "), "'"));
    decoder.add(replace(Pattern::regex(" (?=n't|'m|'s|'ve|'re)"), ""));
    decoder.add(replace(Pattern::literal(" do not"), " don't"));
  }
}

void add_decoder_stage(const json& entry, Decoder& decoder) {
  const std::string type = entry.at("type");
  if (type == "ByteLevel") return decoder.add(read_spelled_bytes);
  if (type == "ByteFallback") return decoder.add(read_byte_token);
  if (type == "Replace") return decoder.add(normalizer_stage(entry));
  if (type == "WordPiece") return add_word_piece_decoder(entry, decoder);
  if (type == "Strip") {
    return decoder.add(strip(read_character(entry, "content"),
                             read_count(entry.at("start"), SIZE_MAX, "'start'"),
                             read_count(entry.at("stop"), SIZE_MAX, "'stop'")));
  }
  if (type != "Metaspace") refuse("decoder", type);
  const Pattern mark = Pattern::literal(read_character(entry, "replacement"));
  decoder.first.push_back(replace(mark, prepend_scheme(entry) == PrependScheme::Never ? " " : ""));
  decoder.later.push_back(replace(mark, " "));
}

}  // namespace

size_t read_count(const json& value, size_t limit, std::string_view what) {
  if (value.is_number_unsigned() && value.get<size_t>() <= limit) return value;
  throw Error(fmt::format("{} must be from 0 to {}, not {}", what, limit, value.dump()));
}

Rewrite make_normalizer(const json& entry) {
  std::vector<Rewrite> stages;
  for (const json* stage : stages_of(entry, "normalizers")) {
    stages.push_back(normalizer_stage(*stage));
  }
  return in_turn(std::move(stages));
}

PreTokenizer make_pre_tokenizer(const json& entry) {
  std::vector<PreTokenizer> stages;
  std::set<std::string> lengthening;  // repeated, they would grow a text exponentially
  for (const json* stage : stages_of(entry, "pretokenizers")) {
    const std::string type = stage->at("type");
    if ((type == "ByteLevel" || type == "Metaspace") && !lengthening.insert(type).second) {
      refuse("second pre-tokenizer", type);
    }
    stages.push_back(pre_tokenizer_stage(*stage));
  }
  return cut_in_turn(std::move(stages));
}

Layouts make_post_processor(const json& entry) {
  std::optional<Layouts> all;
  for (const json* stage : stages_of(entry, "processors")) {
    if (stage->at("type") == "ByteLevel") continue;  // it changes only offsets
    Layouts outer = post_processor_stage(*stage);
    if (all) {
      const auto text = std::ranges::find(outer.single, Slot::Holds::FirstText, &Slot::holds);
      outer.single.insert(outer.single.erase(text), all->single.begin(), all->single.end());
      outer.pair.clear();
    }
    all = std::move(outer);
  }
  return all.value_or(Layouts());
}

/// Tokens are decoded one at a time, so that they can be streamed. Once a stage has joined some, a
/// later one could match across them, and only one that takes a first character away is safe.
Decoder make_decoder(const json& entry) {
  Decoder decoder;
  std::string joiner;
  for (const json* stage : stages_of(entry, "decoders")) {
    const std::string type = stage->at("type");
    if (type == "Strip" && joiner == "Fuse" && stage->at("start") == 1 && stage->at("stop") == 0) {
      decoder.first.push_back(strip(read_character(*stage, "content"), 1, 0));
    } else if (type != "Fuse") {
      if (!joiner.empty()) refuse("decoder", type + "' after '" + joiner);
      add_decoder_stage(*stage, decoder);
    }
    if (!joiner.empty() || type == "Fuse" || type == "ByteLevel" || type == "ByteFallback") {
      joiner = type;
    }
  }
  return decoder;
}

Truncation make_truncation(const json& entry) {
  if (entry.is_null()) return {};
  if (entry.value("strategy", "") == "OnlySecond") refuse("truncation", "OnlySecond");
  return {read_count(entry.at("max_length"), SIZE_MAX, "'max_length'"), is_on_left(entry)};
}

Padding make_padding(const json& entry) {
  if (entry.is_null()) return {};
  Padding padding{.id = read_id(entry.at("pad_id")), .on_left = is_on_left(entry)};
  if (const json& strategy = entry.at("strategy"); strategy != "BatchLongest") {
    padding.length = read_count(strategy.at("Fixed"), limits::padding, "'padding'");
  }
  if (const json multiple = entry.value("pad_to_multiple_of", json()); !multiple.is_null()) {
    padding.multiple = std::max<size_t>(1, read_count(multiple, limits::padding, "'padding'"));
  }
  return padding;
}

}  // namespace snell::text
