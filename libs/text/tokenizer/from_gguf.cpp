// Reads the tokenizer in a GGUF file's metadata, to give the ids that llama.cpp gives.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <snell/error.hpp>
#include <snell/gguf.hpp>

#include "tokenizer/bpe.hpp"
#include "tokenizer/pipeline.hpp"
#include "unicode.hpp"

namespace snell::text {
namespace {

std::string key(std::string_view name) { return "tokenizer.ggml." + std::string(name); }

bool flag(const Gguf& gguf, std::string_view name, bool otherwise) {
  return gguf.contains(key(name)) ? gguf.integer(key(name)) != 0 : otherwise;
}

void require_one_per_token(size_t count, std::string_view name, const Pipeline& pipeline) {
  const size_t tokens = pipeline.vocabulary.id_limit();
  if (count == tokens) return;
  throw Error(fmt::format("'{}' has {} values for {} tokens", key(name), count, tokens));
}

/// The file does not hold its patterns, only a name for them.
struct Style {
  std::vector<std::string_view> names;
  std::vector<std::string> patterns;  // each cuts the pieces that the one before left
  bool is_like_llama3 = false;        // takes known words whole, and adds BOS unless told not to
  bool composes = false;              // its tokenizer.json has the NFC normalizer
};

std::vector<Style> styles() {
  const std::string gpt2(gpt2_words);
  const std::string suffix = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string spaces = R"(\s*[\r\n]+|\s+(?!\S)|\s+)";
  const auto words = [&](std::string_view digits) {
    return fmt::format(R"({}|{}\p{{L}}+|{}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{})", suffix, lead, digits,
                       spaces);
  };
  const auto words_by_case = [&](std::string_view ending, std::string_view digits) {
    return fmt::format(R"({0}{1}*{2}+{3}|{0}{1}+{2}*{3}|{4}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{5})",
                       lead, R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])", R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])",
                       ending, digits, spaces);
  };
  const std::string one = R"(\p{N})";
  const std::string three = R"(\p{N}{1,3})";
  return {
      {{"gpt-2", "phi-2", "mpt", "olmo", "jais", "exaone4"}, {gpt2}},
      {{"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone"},
       {std::string(any_digit), gpt2}},
      {{"llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "lfm2"}, {words(three)}, true},
      {{"dbrx", "smaug-bpe"}, {words(three)}},
      {{"stablelm2", "hunyuan"}, {words(one)}},
      {.names = {"qwen2", "deepseek-r1-qwen"}, .patterns = {words(one)}, .composes = true},
      {.names = {"qwen35"},
       .patterns = {suffix + "|" + lead + R"([\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|)" +
                    spaces},
       .composes = true},
      {{"tekken", "pixtral"}, {words_by_case("", one)}, true},
      {{"gpt-4o", "llama4"}, {words_by_case(suffix + "?", three)}},
      {{"deepseek-v3"},
       {three, R"([\u4E00-\u9FA5\u3040-\u30FF]+)",
        R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|)" +
            spaces}},
      {{"deepseek-coder"},
       {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", R"([\u0800-\u9FA5\uAC00-\uD7FF]+)", one}},
      {{"falcon"}, {R"([\p{P}$+<=>^~|`]+)", gpt2, "[0-9]{3}"}},
      {{"default"}, {R"([\p{P}$+<=>^~|]+)", gpt2, R"(\p{N}+)", "[0-9]{3}"}},
  };
}

Style style_of(const Gguf& gguf) {
  if (!gguf.contains(key("pre"))) {
    throw Error(
        "'tokenizer.ggml.pre' is missing, so it is not known how to cut text into words; "
        "convert the model again with a newer llama.cpp");
  }
  const std::string name = gguf.text(key("pre"));
  for (const Style& style : styles()) {
    if (std::ranges::count(style.names, name) > 0) return style;
  }
  throw Error(fmt::format("the pre-tokenizer '{}' is not supported", name));
}

auto listed_merges(const Gguf& gguf, const Vocabulary& vocabulary) {
  const std::vector<std::string> lines = gguf.texts(key("merges"));
  require_at_most(lines.size(), limits::tokens, "merges");
  std::vector<std::string> pairs;
  for (const std::string& line : lines) split_merge(line, pairs);
  return merges_in_order(vocabulary, pairs);
}

auto scored_merges(const Gguf& gguf, const Pipeline& pipeline) {
  const std::vector<double> scores = gguf.reals(key("scores"));
  require_one_per_token(scores.size(), "scores", pipeline);
  if (std::ranges::any_of(scores, [](double score) { return std::isnan(score); })) {
    throw Error("'tokenizer.ggml.scores' holds a NaN");
  }
  return merges_by_score(pipeline.vocabulary, scores);
}

void read_byte_level(const Gguf& gguf, const Style& style, Pipeline& pipeline) {
  if (style.composes)
    pipeline.normalize = [](std::string_view text) { return normalize(text, NormalForm::NFC); };
  std::vector<PreTokenizer> stages;
  stages.reserve(style.patterns.size() + 1);
  for (const std::string& pattern : style.patterns)
    stages.push_back(split(Pattern::regex(pattern)));
  stages.push_back(byte_level(/*add_prefix_space=*/false, /*use_regex=*/false));
  pipeline.cut_words = cut_in_turn(std::move(stages));
  pipeline.set_decoder({{read_spelled_bytes}, {read_spelled_bytes}});
  pipeline.model = Bpe(pipeline.vocabulary, listed_merges(gguf, pipeline.vocabulary),
                       {.ignore_merges = style.is_like_llama3});
}

void read_sentence_piece(const Gguf& gguf, bool lists_merges, std::optional<int32_t> unknown,
                         Pipeline& pipeline) {
  if (flag(gguf, "remove_extra_whitespaces", false)) {
    throw Error("'tokenizer.ggml.remove_extra_whitespaces' is not supported");
  }
  const bool adds_space = flag(gguf, "add_space_prefix", !lists_merges);
  pipeline.normalize =
      in_turn({prepend(adds_space ? " " : ""), replace(Pattern::literal(" "), "▁")});
  Decoder decoder;
  decoder.add(replace(Pattern::literal("▁"), " "));
  decoder.add(read_byte_token);
  if (adds_space) decoder.first.push_back(strip(" ", 1, 0));
  pipeline.set_decoder(std::move(decoder));

  Bpe::Options options{.byte_fallback = true, .fuse_unknown = true};
  if (unknown) options.unknown_token = *pipeline.vocabulary.token_of(*unknown);
  pipeline.model =
      Bpe(pipeline.vocabulary,
          lists_merges ? listed_merges(gguf, pipeline.vocabulary) : scored_merges(gguf, pipeline),
          options);
}

void read_vocabulary(const Gguf& gguf, Vocabulary& vocabulary) {
  std::vector<std::string> tokens = gguf.texts(key("tokens"));
  // From the end, so that an added token such as "é" does not take the place of the earlier token
  // that spells a byte in the same way.
  for (size_t id = tokens.size(); id-- > 0;) {
    require_utf8(tokens[id], "a token");
    vocabulary.add(std::move(tokens[id]), id);
  }
  if (vocabulary.count() == 0) throw Error("the tokenizer has no vocabulary");
}

/// The id of the token with a role such as "bos", or else `usual`, where that is not negative.
std::optional<int32_t> special_id(const Gguf& gguf, const std::string& role, int64_t usual,
                                  const Vocabulary& vocabulary) {
  const std::string name = key(role + "_token_id");
  const bool is_given = gguf.contains(name);
  const int64_t id = is_given ? gguf.integer(name) : usual;
  if (static_cast<size_t>(id) < vocabulary.id_limit()) return id;
  if (!is_given || id == -1 || id == UINT32_MAX) return std::nullopt;
  throw Error(fmt::format("'{}' is {}, but there are {} tokens", name, id, vocabulary.id_limit()));
}

void read_token_types(const Gguf& gguf, bool is_byte_level, bool strips_spaces,
                      Pipeline& pipeline) {
  enum : int64_t { Normal = 1, Unknown, Control, UserDefined, Unused };
  std::vector<int64_t> types(pipeline.vocabulary.id_limit(), Normal);
  if (gguf.contains(key("token_type"))) types = gguf.integers(key("token_type"));
  require_one_per_token(types.size(), "token_type", pipeline);
  // Converters have not always marked these.
  for (const char* role : {"bos", "eos", "eot", "eom"}) {
    if (const auto id = special_id(gguf, role, -1, pipeline.vocabulary)) types[*id] = Control;
  }
  for (int32_t id = 0; id < std::ssize(types); ++id) {
    const int64_t type = types[id];
    if (type == Unknown || type == Control || type == Unused) pipeline.skipped.insert(id);
    if (type == Unknown || type == Control || type == UserDefined) {
      const std::string& token = *pipeline.vocabulary.token_of(id);
      const bool strips =
          strips_spaces && token != "<unk>" && token != "<s>" && token != "<|endoftext|>";
      pipeline.added_verbatim.add(token, {.id = id, .rstrip = strips});
      if (is_byte_level) pipeline.literal.insert(id);
    }
  }
}

}  // namespace

void read_pipeline(const Gguf& gguf, Pipeline& pipeline) {
  const std::string model = gguf.text(key("model"));
  if (model != "gpt2" && model != "llama" && model != "gemma4") {
    throw Error(
        fmt::format("the tokenizer '{}' is not supported, only gpt2, llama and gemma4", model));
  }
  read_vocabulary(gguf, pipeline.vocabulary);

  const bool is_sentence_piece = model != "gpt2";
  const auto id_for = [&](const std::string& role, int64_t in_sentence_piece) {
    return special_id(gguf, role, model == "llama" ? in_sentence_piece : -1, pipeline.vocabulary);
  };
  bool usually_adds_bos = true;
  if (is_sentence_piece) {
    read_sentence_piece(gguf, model == "gemma4", id_for("unknown", 0), pipeline);
  } else {
    const Style style = style_of(gguf);
    read_byte_level(gguf, style, pipeline);
    usually_adds_bos = style.is_like_llama3;
  }

  // Phi-3's added tokens take the white space after them, which GGUF has no way to record.
  const bool is_phi3 = is_sentence_piece && gguf.contains("general.architecture") &&
                       gguf.text("general.architecture") == "phi3";
  read_token_types(gguf, !is_sentence_piece, is_phi3, pipeline);

  const auto add = [&](const std::string& role, int64_t usual_id, bool usually) {
    // Gemma 4 needs its BOS, and llama.cpp overrules the published files that deny it.
    const bool is_needed = model == "gemma4" && role == "bos";
    if (!is_needed && !flag(gguf, "add_" + role + "_token", usually)) return;
    const auto id = id_for(role, usual_id);
    if (!id) throw Error(fmt::format("'{}' is missing", key(role + "_token_id")));
    pipeline.layouts.single.push_back(Slot::token(*id));
  };
  pipeline.layouts = {.single = {}, .pair = {}};
  add("bos", 1, usually_adds_bos);
  pipeline.layouts.single.push_back({Slot::Holds::FirstText});
  add("eos", 2, false);
}

}  // namespace snell::text
