// A bound on the work, and so on the memory, that a constraint may take.
//
// A step is about one look-up in a table, or one small allocation. Steps are counted and not timed,
// so a constraint is refused on every machine or on none.
#pragma once

#include <algorithm>
#include <cstdint>

#include "snell/error.hpp"

namespace snell::constraint {

class Budget {
 public:
  static Budget for_compiling() {
    return {8'000'000, "it is too large: compiling it passes the limit of 8,000,000 steps"};
  }

  Budget(int64_t steps, const char* refusal) : most_(steps), left_(steps), refusal_(refusal) {}

  void spend(size_t steps) {
    left_ -= static_cast<int64_t>(steps);
    if (left_ < 0) throw Error(refusal_);
  }
  /// Never to more than it had at first.
  void refill(int64_t steps) { left_ = std::min(most_, left_ + steps); }

 private:
  int64_t most_;
  int64_t left_;
  const char* refusal_;
};

}  // namespace snell::constraint
