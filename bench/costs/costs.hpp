// snell-costs: times kernels on a device, and fits the cost model's weights to those timings.
#pragma once

#include <filesystem>
#include <vector>

#include "search/estimate.hpp"
#include "snell/device.hpp"

namespace snell {

/// One candidate. In a file it is a line, with tabs: the graph, the kernel, the candidate, the two
/// times, and then every number of each stage's Usage.
struct Timing {
  double seconds = 0;
  double launching = 0;  ///< The estimate of its launches.
  std::vector<Usage> stages;
};
using UsageNumbers = std::array<double, sizeof(Usage) / sizeof(double)>;

/// Prints timings of up to `count` candidates for each kernel of the graphs, for so many seconds.
void record(const Device& device, const std::vector<std::string>& graphs, size_t count,
            double seconds);

/// Fits the weights for the target's family, rewrites their column in `weights_file`, and prints
/// how good the model's choices are.
void fit(const Target& target, const std::filesystem::path& timings_file,
         const std::filesystem::path& weights_file);

}  // namespace snell
