// The Hub's ETag of a file is a checksum of it: the SHA-256 of a large file, and Git's SHA-1 of a
// small one.
#pragma once

#include <filesystem>
#include <string_view>

namespace snell {

/// True also if the ETag does not have the form of either checksum, as a mirror's may not.
bool matches_etag(const std::filesystem::path& file, std::string_view etag);

}  // namespace snell
