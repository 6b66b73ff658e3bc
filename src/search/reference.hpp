// What a candidate is checked against: the step's terms before any rewriting, evaluated in f64 for
// a seeded sample of the outputs.
#pragma once

#include "runtime/executable.hpp"
#include "search/trial.hpp"

namespace snell {

/// Called often during long work. It may throw to end it.
using Tick = std::function<void()>;

/// Random floats, and for integers and masks what the step is about to read at `addresses`.
Setup make_setup(const Plan& plan, const Step& step, std::vector<int64_t> symbols, Backend& backend,
                 const std::vector<void*>& addresses);

class Reference {
 public:
  /// Chooses the setup's probes. Throws Error if even one output takes too long to evaluate.
  Reference(const Step& step, Setup& setup, const Tick& tick);

  /// The largest error, relative to the element's size and the others'.
  double deviation(const std::vector<Scalar>& probed) const;
  /// The deviation that rounding alone can explain.
  double tolerance(const Target& target) const;

 private:
  struct Sample {
    DType type;
    std::shared_ptr<const Kernel> kernel;
    std::vector<Scalar> values;
  };
  std::vector<Sample> samples_;  ///< By kernel.
};

}  // namespace snell
