// What every layer uses: errors, hashes and the debug level.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "snell/error.hpp"

namespace snell {

/// Throws Error, for a user's mistake.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

/// Asserts one of Snell's own invariants: throws InternalError unless it holds.
inline void ensure(bool holds, const char* what) {
  if (!holds) throw InternalError(std::string("internal error: ") + what);
}

/// Expressions, terms and kernels are identified by their hashes, which are the same in every
/// process: they name what the cache holds.
using Hash = uint64_t;

constexpr Hash mix(Hash seed, uint64_t value) {
  Hash x = (seed ^ (seed >> 29)) * 0x9e3779b97f4a7c15 + value + 0x632be59bd9b4e019;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

template <class... Values>
constexpr Hash hash_of(Values... values) {
  Hash hash = 0;
  ((hash = mix(hash, static_cast<uint64_t>(values))), ...);
  return hash;
}

Hash hash_text(std::string_view text);
std::string hex(Hash hash);

template <class Items, class Show>
std::string join(const Items& items, std::string_view separator, const Show& show) {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    if (!first) text += separator;
    text += show(item);
    first = false;
  }
  return text;
}

template <class Items>
std::string join(const Items& items, std::string_view separator) {
  return join(items, separator, [](const auto& item) { return fmt::format("{}", item); });
}

/// For std::visit.
template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

/// $SNELL_DEBUG: 1 prints the time of each phase, 2 adds the graph, the plan and the terms, 3 the
/// decisions of the planner and the search, and 4 the source.
int debug_level();
void warn(const std::string& message);

}  // namespace snell
