#include "serve/api/generator.hpp"

#include <fmt/core.h>

#include <utility>

namespace snell::serve {

Generator::Job::Job(Generator& generator, std::vector<Order> orders)
    : generator_(generator), orders_(orders.size()), mailbox_(std::make_shared<Mailbox>()) {
  generator.post([&generator, mailbox = mailbox_, orders = std::move(orders)]() mutable {
    for (auto& [prompt, options] : orders) {
      const uint64_t sequence = generator.model_.add(std::move(prompt), options);
      generator.addresses_[sequence] = {mailbox, mailbox->sequences.size()};
      mailbox->sequences.push_back(sequence);
    }
  });
}

Generator::Job::~Job() {
  for (size_t order = 0; order < orders_; order++) cancel(order);
}

void Generator::Job::cancel(size_t order) {
  generator_.post([&generator = generator_, mailbox = mailbox_, order] {
    const uint64_t sequence = mailbox->sequences.at(order);
    if (generator.addresses_.erase(sequence) > 0) generator.model_.cancel(sequence);
  });
}

std::vector<NextToken> Generator::Job::take() {
  std::unique_lock lock(generator_.mutex_);
  mailbox_->filled.wait_for(lock, std::chrono::milliseconds(100),
                            [&] { return !mailbox_->tokens.empty() || mailbox_->failure; });
  if (mailbox_->failure) throw HttpError(500, "the model has failed: " + *mailbox_->failure);
  return std::exchange(mailbox_->tokens, {});
}

Generator::Generator(BatchedModel model) : model_(std::move(model)), thread_([this] { work(); }) {}

BatchStatus Generator::status() const {
  const std::scoped_lock lock(mutex_);
  return status_;
}

Generator::~Generator() {
  post([this] { closing_ = true; });
  thread_.join();
}

void Generator::post(std::function<void()> command) {
  const std::scoped_lock lock(mutex_);
  commands_.push_back(std::move(command));
  posted_.notify_one();
}

void Generator::work() {
  while (!closing_) {
    std::unique_lock lock(mutex_);
    status_ = model_.status();
    posted_.wait(lock, [&] { return !commands_.empty() || !model_.is_idle(); });
    const std::vector<std::function<void()>> commands = std::exchange(commands_, {});
    lock.unlock();
    for (const std::function<void()>& command : commands) command();
    try {
      if (!model_.is_idle()) deliver(model_.step());
    } catch (const std::exception& error) {
      fail(error.what());
    }
  }
}

void Generator::deliver(std::vector<NextToken> tokens) {
  is_healthy_ = true;
  std::vector<std::shared_ptr<Mailbox>> filled;
  std::unique_lock lock(mutex_);
  status_ = model_.status();
  for (NextToken& token : tokens) {
    const auto [mailbox, order] = addresses_.at(token.sequence);
    if (token.finish_reason || token.failure) addresses_.erase(token.sequence);
    if (token.failure && !token.is_constraint_at_fault)
      fmt::print(stderr, "snell: warning: a request failed: {}\n", *token.failure);
    token.sequence = order;
    if (mailbox->tokens.empty()) filled.push_back(mailbox);
    mailbox->tokens.push_back(std::move(token));
  }
  lock.unlock();
  for (const std::shared_ptr<Mailbox>& mailbox : filled) mailbox->filled.notify_one();
}

void Generator::fail(const std::string& cause) {
  // A GPU that has faulted stays so until its process ends.
  is_healthy_ = false;
  fmt::print(stderr, "snell: warning: the model has failed: {}\n", cause);
  const std::scoped_lock lock(mutex_);
  for (const auto& [sequence, address] : std::exchange(addresses_, {})) {
    address.mailbox->failure = cause;
    address.mailbox->filled.notify_one();
  }
}

}  // namespace snell::serve
