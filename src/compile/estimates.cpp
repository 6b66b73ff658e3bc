#include "compile/estimates.hpp"

#include <atomic>
#include <cmath>
#include <future>
#include <thread>
#include <utility>

#include "runtime/system.hpp"

namespace snell {
namespace {

/// A Space is not thread-safe, so each thread works in one of its own. It keeps that from one call
/// to the next, since a later kernel has most of its stages in common with earlier ones.
class Helpers {
 public:
  explicit Helpers(Space& space) : space_(space) {}
  Helpers(const Helpers&) = delete;
  /// Freeing what they have derived takes a twentieth as long as deriving it.
  ~Helpers() {
    std::vector<std::jthread> threads;
    for (std::unique_ptr<Space>& own : spaces_) threads.emplace_back([&own] { own.reset(); });
  }

  /// Calls `task` with each number below `count`. The threads' notes go into the main Space.
  void run(size_t count, const std::function<void(size_t, Space&)>& task) {
    const size_t wanted = std::min<size_t>(host_cores(), count);
    while (spaces_.size() < wanted)
      spaces_.push_back(std::make_unique<Space>(space_.target(), space_.libraries()));
    std::atomic<size_t> next = 0;
    const std::string known = space_.notes();
    const auto work = [&](Space* own) {
      own->recall(known);
      for (size_t i = next++; i < count; i = next++) task(i, *own);
      return own->notes();
    };
    std::vector<std::future<std::string>> threads;
    for (size_t i = 0; i < wanted; i++)
      threads.push_back(std::async(std::launch::async, work, spaces_[i].get()));
    for (auto& thread : threads) space_.recall(thread.get());
  }

  /// So do the forms that they have derived.
  void hand_over() {
    for (std::unique_ptr<Space>& own : std::exchange(spaces_, {})) space_.adopt(std::move(own));
  }

 private:
  Space& space_;
  std::vector<std::unique_ptr<Space>> spaces_;
};

}  // namespace

void estimate_costs_in_parallel(const Graph& graph, Space& space) {
  // Some of the estimates are never asked for, which few cores would not repay.
  constexpr int least_cores = 4;
  constexpr size_t least_nodes = 400;
  const GraphData& data = GraphAccess::data(graph);
  if (data.nodes.size() < least_nodes || host_cores() < least_cores) return;
  const Stopwatch all;
  Helpers helpers(space);
  double estimating = 0;
  std::vector<Kernel> wanted;
  size_t most_wanted = SIZE_MAX;
  const CostModel known_cost = [&](const Kernel& kernel) {
    if (space.knows_cost(kernel)) return space.cost(kernel);
    if (wanted.size() < most_wanted && std::ranges::count(wanted, kernel.hash, &Kernel::hash) == 0)
      wanted.push_back(kernel);
    return std::nan("");
  };
  rehearse_fusion(lower(data), known_cost, [&] {
    if (wanted.empty()) return Rehearsal::None;
    // Cores that would be idle estimate what may be asked for next.
    const size_t enough = size_t{2} * host_cores();
    if (std::exchange(most_wanted, SIZE_MAX) == SIZE_MAX && wanted.size() < enough) {
      most_wanted = enough;
      return Rehearsal::Guessing;
    }
    if (debug_level() >= 3)
      fmt::print(stderr, "{} kernels are estimated together\n", wanted.size());
    const Stopwatch round;
    helpers.run(wanted.size(), [&](size_t i, Space& own) { own.cost(wanted[i]); });
    estimating += round.seconds();
    wanted.clear();
    // Each round goes through the whole graph, which a few kernels would not repay for long.
    return all.seconds() < 1 + 2 * estimating ? Rehearsal::Sure : Rehearsal::None;
  });
}

void find_first_choices_in_parallel(const Plan& plan, Space& space) {
  // Each thread derives its kernels' forms again, which a few kernels would not repay.
  constexpr size_t least_kernels = 16;
  std::set<Hash> seen;
  std::vector<Step> alone;
  for (const Step& step : plan.steps) {
    for (const auto& kernel : step.kernels) {
      if (!space.knows_first(*kernel) && seen.insert(kernel->hash).second)
        alone.push_back({{kernel}});
    }
  }
  if (alone.size() < least_kernels || host_cores() < 2) return;
  Helpers helpers(space);
  helpers.run(alone.size(), [&](size_t i, Space& own) { own.first(alone[i]); });
  helpers.hand_over();
}

}  // namespace snell
