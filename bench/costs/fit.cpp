// The fit is a descent by random steps of a few weights at a time. A quarter of the kernels are
// left out of it, and the model's quality is judged on those.
#include <cmath>
#include <fstream>
#include <map>
#include <random>
#include <regex>
#include <sstream>

#include "costs.hpp"

namespace snell {
namespace {

using Group = std::vector<Timing>;
using WeightNumbers = std::array<double, sizeof(Weights) / sizeof(double)>;

std::map<std::string, Group> read_timings(const std::filesystem::path& file) {
  std::map<std::string, Group> groups;
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    std::array<std::string, 3> names;
    for (std::string& name : names) std::getline(words, name, '\t');
    Timing timing;
    words >> timing.seconds >> timing.launching;
    UsageNumbers numbers{};
    while (words && !words.eof()) {
      for (double& number : numbers) words >> number;
      timing.stages.push_back(std::bit_cast<Usage>(numbers));
    }
    if (!words || timing.stages.empty())
      fail("{} has a line that is not a timing with {} counts a stage", file.string(),
           numbers.size());
    groups[names[1]].push_back(timing);
  }
  if (groups.empty()) fail("{} has no timings", file.string());
  return groups;
}

/// The logarithm of the chosen candidate's time over the best, if the choice were drawn from those
/// whose estimates are within a few percent of the least. It changes smoothly with the estimates.
double soft_regret(const Group& group, const std::vector<double>& errors) {
  constexpr double temperature = 0.025;
  const double best = std::ranges::min(group, {}, &Timing::seconds).seconds;
  double chances = 0, sum = 0;
  for (size_t i = 0; i < group.size(); i++) {
    const double regret = std::log(group[i].seconds / best);
    const double chance = std::exp(std::clamp(-(regret + errors[i]) / temperature, -300.0, 300.0));
    chances += chance;
    sum += chance * regret;
  }
  return sum / chances;
}

struct Model {
  const Target& target;
  WeightNumbers weights;

  double estimated(const Timing& timing) const {
    double seconds = timing.launching;
    for (const Usage& stage : timing.stages)
      seconds += estimate(
          stage, stage.is_in_stream() ? weights_for(target, true) : std::bit_cast<Weights>(weights),
          target);
    return seconds;
  }

  /// Within a kernel, errors count against each other: they decide which candidate is chosen. An
  /// error that all its candidates share still misleads the planner, and counts for less.
  double loss(const std::vector<Group>& groups) const {
    double total = 0;
    for (const Group& group : groups) {
      std::vector<double> errors;
      double mean = 0;
      for (const Timing& timing : group)
        mean += errors.emplace_back(std::log(estimated(timing) / timing.seconds)) /
                static_cast<double>(group.size());
      for (const double error : errors)
        total += std::log1p(std::pow(5 * (error - mean), 2)) / static_cast<double>(group.size());
      total += 0.5 * std::log1p(std::pow(5 * mean, 2)) + 6 * soft_regret(group, errors);
    }
    return total;
  }

  /// The time of the candidate with the best estimate over the best time, as a geometric mean.
  double regret(const std::vector<Group>& groups) const {
    double sum = 0;
    for (const Group& group : groups) {
      const Timing chosen =
          std::ranges::min(group, {}, [&](const Timing& x) { return estimated(x); });
      sum += std::log(chosen.seconds / std::ranges::min(group, {}, &Timing::seconds).seconds);
    }
    return std::exp(sum / static_cast<double>(groups.size()));
  }
};

/// A weight that the timings say little about stays near its start.
Model fitted(const Model& start, const std::vector<Group>& groups) {
  const auto cost = [&](const Model& model) {
    double drift = 0;
    for (size_t i = 0; i < model.weights.size(); i++)
      drift += std::pow(std::log(model.weights[i] / start.weights[i]), 2);
    return model.loss(groups) + 6 * drift;
  };
  Model model = start;
  double least = cost(model);
  constexpr int tries = 8000;
  std::mt19937_64 random(1);
  std::normal_distribution<> normal;
  for (int i = 0; i < tries; i++) {
    Model other = model;
    const double step = 0.4 * std::pow(0.1, static_cast<double>(i) / tries);
    for (size_t count = 1 + random() % 4; count > 0; count--)
      other.weights[random() % other.weights.size()] *= std::exp(step * normal(random));
    if (const double own = cost(other); own < least)
      std::tie(least, model.weights) = std::pair(own, other.weights);
  }
  return model;
}

void write_weights(const Model& model, const std::filesystem::path& file) {
  const std::regex row(R"(WEIGHT\((\w+), (\S+), (\S+), (\S+)\))");
  const bool is_gpu = model.target.lanes_are_threads;
  std::ifstream lines(file);
  std::string text;
  size_t rows = 0;
  for (std::string line; std::getline(lines, line); text += line + '\n') {
    std::smatch old;
    if (!std::regex_match(line, old, row) || rows++ >= model.weights.size()) continue;
    const std::string value = fmt::format("{:.3g}", model.weights[rows - 1]);
    line = fmt::format("WEIGHT({}, {}, {}, {})", old.str(1), is_gpu ? value : old.str(2),
                       old.str(3), is_gpu ? old.str(4) : value);
  }
  if (rows != model.weights.size())
    fail("{} has {} weights, and this build has {}", file.string(), rows, model.weights.size());
  std::ofstream(file) << text;
}

}  // namespace

void fit(const Target& target, const std::filesystem::path& timings_file,
         const std::filesystem::path& weights_file) {
  std::vector<Group> seen, left_out;
  for (auto& [kernel, group] : read_timings(timings_file))
    (hash_text(kernel) % 4 == 0 ? left_out : seen).push_back(std::move(group));
  const Model before{target, std::bit_cast<WeightNumbers>(weights_for(target))};
  const Model after = fitted(before, seen);
  write_weights(after, weights_file);
  fmt::print("the estimate's choice over the best that was timed, before and after the fit:\n");
  for (const auto& [name, groups] : {std::pair("in the fit", &seen), {"left out", &left_out}}) {
    fmt::print("{:4} kernels {:10}  {:.3f}  {:.3f}\n", groups->size(), name, before.regret(*groups),
               after.regret(*groups));
  }
}

}  // namespace snell
