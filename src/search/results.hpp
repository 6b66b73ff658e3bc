// Search results in an SQLite file, by kernel and kind of device.
#pragma once

#include <functional>
#include <vector>

#include "graph/base.hpp"
#include "snell/sqlite.hpp"

namespace snell {

class Database : public Sqlite {
 public:
  /// Throws Error if it is not a file of search results, or is of a newer format. With `writes`, a
  /// missing or empty file is given the tables.
  Database(const std::filesystem::path& path, bool writes, int milliseconds = 5000);
};

std::filesystem::path results_file();

struct Result {
  std::string candidate;
  Hash source = 0;     ///< The `code_hash` when it was measured. A later release may differ.
  double seconds = 0;  ///< 0 if the candidate was dropped.
  double deviation = 0;
};

/// The results for one kind of device. A failure to read or write the file is only a warning.
class Results {
 public:
  explicit Results(std::string device_kind) : kind_(std::move(device_kind)) {}

  struct Winner {
    Result result;
    bool is_imported = false;  ///< If so, it has not been checked on this machine.
  };

  /// Up to two: this machine's own winner, and then an imported one.
  std::vector<Winner> winners(Hash kernel);
  void remove(Hash kernel, bool imported);
  /// The `code_hash` of every candidate that has been measured or dropped.
  std::vector<Hash> tried(Hash kernel);
  void save(Hash kernel, const std::vector<Result>& trials, const Result& winner);

 private:
  /// Opens the file and calls `work`. A corrupt file is renamed, so that the next write starts
  /// anew.
  void attempt(bool writes, const std::function<void(Database&)>& work);

  std::string kind_;
  bool failed_ = false;
};

}  // namespace snell
