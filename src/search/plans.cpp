#include "search/plans.hpp"

#include <atomic>
#include <future>
#include <mutex>
#include <thread>

#include "runtime/binaries.hpp"
#include "search/compiler_pool.hpp"
#include "search/dry_run.hpp"
#include "search/tester.hpp"

namespace snell {
namespace {

/// The share of the budget that plans may take. The rest is for their kernels.
constexpr double share_of_plans = 0.35;
/// A rival must win by more than the noise of timing.
constexpr double least_gain = 0.01;

struct TimeIsUp {};

struct Rival {
  Decisions decisions;
  Planned planned;
  std::optional<Decisions::Change> change;  ///< From the best plan at the time.
  Hash name = 0;                            ///< Of its steps, in order.
  double estimate = 0, seconds = INFINITY;
};

class PlanSearch {
 public:
  PlanSearch(Hash key, const Planner& planner, Space& space, Results& results,
             const CompileOptions& options, const Device& device)
      : key_(key),
        planner_(planner),
        space_(space),
        results_(results),
        options_(options),
        device_(device),
        backend_(*device.backend()),
        compilers_(backend_),
        runner_(backend_) {}

  std::atomic<bool> is_stopped = false;

  SearchProgress progress() {
    const std::scoped_lock lock(mutex_);
    progress_.elapsed_seconds = watch_.seconds();
    return progress_;
  }

  Decisions run(Decisions start) {
    best_ = make_rival(std::move(start));
    if (!has_time() || (best_.decisions.open.empty() && !best_.decisions.stores_all))
      return best_.decisions;
    for (const Hash name : results_.tried(key_)) seen_.insert(name);
    seen_.insert(best_.name);
    // Memory is a constraint: a plan may not buy speed with tensors far larger than its own.
    most_bytes_ = 2 * static_cast<double>(best_.planned.arena_bytes);
    for (const Slot& slot : best_.planned.plan.slots) {
      if (slot.kind == Slot::Kind::Input || slot.kind == Slot::Kind::Output)
        most_bytes_ += 4 * typical_bytes(slot.param);
    }
    // The search of kernels checks the first plan's steps, if they are still there.
    for (const Step& step : best_.planned.plan.steps) checked_.insert(step.hash);
    submit(best_);
    if (!measure(best_)) return best_.decisions;
    note_best();
    save({});
    list_changes({});
    while (has_time()) {
      propose();
      if (waiting_.empty()) break;
      race();
    }
    return best_.decisions;
  }

 private:
  double seconds_left() const {
    return share_of_plans * options_.search.count() - watch_.seconds();
  }
  bool has_time() const { return !is_stopped && seconds_left() > 0; }
  size_t batch_size() const { return std::max<size_t>(compilers_.size() / 2, 2); }

  Rival make_rival(Decisions decisions, std::optional<Decisions::Change> change = std::nullopt) {
    if (change) decisions.overruled[change->first] = change->second;
    std::erase_if(decisions.overruled,
                  [](const auto& x) { return x.second == Decisions::Estimated; });
    decisions.open.clear();
    Planned planned = planner_(decisions);
    Rival rival{std::move(decisions), std::move(planned), change};
    for (const Step& step : rival.planned.plan.steps) {
      rival.name = mix(rival.name, step.hash);
      if (!step.at_load)
        rival.estimate += space_.estimate(step, rival.planned.selections.at(step.hash).candidate);
    }
    return rival;
  }

  /// Lists the best plan's changes, the most promising last. `gainers` have beaten an earlier one.
  void list_changes(const std::vector<Decisions::Change>& gainers) {
    std::multimap<double, Decisions::Change> by_promise;
    for (const auto& [change, stake] : best_.decisions.open) {
      // A change cannot win if its own bytes take longer than the kernels that it would speed up.
      const double promise = stake.seconds - stake.bytes / space_.target().bandwidth;
      if (promise > 0 && !lost_.contains(change)) by_promise.emplace(promise, change);
    }
    changes_.clear();
    for (const auto& [promise, change] : by_promise) changes_.emplace_back(change);
    changes_.insert(changes_.end(), gainers.begin(), gainers.end());
    // No change stands for leaving every decision to the cost model.
    if (best_.decisions.stores_all) changes_.emplace_back();
    waiting_.clear();
  }

  /// Plans rivals until there are some to choose among, or half of the time that is left has gone.
  void propose() {
    const double until = seconds_left() / 2;
    while (!changes_.empty() && waiting_.size() < 2 * batch_size() && has_time() &&
           (waiting_.empty() || seconds_left() > until)) {
      const std::optional<Decisions::Change> change = changes_.back();
      changes_.pop_back();
      try {
        Rival rival = make_rival(change ? best_.decisions : Decisions(), change);
        const bool fits = static_cast<double>(rival.planned.arena_bytes) <= most_bytes_;
        if (fits && 5 * rival.estimate < seconds_left() && seen_.insert(rival.name).second)
          waiting_.push_back(std::move(rival));
      } catch (const Error& error) {
        drop(error);
      }
    }
    std::ranges::sort(waiting_, std::greater(), &Rival::estimate);
  }

  /// Times the rivals with the best estimates, and takes the fastest if it beats the best plan.
  void race() {
    std::vector<Rival> rivals;
    for (; rivals.size() < batch_size() && !waiting_.empty(); waiting_.pop_back())
      rivals.push_back(std::move(waiting_.back()));
    submit(best_);
    for (Rival& rival : rivals) submit(rival);
    // On a GPU, the rivals that are built can be timed while the others still compile.
    while (backend_.shares_host_memory() && has_time() && compilers_.poll()) pause();
    if (!measure(best_)) {
      is_stopped = true;
      return;
    }
    note_best();
    std::vector<Result> trials;
    for (Rival& rival : rivals) {
      if (!measure(rival)) continue;
      trials.push_back({rival.decisions.str(), rival.name, rival.seconds});
      if (rival.change && rival.seconds > (1 - least_gain) * best_.seconds)
        lost_.insert(*rival.change);
    }
    std::erase_if(rivals,
                  [&](const Rival& x) { return x.seconds > (1 - least_gain) * best_.seconds; });
    std::ranges::sort(rivals, std::greater(), &Rival::seconds);
    if (!rivals.empty()) {
      best_ = std::move(rivals.back());
      rivals.pop_back();
      std::vector<Decisions::Change> gainers;
      for (const Rival& rival : rivals) {
        if (rival.change) gainers.push_back(*rival.change);
      }
      list_changes(gainers);
      note_best();
    }
    save(trials);
  }

  void save(const std::vector<Result>& trials) {
    results_.save(key_, trials, {best_.decisions.str(), best_.name, best_.seconds});
  }

  static void pause() { std::this_thread::sleep_for(std::chrono::milliseconds(2)); }

  /// Takes each step's machine code from the cache, or has it compiled.
  void submit(Rival& rival) {
    for (auto& [hash, selection] : rival.planned.selections) {
      selection.binaries.clear();
      for (const Source& launch : selection.draft.launches) {
        if (auto binary = find_binary(backend_, launch.text)) {
          selection.binaries.push_back(std::move(*binary));
          kept_.insert(hash_text(launch.text));
        }
      }
      if (selection.binaries.size() < selection.draft.launches.size())
        compilers_.submit(selection.draft);
    }
  }

  /// Returns false if there was no time, or the plan cannot run.
  bool measure(Rival& rival) try {
    std::map<Hash, Routine> routines;
    for (auto& [hash, selection] : rival.planned.selections) {
      const std::vector<Source>& launches = selection.draft.launches;
      for (; selection.binaries.size() < launches.size(); pause()) {
        if (!has_time()) return false;
        compilers_.poll();
        if (auto binaries = compilers_.binaries(selection.draft)) selection.binaries = *binaries;
      }
      if (std::ranges::count(selection.binaries, "") > 0) fail("a kernel does not compile");
      for (size_t i = 0; i < launches.size(); i++) {
        if (kept_.insert(hash_text(launches[i].text)).second)
          keep_binary(backend_, launches[i].text, selection.binaries[i]);
      }
      routines[hash] = selection.draft.load(backend_, selection.binaries);
    }
    if (!has_time()) return false;
    Executable executable(rival.planned.plan, device_, std::move(routines));
    if (!dry_run_) dry_run_.emplace(executable.plan(), backend_, options_.examples);
    check_new_steps(executable, rival.planned.selections);
    rival.seconds = INFINITY;
    const Stopwatch timing;
    for (int run = 0; run < 2 || (run < 50 && timing.seconds() < 0.05); run++)
      rival.seconds = std::min(rival.seconds, dry_run_->time(executable));
    if (debug_level() >= 3) {
      fmt::print(stderr, "{}: {} steps in {:.1f} us, estimated {:.1f} [{:.2f} s]\n",
                 rival.decisions.str(), executable.plan().steps.size(), 1e6 * rival.seconds,
                 1e6 * rival.estimate, watch_.seconds());
    }
    const std::scoped_lock lock(mutex_);
    progress_.plans += &rival != &best_ || progress_.plans == 0 ? 1 : 0;
    return rival.seconds > 0;
  } catch (const Error& error) {
    // The search of kernels reports what is wrong with the first plan, and mends it.
    if (&rival != &best_) drop(error);
    return false;
  } catch (const TimeIsUp&) {
    return false;
  }

  /// Runs the plan once. A step that is new first runs in a worker, where it can do no harm, and
  /// is compared with its terms. Throws Error if it fails there.
  void check_new_steps(Executable& executable, Selections& selections) {
    const Plan& plan = executable.plan();
    if (std::ranges::all_of(plan.steps, [&](const Step& x) { return checked_.contains(x.hash); }))
      return;
    const Buffers& inputs = dry_run_.value().inputs();
    const std::vector<int64_t> symbols = plan.signature.bind(inputs);
    const auto tick = [this] {
      if (!has_time()) throw TimeIsUp();
    };
    executable.trace(inputs, [&](const Step& step, const std::vector<void*>& addresses) {
      Selection& selection = selections.at(step.hash);
      if (!selection.result && !checked_.contains(step.hash)) {
        runner_.forget_setup();
        // Against a time that it cannot beat, it is timed as briefly as can be.
        Tester(space_, step, make_setup(plan, step, symbols, backend_, addresses), runner_, tick)
            .measure(selection, 1e-9);
      }
      checked_.insert(step.hash);
    });
  }

  void drop(const Error& error) {
    if (debug_level() >= 3) fmt::print(stderr, "a plan is dropped: {}\n", error.what());
    const std::scoped_lock lock(mutex_);
    progress_.dropped++;
  }

  void note_best() {
    const std::scoped_lock lock(mutex_);
    if (progress_.first_seconds == 0) progress_.first_seconds = best_.seconds;
    progress_.best_seconds = std::min(best_.seconds, progress_.first_seconds);
  }

  Hash key_;
  const Planner& planner_;
  Space& space_;
  Results& results_;
  const CompileOptions& options_;
  const Device& device_;
  Backend& backend_;
  Stopwatch watch_;
  CompilerPool compilers_;
  Worker runner_;
  std::optional<DryRun> dry_run_;

  Rival best_;
  double most_bytes_ = 0;
  std::vector<std::optional<Decisions::Change>> changes_;  ///< Not yet planned.
  std::vector<Rival> waiting_;                             ///< Planned, and not yet timed.
  std::set<Decisions::Change> lost_;
  std::set<Hash> seen_;     ///< The plans that have been proposed, here or by an earlier search.
  std::set<Hash> checked_;  ///< The steps that need no check here.
  std::set<Hash> kept_;     ///< The sources whose machine code is in the cache.

  std::mutex mutex_;  ///< For the progress.
  SearchProgress progress_{.budget_seconds = options_.search.count()};
};

}  // namespace

std::optional<Decisions> stored_decisions(Hash key, Results& results) {
  const std::vector<Results::Winner> winners = results.winners(key);
  if (winners.empty()) return std::nullopt;
  return Decisions::parse(winners[0].result.candidate);
}

/// Planning takes long between two chances to report, so it runs on a thread of its own.
SearchProgress search_plans(Decisions& decisions, Hash key, const Planner& planner, Space& space,
                            Results& results, const CompileOptions& options, const Device& device,
                            bool& goes_on) {
  if (find_worker().empty()) return {};
  PlanSearch search(key, planner, space, results, options, device);
  auto best = std::async(std::launch::async, [&] { return search.run(decisions); });
  while (best.wait_for(std::chrono::milliseconds(100)) == std::future_status::timeout) {
    if (goes_on && options.on_progress && !options.on_progress(search.progress())) {
      search.is_stopped = true;
      goes_on = false;
    }
  }
  decisions = best.get();
  return search.progress();
}

}  // namespace snell
