// Which candidates of a step to measure. They form a tree whose root is the first plan, and whose
// edges are a few moves. It grows from its fastest nodes, with the cost model as the prior.
#pragma once

#include <unordered_set>

#include "search/space.hpp"

namespace snell {

class Explorer {
 public:
  static constexpr size_t leaders_kept = 8;

  Explorer(Space& space, const Step& step, uint64_t seed)
      : space_(space), step_(step), random_(seed) {}

  /// What to try in place of a first plan that is wrong: the likeliest few, and then other forms.
  std::vector<Candidate> replacements() const;
  /// The root's first children: up to `count` promising alternatives, and every library's.
  std::vector<Candidate> open(size_t count);
  /// A new child of a leader, unless this try finds none. Something must have been recorded.
  std::optional<Candidate> grow();
  void record(const Candidate& candidate, double seconds);
  size_t proposed() const { return proposed_.size(); }

 private:
  /// The other forms and kinds of schedule, by their estimates.
  std::multimap<double, Candidate> alternatives() const;

  Space& space_;
  const Step& step_;
  Random random_;
  std::multimap<double, Candidate> leaders_;  ///< By their seconds.
  std::unordered_set<std::string> proposed_;
};

}  // namespace snell
