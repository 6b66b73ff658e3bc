#include "hub_snapshot.hpp"

#include <algorithm>

#include "file.hpp"
#include "gguf_choice.hpp"
#include "json.hpp"
#include "safetensors.hpp"

namespace snell {
namespace {

namespace fs = std::filesystem;

constexpr const char* hub_adapter_settings = "adapter_config.json";
constexpr const char* hub_adapter_weights = "adapter_model.safetensors";

/// The file that config.json names as "transformers_weights", or "".
std::string named_weights(const fs::path& snapshot) {
  try {
    const std::string name =
        read_json_file(snapshot / "config.json").value("transformers_weights", "");
    return stays_inside(name) ? name : "";
  } catch (const std::exception&) {
    return "";  // Whoever uses the settings says what is wrong with them.
  }
}

/// Returns the first file that is not to be had.
std::optional<std::string> obtain_weights(const fs::path& snapshot, const Obtain& obtain) {
  std::string file = named_weights(snapshot);
  if (file.empty()) {
    // As in transformers, a whole file comes before an index, which may be left from an older save.
    if (obtain(weights_file_name)) return std::nullopt;
    if (!obtain(index_file_name)) return weights_file_name;
    file = index_file_name;
  }
  if (!obtain(file)) return file;
  if (!file.ends_with(".json")) return std::nullopt;
  for (const auto& [shard, tensors] : read_shard_index(snapshot / file)) {
    if (!obtain(shard)) return shard;
  }
  return std::nullopt;
}

std::optional<CachedModel> find_cached_folder(const HubCache& cache, const std::string& commit,
                                              ModelFiles files) {
  const fs::path folder = cache.snapshot(commit);
  bool is_whole = true, is_damaged = false;
  const Obtain look = [&](const std::string& file) {
    if (cache.holds(commit, file)) return true;
    is_damaged |= has_file(folder / file);
    is_whole &= cache.is_known_absent(commit, file);
    return false;
  };
  for (const std::string& file : optional_files(files, {})) look(file);
  if (obtain_required(folder, files, look) || is_damaged) return std::nullopt;
  return CachedModel{folder, is_whole};
}

}  // namespace

std::vector<std::string> files_below(const fs::path& folder, int depth) {
  std::vector<std::string> files;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry.depth() == depth) entry.disable_recursion_pending();
    if (has_file(entry->path())) files.push_back(entry->path().lexically_relative(folder));
  }
  return files;
}

bool means_gguf(const std::vector<std::string>& files, const std::string& tag) {
  const auto has = [&](const char* file) { return std::ranges::count(files, file) > 0; };
  return !tag.empty() ||
         (!has(weights_file_name) && !has(index_file_name) && has_gguf_model(files));
}

std::vector<std::string> main_files(ModelFiles files) {
  return {files == ModelFiles::Tokenizer ? "tokenizer.json" : "config.json", hub_adapter_settings};
}

std::vector<std::string> optional_files(ModelFiles files, const std::vector<std::string>& listed) {
  // config.json may name the tokenizer's class.
  std::vector<std::string> names = {"config.json", "tokenizer_config.json",
                                    "special_tokens_map.json", "added_tokens.json"};
  if (files == ModelFiles::Tokenizer) return names;
  names.insert(names.end(), {"tokenizer.json", "generation_config.json", "chat_template.jinja",
                             "chat_template.json", "additional_chat_templates/default.jinja",
                             "additional_chat_templates/tool_use.jinja", hub_adapter_settings,
                             "modules.json", "sentence_bert_config.json",
                             "config_sentence_transformers.json", "hf_quant_config.json"});
  for (const std::string& file : listed) {
    const bool is_template =
        fs::path(file).parent_path() == "additional_chat_templates" && file.ends_with(".jinja");
    const bool is_for_sentences = file.starts_with("sentence_") && file.ends_with("_config.json");
    if ((is_template || is_for_sentences) && std::ranges::count(names, file) == 0)
      names.push_back(file);
  }
  return names;
}

std::optional<std::string> obtain_required(const fs::path& snapshot, ModelFiles files,
                                           const Obtain& obtain) {
  // An adapter names its base model, which supplies what the adapter lacks.
  if (files == ModelFiles::Tokenizer) {
    if (obtain("tokenizer.json") || obtain(hub_adapter_settings)) return std::nullopt;
    return "tokenizer.json";
  }
  const bool has_adapter = has_file(snapshot / hub_adapter_settings);
  if (!has_adapter && !has_file(snapshot / "config.json")) return "config.json";
  if (files != ModelFiles::All) return std::nullopt;
  if (!has_adapter) return obtain_weights(snapshot, obtain);
  // As in transformers, weights beside it go unused: it may have been merged into them already.
  if (!obtain(hub_adapter_weights)) return hub_adapter_weights;
  return std::nullopt;
}

std::optional<CachedModel> find_cached(const HubCache& cache, const std::string& commit,
                                       const std::string& tag, ModelFiles files) {
  const fs::path folder = cache.snapshot(commit);
  const std::vector<std::string> present = files_below(folder, /*depth=*/8);
  if (!means_gguf(present, tag)) return find_cached_folder(cache, commit, files);
  const std::vector<std::string> parts = choose_gguf(present, tag).parts;
  const auto is_held = [&](const std::string& file) { return cache.holds(commit, file); };
  if (parts.empty() || !std::ranges::all_of(parts, is_held)) return std::nullopt;
  // Only the Hub's list of files can tell which one no tag stands for.
  return CachedModel{folder / parts.front(), !tag.empty()};
}

}  // namespace snell
