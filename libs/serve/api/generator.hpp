// The thread that steps a model for all requests. It only hands out tokens: turning them into text
// is left to the requests' own threads.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "serve/http/http.hpp"
#include "snell/batched_model.hpp"

namespace snell::serve {

struct Order {
  std::vector<int32_t> prompt;
  SequenceOptions options;
};

class Generator {
  struct Mailbox;

 public:
  /// A request's sequences, which end when it does.
  class Job {
   public:
    /// The orders must have been checked.
    Job(Generator& generator, std::vector<Order> orders);
    Job(const Job&) = delete;
    ~Job();

    /// What has come since the last call, or nothing after a tenth of a second. A token's
    /// `sequence` is the place of its order. Throws if the model has failed.
    std::vector<NextToken> take();
    void cancel(size_t order);

   private:
    Generator& generator_;
    size_t orders_;
    std::shared_ptr<Mailbox> mailbox_;
  };

  explicit Generator(BatchedModel model);
  ~Generator();

  const BatchedModel& model() const { return model_; }
  BatchStatus status() const;
  /// False from a step that fails until one succeeds.
  bool is_healthy() const { return is_healthy_; }

 private:
  struct Mailbox {
    std::vector<uint64_t> sequences;  ///< For the model's thread alone.
    std::condition_variable filled;
    std::vector<NextToken> tokens;
    std::optional<std::string> failure;
  };
  struct Address {
    std::shared_ptr<Mailbox> mailbox;
    size_t order = 0;
  };

  /// Runs `command` on the model's thread, between two steps.
  void post(std::function<void()> command);
  void work();
  void deliver(std::vector<NextToken> tokens);
  void fail(const std::string& cause);

  BatchedModel model_;
  std::atomic<bool> is_healthy_ = true;
  // For the model's thread alone.
  std::unordered_map<uint64_t, Address> addresses_;
  bool closing_ = false;

  mutable std::mutex mutex_;  ///< Guards the rest, and what is in the mailboxes.
  std::condition_variable posted_;
  std::vector<std::function<void()>> commands_;
  BatchStatus status_ = model_.status();
  std::thread thread_;
};

}  // namespace snell::serve
