// Runs of a whole program that leave no trace in its state.
#pragma once

#include "runtime/executable.hpp"

namespace snell {

class Rehearsal {
 public:
  /// Inputs that `examples` lacks are zeros, at the symbols' typical sizes.
  Rehearsal(Executable& executable, Backend& backend, Buffers examples);
  Rehearsal(const Rehearsal&) = delete;
  Rehearsal& operator=(const Rehearsal&) = delete;
  /// Puts the state back.
  ~Rehearsal();

  const Buffers& inputs() const { return inputs_; }
  /// The seconds of one run, from the same counters and positions each time.
  double time();

 private:
  void restore(size_t most_bytes);

  Executable& executable_;
  Backend& backend_;
  Buffers inputs_;
  std::vector<std::pair<Buffer, Buffer>> saved_;  ///< A state, and its copy.
};

}  // namespace snell
