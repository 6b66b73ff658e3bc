// Which of a repository's files make up a model, and whether the cache has them.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "hub_cache.hpp"
#include "snell/formats.hpp"

namespace snell {

/// Relative to `folder`, and at most `depth` folders down.
std::vector<std::string> files_below(const std::filesystem::path& folder, int depth);

/// Without a tag, safetensors come first.
bool means_gguf(const std::vector<std::string>& files, const std::string& tag);

/// Every such model has at least one of these.
std::vector<std::string> main_files(ModelFiles files);

/// The files that count if the model has them. `listed` may show further chat templates.
std::vector<std::string> optional_files(ModelFiles files, const std::vector<std::string>& listed);

/// Makes sure that a snapshot holds a file, and says whether it does.
using Obtain = std::function<bool(const std::string& file)>;

/// Obtains the files that cannot be done without, once the optional ones are there. Returns the
/// first that is not to be had.
std::optional<std::string> obtain_required(const std::filesystem::path& snapshot, ModelFiles files,
                                           const Obtain& obtain);

/// A model whose required files are all in the cache, and none of whose files is damaged.
struct CachedModel {
  std::filesystem::path path;
  /// Whether each other file that would count is there or known not to exist. Other tools often
  /// leave that open.
  bool is_whole = false;
};

std::optional<CachedModel> find_cached(const HubCache& cache, const std::string& commit,
                                       const std::string& tag, ModelFiles files);

}  // namespace snell
