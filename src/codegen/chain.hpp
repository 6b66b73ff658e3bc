// The text of a chain: one kernel that runs launches of several kinds as its stages. Which stages
// there are, and in what order, is in its arguments.
#pragma once

#include "codegen/source.hpp"

namespace snell {

/// A launch's text as a stage of a chain.
struct StageSource {
  Source source;  ///< Its `shared_bytes` are those of one job, without a stream's ring.
  int words = 0;  ///< Of its arguments.
  int64_t usual_jobs = 0;
  bool streams = false;
};

/// The limits that a stage's schedule must keep to.
Target within_chain(Target target);
/// The parts must keep to those limits, and have no rings but a stream's.
StageSource generate_stage(const std::vector<Part>& parts, int addresses, const Target& target);
/// A stage's kind is its place in `kinds`. The kernel takes `words` of arguments.
Source generate_chain(std::span<const StageSource> kinds, size_t words, const Target& target);

}  // namespace snell
