// The files that models come in.
#pragma once

#include <filesystem>
#include <string>

namespace snell {

/// A text file as UTF-8. A byte order mark is dropped, and UTF-16 that has one is converted.
std::string read_text_file(const std::filesystem::path& path);

}  // namespace snell
