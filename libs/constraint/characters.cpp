#include "characters.hpp"

#include <utf8proc.h>

#include <algorithm>
#include <map>

namespace snell::constraint {

void append(CharSet& set, Range range) {
  if (set.empty() || range.first > set.back().last + 1) return set.push_back(range);
  set.back().last = std::max(set.back().last, range.last);
}

CharSet united(std::vector<Range> ranges) {
  std::ranges::sort(ranges);
  CharSet set;
  for (const Range& range : ranges) append(set, range);
  return set;
}

CharSet complement(const CharSet& set) {
  CharSet gaps;
  char32_t next = 0;
  for (const auto& [first, last] : set) {
    if (next < first) gaps.push_back({next, first - 1});
    next = last + 1;
  }
  if (next <= last_character) gaps.push_back({next, last_character});
  return gaps;
}

CharSet intersection(const CharSet& a, const CharSet& b) {
  CharSet common;
  for (size_t i = 0, j = 0; i < a.size() && j < b.size(); (a[i].last < b[j].last ? i : j)++) {
    const Range range{std::max(a[i].first, b[j].first), std::min(a[i].last, b[j].last)};
    if (range.first <= range.last) common.push_back(range);
  }
  return common;
}

CharSet category(std::string_view name) {
  static const std::map<std::string_view, CharSet> categories = [] {
    std::map<std::string_view, CharSet> all;
    for (char32_t first = 0, last = 0; first <= last_character; first = ++last) {
      const utf8proc_category_t kind = utf8proc_category(first);
      while (last < last_character && utf8proc_category(last + 1) == kind) last++;
      const std::string_view both_letters = utf8proc_category_string(first);
      append(all[both_letters], {first, last});
      append(all[both_letters.substr(0, 1)], {first, last});
    }
    return all;
  }();
  const auto found = categories.find(name);
  return found == categories.end() ? CharSet() : found->second;
}

const CharSet& valid_characters() {
  static const CharSet set = complement({{0xD800, 0xDFFF}});
  return set;
}

const CharSet& plain_characters() {
  static const CharSet set = complement(
      {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}, {0x7F, 0x7F}, {0x2028, 0x2029}, {0xD800, 0xDFFF}});
  return set;
}

bool has_all_plain(const CharSet& set) {
  return intersection(set, plain_characters()) == plain_characters();
}

}  // namespace snell::constraint
