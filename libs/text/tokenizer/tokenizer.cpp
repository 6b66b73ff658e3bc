#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <snell/error.hpp>
#include <snell/formats.hpp>
#include <snell/tokenizer.hpp>
#include <unordered_set>

#include "tokenizer/added_tokens.hpp"
#include "tokenizer/bpe.hpp"
#include "tokenizer/stages.hpp"
#include "unicode.hpp"

namespace snell {
namespace {

using nlohmann::json;

/// A tokenizer.json. Its two long lists are taken out as they are parsed: as JSON values they would
/// cost several times the time and memory.
class TokenizerFile {
 public:
  explicit TokenizerFile(const std::string& source) {
    settings = json::parse(source, [this](int depth, json::parse_event_t event, json& value) {
      return keep(depth, event, value);
    });
  }

  json settings;
  text::Vocabulary vocabulary;
  std::vector<std::string> merges;  // left and right in turn

 private:
  using Event = json::parse_event_t;

  bool keep(int depth, Event event, json& value) {
    if (depth > 32) throw Error("it is nested too deeply");
    if (event == Event::key && depth <= 3) keys_[depth - 1] = value.get_ref<std::string&>();
    if (depth < 3 || keys_[0] != "model") return true;
    if (keys_[1] == "vocab") {
      if (event == Event::value && depth == 3) add_token(value);
      return false;
    }
    if (keys_[1] != "merges") return true;

    if (event == Event::value && depth == 3) add_merge_line(value.get_ref<std::string&>());
    if (event == Event::value && depth == 4) merges.push_back(value);
    if (event == Event::array_start) pair_start_ = merges.size();
    if (event == Event::array_end && merges.size() != pair_start_ + 2) {
      throw Error("a merge must be a pair of tokens");
    }
    return event == Event::array_start;
  }

  void add_token(const json& id) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() > text::Vocabulary::max_id) {
      throw Error(fmt::format("the token '{}' has the invalid id {}", keys_[2], id.dump()));
    }
    vocabulary.add(keys_[2], id);
  }

  void add_merge_line(const std::string& line) {
    if (line.starts_with("#version")) return;
    const size_t space = line.find(' ');
    if (space == line.npos || space != line.rfind(' ')) {
      throw Error(fmt::format("the merge '{}' is not a pair of tokens", line));
    }
    merges.push_back(line.substr(0, space));
    merges.push_back(line.substr(space + 1));
  }

  std::string keys_[3];  // the path to the value being parsed
  size_t pair_start_ = 0;
};

/// Whether an option is there and does something.
bool is_set(const json& entry, const char* key) {
  const json value = entry.value(key, json());
  if (value.is_string()) return !value.get_ref<const std::string&>().empty();
  return !value.is_null() && value != false && value != 0;
}

text::Bpe make_model(TokenizerFile& file) {
  const json& model = file.settings.at("model");
  // Old files do not name the type.
  const std::string type = model.value("type", model.contains("merges") ? "BPE" : "without merges");
  if (type != "BPE") throw Error(fmt::format("the model '{}' is not supported, only BPE", type));
  for (auto key : {"byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    if (is_set(model, key)) throw Error(fmt::format("BPE with '{}' is not supported", key));
  }
  if (file.vocabulary.count() == 0) throw Error("the model has no vocabulary");

  text::Bpe::Options options{.ignore_merges = is_set(model, "ignore_merges"),
                             .fuse_unknown = is_set(model, "fuse_unk")};
  if (is_set(model, "unk_token")) options.unknown_token = model.at("unk_token").get<std::string>();
  return {std::move(file.vocabulary), file.merges, options};
}

/// Padding to the longest of a batch does nothing to a single text.
void refuse_padding(const json& padding) {
  if (padding.is_null()) return;
  if (padding.at("strategy") != "BatchLongest" || is_set(padding, "pad_to_multiple_of")) {
    throw Error("'padding' to a fixed length is not supported; set it to null");
  }
}

}  // namespace

struct Tokenizer::Pipeline {
  Pipeline(std::string file_name, TokenizerFile file);

  void add_tokens(const json& entries);
  void encode(std::string_view text, std::vector<int32_t>& ids) const;
  std::optional<int32_t> id_of(std::string_view token) const;

  std::string file_name;
  text::Bpe model;
  text::Normalizer normalize;
  text::PreTokenizer cut_words;
  text::PostProcessor post_processor;
  text::Decoder decoder;
  size_t truncation_length = SIZE_MAX;

  text::Vocabulary added;
  text::AddedTokens added_verbatim;    // looked for before normalizing
  text::AddedTokens added_normalized;  // and after
  std::unordered_set<int32_t> special_ids;
};

Tokenizer::Pipeline::Pipeline(std::string file_name, TokenizerFile file)
    : file_name(std::move(file_name)), model(make_model(file)) {
  json& settings = file.settings;  // not const, so that a missing entry reads as null
  normalize = text::make_normalizer(settings["normalizer"]);
  cut_words = text::make_pre_tokenizer(settings["pre_tokenizer"]);
  post_processor = text::make_post_processor(settings["post_processor"]);
  decoder = text::make_decoder(settings["decoder"]);
  refuse_padding(settings["padding"]);
  if (is_set(settings, "truncation")) truncation_length = settings["truncation"].at("max_length");
  add_tokens(settings["added_tokens"]);
}

/// Like the reference, this numbers new tokens in order and does not read the file's ids.
void Tokenizer::Pipeline::add_tokens(const json& entries) {
  for (const json& entry : entries) {
    const std::string content = entry.at("content");
    if (content.empty()) continue;
    const size_t next_id = std::max(model.vocabulary().count(), added.id_limit());
    const text::AddedToken token{.id = id_of(content).value_or(next_id),
                                 .single_word = is_set(entry, "single_word"),
                                 .lstrip = is_set(entry, "lstrip"),
                                 .rstrip = is_set(entry, "rstrip")};
    added.add(content, token.id);
    if (is_set(entry, "special")) special_ids.insert(token.id);
    if (is_set(entry, "normalized")) {
      added_normalized.add(normalize(content), token);
    } else {
      added_verbatim.add(content, token);
    }
  }
}

void Tokenizer::Pipeline::encode(std::string_view text, std::vector<int32_t>& ids) const {
  try {
    added_verbatim.encode(text, ids, [&](std::string_view raw) {
      added_normalized.encode(normalize(raw), ids, [&](std::string_view normal) {
        cut_words(normal, [&](std::string_view word) { model.encode(word, ids); });
      });
    });
  } catch (const Error& error) {
    throw Error(fmt::format("{}: {}", file_name, error.what()));
  }
}

std::optional<int32_t> Tokenizer::Pipeline::id_of(std::string_view token) const {
  const auto id = added.id_of(token);
  return id ? id : model.vocabulary().id_of(token);
}

Tokenizer::Tokenizer(const std::filesystem::path& tokenizer_json) {
  const std::string name = tokenizer_json.string();
  const std::string source = read_text_file(tokenizer_json);
  try {
    pipeline_ = std::make_shared<Pipeline>(name, TokenizerFile(source));
  } catch (const json::exception& error) {
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find("] ") + 2);  // the library's code for the error
    throw Error(fmt::format("{}: damaged, cut off or not a tokenizer: {}", name, cause));
  } catch (const Error& error) {
    throw Error(fmt::format("{}: {}", name, error.what()));
  }
}

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  text::require_utf8(text, "the text to tokenize");
  const Pipeline& pipeline = *pipeline_;
  const auto& [before, after] = pipeline.post_processor;

  std::vector<int32_t> ids;
  if (add_special_tokens) ids = before;
  pipeline.encode(text, ids);
  if (add_special_tokens) ids.insert(ids.end(), after.begin(), after.end());

  if (ids.size() > pipeline.truncation_length) {
    throw Error(
        fmt::format("{}: 'truncation' would cut the text from {} tokens to {}; set it to null",
                    pipeline.file_name, ids.size(), pipeline.truncation_length));
  }
  return ids;
}

std::string Tokenizer::bytes_of(int32_t id, bool skip_special_tokens) const {
  const Pipeline& pipeline = *pipeline_;
  if (!pipeline.decoder) {
    throw Error(fmt::format("{}: it has no 'decoder' to turn ids into text", pipeline.file_name));
  }
  if (skip_special_tokens && pipeline.special_ids.contains(id)) return "";
  const std::string* token = pipeline.added.token_of(id);
  if (!token) token = pipeline.model.vocabulary().token_of(id);
  return token ? pipeline.decoder(*token) : "";
}

std::string Tokenizer::decode(std::span<const int32_t> ids, bool skip_special_tokens) const {
  std::string bytes;
  for (int32_t id : ids) bytes += bytes_of(id, skip_special_tokens);
  return text::take_text(bytes, /*at_end=*/true);
}

std::optional<int32_t> Tokenizer::id_of(std::string_view token) const {
  return pipeline_->id_of(token);
}

size_t Tokenizer::size() const {
  return std::max(pipeline_->model.vocabulary().id_limit(), pipeline_->added.id_limit());
}

}  // namespace snell
