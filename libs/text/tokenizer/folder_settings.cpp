#include "tokenizer/folder_settings.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <set>

#include "formats/json.hpp"

namespace snell::text {
namespace {

using nlohmann::json;
using nlohmann::ordered_json;  // New tokens are numbered in the order of the file.

/// Empty if there is no such file.
ordered_json read_object_if_present(const std::filesystem::path& file) {
  std::error_code ignored;
  if (!exists(symlink_status(file, ignored))) return ordered_json::object();
  ordered_json object = read_json_file<ordered_json>(file);
  if (!object.is_object()) throw Error(fmt::format("{}: expected a JSON object", file.string()));
  return object;
}

bool mentions(const json& stage, std::string_view text) {
  return stage.dump().find(text) != std::string::npos;
}

/// A token is given by its text, or by an object with its text and its flags.
AddedEntry added_entry_of(const ordered_json& value, bool is_special) {
  if (value.is_string()) return {value, {}, is_special, !is_special};
  is_special = is_special || value.value("special", false);
  return {value.at("content"),
          {.single_word = value.value("single_word", false),
           .lstrip = value.value("lstrip", false),
           .rstrip = value.value("rstrip", false)},
          is_special,
          value.value("normalized", !is_special)};
}

class FolderSettings {
 public:
  explicit FolderSettings(const std::filesystem::path& folder)
      : folder_(folder), config_(read_object_if_present(folder / "tokenizer_config.json")) {}

  bool flag(const char* key, bool usual = false) const {
    const ordered_json value = config_.value(key, ordered_json());
    if (value.is_null()) return usual;
    if (!value.is_boolean()) throw error(fmt::format("{} must be true or false", key));
    return value;
  }

  Error error(std::string_view cause) const {
    return Error(fmt::format("{}: {}", (folder_ / "tokenizer_config.json").string(), cause));
  }

  void change_stages(json& stages) const {
    if (!config_.value("fast_tokenizer_files", ordered_json()).empty()) {
      throw error("fast_tokenizer_files is not supported");
    }
    json& pre_tokenizer = stages["pre_tokenizer"];
    // A tokenizer that was saved with this setting has the corrected pattern already.
    if (flag("fix_mistral_regex") && !mentions(pre_tokenizer, "p{Lu}")) {
      throw error("fix_mistral_regex is not supported; save the tokenizer again in transformers");
    }
    const std::string name = class_name();
    if (mentions(pre_tokenizer, "\"ByteLevel\"") || mentions(stages["decoder"], "\"ByteLevel\"")) {
      if (name == "GPT2Tokenizer" || name == "Qwen2Tokenizer" || name == "RobertaTokenizer")
        set_prefix_space(pre_tokenizer);
    } else if (name == "LlamaTokenizer" || name == "CodeLlamaTokenizer") {
      use_llama_stages(stages, name == "LlamaTokenizer" && flag("legacy"));
    } else if (name == "BertTokenizer" || name == "MPNetTokenizer") {
      if (stages["model"].contains("max_input_chars_per_word")) use_bert_stages(stages);
    } else if (name == "XLMRobertaTokenizer") {
      use_xlm_roberta_stages(stages);
    }
  }

  FolderChoices choices() const {
    FolderChoices result{.splits_special_tokens = flag("split_special_tokens")};
    const ordered_json inputs = config_.value("model_input_names", ordered_json());
    const std::set<std::string> untyped = {"PreTrainedTokenizer", "TokenizersBackend",
                                           "MPNetTokenizer", "RobertaTokenizer",
                                           "XLMRobertaTokenizer"};
    result.gives_types = inputs.is_array() ? std::ranges::count(inputs, "token_type_ids") > 0
                                           : !untyped.contains(class_name());
    if (const ordered_json side = config_.value("truncation_side", ordered_json());
        !side.is_null()) {
      if (side != "left" && side != "right") throw error("truncation_side must be left or right");
      result.cuts_on_left = side == "left";
    }
    return result;
  }

  void add_tokens(std::vector<AddedEntry>& added) const {
    std::map<std::string, size_t> places;
    for (size_t place = 0; place < added.size(); place++) places[added[place].content] = place;
    const auto add = [&](const AddedEntry& entry, bool overrides) {
      const auto [place, is_new] = places.emplace(entry.content, added.size());
      if (is_new) added.push_back(entry);
      if (overrides) added[place->second] = entry;
    };

    ordered_json roles = config_;
    // The older files count only where the config does not list the added tokens itself.
    const bool is_listed = config_.contains("added_tokens_decoder");
    if (!is_listed) roles.update(read_object_if_present(folder_ / "special_tokens_map.json"));
    const std::vector<AddedEntry> special = special_tokens(roles);
    for (const auto& [id, entry] : is_listed ? listed_tokens() : older_tokens(special))
      add(entry, is_listed);
    for (const AddedEntry& entry : special) add(entry, false);
  }

 private:
  /// The class that AutoTokenizer takes, or nothing where it takes tokenizer.json as it stands.
  std::string class_name() const {
    const ordered_json model = read_object_if_present(folder_ / "config.json");
    const ordered_json type = model.value("model_type", ordered_json());
    if (type == "mistral" || type == "mixtral" || type == "phi3") return "";
    if (type == "qwen2") return "Qwen2Tokenizer";
    for (const ordered_json* file : {&config_, &model}) {
      const ordered_json given = file->value("tokenizer_class", ordered_json());
      if (!given.is_string()) continue;
      const std::string name = given;
      return name.substr(0, name.rfind("Fast"));
    }
    if (type == "qwen3" || type == "qwen3_moe") return "Qwen2Tokenizer";
    if (type == "bert") return "BertTokenizer";
    if (type == "mpnet") return "MPNetTokenizer";
    if (type == "roberta") return "RobertaTokenizer";
    if (type == "xlm-roberta") return "XLMRobertaTokenizer";
    return type == "gpt2" ? "GPT2Tokenizer" : "";
  }

  void set_prefix_space(json& stage) const {
    if (!stage.is_object()) return;
    if (stage.at("type") == "ByteLevel") stage["add_prefix_space"] = flag("add_prefix_space");
    if (stage.at("type") != "Sequence") return;
    for (json& member : stage.at("pretokenizers")) set_prefix_space(member);
  }

  /// A `legacy` tokenizer puts a space after each special token too, and not only at the start.
  void use_llama_stages(json& stages, bool legacy) const {
    const bool adds_space = flag("add_prefix_space", true);
    stages["normalizer"] = nullptr;
    stages["pre_tokenizer"] = {{"type", "Metaspace"},
                               {"replacement", "▁"},
                               {"prepend_scheme", !adds_space ? "never"
                                                  : legacy    ? "always"
                                                              : "first"},
                               {"split", false}};
    stages["decoder"] = json::parse(R"({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"}, {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0}]})");
    if (!adds_space) stages["decoder"]["decoders"].erase(3);
  }

  void use_bert_stages(json& stages) const {
    const bool lowercase = flag("do_lower_case", true);
    stages["normalizer"] = {{"type", "BertNormalizer"},
                            {"clean_text", true},
                            {"handle_chinese_chars", flag("tokenize_chinese_chars", true)},
                            {"strip_accents", flag("strip_accents", lowercase)},
                            {"lowercase", lowercase}};
    stages["pre_tokenizer"] = {{"type", "BertPreTokenizer"}};
  }

  /// Of the file's normalizers, only the table of replacements stays.
  void use_xlm_roberta_stages(json& stages) const {
    json& normalizer = stages["normalizer"];
    const json all =
        normalizer.contains("normalizers") ? normalizer["normalizers"] : json::array({normalizer});
    const auto table = std::ranges::find_if(
        all, [](const json& stage) { return stage.contains("precompiled_charsmap"); });
    normalizer = table == all.end() ? json() : *table;
    stages["decoder"] = {{"type", "Metaspace"},
                         {"replacement", "▁"},
                         {"prepend_scheme", flag("add_prefix_space", true) ? "always" : "never"}};
    const json at_spaces = {{"type", "WhitespaceSplit"}};
    stages["pre_tokenizer"] = {{"type", "Sequence"},
                               {"pretokenizers", json::array({at_spaces, stages["decoder"]})}};
  }

  std::map<int64_t, AddedEntry> listed_tokens() const {
    std::map<int64_t, AddedEntry> tokens;
    for (const auto& item : config_.at("added_tokens_decoder").items()) {
      const std::string& key = item.key();
      int64_t id = 0;
      if (std::from_chars(key.data(), key.data() + key.size(), id).ec != std::errc()) {
        throw error(fmt::format("added_tokens_decoder has the key '{}', which is no id", key));
      }
      tokens[id] = added_entry_of(item.value(), false);
    }
    return tokens;
  }

  std::map<int64_t, AddedEntry> older_tokens(const std::vector<AddedEntry>& special) const {
    std::set<std::string> special_texts;
    for (const AddedEntry& entry : special) special_texts.insert(entry.content);
    std::map<int64_t, AddedEntry> tokens;
    const ordered_json ids = read_object_if_present(folder_ / "added_tokens.json");
    for (const auto& item : ids.items()) {
      tokens[item.value().get<int64_t>()] =
          added_entry_of(item.key(), special_texts.contains(item.key()));
    }
    return tokens;
  }

  /// In the order in which transformers adds them.
  static std::vector<AddedEntry> special_tokens(const ordered_json& roles) {
    std::vector<AddedEntry> tokens;
    const auto add = [&](const ordered_json& value) {
      if (value.is_string() || value.is_object()) tokens.push_back(added_entry_of(value, true));
    };
    for (const char* role : {"bos", "eos", "unk", "sep", "pad", "cls", "mask"})
      add(roles.value(role + std::string("_token"), ordered_json()));
    for (const auto& item : roles.items()) {
      if (item.key().ends_with("_token") && item.value().is_string()) add(item.value());
    }
    ordered_json others = roles.value("extra_special_tokens", ordered_json());
    if (others.empty()) others = roles.value("additional_special_tokens", ordered_json());
    for (const ordered_json& value : others) add(value);
    return tokens;
  }

  std::filesystem::path folder_;
  ordered_json config_;
};

}  // namespace

FolderChoices apply_folder_settings(const std::filesystem::path& folder, json& stages,
                                    std::vector<AddedEntry>& added) {
  const FolderSettings settings(folder);
  settings.change_stages(stages);
  try {
    settings.add_tokens(added);
  } catch (const json::exception& cause) {
    throw settings.error(
        fmt::format("a token here, or in special_tokens_map.json or added_tokens.json, is not "
                    "valid: {}",
                    cause.what()));
  }
  return settings.choices();
}

}  // namespace snell::text
