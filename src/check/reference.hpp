// What a kernel is checked against: its terms before any rewriting, evaluated at all of its results
// or at a sample of them. Each value comes with the error that rounding can explain there.
#pragma once

#include "check/term_runner.hpp"

namespace snell {

/// Limits on how many of a kernel's results are evaluated. At least two always are.
struct Effort {
  double work = 0;      ///< Scalar operations, besides those of the first result.
  int64_t results = 0;  ///< The most results for each tensor that the kernel writes.
  Hash seed = 0;
  /// Whether to skip the results that are not finite and accurate when the terms are evaluated in
  /// their own types.
  bool only_accurate = false;
};

class Reference {
 public:
  struct Sample {
    int param = 0;
    int64_t offset = 0;
    Scalar value;
    double tolerance = 0;
  };

  struct Verdict {
    /// The largest error, relative to the element's magnitude plus the mean magnitude in its
    /// tensor.
    double deviation = 0;
    /// The sample that is farthest beyond its tolerance, if any is.
    std::optional<size_t> wrong;
  };

  /// `tensors` are the kernel's parameters as they are before it runs.
  Reference(const Kernel& kernel, std::span<Elements> tensors, const std::vector<int64_t>& symbols,
            const Target& target, const Effort& effort, const Tick& tick);

  /// In the order of the parameters. A result that rounding alone could make anything, such as the
  /// index of the larger of two nearly equal sums, is left out.
  const std::vector<Sample>& samples() const { return samples_; }
  bool found_nan() const { return found_nan_; }
  /// `got` has the kernel's value for each sample.
  Verdict judge(std::span<const Scalar> got) const;

 private:
  void add_samples(int param, const std::map<int64_t, Versions>& values, bool only_accurate);

  const Kernel& kernel_;
  std::vector<Sample> samples_;
  std::map<int, double> mean_sizes_;  ///< By parameter.
  bool found_nan_ = false;
};

/// The scalar operations for one result of each store, if parameter i repeats after `periods[i]`
/// elements (0 for never).
double work_for_one_result(const Kernel& kernel, std::vector<int64_t> periods,
                           const std::vector<int64_t>& symbols);

}  // namespace snell
