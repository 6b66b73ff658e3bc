// Compiled kernels, kept in the cache by the hash of what they were built from.
#pragma once

#include <filesystem>
#include <optional>

#include "runtime/backend.hpp"

namespace snell {

std::filesystem::path binaries_folder();
/// Reports trouble with the cache, once for a folder.
void warn_about_cache(const std::string& reason);

/// The cached binary for `source`, if any. These two also cache other data that is slow to derive
/// from a text.
std::optional<std::string> find_binary(const Backend& backend, const std::string& source);
void keep_binary(const Backend& backend, const std::string& source, const std::string& binary);
/// Removes Snell's own files in the folder that are older than this, and no other file.
void prune_binaries(double seconds);
/// The binary for each source. Those that are not in the cache are compiled, on all cores.
std::vector<std::string> get_binaries(const Backend& backend,
                                      const std::vector<std::string>& sources);

}  // namespace snell
