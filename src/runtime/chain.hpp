// A chain is one kernel that runs the launches of many steps as its stages.
#pragma once

#include <map>

#include "runtime/routine.hpp"

namespace snell {

struct Chain {
  struct Stage {
    int kind = 0;
    int words = 0;  ///< How many of its step's arguments it takes.
    Expr jobs;
  };
  /// A step that it can run. The temporaries are those of the step's own routine.
  struct Link {
    Hash step = 0;
    std::vector<Stage> stages;
  };

  /// A launch's arguments may take 32,764 bytes.
  static constexpr size_t most_words = 4088;
  /// Of the table, and of each stage in it.
  static constexpr size_t header_words = 2;

  Routine::Launch kernel;
  size_t words = 0;  ///< That the kernel takes.
  std::vector<Link> links;

  /// Null if it cannot run the step.
  const Link* find(Hash step) const;
};

/// Collects the calls of a run, and makes one call of each run of stages.
class ChainTable {
 public:
  /// `counter` is four bytes of the device's memory, which nothing else uses during the run.
  ChainTable(const Chain& chain, std::span<const int64_t> symbols, void* counter)
      : chain_(chain), symbols_(symbols), counter_(counter) {}

  /// `calls` are the step's own, which all take the same arguments but for the external ones.
  void add(Hash step, std::vector<Call> calls, bool has_external_calls);
  std::vector<Call> finish();

 private:
  struct Entry {
    uint32_t jobs, arrivals_needed;
    uint16_t kind, words;
    uint32_t is_awaited;
  };
  static_assert(sizeof(Entry) == 8 * Chain::header_words);

  void close();

  const Chain& chain_;
  std::span<const int64_t> symbols_;
  void* counter_;
  std::vector<Call> done_;
  // The run of stages so far.
  std::vector<std::pair<Entry, std::vector<uint64_t>>> stages_;
  std::vector<Call> replaced_;
  size_t words_ = Chain::header_words;
};

}  // namespace snell
