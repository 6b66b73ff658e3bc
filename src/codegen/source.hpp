// The text of one launch: a function for each of its nests, and an entry point that hands out jobs.
#pragma once

#include "schedule/schedule.hpp"

namespace snell {

struct Scheduled {
  const Nest* nest;
  Schedule schedule;
  std::vector<int> arguments;  ///< For each parameter, which of the launch's addresses it is.
};

struct Source {
  std::string text;  ///< To follow the target's prelude. It holds no text of a user's.
  Expr jobs;
  int threads = 1;
};

/// The launch takes `addresses` addresses, and then the symbols' values.
Source generate(const std::vector<Scheduled>& parts, int addresses, const Target& target);

}  // namespace snell
