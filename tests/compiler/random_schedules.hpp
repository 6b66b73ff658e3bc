// Building a graph in a seeded random way: any fusion, any form of each kernel, any legal schedule.
#pragma once

#include <gtest/gtest.h>

#include "backends/cuda/cuda.hpp"
#include "comparison.hpp"
#include "search/space.hpp"

/// The seeds that $SNELL_TEST_SEEDS names as "first:count", or else the first `count`.
std::vector<uint64_t> test_seeds(uint64_t count);

/// "cpu", "host_cuda", "gpu" for every real GPU, or a CPU's instruction set with '_' for '-'. There
/// may be none. "ampere_gpu" is every real GPU with the prelude of those that have no copy engine.
std::vector<snell::Device> devices_of_kind(const std::string& kind);
std::string why_missing(const std::string& kind);

/// A part for a nest of one axis, with these digits and parameters 0 and 1.
snell::Part part_with(const snell::Nest& nest, const snell::Digits& digits,
                      const snell::Target& target);

/// Skips the test if there is no NVRTC.
void expect_nvrtc_builds(const std::vector<std::string>& sources,
                         const snell::CudaHardware& hardware);

/// The largest error, over the root mean square of what is expected.
double error_of(const snell::Buffer& actual, const snell::Buffer& expected);

/// Whether operands go through shared memory wherever a schedule for that is found.
enum class Staged : uint8_t { ByChance, Anyhow };

class RandomSchedules {
 public:
  /// An even seed plans with the cost model, and an odd one with random costs.
  /// With a `preferred` rule, kernels fuse as long as they keep a form from it, and take one.
  RandomSchedules(const snell::Graph& graph, const snell::Target& target, uint64_t seed,
                  std::string_view preferred = {}, Staged staged = Staged::ByChance);

  /// For a plan of one step: takes this candidate in place of the random one.
  void pin(const std::string& text);

  /// Whether some kernel's form was derived by the rule.
  bool uses(std::string_view rule);

  std::vector<std::string> sources() const;
  /// With `in_place`, inputs and outputs are each in an allocation of their own on the device.
  Runner runner(const snell::Device& device, bool in_place) const;
  /// Whether each step's candidate is read back from its printed form.
  ::testing::AssertionResult parse_back();
  /// The plan, with each step's terms and schedule.
  std::string str();

 private:
  snell::Space space_;
  snell::Plan plan_;
  std::map<snell::Hash, snell::Candidate> candidates_;
  std::map<snell::Hash, snell::Draft> drafts_;
};
