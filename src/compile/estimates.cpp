#include "compile/estimates.hpp"

#include <atomic>
#include <future>
#include <mutex>

#include "runtime/system.hpp"

namespace snell {
namespace {

/// Calls `task` with each number below `count`. A Space is not thread-safe, so each thread works in
/// its own, and what those have learnt goes into `space` at the end.
void in_parallel(size_t count, Space& space, const std::function<void(size_t, Space&)>& task) {
  std::atomic<size_t> next = 0;
  const std::string known = space.notes();
  const auto work = [&] {
    Space own(space.target());
    own.recall(known);
    for (size_t i = next++; i < count; i = next++) task(i, own);
    return own.notes();
  };
  std::vector<std::future<std::string>> threads(std::min<size_t>(host_cores(), count));
  for (auto& thread : threads) thread = std::async(std::launch::async, work);
  for (auto& thread : threads) space.recall(thread.get());
}

/// Lets one thread estimate a kernel, while others that need the same one wait for it.
class SharedCosts {
 public:
  double cost(const Kernel& kernel, Space& space) {
    std::unique_lock lock(mutex_);
    Entry& entry = entries_[kernel.hash];
    lock.unlock();
    const std::scoped_lock estimating(entry.mutex);
    if (!entry.seconds) entry.seconds = space.cost(kernel);
    return *entry.seconds;
  }

 private:
  struct Entry {
    std::mutex mutex;
    std::optional<double> seconds;
  };
  std::mutex mutex_;
  std::unordered_map<Hash, Entry> entries_;
};

}  // namespace

void estimate_costs_in_parallel(const Graph& graph, Space& space) {
  // Up to half of the threads' estimates are never asked for, which few cores would not repay.
  constexpr int least_cores = 4;
  constexpr int least_nodes_in_part = 100, parts_per_core = 2, overlap = 40;
  const GraphData& data = GraphAccess::data(graph);
  const auto nodes = static_cast<int>(data.nodes.size());
  const int parts = std::min<int>(nodes / least_nodes_in_part, parts_per_core * host_cores());
  if (parts < least_cores || host_cores() < least_cores) return;
  const Regions unfused = lower(data);
  const auto start = [&](size_t part) { return static_cast<int>(part * nodes / parts); };
  SharedCosts costs;
  in_parallel(parts, space, [&](size_t part, Space& own) {
    Regions regions = unfused;
    fuse_part(
        regions, [&](const Kernel& kernel) { return costs.cost(kernel, own); },
        start(part) - overlap, start(part + 1) + overlap);
  });
}

void find_first_choices_in_parallel(const Plan& plan, const Selections& chosen, Space& space) {
  // Each thread derives its kernels' forms again, which a few kernels would not repay.
  constexpr size_t least_kernels = 16;
  std::set<Hash> seen;
  std::vector<Step> alone;
  for (const Step& step : plan.steps) {
    if (chosen.contains(step.hash)) continue;
    for (const auto& kernel : step.kernels) {
      if (!space.knows_first(*kernel) && seen.insert(kernel->hash).second)
        alone.push_back({{kernel}});
    }
  }
  if (alone.size() < least_kernels || host_cores() < 2) return;
  in_parallel(alone.size(), space, [&](size_t i, Space& own) { own.first(alone[i]); });
}

}  // namespace snell
