// Compiles candidates in worker processes, one for each core. No source is compiled twice.
#pragma once

#include <list>

#include "search/space.hpp"
#include "search/worker.hpp"

namespace snell {

class CompilerPool {
 public:
  explicit CompilerPool(const Backend& backend);

  size_t size() const { return builders_.size(); }
  void submit(const Draft& draft);
  /// Collects finished binaries, and gives queued sources to idle workers. Returns whether any
  /// worker is busy.
  bool poll();
  /// The binary of each launch, once all are finished. A launch that failed to compile has "".
  std::optional<std::vector<std::string>> binaries(const Draft& draft) const;

 private:
  std::list<std::pair<Worker, Hash>> builders_;  ///< Each with its current source's hash.
  std::list<std::string> waiting_;
  std::unordered_map<Hash, std::optional<std::string>> built_;
};

}  // namespace snell
