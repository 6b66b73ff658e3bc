// A quick estimate of a split, for the search: each heavy node at the device's limits, and each
// collective at its link's.
#pragma once

#include "placement.hpp"
#include "snell/distributed.hpp"

namespace snell::distributed {

struct Cost {
  double seconds = 0;
  std::vector<Plan::Run> runs;
  /// The most of any stage: in all, of buffers and inputs, and of constants.
  double bytes = 0, kept_bytes = 0, constant_bytes = 0;
  std::vector<double> kernel_seconds;  ///< By stage.
};

/// How often a group's members hear from another in a collective, one time after another.
int hops(int members);
/// The share of a tensor that each member sends in a sum of it.
double sum_traffic(int members);

class CostModel {
 public:
  CostModel(const Analysis& analysis, const Cluster& cluster, Report limits);

  /// `scale` multiplies the kernels' times, where better is known of them.
  Cost of(const Mesh& mesh, const std::vector<Place>& places, double scale = 1) const;
  /// By node: the mean of its shares of the time and of the buffers' bytes, on one device.
  const std::vector<double>& weights() const { return weights_; }

 private:
  class Tally;
  double seconds_of(int id, const Mesh& mesh, const Place& place) const;

  const Analysis& analysis_;
  Cluster cluster_;
  Report limits_;
  std::vector<double> stored_;  ///< By node: its bytes, or none if it is likely to be fused away.
  std::vector<double> weights_;
};

}  // namespace snell::distributed
