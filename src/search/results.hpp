// Search results in SQLite, by kernel and kind of device. Trouble with the file is a warning.
#pragma once

#include <optional>
#include <vector>

#include "graph/base.hpp"

namespace snell {

struct Result {
  std::string candidate;
  Hash source = 0;     ///< Of the code that was measured; another release may generate other code.
  double seconds = 0;  ///< 0 for one that was dropped.
  double deviation = 0;
};

class Results {
 public:
  explicit Results(std::string device_kind) : kind_(std::move(device_kind)) {}

  struct Winner {
    Result result;
    bool is_imported = false;  ///< If so, it has not been checked on this machine.
  };

  /// This machine's own winner and then an imported one, if there are such.
  std::vector<Winner> winners(Hash kernel);
  void remove(Hash kernel, bool imported);
  /// The sources that have been measured or dropped.
  std::vector<Hash> tried(Hash kernel);
  void save(Hash kernel, const std::vector<Result>& trials, const Result& winner);

 private:
  template <class Work>
  void attempt(bool writes, const Work& work);

  std::string kind_;
  bool failed_ = false;
};

}  // namespace snell
