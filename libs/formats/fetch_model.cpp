#include <fmt/format.h>

#include <algorithm>

#include "file.hpp"
#include "gguf_choice.hpp"
#include "hub_cache.hpp"
#include "hub_client.hpp"
#include "hub_snapshot.hpp"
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

fs::path model_in_folder(const fs::path& folder, const std::string& tag) {
  // A clone of a repository may have a folder for each tag.
  const std::vector<std::string> files = files_below(folder, tag.empty() ? 0 : 1);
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

/// What the Hub has to offer.
struct RemoteModel {
  std::string commit;
  std::vector<std::string> listed;      ///< The commit's files; none if the server does not say.
  std::vector<std::string> gguf_parts;  ///< None for a model in safetensors.
};

/// `was_gguf` says that the cache has this model as a GGUF file.
RemoteModel find_remote(HubClient& hub, const ModelId& id, const std::string& tag, ModelFiles files,
                        bool was_gguf) {
  const Listing listing = hub.list(id.revision);
  if (listing.refusal && (was_gguf || !tag.empty())) throw Error(*listing.refusal);
  if (means_gguf(listing.files, tag)) {
    const GgufChoice choice = choose_gguf(listing.files, tag);
    if (choice.parts.empty()) throw hub.failure(choice.problem);
    return {listing.commit, listing.files, choice.parts};
  }
  for (const std::string& name : main_files(files)) {
    const std::optional<RemoteFile> file = hub.find(id.revision, name).file;
    if (!file) continue;
    if (file->commit != listing.commit) return {file->commit};
    return {file->commit, listing.files};
  }
  throw hub.failure(fmt::format(
      "no such folder, and the Hub has no {} for this model. Check the spelling; a private model "
      "needs HF_TOKEN",
      main_files(files).front()));
}

void add_to_cache(HubClient& hub, const HubCache& cache, const std::string& commit,
                  const RemoteFile& file, const ProgressCallback& on_progress) {
  cache.add(commit, file.name, file.etag,
            [&](const fs::path& partial) { hub.download(file, partial, on_progress); });
}

/// A cache that was copied without its links no longer says what its files' checksums are.
std::vector<std::string> files_without_etag(const HubCache& cache, const std::string& commit) {
  std::vector<std::string> files = files_below(cache.snapshot(commit), /*depth=*/8);
  std::erase_if(files, [&](const std::string& file) { return !cache.lacks_etag(commit, file); });
  return files;
}

void learn_etags(HubClient& hub, const HubCache& cache, const std::string& commit) {
  for (const std::string& name : files_without_etag(cache, commit)) {
    if (const auto file = hub.find(commit, name).file) cache.note_etag(commit, name, file->etag);
  }
}

/// Nearly every model has these, so a 404 that is not the Hub's own may well be a fault.
bool is_usual_file(const std::string& file) {
  return file == "generation_config.json" || file == "tokenizer_config.json";
}

/// Takes every file from the one commit, so that an upload meanwhile cannot mix two versions.
fs::path download(HubClient& hub, const HubCache& cache, const RemoteModel& model,
                  const std::string& tag, ModelFiles files, const ProgressCallback& on_progress) {
  fs::path folder = cache.snapshot(model.commit);
  // A mirror that never says EntryNotFound would otherwise be asked for the same files on every
  // run.
  const bool trusts_list = !model.listed.empty() && find_cached(cache, model.commit, tag, files);
  const Obtain obtain = [&](const std::string& file) {
    if (cache.holds(model.commit, file)) return true;
    const bool exists = std::ranges::count(model.listed, file) > 0 || has_file(folder / file);
    if (!exists && (trusts_list || cache.is_known_absent(model.commit, file))) return false;
    const Lookup found = hub.find(model.commit, file);
    if (found.file) {
      add_to_cache(hub, cache, model.commit, *found.file, on_progress);
    } else if (exists) {
      throw hub.failure(fmt::format(
          "the model has {}, but the server answered HTTP 404 for it; try again later", file));
    } else if (found.is_known_absent) {
      cache.note_absent(model.commit, file);
    } else if (model.listed.empty() && is_usual_file(file) && files != ModelFiles::Config) {
      // Config is only a first look, which would double the warning.
      print_warning(
          fmt::format("{} goes without {}: the server answered HTTP 404, and does not say "
                      "whether the model has that file",
                      folder.string(), file));
    }
    return found.file.has_value();
  };
  for (const std::string& part : model.gguf_parts) {
    if (!obtain(part)) throw hub.failure(fmt::format("the model has no {}", part));
  }
  if (!model.gguf_parts.empty()) return folder / model.gguf_parts.front();

  // The weights come last, so that an interrupted download never looks usable.
  for (const std::string& file : optional_files(files, model.listed)) obtain(file);
  if (const auto missing = obtain_required(folder, files, obtain)) {
    const char* note = missing->ends_with("model.safetensors")
                           ? " (Snell reads only safetensors and GGUF weights)"
                           : "";
    throw hub.failure(fmt::format("the model has no {}{}", *missing, note));
  }
  return folder;
}

/// A revision stays with a commit whose weights are cached until those of the new one are too.
/// Otherwise a download that breaks off would leave nothing to run offline.
void move_revision(const HubCache& cache, const std::string& revision, const std::string& tag,
                   const std::string& commit) {
  const auto can_run = [&](const std::string& at) {
    return find_cached(cache, at, tag, ModelFiles::All).has_value();
  };
  const std::optional<std::string> before = cache.commit_of(revision);
  if (before == commit) return;
  if (!before || can_run(commit) || !can_run(*before)) cache.note_commit(revision, commit);
}

/// Gives what `update` downloads. If that fails and there is a `cached` path, warns and gives that.
fs::path updated_or_cached(const std::optional<fs::path>& cached,
                           const ProgressCallback& on_progress,
                           const std::function<fs::path(const ProgressCallback&)>& update) {
  bool is_cancelled = false;  // Stays true if the caller throws.
  try {
    return update([&](const DownloadProgress& progress) {
      is_cancelled = true;
      if (on_progress) on_progress(progress);
      is_cancelled = false;
    });
  } catch (const Error& error) {
    if (!cached || is_cancelled) throw;
    print_warning(fmt::format("using {}, since it could not be brought up to date: {}",
                              cached->string(), error.what()));
    return *cached;
  }
}

fs::path model_on_hub(const ModelId& id, const std::string& tag, ModelFiles files,
                      const ProgressCallback& on_progress) {
  const HubSettings settings = HubSettings::from_environment();
  const HubCache cache(settings.cache, id.repository);
  const std::optional<std::string> commit = cache.commit_of(id.revision);
  std::optional<fs::path> cached;
  if (const auto model = commit ? find_cached(cache, *commit, tag, files) : std::nullopt) {
    const bool is_settled = model->is_whole && is_commit_hash(id.revision) &&
                            files_without_etag(cache, *commit).empty();
    if (settings.offline || is_settled) return model->path;
    cached = model->path;
  }

  HubClient hub(settings, id.repository);
  if (settings.offline) {
    throw hub.failure(fmt::format(
        "not a folder, not wholly in {}, and HF_HUB_OFFLINE forbids downloading it. A gated model "
        "also needs HF_TOKEN",
        settings.cache.string()));
  }
  // A checksum that is learned now may show a cached file to be damaged.
  const auto is_still_cached = [&] { return cached && find_cached(cache, *commit, tag, files); };
  RemoteModel remote;
  try {
    hub.set_patient(!cached);
    remote = find_remote(hub, id, tag, files, cached && has_file(*cached));
    learn_etags(hub, cache, remote.commit);
  } catch (const Error&) {
    if (is_still_cached()) return *cached;
    throw;
  }
  hub.set_patient(true);
  // What the list shows a cached model to lack, such as an adapter, cannot be done without.
  if ((remote.commit == commit && !remote.listed.empty()) || !is_still_cached()) cached.reset();
  return updated_or_cached(cached, on_progress, [&](const ProgressCallback& report) {
    fs::path path = download(hub, cache, remote, tag, files, report);
    move_revision(cache, id.revision, tag, remote.commit);
    return path;
  });
}

fs::path file_on_hub(const ModelId& id, const std::string& name,
                     const ProgressCallback& on_progress) {
  const HubSettings settings = HubSettings::from_environment();
  const HubCache cache(settings.cache, id.repository);
  const std::optional<std::string> commit = cache.commit_of(id.revision);
  std::optional<fs::path> cached;
  if (commit && cache.holds(*commit, name)) cached = cache.snapshot(*commit) / name;
  const bool is_settled = is_commit_hash(id.revision) && !cache.lacks_etag(id.revision, name);
  if (cached && (settings.offline || is_settled)) return *cached;

  HubClient hub(settings, id.repository);
  if (settings.offline)
    throw hub.failure(name + " is not cached, and HF_HUB_OFFLINE forbids downloading it");
  Lookup found;
  try {
    hub.set_patient(!cached);
    found = hub.find(id.revision, name);
  } catch (const Error&) {
    if (!cached) throw;
  }
  if (!found.file) {
    if (cached && !found.is_known_absent) return *cached;
    throw hub.failure("no such folder, and the Hub has no " + name + " for this model");
  }
  const RemoteFile& file = *found.file;
  cache.note_etag(file.commit, name, file.etag);
  if (cached && !cache.holds(*commit, name)) cached.reset();
  hub.set_patient(true);
  return updated_or_cached(cached, on_progress, [&](const ProgressCallback& report) {
    if (!cache.holds(file.commit, name)) add_to_cache(hub, cache, file.commit, file, report);
    move_revision(cache, id.revision, "", file.commit);
    return cache.snapshot(file.commit) / name;
  });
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
  return file_on_hub(*id, name, on_progress);
}

}  // namespace snell
