#include "compile/estimates.hpp"

#include <atomic>
#include <cmath>
#include <condition_variable>
#include <deque>
#include <future>
#include <utility>

#include "runtime/system.hpp"

namespace snell {
namespace {

/// Threads that estimate kernels' costs in the background. A Space is not thread-safe, so each has
/// one of its own, in which later kernels find most of their stages.
class Estimators {
 public:
  explicit Estimators(Space& space) : space_(space) {}
  Estimators(const Estimators&) = delete;
  ~Estimators() {
    const std::scoped_lock lock(mutex_);
    is_over_ = true;
    changed_.notify_all();
  }

  void start(int threads) {
    while (std::ssize(threads_) < threads)
      threads_.push_back(std::async(std::launch::async, [this] { work(); }));
  }
  bool has_begun(const Kernel& kernel) {
    const std::scoped_lock lock(mutex_);
    return begun_.contains(kernel.hash);
  }
  /// Those that are needed take the place of all that are still waiting.
  void add(const std::vector<Kernel>& kernels, bool are_needed) {
    const std::scoped_lock lock(mutex_);
    if (are_needed) waiting_.clear();
    waiting_.insert(waiting_.end(), kernels.begin(), kernels.end());
    changed_.notify_all();
  }
  /// Waits for these, and then tells the Space all that is known. Returns the threads' seconds of
  /// work so far.
  double collect(const std::vector<Kernel>& kernels) {
    std::unique_lock lock(mutex_);
    const auto is_done = [&](const Kernel& kernel) { return done_.contains(kernel.hash); };
    changed_.wait(lock, [&] { return std::ranges::all_of(kernels, is_done); });
    for (auto& [kernel, cost] : std::exchange(news_, {})) space_.learn_cost(kernel, cost.get());
    return seconds_;
  }

 private:
  void work() {
    Space own(space_.target());
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return is_over_ || !waiting_.empty(); });
      if (is_over_) return;
      const Kernel kernel = std::move(waiting_.front());
      waiting_.pop_front();
      if (!begun_.insert(kernel.hash).second) continue;
      lock.unlock();
      const Stopwatch watch;
      std::packaged_task<double()> estimate([&] { return own.cost(kernel); });
      estimate();
      lock.lock();
      news_.emplace_back(kernel.hash, estimate.get_future());
      done_.insert(kernel.hash);
      seconds_ += watch.seconds();
      changed_.notify_all();
    }
  }

  Space& space_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Kernel> waiting_;
  std::set<Hash> begun_, done_;
  std::vector<std::pair<Hash, std::future<double>>> news_;
  double seconds_ = 0;
  bool is_over_ = false;
  std::vector<std::future<void>> threads_;
};

}  // namespace

void estimate_costs_in_parallel(const Graph& graph, Space& space) {
  // Some of the estimates are never asked for, which few cores would not repay.
  constexpr int least_cores = 4;
  constexpr size_t least_nodes = 400;
  const GraphData& data = GraphAccess::data(graph);
  if (data.nodes.size() < least_nodes || host_cores() < least_cores) return;
  const Stopwatch all;
  Estimators estimators(space);
  estimators.start(host_cores() - 1);
  const auto enough = static_cast<size_t>(host_cores());
  Rehearsal kind = Rehearsal::Sure;
  std::vector<Kernel> needed, guessed;
  const CostModel known_cost = [&](const Kernel& kernel) {
    if (space.knows_cost(kernel)) return space.cost(kernel);
    std::vector<Kernel>& wanted = kind == Rehearsal::Sure ? needed : guessed;
    const auto is_in = [&](const auto& list) {
      return std::ranges::count(list, kernel.hash, &Kernel::hash) > 0;
    };
    const bool is_spare =
        kind == Rehearsal::Guessing &&
        (guessed.size() >= enough || is_in(needed) || estimators.has_begun(kernel));
    if (!is_spare && !is_in(wanted)) wanted.push_back(kernel);
    return std::nan("");
  };
  rehearse_fusion(lower(data), known_cost, [&] {
    if (needed.empty()) return Rehearsal::None;
    if (kind == Rehearsal::Sure) {
      estimators.add(needed, true);
      // Meanwhile, find what may be asked for next, for the cores that would be idle.
      if (needed.size() < 2 * enough) return kind = Rehearsal::Guessing;
    }
    estimators.add(std::exchange(guessed, {}), false);
    if (debug_level() >= 3)
      fmt::print(stderr, "{} kernels are estimated together\n", needed.size());
    const double worked = estimators.collect(std::exchange(needed, {}));
    // Each round goes through the whole graph, which a few kernels would not repay for long.
    return kind = all.seconds() < 1 + worked ? Rehearsal::Sure : Rehearsal::None;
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
  std::atomic<size_t> next = 0;
  const std::string known = space.notes();
  const auto work = [&] {
    auto own = std::make_unique<Space>(space.target(), space.libraries());
    own->recall(known);
    for (size_t i = next++; i < alone.size(); i = next++) own->first(alone[i]);
    return own;
  };
  std::vector<std::future<std::unique_ptr<Space>>> threads(
      std::min<size_t>(host_cores(), alone.size()));
  for (auto& thread : threads) thread = std::async(std::launch::async, work);
  for (auto& thread : threads) space.adopt(thread.get());
}

}  // namespace snell
