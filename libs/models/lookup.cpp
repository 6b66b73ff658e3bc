#include "lookup.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace snell::models {

Odds& Lookup::odds_after(size_t matching) {
  return odds_[std::min<size_t>(std::bit_width(matching) - 2, odds_.size() - 1)];
}

void Lookup::read(std::span<const int32_t> text) {
  // With these, a token costs the same however long and repetitive the text is.
  constexpr size_t longest_compared = 32, most_places = 32;
  const size_t length = text.size();
  if (matching_ > 0) {
    const bool was_right = text[source_++] == text.back();
    odds_after(matching_).record(was_right);
    matching_ = was_right ? matching_ + 1 : 0;
  }
  if (length < 2) return earlier_.push_back(0);
  const uint64_t pair = static_cast<uint64_t>(text[length - 2]) << 32 | text.back();
  earlier_.push_back(std::exchange(last_[pair], static_cast<int32_t>(length)));
  if (length < prompt_tokens_) return;

  size_t end = earlier_.back();
  for (size_t tried = 0; end > 0 && tried < most_places && matching_ < longest_compared; tried++) {
    size_t same = 2;
    while (same < std::min(end, longest_compared) &&
           text[end - 1 - same] == text[length - 1 - same])
      same++;
    if (same > matching_) std::tie(source_, matching_) = std::pair(end, same);
    end = earlier_[end - 1];
  }
}

Guess Lookup::guess(std::span<const int32_t> text, size_t most) {
  while (earlier_.size() < text.size()) read(text.first(earlier_.size() + 1));
  Guess guess;
  double chance = 1;
  for (size_t i = 0; i < most && matching_ > 0; i++) {
    // Past the text's end, the guess repeats itself.
    guess.tokens.push_back(text[source_ + i % (text.size() - source_)]);
    guess.chances.push_back(chance *= odds_after(matching_ + i).chance());
  }
  return guess;
}

}  // namespace snell::models
