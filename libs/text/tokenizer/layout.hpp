// How the ids of a text, or of a pair of texts, are cut to a length and set among special tokens.
#pragma once

#include <snell/tokenizer.hpp>

namespace snell::text {

struct Slot {
  enum class Holds : uint8_t { Token, FirstText, SecondText };

  static Slot token(int32_t id, int32_t type = 0) { return {Holds::Token, type, id}; }

  Holds holds;
  int32_t type = 0;
  int32_t id = 0;  // of the token
};

using Layout = std::vector<Slot>;

struct Layouts {
  Layout single = {{Slot::Holds::FirstText}};
  /// Empty if the file does not say how to join two texts.
  Layout pair = {{Slot::Holds::FirstText}, {Slot::Holds::SecondText, 1}};
};

size_t count_tokens(const Layout& layout);

/// Keeps every special token, and of the texts as much as `max_tokens` leaves room for.
Encoding fill_layout(const Layout& layout, std::span<const int32_t> first,
                     std::span<const int32_t> second, size_t max_tokens, bool cuts_on_left);

}  // namespace snell::text
