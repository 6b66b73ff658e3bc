// Chooses which candidates of a step to measure. It starts from the first plan and its alternative
// forms. Two sources then take turns. One goes through every neighbour of the fastest candidate,
// however poor its estimate, and so finds where the cost model is wrong. The other mutates the
// fastest few at random, and keeps the mutants that the cost model ranks best.
#pragma once

#include <unordered_set>

#include "search/space.hpp"

namespace snell {

class Explorer {
 public:
  static constexpr size_t leaders_kept = 8;

  Explorer(Space& space, const Step& step, uint64_t seed)
      : space_(space), step_(step), random_(seed) {}

  /// Candidates to try if the first plan gives wrong results: the few with the best estimates, and
  /// one for each other choice of forms.
  std::vector<Candidate> replacements() const;
  /// The first candidates to measure: up to `count` alternatives with good estimates, and each
  /// vendor library's kernel.
  std::vector<Candidate> open(size_t count);
  /// A candidate near the leaders that has not been proposed before; nothing if this attempt finds
  /// none. Call `record` at least once first.
  std::optional<Candidate> grow();
  void record(const Candidate& candidate, double seconds);
  size_t proposed() const { return proposed_.size(); }

 private:
  /// The other forms and kinds of schedule, by their estimates.
  std::multimap<double, Candidate> alternatives() const;
  std::optional<Candidate> mutant();

  Space& space_;
  const Step& step_;
  Random random_;
  std::multimap<double, Candidate> leaders_;     ///< The fastest candidates, by their seconds.
  std::multimap<double, Candidate> neighbours_;  ///< Of the fastest, by their estimates.
  bool takes_neighbour_ = false;
  std::unordered_set<std::string> proposed_;
};

}  // namespace snell
