// What the stages of a search share: the steps being tuned, the clock, and the current winners.
#pragma once

#include <algorithm>

#include "search/dry_run.hpp"
#include "search/explorer.hpp"
#include "search/tester.hpp"

namespace snell {

/// One step of the plan, and what the search has learnt about it.
struct TunedStep {
  const Step* step = nullptr;
  int count = 0;  ///< How often one run of the program launches the step.
  std::unique_ptr<Tester> tester;
  /// The most stack that a candidate may use: the baseline's, or the 64 bytes that a sine needs.
  /// A candidate that uses more is spilling registers.
  int stack_bytes = 64;
  std::optional<Selection> baseline;  ///< The first selection that passed its checks.
  std::vector<Selection> leaders;     ///< The fastest candidates so far, in order.
  /// Streaming kernels overlap with neighbours that also stream, which timing one step cannot show.
  /// So candidates that do not stream (group 0) and those that do (group 1) are explored
  /// separately, and the best of each group is timed in the whole program.
  struct Group {
    std::unique_ptr<Explorer> explorer;
    std::optional<Selection> best;
  };
  std::array<Group, 2> groups;
  size_t turn = 0;                 ///< Its parity is the group that was explored last.
  std::unordered_set<Hash> tried;  ///< The `code_hash` of each candidate that was queued.
  double first_seconds = 0;        ///< The baseline's time; an estimate until it is measured.

  bool finished = false;  ///< Pinned, or out of new candidates, or without a baseline.
  /// Set for a cached streaming kernel, which is replaced only on whole-program timing.
  bool keeps_baseline = false;

  size_t proposed() const {
    return groups[0].explorer->proposed() + groups[1].explorer->proposed();
  }
  void record(const Selection& selection) {
    Group& group = groups[selection.draft.has_stream];
    group.explorer->record(selection.candidate, selection.seconds());
    if (!group.best || selection.seconds() < group.best->seconds()) group.best = selection;
  }
  /// Alternates between the groups, but skips one whose best is over 30% slower than the leader.
  Explorer& next_explorer() {
    const Group& group = groups[++turn % 2];
    const bool is_close = group.best && group.best->seconds() < 1.3 * seconds();
    return *(is_close ? group : groups[++turn % 2]).explorer;
  }

  double seconds() const { return leaders.empty() ? first_seconds : leaders[0].seconds(); }
};

struct SearchState {
  static constexpr size_t leaders_kept = 32;  ///< For each step.
  struct Stop {};

  SearchProgress updated_progress() {
    progress.elapsed_seconds = before.elapsed_seconds + watch.seconds();
    progress.first_seconds = progress.measured == 0 ? before.first_seconds : 0;
    progress.best_seconds = progress.measured == 0 ? before.best_seconds : 0;
    if (progress.measured == 0) return progress;
    for (const auto& [hash, tuned] : steps) {
      progress.first_seconds += tuned.count * tuned.first_seconds;
      progress.best_seconds +=
          tuned.count *
          (tuned.leaders.empty() ? tuned.first_seconds : selections.at(hash).seconds());
    }
    if (before.best_seconds > 0)
      progress.first_seconds *= before.first_seconds / before.best_seconds;
    return progress;
  }

  /// Reports progress, and throws Stop if the time is up or the caller asks to stop.
  void tick() {
    if (replacing) return;
    if (was_stopped || watch.seconds() > deadline) throw Stop();
    if (!options.on_progress ||
        before.elapsed_seconds + watch.seconds() < progress.elapsed_seconds + 0.1)
      return;
    was_stopped = !options.on_progress(updated_progress());
    if (was_stopped) throw Stop();
  }

  /// Loads a selection into the executable.
  void install(Hash step, const Selection& selection) {
    executable.replace(step, selection.draft.load(backend, selection.binaries));
  }

  /// Makes `winner` the selection of its step, and saves it.
  void choose(const Step& step, const Selection& winner, const std::vector<Result>& trials = {}) {
    selections[step.hash] = winner;
    if (winner.result) results.save(space.key(step), trials, *winner.result);
  }

  bool passes_hard_data(TunedStep& tuned, const Selection& selection) {
    try {
      tuned.tester->check_on_hard_data(selection);
      return true;
    } catch (const Error& error) {
      log(*tuned.step, selection.candidate, fmt::format("dropped: {}", error.what()));
      return false;
    }
  }

  void log(const Step& step, const Candidate& candidate, const std::string& verdict) {
    if (debug_level() < 3) return;
    fmt::print(stderr, "{} {}: {}, estimated {:.2f} [{:.2f} s]\n", hex(step.hash),
               space.print(step, candidate), verdict, 1e6 * space.estimate(step, candidate),
               watch.seconds());
  }

  Executable& executable;
  Space& space;
  Selections& selections;
  Results& results;
  const CompileOptions& options;
  Backend& backend;
  SearchProgress before;  ///< Of the search of plans.
  double deadline = options.search.count() - before.elapsed_seconds;
  Stopwatch watch;
  bool replacing =
      false;  ///< A wrong kernel or a chain is being replaced, so the search must not stop.
  bool was_stopped = false;  ///< By the caller.
  SearchProgress progress{
      .budget_seconds = options.search.count(), .dropped = before.dropped, .plans = before.plans};
  std::map<Hash, TunedStep> steps;
};

/// Measures the step's current selection and returns it if it passes its checks, or else the first
/// replacement that does. Throws Error if its results are far off and nothing can replace it.
std::optional<Selection> find_baseline(SearchState& state, TunedStep& tuned);

/// The lower and the upper quartile of the seconds that nine runs of the program take.
std::pair<double, double> time_whole(SearchState& state, DryRun& dry_run);
/// Times each step's leaders in the whole program, and chooses those that make it faster.
void confirm_leaders(SearchState& state, DryRun& dry_run);

}  // namespace snell
