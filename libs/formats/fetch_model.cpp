#include <fmt/format.h>

#include <algorithm>

#include "file.hpp"
#include "hub_cache.hpp"
#include "hub_client.hpp"
#include "safetensors.hpp"
#include "snell/formats.hpp"

namespace snell {
namespace {

namespace fs = std::filesystem;

struct ModelId {
  std::string repository;
  std::string revision;
};

/// Nothing for text that can only be meant as a path.
std::optional<ModelId> parse_id(std::string_view text) {
  const size_t at = text.find('@');
  const std::string repository(text.substr(0, at));
  const std::string revision(at == std::string_view::npos ? "main" : text.substr(at + 1));
  const bool is_id = stays_inside(repository) && !repository.starts_with('.') &&
                     repository.find('~') == std::string::npos &&
                     url_encode(repository, "/") == repository &&
                     std::ranges::count(repository, '/') <= 1 && stays_inside(revision);
  return is_id ? std::optional(ModelId{repository, revision}) : std::nullopt;
}

const char* main_file(ModelFiles files) {
  return files == ModelFiles::Tokenizer ? "tokenizer.json" : "config.json";
}

std::vector<std::string> optional_files(ModelFiles files) {
  if (files == ModelFiles::Tokenizer) return {};
  return {"generation_config.json",  "tokenizer.json",      "tokenizer_config.json",
          "special_tokens_map.json", "chat_template.jinja", "chat_template.json"};
}

/// Makes sure that a snapshot holds a file, and says whether it does.
using Obtain = std::function<bool(const std::string& file)>;

/// Obtains the files that cannot be done without. Returns the first that is not to be had.
std::optional<std::string> obtain_required(const fs::path& snapshot, ModelFiles files,
                                           const Obtain& obtain) {
  if (!obtain(main_file(files))) return main_file(files);
  if (files != ModelFiles::All) return std::nullopt;
  if (!obtain(index_file_name)) {
    return obtain(weights_file_name) ? std::nullopt : std::optional<std::string>(weights_file_name);
  }
  for (const auto& [shard, tensors] : read_shard_index(snapshot / index_file_name)) {
    if (!obtain(shard)) return shard;
  }
  return std::nullopt;
}

/// A snapshot in the cache that holds all the required files.
struct CachedModel {
  fs::path folder;
  /// Whether each optional file is there or known not to exist. Other tools often leave that open.
  bool is_whole = false;
};

std::optional<CachedModel> find_cached(const HubCache& cache, const ModelId& id, ModelFiles files) {
  const std::optional<std::string> commit = cache.commit_of(id.revision);
  if (!commit) return std::nullopt;
  const fs::path folder = cache.snapshot(*commit);
  const auto is_present = [&](const std::string& file) { return has_file(folder / file); };
  const auto is_settled = [&](const std::string& file) {
    return is_present(file) || cache.is_known_absent(*commit, file);
  };
  if (obtain_required(folder, files, is_present)) return std::nullopt;
  return CachedModel{folder, std::ranges::all_of(optional_files(files), is_settled)};
}

std::string find_commit(HubClient& hub, const ModelId& id, ModelFiles files) {
  if (const auto file = hub.find(id.revision, main_file(files))) return file->commit;
  throw hub.failure(fmt::format(
      "no such folder, and the Hub has no {} for this model. Check the spelling; a private model "
      "needs HF_TOKEN",
      main_file(files)));
}

/// Takes every file from the one commit, so that an upload meanwhile cannot mix two versions.
void download(HubClient& hub, const HubCache& cache, const std::string& commit, ModelFiles files,
              const ProgressCallback& on_progress) {
  const fs::path folder = cache.snapshot(commit);
  const Obtain obtain = [&](const std::string& file) {
    if (has_file(folder / file)) return true;
    const std::optional<RemoteFile> remote = hub.find(commit, file);
    if (!remote) {
      cache.note_absent(commit, file);
      return false;
    }
    cache.add(commit, file, remote->etag,
              [&](const fs::path& partial) { hub.download(*remote, partial, on_progress); });
    return true;
  };
  // The required files come last, so that an interrupted download never looks usable.
  for (const std::string& file : optional_files(files)) obtain(file);
  if (const auto missing = obtain_required(folder, files, obtain)) {
    const char* note =
        missing == weights_file_name ? " (Snell reads only safetensors weights)" : "";
    throw hub.failure(fmt::format("the model has no {}{}", *missing, note));
  }
}

}  // namespace

fs::path fetch_model(std::string_view id_or_folder, ModelFiles files,
                     const ProgressCallback& on_progress) {
  if (id_or_folder.empty()) throw Error("the model's name is empty; give a folder or an id");
  std::error_code ignored;
  if (fs::is_directory(id_or_folder, ignored)) return id_or_folder;
  if (has_file(id_or_folder)) throw file_error(id_or_folder, "is a file; give the model's folder");
  const std::optional<ModelId> id = parse_id(id_or_folder);
  if (!id) throw file_error(id_or_folder, "no such folder, and not an id of the form owner/name");

  const HubSettings settings = HubSettings::from_environment();
  const HubCache cache(settings.cache, id->repository);
  const std::optional<CachedModel> cached = find_cached(cache, *id, files);
  if (cached && (cached->is_whole || settings.offline)) return cached->folder;

  HubClient hub(settings, id->repository);
  if (settings.offline) {
    throw hub.failure(fmt::format(
        "not a folder, not wholly in {}, and HF_HUB_OFFLINE forbids downloading it. A gated model "
        "also needs HF_TOKEN",
        settings.cache.string()));
  }
  std::string commit;
  try {
    commit = find_commit(hub, *id, files);
  } catch (const Error&) {
    if (cached) return cached->folder;
    throw;
  }
  download(hub, cache, commit, files, on_progress);
  cache.note_commit(id->revision, commit);
  return cache.snapshot(commit);
}

}  // namespace snell
