// Seeded choices that are the same with every standard library.
#pragma once

#include <initializer_list>

#include "graph/base.hpp"

class Dice {
 public:
  explicit Dice(uint64_t seed) : seed_(snell::hash_of(seed)) {}

  uint64_t bits() { return snell::mix(seed_, ++count_); }
  /// Both ends included.
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(bits() % static_cast<uint64_t>(high - low + 1));
  }
  int below(int64_t count) { return static_cast<int>(between(0, count - 1)); }
  /// In [low, high).
  double real(double low, double high) {
    return low + (high - low) * static_cast<double>(bits() >> 11) * 0x1p-53;
  }
  bool chance(double probability) { return real(0, 1) < probability; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }

 private:
  uint64_t seed_;
  uint64_t count_ = 0;
};
