// A small seeded graph with its inputs, for testing one rule.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <limits>

#include "dice.hpp"
#include "snell/ops.hpp"

inline constexpr double infinity = std::numeric_limits<double>::infinity();

class Problem {
 public:
  explicit Problem(uint64_t seed) : dice(seed), seed_(seed) {}

  /// Which of `count` spellings this seed takes. Consecutive seeds take them in turn.
  int spelling(int count) const { return static_cast<int>(seed_ % count); }
  /// A constant or a symbol, from `least` to 5.
  snell::Dim size(int64_t least = 1);
  /// The same, but now and then the constant 0 or a symbol that may be 0.
  snell::Dim any_size();
  /// Unlike any other size: a constant from 7 to 19, or a symbol that is typically 4096 and here
  /// from 1 to 19.
  snell::Dim length();
  int64_t value(const snell::Dim& size) const;

  snell::Tensor input(const snell::Shape& shape, snell::DType element,
                      const std::function<double()>& draw);
  /// Floats within 2 of `centre`.
  snell::Tensor reals(const snell::Shape& shape, double centre = 0);
  /// The same, with none, some or nearly all of them replaced by `specials`.
  snell::Tensor spiked(const snell::Shape& shape, const std::vector<double>& specials);
  snell::Tensor integers(const snell::Shape& shape, int64_t low, int64_t high,
                         snell::DType element = snell::DType::I64);
  /// The lowest finite value of `type`.
  double lowest() const;

  Dice dice;
  snell::Graph graph;
  snell::Buffers inputs;
  snell::DType type = dice.pick({snell::DType::F32, snell::DType::F64});
  /// Relative to 1 + |expected|.
  double tolerance = type == snell::DType::F32 ? 2e-5 : 1e-12;
  /// Lets a 0 stand for a NaN: terms that are masked out may contribute nothing.
  bool masks_hide_nans = false;
  /// If set, some form must have just one fold over this extent.
  std::optional<snell::Dim> one_pass;

 private:
  snell::Dim symbol(int64_t least, int64_t typical, int64_t value);

  uint64_t seed_;
  std::vector<int64_t> symbols_;
};

/// For each seed, every form of the tensor that `build` makes must agree with the interpreter,
/// whole and with its folds split. `rule` must lead to a form for a third of the seeds or more.
void fuzz(std::string_view rule, int seeds, const std::function<snell::Tensor(Problem&)>& build);
