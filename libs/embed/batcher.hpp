// Puts inputs of similar lengths into batches, so that little of the work is on padding.
//
// The batches run one at a time, on the callers' threads. Each starts with the longest inputs of
// the caller whose turn it is, and is filled up with those of the other callers.
#pragma once

#include <condition_variable>
#include <list>
#include <mutex>

#include "embed/batch.hpp"

namespace snell::embed {

using Vectors = std::vector<std::vector<float>>;

class Batcher {
 public:
  /// Gives a result for each input of a batch.
  using RunBatch = std::function<Vectors(std::span<const EmbeddingInput* const>)>;

  Batcher(RunBatch run_batch, BatchLimits limits)
      : run_batch_(std::move(run_batch)), limits_(limits) {}

  /// Throws what a batch with one of these inputs has thrown, or what `on_progress` has.
  Vectors run(std::span<const EmbeddingInput> inputs, const EmbeddingProgress& on_progress);

 private:
  struct Job {
    std::span<const EmbeddingInput> inputs;
    Vectors results;
    std::vector<size_t> waiting;  // places in `inputs`, with the longest last
    size_t running = 0;
    size_t done = 0;
    std::exception_ptr failure;
  };
  struct Member {
    Job* job;
    size_t place;
  };

  std::vector<Member> take_batch();
  /// Unlocks while the batch runs.
  void run_next_batch(std::unique_lock<std::mutex>& lock);

  RunBatch run_batch_;
  BatchLimits limits_;
  std::mutex mutex_;
  std::condition_variable batch_ended_;
  std::list<Job*> queue_;  // the jobs with inputs that wait, in the order of their turns
  bool is_running_ = false;
};

}  // namespace snell::embed
