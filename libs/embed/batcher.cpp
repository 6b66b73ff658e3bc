#include "embed/batcher.hpp"

#include <algorithm>
#include <numeric>

namespace snell::embed {

std::vector<Batcher::Member> Batcher::take_batch() {
  std::vector<Member> batch;
  size_t longest = 0, used = 0;
  for (Job* job : queue_) {
    for (; !job->waiting.empty(); job->waiting.pop_back()) {
      const size_t length = job->inputs[job->waiting.back()].ids.size();
      const size_t padded = (batch.size() + 1) * std::max(longest, length);
      const bool fits = padded <= limits_.tokens && padded - used - length <= limits_.padding;
      if (!fits && !batch.empty()) break;
      batch.push_back({job, job->waiting.back()});
      job->running++;
      longest = std::max(longest, length);
      used += length;
    }
  }
  return batch;
}

void Batcher::run_next_batch(std::unique_lock<std::mutex>& lock) {
  const std::vector<Member> batch = take_batch();
  is_running_ = true;
  lock.unlock();
  Vectors results;
  std::exception_ptr failure;
  try {
    std::vector<const EmbeddingInput*> inputs;
    for (const auto& [job, place] : batch) inputs.push_back(&job->inputs[place]);
    results = run_batch_(inputs);
  } catch (...) {
    failure = std::current_exception();
  }
  lock.lock();
  is_running_ = false;
  for (size_t row = 0; row < batch.size(); row++) {
    Job& job = *batch[row].job;
    job.running--;
    if (failure) {
      job.failure = failure;
    } else {
      job.results[batch[row].place] = std::move(results[row]);
      job.done++;
    }
  }
  // The job that had its turn goes behind those that have come meanwhile too.
  if (!queue_.empty() && queue_.front() == batch.front().job)
    queue_.splice(queue_.end(), queue_, queue_.begin());
  queue_.remove_if([](const Job* job) { return job->waiting.empty() || job->failure; });
  batch_ended_.notify_all();
}

Vectors Batcher::run(std::span<const EmbeddingInput> inputs, const EmbeddingProgress& on_progress) {
  if (inputs.empty()) return {};
  Job job{inputs, Vectors(inputs.size()), std::vector<size_t>(inputs.size())};
  std::iota(job.waiting.begin(), job.waiting.end(), 0);
  std::ranges::stable_sort(job.waiting, {}, [&](size_t place) { return inputs[place].ids.size(); });

  std::unique_lock lock(mutex_);
  queue_.push_back(&job);
  while (job.done < inputs.size() && !job.failure) {
    if (is_running_) {
      batch_ended_.wait(lock);
    } else {
      run_next_batch(lock);
    }
    const size_t done = job.done;
    lock.unlock();
    std::exception_ptr giving_up;
    try {
      if (on_progress) on_progress(done);
    } catch (...) {
      giving_up = std::current_exception();
    }
    lock.lock();
    if (giving_up) job.failure = giving_up;
  }
  queue_.remove(&job);
  // Another caller's thread may still be reading this job's inputs.
  batch_ended_.wait(lock, [&] { return job.running == 0; });
  if (job.failure) std::rethrow_exception(job.failure);
  return std::move(job.results);
}

}  // namespace snell::embed
