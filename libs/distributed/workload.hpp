// Graphs that are split together. A choice is in the first one's colours, and reaches the others
// through the buffers and inputs that they have in common with it.
#pragma once

#include "cost.hpp"

namespace snell::distributed {

class Subject {
 public:
  /// `first` is null for the first itself.
  Subject(const Job& job, const Subject* first, const Cluster& cluster, const Report& limits);

  /// With its buffers in those homes.
  std::vector<Place> places(const Choice& choice, const Homes& homes) const;
  /// With its buffers where the first one's will be.
  std::vector<Place> places(const Choice& choice) const;
  const std::vector<int>& stages(int count) const;

  Analysis analysis;
  CostModel model;
  double runs;
  std::string name;

 private:
  Choice own_choice(const Choice& choice) const;

  const Subject* first_;
  std::map<int, int> common_;        ///< From a buffer or an input to the first graph's.
  std::multimap<int, int> colours_;  ///< From the first graph's to its own.
  mutable std::map<int, std::vector<int>> stages_;
};

using Workload = std::deque<Subject>;

/// The times add up by each graph's runs. They share buffers, and each has its own intermediates.
Cost total_cost(const Workload& workload, const std::function<Cost(const Subject&)>& cost_of);
Cost total_cost(const Workload& workload, const Choice& choice);

}  // namespace snell::distributed
