#include "serve/api/generation.hpp"

#include <fmt/core.h>

#include <random>

namespace snell::serve {
namespace {

using Clock = std::chrono::steady_clock;

class Generation {
 public:
  Generation(ServedModel& served, Request& request, std::shared_ptr<const Task> task,
             std::shared_ptr<Reply> reply)
      : served_(served), request_(request), task_(std::move(task)), reply_(std::move(reply)) {
    SequenceOptions options = task_->options;
    options.tenant = served.tenant_of(request.key);
    for (const Prompt& prompt : task_->prompts) {
      check(prompt);
      usage_.prompt_tokens += std::ssize(prompt);
      for (size_t i = 0; i < task_->n; i++) {
        orders_.push_back({prompt, options});
        if (options.seed) orders_.back().options.seed = *options.seed + i;
        answers_.emplace_back(*task_, prompt, served.model.tokenizer());
      }
    }
    is_counted_.resize(task_->prompts.size());
    request.logged.prompt_tokens = usage_.prompt_tokens;
  }

  std::string whole() {
    if (!run([&] { return !request_.is_abandoned(); })) throw HttpError(499, "the client has gone");
    std::vector<News> all;
    for (Answer& answer : answers_) all.push_back(answer.take_news());
    return reply_->whole(std::move(all), usage_);
  }

  void stream(const Response::Write& write) try {
    const auto send_news = [&] {
      std::string events;
      for (size_t i = 0; i < answers_.size(); i++) {
        if (answers_[i].has_news()) events += reply_->tell(i, answers_[i].take_news());
      }
      return write(events);
    };
    if (write(reply_->begin(usage_)) && run(send_news)) write(reply_->end(usage_));
  } catch (const Error& error) {
    request_.logged.has_failed = true;
    write(reply_->fail({500, error.what()}));
  }

 private:
  void check(const Prompt& prompt) const try {
    served_.model.check(prompt, task_->options);
  } catch (const Error& error) {
    const bool is_too_long = std::ssize(prompt) > served_.model.context();
    throw HttpError(400, error.what(), task_->prompt_parameter,
                    is_too_long ? "context_length_exceeded" : "");
  }

  /// False if `go_on`, which is called whenever there may be news, has ended it.
  bool run(const std::function<bool()>& go_on) {
    Generator::Job job(served_.generator, std::move(orders_));
    for (size_t open = answers_.size(); open > 0;) {
      for (NextToken& token : job.take()) {
        const size_t index = token.sequence;
        Answer& answer = answers_[index];
        if (answer.is_finished()) continue;
        if (token.failure)
          throw HttpError(token.is_constraint_at_fault ? 400 : 500, *token.failure);
        count(token);
        const bool was_thinking = answer.is_thinking();
        const bool has_token = token.has_token;
        answer.push(std::move(token));
        usage_.reasoning_tokens += has_token && (was_thinking || answer.is_thinking());
        if (!answer.is_finished()) continue;
        job.cancel(index);
        open--;
      }
      if (!go_on()) return false;
    }
    return true;
  }

  void count(const NextToken& token) {
    Metrics& metrics = served_.metrics;
    if (token.has_token) {
      if (usage_.completion_tokens++ == 0) {
        metrics.add("snell_time_to_first_token_seconds",
                    std::chrono::duration<double>(Clock::now() - arrival_).count());
      }
      request_.logged.completion_tokens++;
      metrics.add("snell_completion_tokens_total", 1);
    }
    const size_t prompt = token.sequence / task_->n;
    if (token.sequence % task_->n != 0 || is_counted_[prompt]) return;
    is_counted_[prompt] = true;
    usage_.reused_tokens += token.reused_tokens;
    metrics.add("snell_prompt_tokens_total", static_cast<double>(task_->prompts[prompt].size()));
    metrics.add("snell_reused_prompt_tokens_total", static_cast<double>(token.reused_tokens));
  }

  ServedModel& served_;
  Request& request_;
  std::shared_ptr<const Task> task_;
  std::shared_ptr<Reply> reply_;
  Clock::time_point arrival_ = Clock::now();
  std::vector<Order> orders_;
  std::vector<Answer> answers_;
  std::vector<bool> is_counted_;
  Usage usage_;
};

}  // namespace

Response generate(ServedModel& served, Request& request, std::shared_ptr<const Task> task,
                  std::shared_ptr<Reply> reply) {
  const bool is_stream = task->stream;
  const auto generation =
      std::make_shared<Generation>(served, request, std::move(task), std::move(reply));
  if (!is_stream) return {.body = generation->whole()};
  return {.content_type = "text/event-stream",
          .headers = {{"Cache-Control", "no-cache"}},
          .stream = [generation](const Response::Write& write) { generation->stream(write); }};
}

std::string fresh_id(std::string_view prefix) {
  std::random_device source;
  return fmt::format("{}{:08x}{:08x}{:08x}", prefix, source(), source(), source());
}

std::string typed_event(const OrderedJson& data) {
  return fmt::format("event: {}\ndata: {}\n\n", data.at("type").get<std::string>(),
                     json_text(data));
}

}  // namespace snell::serve
