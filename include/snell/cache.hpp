// The cache holds search results and compiled kernels. Trouble with it never fails a compilation;
// the functions here, which are about the cache itself, do throw.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace snell::cache {

/// $SNELL_CACHE_DIR, else $XDG_CACHE_HOME/snell, else ~/.cache/snell.
std::filesystem::path directory();

/// Keeps a text beside the compiled kernels, with which it is pruned. Neither of these throws.
void keep(const std::string& subject, const std::string& text);
std::optional<std::string> find(const std::string& subject);

struct Entry {
  std::string kernel;  ///< The hash of its canonical form.
  std::string device;  ///< The kind of device.
  std::string schedule;
  double seconds = 0;
  double deviation = 0;
  int64_t tried = 0;  ///< How many candidates have been measured for it.
};

/// The winner for every kernel that has been searched.
std::vector<Entry> list();
/// Writes the search results to a new file. Returns the number of kernels.
size_t export_to(const std::filesystem::path& file);
/// Adds the results in an exported file to the cache's own. Returns the number of kernels in it.
size_t import_from(const std::filesystem::path& file);
/// Removes results and compiled kernels made more than `days` ago; 0 removes all. Returns the
/// number of kernels whose results went.
size_t prune(double days);

}  // namespace snell::cache
