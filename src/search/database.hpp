// The file of search results: its format, and a thin layer over SQLite.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "snell/error.hpp"

struct sqlite3;

namespace snell {

class CorruptDatabase : public Error {
 public:
  using Error::Error;
};

class Database {
 public:
  using Argument = std::variant<std::string, double>;
  using Row = std::vector<std::string>;

  /// Throws Error if it is not a file of search results, or is of a newer format. With `writes`, a
  /// missing or empty file is given the tables. It waits so long for another's lock.
  Database(const std::filesystem::path& path, bool writes, int milliseconds = 5000);
  std::vector<Row> query(const std::string& sql, const std::vector<Argument>& arguments = {});

 private:
  void check(int status) const;

  std::filesystem::path path_;
  std::shared_ptr<sqlite3> handle_;
};

std::filesystem::path results_file();

}  // namespace snell
