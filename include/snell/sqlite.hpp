// A connection to an SQLite file. The search results and the model store are both kept through it.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "snell/error.hpp"

struct sqlite3;

namespace snell {

/// The file is damaged, or is not an SQLite file.
class CorruptDatabase : public Error {
 public:
  using Error::Error;
};

/// Every failure is an Error that reads "PATH: REASON". Use it from one thread at a time.
class Sqlite {
 public:
  using Argument = std::variant<std::string, int64_t, double>;
  /// One value of a result, converted to each of the three types. NULL is "" and 0.
  struct Cell {
    int64_t integer;
    double real;
    std::string text;
  };
  using Row = std::vector<Cell>;

  /// `creates` allows a missing file. A query waits up to `milliseconds` for another's lock.
  Sqlite(const std::filesystem::path& path, bool creates, int milliseconds = 5000);
  /// Runs one statement, with `arguments` in place of its question marks.
  std::vector<Row> query(const std::string& sql, const std::vector<Argument>& arguments = {});

 private:
  void check(int status) const;

  std::filesystem::path path_;
  std::shared_ptr<sqlite3> handle_;
};

}  // namespace snell
