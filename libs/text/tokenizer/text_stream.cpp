#include <algorithm>
#include <snell/tokenizer.hpp>

#include "unicode.hpp"

namespace snell {
namespace {

/// Where the longest end of `text` begins that is a start of `stop`.
size_t possible_start(std::string_view text, std::string_view stop) {
  size_t start = text.size() - std::min(text.size(), stop.size());
  while (!stop.starts_with(text.substr(start))) ++start;
  return start;
}

}  // namespace

TextStream::TextStream(const Tokenizer& tokenizer, std::vector<std::string> stops,
                       std::span<const int32_t> continued)
    : tokenizer_(tokenizer), stops_(std::move(stops)) {
  std::erase(stops_, "");
  for (const std::string& stop : stops_) text::require_utf8(stop, "a stop string");
  if (!continued.empty()) tokenizer_.bytes_of(continued.back(), true, is_first_);
}

std::string TextStream::push(int32_t id) {
  if (stopped()) return "";
  const std::string bytes = tokenizer_.bytes_of(id, /*skip_special_tokens=*/true, is_first_);
  if (bytes.empty() && std::ranges::count(stops_, tokenizer_.decode({&id, 1}, false)) > 0) {
    std::string rest = finish();
    if (!stopped()) stop_ = tokenizer_.decode({&id, 1}, false);
    return rest;
  }
  unfinished_ += bytes;
  return release(/*at_end=*/false);
}

std::string TextStream::finish() { return stopped() ? "" : release(/*at_end=*/true); }

std::string TextStream::release(bool at_end) {
  held_ += text::take_text(unfinished_, at_end);

  size_t safe = held_.size();
  for (const std::string& stop : stops_) {
    const size_t start = text::find_text(held_, stop);
    if (start < safe) stop_ = stop;
    safe = std::min(safe, start);
  }
  if (!stopped() && !at_end) {
    for (const std::string& stop : stops_) safe = std::min(safe, possible_start(held_, stop));
  }
  std::string shown = held_.substr(0, safe);
  held_.erase(0, safe);
  return shown;
}

}  // namespace snell
