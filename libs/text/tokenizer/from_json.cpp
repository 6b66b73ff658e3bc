// Reads tokenizer.json: the tokens, the model, and through json_stages.hpp the rest.
#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <snell/error.hpp>
#include <snell/formats.hpp>

#include "tokenizer/bpe.hpp"
#include "tokenizer/folder_settings.hpp"
#include "tokenizer/json_stages.hpp"
#include "tokenizer/unigram.hpp"
#include "tokenizer/word_piece.hpp"
#include "unicode.hpp"

namespace snell::text {
namespace {

using nlohmann::json;

/// Whether an option is there and does something.
bool is_set(const json& entry, const char* key) {
  const json value = entry.value(key, json());
  if (value.is_string()) return !value.get_ref<const std::string&>().empty();
  return !value.is_null() && value != false && value != 0;
}

/// The long lists are taken out as they are parsed: as JSON values they would cost several times
/// the time and memory.
class TokenizerFile {
 public:
  explicit TokenizerFile(const std::string& source) {
    settings = json::parse(source, [this](int depth, Event event, json& value) {
      const bool kept = keep(depth, event, value);
      if (kept) require_at_most(++kept_, limits::settings, "settings");
      return kept;
    });
  }

  json settings;
  Vocabulary vocabulary;
  std::vector<std::string> merges;  // left and right in turn
  std::vector<double> scores;       // of a vocabulary that is a list
  std::vector<AddedEntry> added;
  FolderChoices choices;

 private:
  using Event = json::parse_event_t;

  bool keep(int depth, Event event, json& value) {
    require_at_most(depth, limits::nesting, "levels of nesting");
    if (event == Event::key && depth <= 3) keys_[depth - 1] = value.get_ref<std::string&>();
    if (depth == 2 && keys_[0] == "added_tokens") return keep_added(event, value);
    if (depth < 3 || keys_[0] != "model") return true;
    if (keys_[1] == "vocab") return keep_token(depth, event, value);
    return keys_[1] != "merges" || keep_merge(depth, event, value);
  }

  /// A vocabulary maps tokens to ids, or is a list of [token, score].
  bool keep_token(int depth, Event event, const json& value) {
    if (event == Event::value && depth == 3) {
      vocabulary.add(keys_[2], read_count(value, limits::tokens - 1, "a token's id"));
    } else if (event == Event::array_start && depth == 3) {
      kept_before_ = kept_;
      return true;
    } else if (event == Event::array_end && depth == 3) {
      vocabulary.add(value.at(0), scores.size());
      scores.push_back(value.at(1));
      kept_ = kept_before_;
    }
    return event == Event::value && depth == 4;
  }

  bool keep_added(Event event, const json& entry) {
    if (event == Event::object_start) {
      kept_before_ = kept_;
      return true;
    }
    require_at_most(added.size() + 1, limits::tokens, "added tokens");
    const AddedToken token{.single_word = is_set(entry, "single_word"),
                           .lstrip = is_set(entry, "lstrip"),
                           .rstrip = is_set(entry, "rstrip")};
    added.push_back(
        {entry.at("content"), token, is_set(entry, "special"), is_set(entry, "normalized")});
    kept_ = kept_before_;
    return false;
  }

  bool keep_merge(int depth, Event event, const json& value) {
    if (event == Event::value) {
      const auto& text = value.get_ref<const std::string&>();
      if (depth > 3) merges.push_back(text);
      if (depth == 3 && !text.starts_with("#version")) split_merge(text, merges);
      require_at_most(merges.size() / 2, limits::tokens, "merges");
    } else if (event == Event::array_start && depth == 3) {
      pair_start_ = merges.size();
      kept_before_ = kept_;
      return true;
    } else if (event == Event::array_end && merges.size() == pair_start_ + 2) {
      kept_ = kept_before_;
    } else {
      throw Error("a merge must be a pair of tokens");
    }
    return false;
  }

  std::string keys_[3];  // the path to the value being parsed
  size_t pair_start_ = 0;
  size_t kept_ = 0;
  size_t kept_before_ = 0;  // the start of an item that will be taken out
};

Model make_bpe(const json& model, const Vocabulary& vocabulary, const TokenizerFile& file) {
  for (auto key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    if (is_set(model, key)) throw Error(fmt::format("BPE with '{}' is not supported", key));
  }
  Bpe::Options options{.ignore_merges = is_set(model, "ignore_merges"),
                       .byte_fallback = is_set(model, "byte_fallback"),
                       .fuse_unknown = is_set(model, "fuse_unk")};
  if (is_set(model, "unk_token")) options.unknown_token = model.at("unk_token").get<std::string>();
  return Bpe(vocabulary, merges_in_order(vocabulary, file.merges), options);
}

Model make_word_piece(const json& model, const Vocabulary& vocabulary) {
  const std::string prefix = model.at("continuing_subword_prefix");
  require_at_most(prefix.size(), limits::inserted_bytes, "bytes in a prefix");
  return WordPiece{
      vocabulary, prefix,
      vocabulary.required_id(model.at("unk_token").get<std::string>(), "unk_token"),
      read_count(model.at("max_input_chars_per_word"), SIZE_MAX, "'max_input_chars_per_word'")};
}

Model make_unigram(const json& model, const Vocabulary& vocabulary, const TokenizerFile& file) {
  if (file.scores.size() != vocabulary.id_limit()) {
    throw Error("the vocabulary of a 'Unigram' model must be a list of tokens with their scores");
  }
  std::optional<int32_t> unknown;
  if (const json id = model.value("unk_id", json()); !id.is_null())
    unknown = read_count(id, file.scores.size() - 1, "'unk_id'");
  return Unigram(vocabulary, file.scores, unknown, is_set(model, "byte_fallback"));
}

Model make_model(const TokenizerFile& file, const Vocabulary& vocabulary) {
  const json& model = file.settings.at("model");
  // Old files do not name the type.
  const char* likely = model.contains("merges")                     ? "BPE"
                       : model.contains("max_input_chars_per_word") ? "WordPiece"
                       : !file.scores.empty()                       ? "Unigram"
                                                                    : "without merges";
  const std::string type = model.value("type", likely);
  if (type != "BPE" && type != "WordPiece" && type != "Unigram") {
    throw Error(
        fmt::format("the model '{}' is not supported, only BPE, WordPiece and Unigram", type));
  }
  if (vocabulary.count() == 0) throw Error("the model has no vocabulary");
  if (type == "Unigram") return make_unigram(model, vocabulary, file);
  return type == "BPE" ? make_bpe(model, vocabulary, file) : make_word_piece(model, vocabulary);
}

/// Like the reference, this numbers new tokens in order and does not read the file's ids.
void add_tokens(const TokenizerFile& file, Pipeline& pipeline) {
  for (auto [content, token, is_special, is_normalized] : file.added) {
    if (content.empty()) continue;
    const size_t next_id = std::max(pipeline.vocabulary.count(), pipeline.added.id_limit());
    token.id = pipeline.id_of(content).value_or(next_id);
    pipeline.added.add(content, token.id);
    if (is_special) pipeline.skipped.insert(token.id);
    if (is_normalized) content = pipeline.normalize(content);
    pipeline.added_as_found.add(content, token.id);
    // A byte-level decoder would read the "ü" of an added word as one stray byte.
    if (pipeline.decode_later && !pipeline.vocabulary.id_of(content)) {
      const std::string decoded = pipeline.decode_later(content);
      std::string bytes = decoded;
      if (take_text(bytes, /*at_end=*/true) != decoded) pipeline.literal.insert(token.id);
    }
    if (is_special && file.choices.splits_special_tokens) continue;
    (is_normalized ? pipeline.added_normalized : pipeline.added_verbatim).add(content, token);
  }
}

void fill(TokenizerFile file, TokenizerOptions options, Pipeline& pipeline) {
  pipeline.vocabulary = std::move(file.vocabulary);
  pipeline.model = make_model(file, pipeline.vocabulary);

  json& settings = file.settings;  // not const, so that a missing entry reads as null
  pipeline.normalize = make_normalizer(settings["normalizer"]);
  if (options.lowercase) pipeline.normalize = in_turn({to_lower, pipeline.normalize});
  pipeline.cut_words = make_pre_tokenizer(settings["pre_tokenizer"]);
  pipeline.layouts = make_post_processor(settings["post_processor"]);
  if (!file.choices.gives_types) {
    for (Layout* layout : {&pipeline.layouts.single, &pipeline.layouts.pair}) {
      for (Slot& slot : *layout) slot.type = 0;
    }
  }
  pipeline.truncation = make_truncation(settings["truncation"]);
  if (file.choices.cuts_on_left) pipeline.truncation.on_left = *file.choices.cuts_on_left;
  pipeline.padding = make_padding(settings["padding"]);
  if (!settings["decoder"].is_null()) pipeline.set_decoder(make_decoder(settings["decoder"]));
  add_tokens(file, pipeline);
}

}  // namespace

std::filesystem::path tokenizer_file(const std::filesystem::path& file_or_folder) {
  std::error_code ignored;
  return is_directory(file_or_folder, ignored) ? file_or_folder / "tokenizer.json" : file_or_folder;
}

void read_pipeline(const std::filesystem::path& file_or_folder, TokenizerOptions options,
                   Pipeline& pipeline) {
  const std::filesystem::path tokenizer_json = tokenizer_file(file_or_folder);
  std::error_code unknown;
  const uintmax_t size = std::filesystem::file_size(tokenizer_json, unknown);
  if (!unknown) require_at_most(size, limits::file_bytes, "bytes in the file");
  try {
    TokenizerFile file(read_text_file(tokenizer_json));
    if (tokenizer_json != file_or_folder)
      file.choices = apply_folder_settings(file_or_folder, file.settings, file.added);
    fill(std::move(file), options, pipeline);
  } catch (const json::exception& error) {
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find("] ") + 2);  // the library's code for the error
    throw Error(fmt::format("damaged, cut off or not a tokenizer: {}", cause));
  }
}

}  // namespace snell::text
