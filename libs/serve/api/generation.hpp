// Running a task from its first token to its last, and replying in some protocol.
#pragma once

#include "serve/api/answer.hpp"

namespace snell::serve {

struct Usage {
  int64_t prompt_tokens = 0;  ///< A prompt counts once, however many answers it has.
  int64_t reused_tokens = 0;  ///< Those of them that the KV cache held.
  int64_t completion_tokens = 0;
  int64_t reasoning_tokens = 0;  ///< Those of them that are thinking.
};

/// A protocol's way to tell of answers. For a stream, the first four return server-sent events.
class Reply {
 public:
  virtual ~Reply() = default;

  virtual std::string begin(const Usage& usage) = 0;
  /// Answer `index` is number `index % n` to prompt `index / n`.
  virtual std::string tell(size_t index, News news) = 0;
  virtual std::string end(const Usage& usage) = 0;
  virtual std::string fail(const HttpError& error) = 0;
  /// The body of a response that is no stream.
  virtual std::string whole(std::vector<News> answers, const Usage& usage) = 0;
};

/// Throws HttpError if the model cannot take the task.
Response generate(ServedModel& served, Request& request, std::shared_ptr<const Task> task,
                  std::shared_ptr<Reply> reply);

/// `prefix` and 24 random hexadecimal digits.
std::string fresh_id(std::string_view prefix);
/// A server-sent event, named after the member "type" of its data.
std::string typed_event(const OrderedJson& data);

}  // namespace snell::serve
