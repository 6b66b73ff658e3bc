#include <fmt/format.h>

#include <algorithm>

#include "file.hpp"
#include "gguf_choice.hpp"
#include "hub_cache.hpp"
#include "hub_client.hpp"
#include "safetensors.hpp"
#include "snell/formats.hpp"

namespace snell {
namespace {

namespace fs = std::filesystem;

/// Takes ":TAG" off the end of a model's name, or from before its "@REVISION".
std::string take_tag(std::string& name) {
  const size_t colon = name.rfind(':');
  if (colon == std::string::npos) return "";
  std::string tag = name.substr(colon + 1, name.find('@', colon) - colon - 1);
  if (!tag.empty()) name.erase(colon, tag.size() + 1);
  return tag;
}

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

/// Relative to `folder`, and at most `depth` folders down.
std::vector<std::string> files_in(const fs::path& folder, int depth) {
  std::vector<std::string> files;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry.depth() == depth) entry.disable_recursion_pending();
    if (has_file(entry->path())) files.push_back(entry->path().lexically_relative(folder));
  }
  return files;
}

/// Without a tag, safetensors come first.
bool means_gguf(const std::vector<std::string>& files, const std::string& tag) {
  const auto has = [&](const char* file) { return std::ranges::count(files, file) > 0; };
  return !tag.empty() ||
         (!has(weights_file_name) && !has(index_file_name) && has_gguf_model(files));
}

fs::path model_in_folder(const fs::path& folder, const std::string& tag) {
  // A clone of a repository may have a folder for each tag.
  const std::vector<std::string> files = files_in(folder, tag.empty() ? 0 : 1);
  if (!means_gguf(files, tag)) return folder;
  const GgufChoice choice = choose_gguf(files, tag);
  if (choice.parts.empty()) throw file_error(folder, choice.problem);
  return folder / choice.parts.front();
}

/// Ollama keeps GGUF files under names with no extension.
fs::path model_in_file(const fs::path& file) {
  if (file.extension() == ".gguf" || MappedFile(file).text().starts_with("GGUF")) return file;
  throw file_error(file, "is a file, but not GGUF; give the model's folder");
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

/// A model whose required files are all in the cache.
struct CachedModel {
  fs::path path;
  /// Whether each other file that would count is there or known not to exist. Other tools often
  /// leave that open.
  bool is_whole = false;
};

std::optional<CachedModel> find_cached_folder(const HubCache& cache, const std::string& commit,
                                              ModelFiles files) {
  const fs::path folder = cache.snapshot(commit);
  const auto is_present = [&](const std::string& file) { return has_file(folder / file); };
  const auto is_settled = [&](const std::string& file) {
    return is_present(file) || cache.is_known_absent(commit, file);
  };
  if (obtain_required(folder, files, is_present)) return std::nullopt;
  return CachedModel{folder, std::ranges::all_of(optional_files(files), is_settled)};
}

std::optional<CachedModel> find_cached(const HubCache& cache, const ModelId& id,
                                       const std::string& tag, ModelFiles files) {
  const std::optional<std::string> commit = cache.commit_of(id.revision);
  if (!commit) return std::nullopt;
  const fs::path folder = cache.snapshot(*commit);
  const std::vector<std::string> present = files_in(folder, /*depth=*/8);
  if (!means_gguf(present, tag)) return find_cached_folder(cache, *commit, files);
  const std::vector<std::string> parts = choose_gguf(present, tag).parts;
  const auto is_present = [&](const std::string& file) { return has_file(folder / file); };
  if (parts.empty() || !std::ranges::all_of(parts, is_present)) return std::nullopt;
  return CachedModel{folder / parts.front(),
                     !tag.empty() || (cache.is_known_absent(*commit, weights_file_name) &&
                                      cache.is_known_absent(*commit, index_file_name))};
}

/// What the Hub has to offer.
struct RemoteModel {
  std::string commit;
  std::vector<std::string> gguf_parts;  ///< None for a model in safetensors.
};

RemoteModel find_remote(HubClient& hub, const ModelId& id, const std::string& tag,
                        ModelFiles files) {
  const Listing listing = hub.list(id.revision);
  if (means_gguf(listing.files, tag)) {
    if (listing.refusal) throw Error(*listing.refusal);
    const GgufChoice choice = choose_gguf(listing.files, tag);
    if (choice.parts.empty()) throw hub.failure(choice.problem);
    return {listing.commit, choice.parts};
  }
  if (const auto file = hub.find(id.revision, main_file(files))) return {file->commit};
  throw hub.failure(fmt::format(
      "no such folder, and the Hub has no {} for this model. Check the spelling; a private model "
      "needs HF_TOKEN",
      main_file(files)));
}

/// Takes every file from the one commit, so that an upload meanwhile cannot mix two versions.
fs::path download(HubClient& hub, const HubCache& cache, const RemoteModel& model, ModelFiles files,
                  const ProgressCallback& on_progress) {
  fs::path folder = cache.snapshot(model.commit);
  const Obtain obtain = [&](const std::string& file) {
    if (has_file(folder / file)) return true;
    const std::optional<RemoteFile> remote = hub.find(model.commit, file);
    if (!remote) {
      cache.note_absent(model.commit, file);
      return false;
    }
    cache.add(model.commit, file, remote->etag,
              [&](const fs::path& partial) { hub.download(*remote, partial, on_progress); });
    return true;
  };
  for (const std::string& part : model.gguf_parts) {
    if (!obtain(part)) throw hub.failure(fmt::format("the model has no {}", part));
  }
  if (!model.gguf_parts.empty()) return folder / model.gguf_parts.front();

  // The required files come last, so that an interrupted download never looks usable.
  for (const std::string& file : optional_files(files)) obtain(file);
  if (const auto missing = obtain_required(folder, files, obtain)) {
    const char* note =
        missing == weights_file_name ? " (Snell reads only safetensors and GGUF weights)" : "";
    throw hub.failure(fmt::format("the model has no {}{}", *missing, note));
  }
  return folder;
}

fs::path model_on_hub(const ModelId& id, const std::string& tag, ModelFiles files,
                      const ProgressCallback& on_progress) {
  const HubSettings settings = HubSettings::from_environment();
  const HubCache cache(settings.cache, id.repository);
  const std::optional<CachedModel> cached = find_cached(cache, id, tag, files);
  if (cached && (cached->is_whole || settings.offline)) return cached->path;

  HubClient hub(settings, id.repository);
  if (settings.offline) {
    throw hub.failure(fmt::format(
        "not a folder, not wholly in {}, and HF_HUB_OFFLINE forbids downloading it. A gated model "
        "also needs HF_TOKEN",
        settings.cache.string()));
  }
  RemoteModel remote;
  try {
    remote = find_remote(hub, id, tag, files);
  } catch (const Error&) {
    if (cached) return cached->path;
    throw;
  }
  fs::path path = download(hub, cache, remote, files, on_progress);
  if (tag.empty() && !remote.gguf_parts.empty()) {
    // From now on the cache holds the file that no tag stands for, and can answer alone.
    cache.note_absent(remote.commit, weights_file_name);
    cache.note_absent(remote.commit, index_file_name);
  }
  cache.note_commit(id.revision, remote.commit);
  return path;
}

}  // namespace

fs::path fetch_model(std::string_view model, ModelFiles files,
                     const ProgressCallback& on_progress) {
  if (model.empty()) throw Error("the model's name is empty; give a file, a folder or an id");
  if (has_file(model)) return model_in_file(model);
  std::error_code ignored;
  std::string name(model);
  const std::string tag = fs::is_directory(name, ignored) ? "" : take_tag(name);
  if (fs::is_directory(name, ignored)) return model_in_folder(name, tag);
  // Some repositories have such names too, and are reached with a tag or a revision.
  if (tag.empty() && name.ends_with(".gguf")) throw file_error(model, "no such file");
  const std::optional<ModelId> id = parse_id(name);
  if (!id) throw file_error(model, "no such folder, and not an id of the form owner/name");
  return model_on_hub(*id, tag, files, on_progress);
}

fs::path fetch_file(std::string_view id_or_folder, const std::string& name,
                    const ProgressCallback& on_progress) {
  if (!stays_inside(name)) throw file_error(name, "is not the name of a file inside a model");
  std::error_code ignored;
  if (fs::is_directory(id_or_folder, ignored)) {
    fs::path path = fs::path(id_or_folder) / name;
    if (!has_file(path)) throw file_error(path, "no such file");
    return path;
  }
  const std::optional<ModelId> id = parse_id(id_or_folder);
  if (!id) throw file_error(id_or_folder, "no such folder, and not an id of the form owner/name");
  const HubSettings settings = HubSettings::from_environment();
  const HubCache cache(settings.cache, id->repository);
  const std::optional<std::string> commit = cache.commit_of(id->revision);
  if (commit && has_file(cache.snapshot(*commit) / name)) return cache.snapshot(*commit) / name;

  HubClient hub(settings, id->repository);
  if (settings.offline)
    throw hub.failure(name + " is not cached, and HF_HUB_OFFLINE forbids downloading it");
  const std::optional<RemoteFile> remote = hub.find(commit.value_or(id->revision), name);
  if (!remote) throw hub.failure("no such folder, and the Hub has no " + name + " for this model");
  cache.add(remote->commit, name, remote->etag,
            [&](const fs::path& partial) { hub.download(*remote, partial, on_progress); });
  cache.note_commit(id->revision, remote->commit);
  return cache.snapshot(remote->commit) / name;
}

}  // namespace snell
