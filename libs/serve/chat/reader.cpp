#include "serve/chat/reader.hpp"

#include <algorithm>

#include "serve/http/json_text.hpp"

namespace snell::serve {
namespace {

struct Found {
  size_t start, end;
  Fit fit;  ///< If it is No, both places are the end of the text.
};

/// The first place where one of the marks stands, or may stand once more text has come.
Found find_mark(std::string_view text, std::span<const std::string> marks, bool at_end) {
  for (size_t at = 0; at < text.size() && !marks.empty(); at++) {
    Fit best = Fit::No;
    for (const std::string& mark : marks) {
      std::string_view rest = text.substr(at);
      best = std::max(best, take_mark(rest, mark));
      if (best == Fit::Yes) return {at, text.size() - rest.size(), best};
    }
    if (best == Fit::SoFar && !at_end) return {at, text.size(), best};
  }
  return {text.size(), text.size(), Fit::No};
}

}  // namespace

AnswerReader::AnswerReader(const AnswerSyntax& syntax, bool is_stream)
    : syntax_(syntax),
      is_stream_(is_stream),
      state_(syntax.state),
      is_at_start_(syntax.may_open_thinking),
      skips_blanks_(is_at_start_ && is_thinking()) {
  if (syntax.thinking && !syntax.thinking->text_start.empty()) {
    silent_.assign(syntax.thinking->silent.begin(), syntax.thinking->silent.end());
    silent_.emplace_back(syntax.thinking->text_start);
    silent_.emplace_back(syntax.thinking->start);
  }
  if (syntax.calls && !syntax.calls->is_whole_answer()) openings_ = syntax.calls->openings();
}

bool AnswerReader::wants(std::string_view special_token) const {
  std::vector<std::string_view> marks(silent_.begin(), silent_.end());
  if (const ThinkingSyntax* thinking = syntax_.thinking) {
    if (is_at_start_) marks.push_back(thinking->start);
    if (state_ != Thinking::Closed) marks.push_back(thinking->end);
  }
  if (const CallSyntax* calls = syntax_.calls) {
    marks.insert(marks.end(), openings_.begin(), openings_.end());
    marks.insert(marks.end(), {calls->after_name, calls->end, calls->list_end});
    if (calls->style == ArgumentStyle::Gemma) marks.push_back(gemma_quote);
  }
  return !special_token.empty() && std::ranges::any_of(marks, [&](std::string_view mark) {
    return mark.find(special_token) != mark.npos;
  });
}

void AnswerReader::push(std::string_view text, bool at_end, std::vector<Piece>& pieces) {
  held_ += text;
  if (!at_end && held_.size() < next_look_) return;
  rest_ = held_;
  at_end_ = at_end;
  pieces_ = &pieces;
  for (bool goes_on = true; goes_on && !rest_.empty();) {
    if (skips_blanks_ && (rest_ = after_blanks(rest_)).empty()) break;
    skips_blanks_ = false;
    goes_on = is_at_start_ ? read_start() : is_thinking() ? read_thinking() : read_text();
  }
  held_.erase(0, held_.size() - rest_.size());
  // A long call is read from its start each time. So that this costs no more than its length times
  // a constant, it has to grow by a share of that length.
  next_look_ = held_.size() + held_.size() / 128;
}

bool AnswerReader::read_start() {
  std::string_view start = after_blanks(rest_);
  const Fit fit = syntax_.thinking ? take_mark(start, syntax_.thinking->start) : Fit::No;
  if (fit == Fit::SoFar && !at_end_) return false;
  is_at_start_ = false;
  if (fit != Fit::Yes) return true;
  rest_ = start;
  state_ = Thinking::Open;
  skips_blanks_ = true;
  return true;
}

bool AnswerReader::read_thinking() {
  const std::string marks[] = {std::string(syntax_.thinking->end)};
  const Found end = find_mark(rest_, marks, at_end_);
  const std::string_view thought = before_blanks(rest_.substr(0, end.start));
  give(Piece::Kind::Reasoning, thought);
  rest_.remove_prefix(end.fit == Fit::Yes ? end.end : thought.size());
  if (end.fit != Fit::Yes) return false;
  state_ = Thinking::Closed;
  skips_blanks_ = true;
  return true;
}

bool AnswerReader::read_text() {
  if (syntax_.calls && syntax_.calls->is_whole_answer() && !has_text_) return read_call_list();
  std::vector<std::string> marks = silent_;
  marks.insert(marks.end(), openings_.begin(), openings_.end());
  const bool watches_thinking = syntax_.calls && state_ == Thinking::Unknown;
  if (watches_thinking) marks.emplace_back(syntax_.thinking->end);
  const Found found = find_mark(rest_, marks, at_end_);
  // The blanks before a call go with it, as do those that end the answer after one.
  std::string_view text = rest_.substr(0, found.start);
  const bool keeps_blanks = !syntax_.calls || (at_end_ && found.fit == Fit::No && calls_ == 0);
  if (!keeps_blanks) text = before_blanks(text);
  const std::string_view marked = rest_.substr(found.start, found.end - found.start);
  give(Piece::Kind::Text, text);
  rest_.remove_prefix(text.size());
  if (found.fit != Fit::Yes) return false;

  if (find_mark(marked, openings_, true).fit == Fit::Yes) return read_call_list();
  const size_t length = found.end - text.size();
  if (marked == syntax_.thinking->start) {
    state_ = Thinking::Open;
  } else if (find_mark(marked, silent_, true).fit != Fit::Yes) {
    has_false_call_ |= calls_ > 0;
    state_ = Thinking::Closed;
    give(Piece::Kind::Text, rest_.substr(0, length));
  }
  rest_.remove_prefix(length);
  return true;
}

bool AnswerReader::read_call_list() {
  // The call may yet turn out to lie in thinking that was never opened.
  const bool may_be_thought = state_ == Thinking::Unknown && !openings_.empty() && silent_.empty();
  if (may_be_thought && (!is_stream_ || syntax_.may_think)) {
    if (!at_end_) return false;
    const size_t length = unopened_thinking_length();
    give(Piece::Kind::Text, rest_.substr(0, length));
    rest_.remove_prefix(length);
    state_ = Thinking::Closed;
    return true;
  }
  const std::string_view start = after_blanks(rest_);
  const CallList list = read_calls(start, *syntax_.calls, syntax_.use.tools, at_end_);
  if (list.fit != Fit::SoFar || is_stream_) give_calls(list);
  if (list.fit == Fit::SoFar) return false;
  given_.clear();
  // If it is no call, the opening mark is text.
  const size_t mark = openings_.empty() ? 0 : find_mark(start, openings_, true).end;
  const size_t length = rest_.size() - start.size() + (list.fit == Fit::Yes ? list.length : mark);
  if (list.fit == Fit::No) give(Piece::Kind::Text, rest_.substr(0, length));
  has_text_ = true;
  rest_.remove_prefix(length);
  return true;
}

size_t AnswerReader::unopened_thinking_length() const {
  std::vector<std::string> marks = openings_;
  marks.emplace_back(syntax_.thinking->end);
  for (size_t at = 0;;) {
    const Found found = find_mark(rest_.substr(at), marks, true);
    if (found.fit == Fit::No) return 0;
    const std::string_view from = rest_.substr(at + found.start);
    if (from.starts_with(marks.back())) return at + found.end;
    const CallList list = read_calls(from, *syntax_.calls, syntax_.use.tools, true);
    at += std::max(found.end, found.start + list.length);
  }
}

void AnswerReader::give(Piece::Kind kind, std::string_view text) {
  using enum Piece::Kind;
  if (text.empty()) return;
  const bool goes_on = !pieces_->empty() && (pieces_->back().kind == kind ||
                                             (pieces_->back().kind == Call && kind == Arguments));
  (goes_on ? pieces_->back() : pieces_->emplace_back(kind)).text += text;
}

void AnswerReader::give_calls(const CallList& list) {
  std::vector<Call> calls = list.calls;
  if (list.unfinished) calls.push_back(*list.unfinished);
  // Until a call is certain, its arguments lack their last brace, and so are not valid JSON.
  const bool last_may_fail =
      list.unfinished || (list.fit == Fit::SoFar && syntax_.calls->is_whole_answer());
  for (size_t i = 0; i < calls.size(); i++) {
    auto& [name, arguments, id] = calls[i];
    const bool is_certain = !last_may_fail || i + 1 < calls.size();
    if (!is_certain && value_length(arguments) == arguments.size()) arguments.pop_back();
    if (i == given_.size()) {
      if (has_every_call()) return;
      pieces_->push_back({Piece::Kind::Call, "", name});
      given_.push_back({name});
    }
    // An object's later member may have replaced the name or the arguments.
    Call& given = given_[i];
    has_false_call_ |=
        name != given.name || (is_certain && !arguments.starts_with(given.arguments));
    if (has_false_call_ || arguments.size() <= given.arguments.size()) continue;
    give(Piece::Kind::Arguments, std::string_view(arguments).substr(given.arguments.size()));
    given.arguments = arguments;
    calls_ += is_certain;
  }
}

}  // namespace snell::serve
