// The search's main loop. It picks the step with the most run time per candidate tried so far, and
// asks that step's explorer for more candidates. They are compiled on all cores and timed one by
// one. baseline.cpp finds where each step starts, and confirmation.cpp makes the final choice.
#include "search/search.hpp"

#include <future>
#include <list>
#include <thread>

#include "runtime/binaries.hpp"
#include "search/chaining.hpp"

namespace snell {
namespace {

/// The share of the budget that is kept for timing the whole program.
constexpr double whole_program_share = 0.3;
/// What is kept for building and timing a chain. A trial that is cut short is wasted, so a budget
/// that cannot spare all of it has none.
constexpr double chain_seconds = 12, least_budget_for_chain = 40;
/// In seconds. A slower program is not timed whole: too few runs would fit in the budget, and one
/// of them could overrun the deadline.
constexpr double longest_timed_program = 0.05;

class Search {
 public:
  explicit Search(SearchState& state)
      : state_(state), compilers_(state.backend), runner_(state.backend) {}

  SearchProgress run() {
    DryRun dry_run(state_.executable.plan(), state_.backend, state_.options.examples);
    const double end = state_.deadline;
    bool tries_chain = false;
    until_stopped([&] {
      collect_steps(dry_run);
      double whole = 0;
      for (const auto& [hash, tuned] : state_.steps) whole += tuned.count * tuned.seconds();
      const bool confirms =
          whole < longest_timed_program && state_.executable.plan().steps.size() > 1;
      for (auto& [hash, tuned] : state_.steps) {
        const Selection& stored = state_.selections.at(hash);
        tuned.keeps_baseline = confirms && stored.result && stored.draft.has_stream;
      }
      tries_chain = confirms && end >= least_budget_for_chain && may_gain_by_chain(state_);
      if (tries_chain) state_.deadline -= chain_seconds;
      explore(state_.deadline * (confirms ? 1 - whole_program_share : 1));
      if (confirms) confirm_leaders(state_, dry_run);
    });
    for (const auto& [hash, tuned] : state_.steps) {
      Selection& chosen = state_.selections.at(hash);
      chosen.was_searched = tuned.finished || tuned.leaders.size() > 1;
      for (size_t i = 0; i < chosen.binaries.size(); i++)
        keep_binary(state_.backend, chosen.draft.launches[i].text, chosen.binaries[i]);
      state_.install(hash, chosen);
    }
    state_.deadline = end;
    if (tries_chain) until_stopped([&] { try_chain(state_, dry_run, compilers_); });
    return state_.updated_progress();
  }

 private:
  static void until_stopped(const std::function<void()>& work) {
    try {
      work();
    } catch (const SearchState::Stop&) {  // NOLINT(bugprone-empty-catch): keep the results so far
    }
  }

  /// Hands more work to the compiler processes while a candidate is being checked.
  void poll_compilers() {
    if (since_polled_.seconds() < 0.005) return;
    compilers_.poll();
    since_polled_ = {};
  }

  /// Runs the program once, to list its steps and capture the arguments of each.
  void collect_steps(const DryRun& dry_run) {
    const std::vector<int64_t> symbols = state_.executable.plan().signature.bind(dry_run.inputs());
    state_.executable.trace(
        dry_run.inputs(), [&](const Step& step, const std::vector<void*>& addresses) {
          state_.tick();
          TunedStep& tuned = state_.steps[step.hash];
          if (tuned.count++ > 0) return;
          tuned.step = &step;
          tuned.finished = state_.options.steering.pins.contains(hex(step.hash));
          for (TunedStep::Group& group : tuned.groups)
            group.explorer = std::make_unique<Explorer>(state_.space, step, random_());
          tuned.tester = std::make_unique<Tester>(
              state_.space, step,
              make_setup(state_.executable.plan(), step, symbols, state_.backend, addresses),
              runner_, [this] {
                state_.tick();
                poll_compilers();
              });
          const Selection& first = state_.selections.at(step.hash);
          tuned.first_seconds =
              first.result ? first.seconds() : state_.space.estimate(step, first.candidate);
        });
  }

  void explore(double until) {
    const auto priority = [](const auto& entry) {
      const TunedStep& tuned = entry.second;
      return tuned.finished
                 ? 0
                 : tuned.count * tuned.seconds() / static_cast<double>(tuned.proposed() + 1);
    };
    // When kernels run on the host's cores, compiling at the same time would spoil their timing.
    const bool compiles_meanwhile = !state_.backend.shares_host_memory();
    while (!state_.steps.empty() && state_.watch.seconds() < until) {
      state_.tick();
      const bool building = compilers_.poll();
      TunedStep& tuned = std::ranges::max_element(state_.steps, {}, priority)->second;
      if (pending_.size() < (compiles_meanwhile ? compilers_.size() : 1) && !tuned.finished) {
        tuned.baseline ? enqueue_mutants(tuned) : start_tuning(tuned);
      } else if (pending_.empty()) {
        return;
      } else if ((building && !compiles_meanwhile) || !measure_next()) {
        std::this_thread::sleep_for(std::chrono::milliseconds(2));
      }
    }
  }

  /// Measures the step's baseline, and queues its first candidates.
  void start_tuning(TunedStep& tuned) {
    const Step& step = *tuned.step;
    const std::optional<Selection> baseline = find_baseline(state_, tuned);
    state_.replacing = false;
    tuned.finished = !baseline;
    if (!baseline) return;
    state_.progress.measured++;
    tuned.first_seconds = baseline->seconds();
    tuned.leaders = {*baseline};
    tuned.record(*baseline);
    tuned.baseline = baseline;
    state_.log(step, baseline->candidate,
               fmt::format("{:.2f} us at the start", 1e6 * tuned.first_seconds));
    state_.choose(step, *baseline, {baseline->result.value_or(Result())});
    for (const Hash source : state_.results.tried(state_.space.key(step)))
      tuned.tried.insert(source);
    enqueue(tuned, tuned.groups[0].explorer->open(2 * batch_size()));
  }

  size_t batch_size() const { return std::max<size_t>(compilers_.size(), 4); }

  /// Queues candidates to be compiled. Their source is generated in parallel, since one thread
  /// could not keep the compiler processes busy.
  void enqueue(TunedStep& tuned, const std::vector<Candidate>& candidates) {
    std::vector<std::future<Draft>> drafts;
    for (const Candidate& candidate : candidates)
      drafts.push_back(std::async(std::launch::async,
                                  [&] { return state_.space.draft(*tuned.step, candidate); }));
    for (size_t i = 0; i < drafts.size(); i++) {
      Draft draft = drafts[i].get();
      if (!tuned.tried.insert(code_hash(draft, state_.space.target())).second) continue;
      compilers_.submit(draft);
      pending_.emplace_back(&tuned, Selection{candidates[i], std::move(draft)});
    }
  }

  /// Queues several new candidates at once, since switching the runner to another step is slow.
  void enqueue_mutants(TunedStep& tuned) {
    std::vector<Candidate> mutants;
    for (size_t tries = 0; mutants.size() < batch_size() && tries < 40 * batch_size(); tries++) {
      state_.tick();
      if (auto mutant = tuned.next_explorer().grow()) mutants.push_back(std::move(*mutant));
    }
    tuned.finished = mutants.empty();
    enqueue(tuned, mutants);
  }

  /// Measures the oldest candidate that is built, if there is one.
  bool measure_next() {
    for (auto entry = pending_.begin(); entry != pending_.end(); ++entry) {
      auto binaries = compilers_.binaries(entry->second.draft);
      if (!binaries) continue;
      entry->second.binaries = std::move(*binaries);
      measure(*entry->first, std::move(entry->second));
      pending_.erase(entry);
      return true;
    }
    return false;
  }

  void measure(TunedStep& tuned, Selection selection) {
    const Step& step = *tuned.step;
    Result result{state_.space.print(step, selection.candidate),
                  code_hash(selection.draft, state_.space.target())};
    try {
      // The best of either group may be chosen, so both need the full check.
      const std::optional<Selection>& best = tuned.groups[selection.draft.has_stream].best;
      const double to_beat = best ? best->seconds() : INFINITY;
      tuned.tester->measure(selection, to_beat, tuned.stack_bytes, 1 + 50 * tuned.first_seconds);
      if (selection.seconds() < to_beat) tuned.tester->check_on_hard_data(selection);
      state_.progress.measured++;
      result = selection.result.value_or(result);
      state_.log(step, selection.candidate, fmt::format("{:.2f} us", 1e6 * result.seconds));
      tuned.record(selection);
      tuned.leaders.insert(
          std::ranges::upper_bound(tuned.leaders, result.seconds, {}, &Selection::seconds),
          selection);
      tuned.leaders.resize(std::min(tuned.leaders.size(), SearchState::leaders_kept));
    } catch (const Error& error) {
      state_.progress.dropped++;
      state_.log(step, selection.candidate, fmt::format("dropped: {}", error.what()));
    }
    state_.choose(step, tuned.keeps_baseline && tuned.baseline ? *tuned.baseline : tuned.leaders[0],
                  {result});
  }

  SearchState& state_;
  Stopwatch since_polled_;
  Random random_{std::random_device()()};
  CompilerPool compilers_;
  std::list<std::pair<TunedStep*, Selection>> pending_;  ///< Queued, and not yet measured.
  Worker runner_;  ///< Runs the candidates. No other worker process holds a GPU context.
};

}  // namespace

SearchProgress search(Executable& executable, Space& space, Selections& selections,
                      Results& results, const CompileOptions& options, const Device& device,
                      const SearchProgress& before) {
  if (!find_worker().empty()) {
    SearchState state{executable, space, selections, results, options, *device.backend(), before};
    return Search(state).run();
  }
  warn(
      "there is no search, since snell-worker is neither beside this program nor on PATH; "
      "SNELL_WORKER can name it");
  return {};
}

}  // namespace snell
