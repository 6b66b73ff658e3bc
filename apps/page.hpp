// The page that `snell explain --html` writes: one file, with no script and nothing to fetch.
#pragma once

#include <filesystem>

#include "snell/program.hpp"

namespace snell::cli {

struct Explanation {
  std::string subject;  ///< The model or the graph file, as it was named.
  std::string device, hardware;
  std::vector<std::pair<std::string, Report>> programs;
};

/// Throws now if a file has no place to go, and not after a long search.
void check_output_path(const std::filesystem::path& path, const std::filesystem::path& subject);
/// A reader sees the old file or the whole new one.
void write_page(const std::filesystem::path& path, const Explanation& explanation);

}  // namespace snell::cli
