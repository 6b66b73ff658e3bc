// snell-costs: times kernels on a device, and fits the cost model's weights to those timings.
#pragma once

#include <filesystem>
#include <vector>

#include "search/estimate.hpp"
#include "snell/device.hpp"

namespace snell {

/// The longest stage of one candidate. In a file it is a line: the kernel, the two times, and then
/// every number of the Usage.
struct Timing {
  std::string kernel;
  double seconds = 0;
  double rest = 0;  ///< The estimate of the candidate's other stages, and of its launches.
  Usage usage;

  double whole() const { return seconds + rest; }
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
