// Evaluates a kernel's terms as they were before any rewriting, with all their versions
// (versions.hpp). It takes a few hundred positions of an axis at a time, and remembers the results
// of folds, so that it can follow a sum of 10⁸ elements in seconds.
#pragma once

#include <functional>

#include "check/elements.hpp"
#include "check/repetition.hpp"
#include "check/versions.hpp"

namespace snell {

/// Called often during long work. It may throw to end it.
using Tick = std::function<void()>;

/// What a kernel may round besides the result of each operation.
struct AllowedRounding {
  AllowedRounding(const Kernel& kernel, const Target& target);

  /// How the operands of products that may run on matrix instructions are rounded.
  std::optional<Rounding> operands;
  double sum_bias = 0;  ///< The relative bias from those instructions truncating their sums.
  /// Activations that multiply quantised weights may be rounded to this many levels between 0 and
  /// the largest magnitude in their block. 0 if they may not be rounded.
  double levels = 0;
};

class TermRunner {
 public:
  /// The most positions that are evaluated at once. No block of rounded activations is longer.
  static constexpr int64_t chunk = 256;

  /// `tensors` are by parameter.
  TermRunner(const Kernel& kernel, std::span<Elements> tensors, std::vector<int64_t> symbols,
             const Target& target, const Tick& tick);
  ~TermRunner();

  /// Marks a fold as accumulated sequentially, with each partial sum rounded to `type`. Every other
  /// fold is assumed to use blocked summation.
  void add_chain(const Term& fold, DType type) { chains_.emplace(fold->hash, type); }
  void bind(const Expr& axis, int64_t value) { positions_[id_of(axis)] = value; }
  /// The term at `count` positions of a free axis, from `first`. The other axes must be bound.
  std::vector<Versions> run(const Term& term, const Expr& axis, int64_t first, int64_t count);

  Repetition& repetition() { return repetition_; }
  /// The scalar operations so far.
  double work() const { return work_; }

 private:
  class Block;
  struct Fold;

  Fold& fold_for(const Term& pick);
  Versions run_fold(Fold& fold);
  Versions add_floats(Fold& fold, int64_t begin, int64_t end);

  const Kernel& kernel_;
  std::span<Elements> tensors_;
  std::vector<int64_t> symbols_;
  AllowedRounding allowed_;
  const Tick& tick_;
  Repetition repetition_;
  std::map<int, int64_t> positions_;  ///< By the axes' ids.
  std::unordered_map<Hash, DType> chains_;
  std::unordered_map<Hash, std::unique_ptr<Fold>> folds_;
  std::unordered_map<Hash, std::unique_ptr<Block>> roots_;
  double work_ = 0;
};

}  // namespace snell
