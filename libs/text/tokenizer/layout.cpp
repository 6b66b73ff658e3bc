#include "tokenizer/layout.hpp"

#include <algorithm>

namespace snell::text {

size_t count_tokens(const Layout& layout) {
  return std::ranges::count(layout, Slot::Holds::Token, &Slot::holds);
}

Encoding fill_layout(const Layout& layout, std::span<const int32_t> first,
                     std::span<const int32_t> second, size_t max_tokens, bool cuts_on_left) {
  const size_t room = max_tokens - std::min(max_tokens, count_tokens(layout));
  Encoding result;
  if (first.size() + second.size() > room) {
    result.truncated = first.size() + second.size() - room;
    // The shorter text keeps up to half of the room, and the longer one gets the rest.
    auto& shorter = first.size() > second.size() ? second : first;
    auto& longer = first.size() > second.size() ? first : second;
    const auto cut = [&](std::span<const int32_t> ids, size_t kept) {
      return cuts_on_left ? ids.last(kept) : ids.first(kept);
    };
    shorter = cut(shorter, std::min(shorter.size(), room / 2));
    longer = cut(longer, room - shorter.size());
  }
  for (const Slot& slot : layout) {
    const std::span<const int32_t> ids = slot.holds == Slot::Holds::Token ? std::span(&slot.id, 1)
                                         : slot.holds == Slot::Holds::FirstText ? first
                                                                                : second;
    result.ids.insert(result.ids.end(), ids.begin(), ids.end());
    result.types.resize(result.ids.size(), slot.type);
  }
  return result;
}

}  // namespace snell::text
