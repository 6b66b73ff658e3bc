#include "schedule/schedule.hpp"

#include <charconv>

namespace snell {

std::string to_string(const Nest& nest, const Schedule& schedule) {
  std::vector<std::string> words;
  for (int axis = 0; axis < std::ssize(nest.axes); axis++) {
    std::string digits;
    for (size_t i = 0; i < Digits::places.size(); i++) {
      const int size = schedule[axis].*Digits::places[i];
      if (size > 1) digits += fmt::format("{}{}", Digits::letters[i], size);
    }
    if (!digits.empty()) words.push_back(nest.name(axis) + ":" + digits);
  }
  for (size_t i = 0; i < schedule.operands.size(); i++) {
    const auto [way, slots] = schedule.operands[i];
    if (way == Staging::Way::Direct) continue;
    words.push_back(fmt::format("x{}:{}", i, Staging::letters[static_cast<int>(way)]));
    if (way != Staging::Way::Packed) words.back() += std::to_string(slots);
  }
  if (schedule.persistent) words.emplace_back("p");
  if (schedule.doubled) words.emplace_back("d");
  if (schedule.lags) words.emplace_back("o");
  if (schedule.hosted) words.emplace_back("h");
  return words.empty() ? "-" : join(words, " ");
}

std::optional<Schedule> parse_schedule(const Nest& nest, std::string_view text) {
  Schedule schedule(nest);
  std::string_view rest = text;
  const auto take = [&](const std::string& prefix) {
    while (rest.starts_with(' ')) rest.remove_prefix(1);
    const bool found = rest.starts_with(prefix);
    if (found) rest.remove_prefix(prefix.size());
    return found;
  };
  const auto take_number = [&](int& number) {
    rest.remove_prefix(std::from_chars(rest.begin(), rest.end(), number).ptr - rest.begin());
  };
  for (int axis = 0; axis < std::ssize(nest.axes); axis++) {
    if (!take(nest.name(axis) + ":")) continue;
    for (size_t i = 0; i < Digits::places.size(); i++) {
      if (take({Digits::letters[i]})) take_number(schedule[axis].*Digits::places[i]);
    }
  }
  for (size_t i = 0; i < schedule.operands.size(); i++) {
    for (size_t way = 1; way < Staging::letters.size(); way++) {
      if (!take(fmt::format("x{}:{}", i, Staging::letters[way]))) continue;
      schedule.operands[i].way = static_cast<Staging::Way>(way);
      take_number(schedule.operands[i].slots);
    }
  }
  schedule.persistent = take("p");
  schedule.doubled = take("d");
  schedule.lags = take("o");
  schedule.hosted = take("h");
  return to_string(nest, schedule) == text ? std::optional(schedule) : std::nullopt;
}

}  // namespace snell
