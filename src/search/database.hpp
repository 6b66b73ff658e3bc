// The file of search results: where it is, which tables it has, and the version of its format.
#pragma once

#include "snell/sqlite.hpp"

namespace snell {

class Database : public Sqlite {
 public:
  /// Throws Error if it is not a file of search results, or is of a newer format. With `writes`, a
  /// missing or empty file is given the tables.
  Database(const std::filesystem::path& path, bool writes, int milliseconds = 5000);
};

std::filesystem::path results_file();

}  // namespace snell
