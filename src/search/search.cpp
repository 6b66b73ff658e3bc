// The search's main loop. It picks the step with the most run time per candidate tried so far, and
// asks that step's explorer for more candidates. They are compiled on all cores and timed one by
// one. baseline.cpp finds where each step starts, and confirmation.cpp makes the final choice.
#include "search/search.hpp"

#include <future>
#include <list>
#include <thread>

#include "runtime/binaries.hpp"
#include "search/search_state.hpp"
#include "search/workshop.hpp"

namespace snell {
namespace {

/// The share of the budget that is kept for timing the whole program.
constexpr double confirming_share = 0.3;
/// In seconds. A slower program is not timed whole: too few runs would fit in the budget, and one
/// of them could overrun the deadline.
constexpr double longest_confirmed_run = 0.05;

class Search {
 public:
  explicit Search(SearchState& state)
      : state_(state), workshop_(state.backend), runner_(state.backend) {}

  SearchProgress run() {
    Rehearsal rehearsal(state_.executable, state_.backend, state_.options.examples);
    try {
      observe(rehearsal);
      double whole = 0;
      for (const auto& [hash, subject] : state_.subjects)
        whole += subject.count * subject.seconds();
      const bool confirms =
          whole < longest_confirmed_run && state_.executable.plan().steps.size() > 1;
      for (auto& [hash, subject] : state_.subjects) {
        const Selection& stored = state_.selections.at(hash);
        subject.holds_place = confirms && stored.result && stored.draft.has_stream;
      }
      explore(state_.deadline * (confirms ? 1 - confirming_share : 1));
      if (confirms) confirm_leaders(state_, rehearsal);
    } catch (const SearchState::Stop&) {  // NOLINT(bugprone-empty-catch): keep the results so far
    }
    for (const auto& [hash, subject] : state_.subjects) {
      const Selection& chosen = state_.selections.at(hash);
      for (size_t i = 0; i < chosen.binaries.size(); i++)
        keep_binary(state_.backend, chosen.draft.launches[i].text, chosen.binaries[i]);
      state_.install(hash, chosen);
    }
    return state_.updated_progress();
  }

 private:
  /// Hands more work to the compiler processes while a candidate is being checked.
  void attend_workshop() {
    if (since_attended_.seconds() < 0.005) return;
    workshop_.attend();
    since_attended_ = {};
  }

  /// Runs the program once, to list its steps and capture the arguments of each.
  void observe(const Rehearsal& rehearsal) {
    const std::vector<int64_t> symbols =
        state_.executable.plan().signature.bind(rehearsal.inputs());
    state_.executable.trace(
        rehearsal.inputs(), [&](const Step& step, const std::vector<void*>& addresses) {
          state_.tick();
          Subject& subject = state_.subjects[step.hash];
          if (subject.count++ > 0) return;
          subject.step = &step;
          subject.finished = state_.options.steering.pins.contains(hex(step.hash));
          for (Subject::Kind& kind : subject.kinds)
            kind.explorer = std::make_unique<Explorer>(state_.space, step, random_());
          subject.examiner = std::make_unique<Examiner>(
              state_.space, step,
              make_setup(state_.executable.plan(), step, symbols, state_.backend, addresses),
              runner_, [this] {
                state_.tick();
                attend_workshop();
              });
          const Selection& start = state_.selections.at(step.hash);
          subject.first_seconds =
              start.result ? start.result->seconds : state_.space.estimate(step, start.candidate);
        });
  }

  void explore(double until) {
    const auto promise = [](const auto& entry) {
      const Subject& subject = entry.second;
      return subject.finished
                 ? 0
                 : subject.count * subject.seconds() / static_cast<double>(subject.proposed() + 1);
    };
    // When kernels run on the host's cores, compiling at the same time would spoil their timing.
    const bool overlaps = !state_.backend.shares_host_memory();
    while (!state_.subjects.empty() && state_.watch.seconds() < until) {
      state_.tick();
      const bool building = workshop_.attend();
      Subject& subject = std::ranges::max_element(state_.subjects, {}, promise)->second;
      if (pending_.size() < (overlaps ? workshop_.size() : 1) && !subject.finished) {
        subject.start ? propose(subject) : begin(subject);
      } else if (pending_.empty()) {
        return;
      } else if ((building && !overlaps) || !measure_next()) {
        std::this_thread::sleep_for(std::chrono::milliseconds(2));
      }
    }
  }

  /// Measures the step's baseline, and queues its first candidates.
  void begin(Subject& subject) {
    const Step& step = *subject.step;
    const std::optional<Selection> start = find_baseline(state_, subject);
    state_.replacing = false;
    subject.finished = !start;
    if (!start) return;
    state_.progress.measured++;
    subject.first_seconds = Subject::seconds_of(*start);
    subject.leaders = {*start};
    subject.record(*start);
    subject.start = start;
    state_.log(step, start->candidate,
               fmt::format("{:.2f} us at the start", 1e6 * subject.first_seconds));
    state_.choose(step, *start, {start->result.value_or(Result())});
    for (const Hash source : state_.results.tried(state_.space.key(step)))
      subject.tried.insert(source);
    offer(subject, subject.kinds[0].explorer->open(2 * burst()));
  }

  size_t burst() const { return std::max<size_t>(workshop_.size(), 4); }

  /// Queues candidates to be compiled. Their source is generated in parallel, since one thread
  /// could not keep the compiler processes busy.
  void offer(Subject& subject, const std::vector<Candidate>& candidates) {
    std::vector<std::future<Draft>> drafts;
    for (const Candidate& candidate : candidates)
      drafts.push_back(std::async(std::launch::async,
                                  [&] { return state_.space.draft(*subject.step, candidate); }));
    for (size_t i = 0; i < drafts.size(); i++) {
      Draft draft = drafts[i].get();
      if (!subject.tried.insert(code_hash(draft, state_.space.target())).second) continue;
      workshop_.order(draft);
      pending_.emplace_back(&subject, Selection{candidates[i], std::move(draft)});
    }
  }

  /// Queues several new candidates at once, since switching the runner to another step is slow.
  void propose(Subject& subject) {
    std::vector<Candidate> mutants;
    for (size_t tries = 0; mutants.size() < burst() && tries < 40 * burst(); tries++) {
      state_.tick();
      if (auto mutant = subject.next_explorer().grow()) mutants.push_back(std::move(*mutant));
    }
    subject.finished = mutants.empty();
    offer(subject, mutants);
  }

  /// Measures the oldest candidate that is built, if there is one.
  bool measure_next() {
    for (auto entry = pending_.begin(); entry != pending_.end(); ++entry) {
      auto binaries = workshop_.binaries(entry->second.draft);
      if (!binaries) continue;
      entry->second.binaries = std::move(*binaries);
      measure(*entry->first, std::move(entry->second));
      pending_.erase(entry);
      return true;
    }
    return false;
  }

  void measure(Subject& subject, Selection selection) {
    const Step& step = *subject.step;
    Result result{state_.space.print(step, selection.candidate),
                  code_hash(selection.draft, state_.space.target())};
    try {
      // The best of either kind may be chosen, so both need the full check.
      const std::optional<Selection>& best = subject.kinds[selection.draft.has_stream].best;
      const double to_beat = best ? Subject::seconds_of(*best) : INFINITY;
      subject.examiner->measure(selection, to_beat, subject.stack_bytes,
                                1 + 50 * subject.first_seconds);
      if (Subject::seconds_of(selection) < to_beat) subject.examiner->check_on_hard_data(selection);
      state_.progress.measured++;
      result = selection.result.value_or(result);
      state_.log(step, selection.candidate, fmt::format("{:.2f} us", 1e6 * result.seconds));
      subject.record(selection);
      subject.leaders.insert(
          std::ranges::upper_bound(subject.leaders, result.seconds, {}, Subject::seconds_of),
          selection);
      subject.leaders.resize(std::min(subject.leaders.size(), SearchState::leaders_kept));
    } catch (const Error& error) {
      state_.progress.dropped++;
      state_.log(step, selection.candidate, fmt::format("dropped: {}", error.what()));
    }
    state_.choose(step, subject.holds_place && subject.start ? *subject.start : subject.leaders[0],
                  {result});
  }

  SearchState& state_;
  Stopwatch since_attended_;
  Random random_{std::random_device()()};
  Workshop workshop_;
  std::list<std::pair<Subject*, Selection>> pending_;  ///< Queued, and not yet measured.
  Worker runner_;  ///< Runs the candidates. No other worker process holds a GPU context.
};

}  // namespace

SearchProgress search(Executable& executable, Space& space, Selections& selections,
                      Results& results, const CompileOptions& options, const Device& device) {
  if (!find_worker().empty()) {
    SearchState state{executable, space, selections, results, options, *device.backend()};
    return Search(state).run();
  }
  warn(
      "there is no search, since snell-worker is neither beside this program nor on PATH; "
      "SNELL_WORKER can name it");
  return {};
}

}  // namespace snell
