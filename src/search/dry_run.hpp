// Runs a whole program for timing, and restores its state afterwards.
#pragma once

#include "runtime/executable.hpp"

namespace snell {

class DryRun {
 public:
  /// Inputs that `examples` lacks are zeros, at the symbols' typical sizes.
  DryRun(const Plan& plan, Backend& backend, Buffers examples);
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;
  /// Puts the state back.
  ~DryRun();

  const Buffers& inputs() const { return inputs_; }
  /// The seconds of one run. Small states, such as counters and positions, are restored before it.
  double time(Executable& executable);
  /// Likewise, for its outputs.
  Buffers run(Executable& executable);

 private:
  static constexpr size_t small_bytes = 1 << 16;

  void restore(size_t most_bytes);

  Backend& backend_;
  Buffers inputs_;
  std::vector<std::pair<Buffer, Buffer>> saved_;  ///< A state, and its copy.
};

}  // namespace snell
