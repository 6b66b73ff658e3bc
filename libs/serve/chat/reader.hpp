// Splitting an answer into thinking, text and calls, as it is generated.
#pragma once

#include "serve/chat/calls.hpp"

namespace snell::serve {

enum class Thinking : uint8_t {
  Unknown,  ///< No mark has come. Some models think without opening it, and only close it.
  Open,
  Closed,
};

/// How one request's answer is written.
struct AnswerSyntax {
  const ThinkingSyntax* thinking = nullptr;  ///< Without it, nothing counts as thinking.
  Thinking state = Thinking::Closed;         ///< As the prompt leaves it.
  bool may_think = false;                    ///< Whether the chat template knows of thinking.
  const CallSyntax* calls = nullptr;         ///< Set if there are tools.
  ToolUse use;
  /// False if the answer goes on with a text, or a constraint decides how it starts.
  bool may_open_thinking = true;
};

struct Piece {
  enum class Kind : uint8_t {
    Reasoning,
    Text,
    Call,  ///< Starts a call, and has its name and the start of its arguments.
    Arguments,
  };
  Kind kind;
  std::string text;
  std::string name;

  bool operator==(const Piece&) const = default;
};

/// Only the prompt or the start of the answer opens the thinking, and the first closing mark ends
/// it. A call in it is only considered, and is not made. What merely looks like a call stays text.
class AnswerReader {
 public:
  /// `syntax` must outlive it. A stream gets each call as it is written. If the call then turns out
  /// to be malformed, its arguments stay unfinished, and it comes again as text.
  AnswerReader(const AnswerSyntax& syntax, bool is_stream);

  /// Whether a special token, which shows no text, is part of a mark and so has to be pushed.
  bool wants(std::string_view special_token) const;
  /// Adds what has become known to `pieces`, joined to the last one where it goes on with that.
  void push(std::string_view text, bool at_end, std::vector<Piece>& pieces);

  bool is_thinking() const { return state_ == Thinking::Open; }
  /// Those that are whole.
  size_t calls() const { return calls_; }
  /// Whether the request takes only one call, and that has come. Later ones are dropped.
  bool has_every_call() const { return calls_ > 0 && !syntax_.use.is_parallel; }
  /// Whether a call that has been given out turned out to be only considered, or another one.
  bool has_false_call() const { return has_false_call_; }

 private:
  /// Each reads from `rest_`, and returns false if it needs more text to go on.
  bool read_start();
  bool read_thinking();
  bool read_text();
  bool read_call_list();
  /// Where the answer's unopened thinking ends, or 0. A closing mark inside a call is not the end.
  size_t unopened_thinking_length() const;

  void give(Piece::Kind kind, std::string_view text);
  void give_calls(const CallList& list);

  const AnswerSyntax& syntax_;
  bool is_stream_;
  Thinking state_;
  std::vector<std::string> silent_, openings_;  ///< The marks that are looked for in the text.

  std::string held_;
  size_t next_look_ = 0;  ///< What is held is read again when it has grown to this size.
  bool is_at_start_;
  bool skips_blanks_;
  bool has_text_ = false;
  size_t calls_ = 0;
  std::vector<Call> given_;  ///< What has been given out of the list of calls that is being read.
  bool has_false_call_ = false;

  // For the length of one push.
  std::string_view rest_;
  bool at_end_ = false;
  std::vector<Piece>* pieces_ = nullptr;
};

}  // namespace snell::serve
