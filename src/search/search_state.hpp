// What the stages of a search share: the steps being tuned, the clock, and the current winners.
#pragma once

#include <algorithm>
#include <cmath>

#include "search/examiner.hpp"
#include "search/explorer.hpp"
#include "search/rehearsal.hpp"

namespace snell {

/// One step of the plan, and what the search has learnt about it.
struct Subject {
  const Step* step = nullptr;
  int count = 0;  ///< How often one run of the program launches the step.
  std::unique_ptr<Examiner> examiner;
  /// The most stack that a candidate may use: the baseline's, or the 64 bytes that a sine needs.
  /// A candidate that uses more is spilling registers.
  int stack_bytes = 64;
  std::optional<Selection> start;  ///< The baseline: the first selection that passed its checks.
  std::vector<Selection> leaders;  ///< The fastest first.
  /// Streaming kernels overlap with neighbours that also stream, which timing one step cannot show.
  /// So candidates that do not stream (kind 0) and those that do (kind 1) are explored separately,
  /// and the best of each kind is timed in the whole program.
  struct Kind {
    std::unique_ptr<Explorer> explorer;
    std::optional<Selection> best;
  };
  std::array<Kind, 2> kinds;
  size_t turn = 0;
  std::unordered_set<Hash> tried;  ///< By `code_hash`.
  double first_seconds = 0;        ///< Estimated until it is measured.

  bool finished = false;
  /// Set for a cached streaming kernel, which is replaced only on whole-program timing.
  bool holds_place = false;

  size_t proposed() const { return kinds[0].explorer->proposed() + kinds[1].explorer->proposed(); }
  void record(const Selection& selection) {
    Kind& kind = kinds[selection.draft.has_stream];
    kind.explorer->record(selection.candidate, seconds_of(selection));
    if (!kind.best || seconds_of(selection) < seconds_of(*kind.best)) kind.best = selection;
  }
  /// Alternates between the kinds, but skips one whose best is over 30% slower than the leader.
  Explorer& next_explorer() {
    const Kind& kind = kinds[++turn % 2];
    return *(kind.best && seconds_of(*kind.best) < 1.3 * seconds() ? kind : kinds[++turn % 2])
                .explorer;
  }

  double seconds() const { return leaders.empty() ? first_seconds : seconds_of(leaders[0]); }
  static double seconds_of(const Selection& selection) {
    return selection.result ? selection.result->seconds : INFINITY;
  }
};

struct SearchState {
  static constexpr size_t leaders_kept = 32;  ///< For each step.
  struct Stop {};

  SearchProgress updated_progress() {
    progress.elapsed_seconds = watch.seconds();
    progress.first_seconds = progress.best_seconds = 0;
    for (const auto& [hash, subject] : subjects) {
      if (progress.measured == 0) break;
      progress.first_seconds += subject.count * subject.first_seconds;
      progress.best_seconds +=
          subject.count * (subject.leaders.empty() ? subject.first_seconds
                                                   : Subject::seconds_of(selections.at(hash)));
    }
    return progress;
  }

  /// Reports progress, and throws Stop if the time is up or the caller asks to stop.
  void tick() {
    if (replacing) return;
    if (watch.seconds() > deadline) throw Stop();
    if (!options.on_progress || watch.seconds() < progress.elapsed_seconds + 0.1) return;
    if (!options.on_progress(updated_progress())) throw Stop();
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

  bool passes_hard_data(Subject& subject, const Selection& selection) {
    try {
      subject.examiner->check_on_hard_data(selection);
      return true;
    } catch (const Error& error) {
      log(*subject.step, selection.candidate, fmt::format("dropped: {}", error.what()));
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
  double deadline = options.search.count();
  Stopwatch watch;
  bool replacing = false;  ///< A wrong kernel is being replaced, so the search must not stop.
  SearchProgress progress{.budget_seconds = deadline};
  std::map<Hash, Subject> subjects;
};

/// Measures the step's current selection and returns it if it passes its checks, or else the first
/// replacement that does. Throws Error if its results are far off and nothing can replace it.
std::optional<Selection> find_baseline(SearchState& state, Subject& subject);

/// Times each step's leaders in the whole program, and chooses those that make it faster.
void confirm_leaders(SearchState& state, Rehearsal& rehearsal);

}  // namespace snell
