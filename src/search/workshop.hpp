// Builds candidates in the background, on all cores. No text is built twice.
#pragma once

#include <list>

#include "search/space.hpp"
#include "search/worker.hpp"

namespace snell {

class Workshop {
 public:
  explicit Workshop(const Backend& backend);

  size_t size() const { return builders_.size(); }
  void order(const Draft& draft);
  /// Takes in what is done and hands out what is waiting. Returns whether any work is left.
  bool attend();
  /// Nothing until all its launches are done. One that failed to build is empty.
  std::optional<std::vector<std::string>> binaries(const Draft& draft) const;

 private:
  std::list<std::pair<Worker, Hash>> builders_;  ///< Each with what it is building.
  std::list<std::string> waiting_;
  std::unordered_map<Hash, std::optional<std::string>> built_;
};

}  // namespace snell
