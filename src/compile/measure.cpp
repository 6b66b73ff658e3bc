// Times each kernel of a program as it stands, in the order of a real run.
#include <algorithm>
#include <numeric>

#include "compile/program.hpp"
#include "runtime/system.hpp"
#include "search/dry_run.hpp"

namespace snell {
namespace {

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// A step that is timed alone also pays for starting and waiting, which a run pays only once. So
/// the same amount is taken from each, to make them add up to the time of a whole run.
void remove_overhead(std::vector<double>& steps, double whole) {
  constexpr double most_of_shortest = 0.9;
  if (steps.empty()) return;
  const double excess = std::accumulate(steps.begin(), steps.end(), 0.0) - whole;
  const double overhead = std::clamp(excess / static_cast<double>(steps.size()), 0.0,
                                     most_of_shortest * std::ranges::min(steps));
  for (double& seconds : steps) seconds -= overhead;
}

/// By step: the median of several runs.
std::vector<double> time_steps(Executable& executable, DryRun& dry_run) {
  constexpr size_t most_runs = 15;
  constexpr double enough_seconds = 2;
  dry_run.time(executable);  // It warms the caches, and maps the pages.
  std::vector<double> wholes;
  std::vector<std::vector<double>> samples(executable.plan().steps.size());
  for (const Stopwatch watch;
       wholes.empty() || (wholes.size() < most_runs && watch.seconds() < enough_seconds);) {
    const std::vector<double> run = executable.time_steps(dry_run.inputs());
    for (size_t step = 0; step < run.size(); step++) samples[step].push_back(run[step]);
    wholes.push_back(dry_run.time(executable));
  }
  std::vector<double> steps;
  for (const std::vector<double>& each : samples) steps.push_back(median(each));
  remove_overhead(steps, median(wholes));
  return steps;
}

}  // namespace

Report Program::measure(const Buffers& examples) const {
  Data& own = data();
  Backend& backend = *own.device.backend();
  if (const std::string obstacle = backend.obstacle(own.instruction_set); !obstacle.empty())
    fail("cannot measure, since {}", obstacle);
  DryRun dry_run(own.executable.plan(), backend, examples);
  const std::vector<double> seconds = time_steps(own.executable, dry_run);
  own.executable.free_arena();

  std::map<std::string, double> by_name;
  for (size_t step = 0; step < seconds.size(); step++)
    by_name[hex(own.executable.plan().steps[step].hash)] += seconds[step];
  Report report = own.report;
  for (KernelReport& kernel : report.kernels)
    kernel.measured_seconds = by_name[kernel.name] / kernel.count;
  return report;
}

}  // namespace snell
