#include "backends/cpu/pool.hpp"

#include <algorithm>

namespace snell {
namespace {

/// Launches are microseconds apart, so threads spin. They soon yield, in case the thread that they
/// wait for needs the core.
void relax(int spins) {
  if (spins > 1000) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

Pool::Pool(int threads) : threads_(threads) {}

Pool::~Pool() {
  closing_ = true;
  round_++;
  round_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void Pool::run(std::span<Task> tasks, Team team) {
  for (Task& task : tasks) task.taken = task.done = 0;
  if (std::ranges::all_of(tasks, [](const Task& task) { return task.jobs <= 1; }))
    return take_part(tasks);
  if (team) {
    auto work = [&] { take_part(tasks); };
    return team([](void* own) { (*static_cast<decltype(work)*>(own))(); }, &work, threads_, 0);
  }
  const std::scoped_lock lock(turn_);
  while (std::ssize(helpers_) + 1 < threads_) helpers_.emplace_back([this] { serve(); });
  tasks_ = &tasks;
  round_++;
  round_.notify_all();
  take_part(tasks);
  tasks_ = nullptr;
  for (int spins = 0; inside_ > 0; spins++) relax(spins);
}

void Pool::serve() {
  constexpr int spins_before_sleep = 2000;
  for (int seen = 0; !closing_;) {
    for (int spins = 0; round_ == seen && spins < spins_before_sleep; spins++) relax(spins);
    round_.wait(seen);
    seen = round_;
    inside_++;
    if (const std::span<Task>* tasks = tasks_) take_part(*tasks);
    inside_--;
  }
}

/// Runs jobs from each task in turn. A thread waits for a task's jobs to finish, not for the other
/// threads to arrive, so a thread that wakes late delays nobody.
void Pool::take_part(std::span<Task> tasks) const {
  for (Task& task : tasks) {
    const int64_t least = task.jobs / (int64_t{16} * threads_) + 1;
    int64_t finished = 0;
    for (int64_t first = task.taken; first < task.jobs;) {
      const int64_t end = std::min(
          first + std::max((task.jobs - first) / (int64_t{2} * threads_), least), task.jobs);
      if (!task.taken.compare_exchange_weak(first, end)) continue;
      task.entry(task.arguments, first, end);
      finished += end - first;
      first = end;
    }
    if (finished > 0) task.done += finished;
    for (int spins = 0; task.done < task.jobs; spins++) relax(spins);
  }
}

}  // namespace snell
