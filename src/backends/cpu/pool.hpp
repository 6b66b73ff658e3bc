// A persistent pool of threads that run a list of launches in order.
#pragma once

#include <atomic>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "snell/program.hpp"

namespace snell {

class Pool {
 public:
  struct alignas(64) Task {
    void (*entry)(const void* arguments, int64_t first, int64_t end) = nullptr;
    const void* arguments = nullptr;
    int64_t jobs = 0;
    std::atomic<int64_t> taken = 0, done = 0;
  };

  /// The caller of `run` counts as one of the threads.
  explicit Pool(int threads);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  /// Each task starts when all the jobs of the one before it are done. Callers take turns, unless
  /// they bring a team, whose threads then do the work.
  void run(std::span<Task> tasks, Team team = nullptr);

 private:
  void serve();
  void take_part(std::span<Task> tasks) const;

  int threads_;
  std::mutex turn_;
  std::atomic<std::span<Task>*> tasks_ = nullptr;
  std::atomic<int> round_ = 0;
  std::atomic<int> inside_ = 0;  ///< How many helper threads may be reading `tasks_`.
  std::atomic<bool> closing_ = false;
  std::vector<std::thread> helpers_;
};

}  // namespace snell
