// One answer as a list of blocks, each of thinking, of text or of one call. A stream opens a block,
// extends it and closes it. OpenAI's Responses API and Anthropic's Messages API both do so.
#pragma once

#include "serve/api/generation.hpp"

namespace snell::serve {

class BlockReply : public Reply {
 public:
  std::string tell(size_t /*index*/, News news) final {
    std::string events;
    for (const auto& [kind, text, name] : news.pieces) {
      const bool goes_on =
          kind == Piece::Kind::Arguments ||
          (kind != Piece::Kind::Call && !blocks_.empty() && blocks_.back().kind == kind);
      if (!goes_on) {
        if (!blocks_.empty()) events += close();
        blocks_.push_back({kind, "", name});
        events += open();
      }
      blocks_.back().text += text;
      events += extend(text);
    }
    ending_ = news.ending;
    stop_ = news.stop;
    if (ending_ != Ending::None && !blocks_.empty()) events += close();
    return events;
  }

  std::string whole(std::vector<News> answers, const Usage& usage) final {
    tell(0, std::move(answers.at(0)));
    return json_text(body(usage));
  }

 protected:
  /// These three return the events for the last block.
  virtual std::string open() = 0;
  virtual std::string extend(const std::string& text) = 0;
  virtual std::string close() = 0;
  /// The answer so far.
  virtual OrderedJson body(const Usage& usage) const = 0;

  const std::vector<Piece>& blocks() const { return blocks_; }
  Ending ending() const { return ending_; }
  const std::string& stop_string() const { return stop_; }
  /// An id for a block, which is the same each time.
  std::string id_of(size_t block, std::string_view prefix) const {
    return std::string(prefix) + id_ + std::to_string(block);
  }

 private:
  std::vector<Piece> blocks_;
  Ending ending_ = Ending::None;
  std::string stop_;
  std::string id_ = fresh_id("");
};

}  // namespace snell::serve
