// The search takes the step with the most to gain for the candidates that it has had, and asks
// its explorer for more. They are built on all cores and timed one by one. At the end, the leaders
// compete inside the whole program.
#include "search/search.hpp"

#include <algorithm>
#include <cmath>
#include <future>
#include <list>
#include <thread>
#include <unordered_set>

#include "runtime/binaries.hpp"
#include "search/examiner.hpp"
#include "search/explorer.hpp"
#include "search/rehearsal.hpp"
#include "search/workshop.hpp"

namespace snell {
namespace {

constexpr size_t leaders_kept = 32;
constexpr double confirming_share = 0.3;
/// A longer run could not be confirmed often enough, nor be stopped in time.
constexpr double longest_confirmed_run = 0.05;

struct Stop {};

struct Subject {
  const Step* step = nullptr;
  int count = 0;  ///< In one run.
  std::unique_ptr<Examiner> examiner;
  /// What the first plan needs, or the few words that a sine takes. More would be spills.
  int stack_bytes = 64;
  std::optional<Selection> start;
  std::vector<Selection> leaders;  ///< The fastest first.
  /// Streams overlap only with each other, which no trial of one step shows. So the candidates with
  /// and without one are explored apart, and the best of each kind is tried in place.
  struct Kind {
    std::unique_ptr<Explorer> explorer;
    std::optional<Selection> best;
  };
  std::array<Kind, 2> kinds;
  size_t turn = 0;
  std::unordered_set<Hash> tried;  ///< By `code_hash`.
  double first_seconds = 0;        ///< Estimated until it is measured.

  bool finished = false;
  /// A stored stream may have won in place, and so only loses there.
  bool holds_place = false;

  size_t proposed() const { return kinds[0].explorer->proposed() + kinds[1].explorer->proposed(); }
  void record(const Selection& selection) {
    Kind& kind = kinds[selection.draft.has_stream];
    kind.explorer->record(selection.candidate, seconds_of(selection));
    if (!kind.best || seconds_of(selection) < seconds_of(*kind.best)) kind.best = selection;
  }
  /// The kinds take turns, unless one is far behind.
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

class Search {
 public:
  Search(Executable& executable, Space& space, Selections& selections, Results& results,
         const CompileOptions& options, Backend& backend)
      : executable_(executable),
        space_(space),
        selections_(selections),
        results_(results),
        options_(options),
        backend_(backend),
        deadline_(options.search.count()),
        workshop_(backend),
        runner_(backend) {
    progress_.budget_seconds = deadline_;
  }

  SearchProgress run() {
    Rehearsal rehearsal(executable_, backend_, options_.examples);
    try {
      observe(rehearsal);
      double whole = 0;
      for (const auto& [hash, subject] : subjects_) whole += subject.count * subject.seconds();
      const bool confirms = whole < longest_confirmed_run && executable_.plan().steps.size() > 1;
      for (auto& [hash, subject] : subjects_) {
        const Selection& stored = selections_.at(hash);
        subject.holds_place = confirms && stored.result && stored.draft.has_stream;
      }
      explore(deadline_ * (confirms ? 1 - confirming_share : 1));
      if (confirms) confirm(rehearsal);
    } catch (const Stop&) {  // NOLINT(bugprone-empty-catch): what has been found stands
    }
    for (const auto& [hash, subject] : subjects_) {
      const Selection& chosen = selections_.at(hash);
      for (size_t i = 0; i < chosen.binaries.size(); i++)
        keep_binary(backend_, chosen.draft.launches[i].text, chosen.binaries[i]);
      install(hash, chosen);
    }
    return progress();
  }

 private:
  SearchProgress progress() {
    progress_.elapsed_seconds = watch_.seconds();
    progress_.first_seconds = progress_.best_seconds = 0;
    for (const auto& [hash, subject] : subjects_) {
      if (progress_.measured == 0) break;
      progress_.first_seconds += subject.count * subject.first_seconds;
      progress_.best_seconds +=
          subject.count * (subject.leaders.empty() ? subject.first_seconds
                                                   : Subject::seconds_of(selections_.at(hash)));
    }
    return progress_;
  }

  void tick() {
    if (replacing_) return;
    if (watch_.seconds() > deadline_) throw Stop();
    if (!options_.on_progress || watch_.seconds() < progress_.elapsed_seconds + 0.1) return;
    if (!options_.on_progress(progress())) throw Stop();
  }

  /// Keeps the builders busy while a candidate is examined.
  void attend_workshop() {
    if (since_attended_.seconds() < 0.005) return;
    workshop_.attend();
    since_attended_ = {};
  }

  void install(Hash step, const Selection& selection) {
    executable_.replace(step, selection.draft.load(backend_, selection.binaries));
  }

  void observe(const Rehearsal& rehearsal) {
    const std::vector<int64_t> symbols = executable_.plan().signature.bind(rehearsal.inputs());
    executable_.trace(
        rehearsal.inputs(), [&](const Step& step, const std::vector<void*>& addresses) {
          tick();
          Subject& subject = subjects_[step.hash];
          if (subject.count++ > 0) return;
          subject.step = &step;
          subject.finished = options_.steering.pins.contains(hex(step.hash));
          for (Subject::Kind& kind : subject.kinds)
            kind.explorer = std::make_unique<Explorer>(space_, step, random_());
          subject.examiner = std::make_unique<Examiner>(
              space_, step, make_setup(executable_.plan(), step, symbols, backend_, addresses),
              runner_, [this] {
                tick();
                attend_workshop();
              });
          const Selection& start = selections_.at(step.hash);
          subject.first_seconds =
              start.result ? start.result->seconds : space_.estimate(step, start.candidate);
        });
  }

  void explore(double until) {
    const auto promise = [](const auto& entry) {
      const Subject& subject = entry.second;
      return subject.finished
                 ? 0
                 : subject.count * subject.seconds() / static_cast<double>(subject.proposed() + 1);
    };
    // The host's cores cannot build while they are being timed.
    const bool overlaps = !backend_.shares_host_memory();
    while (!subjects_.empty() && watch_.seconds() < until) {
      tick();
      const bool building = workshop_.attend();
      Subject& subject = std::ranges::max_element(subjects_, {}, promise)->second;
      if (pending_.size() < (overlaps ? workshop_.size() : 1) && !subject.finished) {
        subject.start ? propose(subject) : begin(subject);
      } else if (pending_.empty()) {
        return;
      } else if ((building && !overlaps) || !play_one()) {
        std::this_thread::sleep_for(std::chrono::milliseconds(2));
      }
    }
  }

  /// Measures the current selection, which sets the pace, and the other forms.
  void begin(Subject& subject) {
    const Step& step = *subject.step;
    const std::optional<Selection> start = find_right_start(subject);
    replacing_ = false;
    subject.finished = !start;
    if (!start) return;
    progress_.measured++;
    subject.first_seconds = Subject::seconds_of(*start);
    subject.leaders = {*start};
    subject.record(*start);
    subject.start = start;
    log(step, start->candidate, fmt::format("{:.2f} us at the start", 1e6 * subject.first_seconds));
    choose(step, *start, {start->result.value_or(Result())});
    for (const Hash source : results_.tried(space_.key(step))) subject.tried.insert(source);
    offer(subject, subject.kinds[0].explorer->open(2 * burst()));
  }

  /// The current selection if it is right, and else the first of its replacements that is. Throws
  /// Error if it is far off, and nothing can replace it.
  std::optional<Selection> find_right_start(Subject& subject) {
    constexpr double far_off = 0.05;
    constexpr int most_failures_to_run = 4;
    const Step& step = *subject.step;
    std::vector<Candidate> candidates = {selections_.at(step.hash).candidate};
    std::optional<Selection> right_on_ordinary_data;
    std::string first_reason;
    bool is_far_off = false;
    int failures_to_run = 0;
    for (size_t i = 0; i < candidates.size() && failures_to_run < most_failures_to_run; i++) {
      Selection selection = i == 0 ? selections_.at(step.hash)
                                   : Selection{candidates[i], space_.draft(step, candidates[i])};
      if (!subject.tried.insert(code_hash(selection.draft, space_.target())).second) continue;
      bool was_measured = false;
      try {
        while (selection.binaries.size() < selection.draft.launches.size())
          selection.binaries.push_back(
              backend_.compile(selection.draft.launches[selection.binaries.size()].text));
        const int stack_bytes = subject.examiner->measure(selection, INFINITY, INT32_MAX, 30);
        subject.stack_bytes = std::max(subject.stack_bytes, stack_bytes);
        was_measured = true;
        subject.examiner->check_on_hard_data(selection);
        return selection;
      } catch (const Error& error) {
        progress_.dropped++;
        log(step, selection.candidate, fmt::format("dropped: {}", error.what()));
        const auto* deviation = dynamic_cast<const Deviation*>(&error);
        failures_to_run += deviation == nullptr;
        if (was_measured && !right_on_ordinary_data) right_on_ordinary_data = selection;
        if (i > 0) continue;
        first_reason = error.what();
        is_far_off = deviation && !was_measured && deviation->size > far_off;
        replacing_ = true;
        std::ranges::move(subject.kinds[0].explorer->replacements(),
                          std::back_inserter(candidates));
      }
    }
    if (right_on_ordinary_data) {
      // Data that every form fails on cannot tell the candidates apart.
      passes_hard_data(subject, *right_on_ordinary_data);
      subject.examiner->forget_failed_data();
      warn(
          fmt::format("no form of kernel {} passes every check: {}", hex(step.hash), first_reason));
    } else if (is_far_off) {
      fail("kernel {} is wrong, and nothing can replace it: {}", hex(step.hash), first_reason);
    } else {
      warn(fmt::format("kernel {} is not searched: {}", hex(step.hash), first_reason));
    }
    return right_on_ordinary_data;
  }

  void log(const Step& step, const Candidate& candidate, const std::string& verdict) {
    if (debug_level() < 3) return;
    fmt::print(stderr, "{} {}: {}, estimated {:.2f} [{:.2f} s]\n", hex(step.hash),
               space_.print(step, candidate), verdict, 1e6 * space_.estimate(step, candidate),
               watch_.seconds());
  }

  size_t burst() const { return std::max<size_t>(workshop_.size(), 4); }

  /// Writing a candidate out takes long enough to starve the builders, unless it is done in
  /// parallel.
  void offer(Subject& subject, const std::vector<Candidate>& candidates) {
    std::vector<std::future<Draft>> drafts;
    for (const Candidate& candidate : candidates)
      drafts.push_back(
          std::async(std::launch::async, [&] { return space_.draft(*subject.step, candidate); }));
    for (size_t i = 0; i < drafts.size(); i++) {
      Draft draft = drafts[i].get();
      if (!subject.tried.insert(code_hash(draft, space_.target())).second) continue;
      workshop_.order(draft);
      pending_.emplace_back(&subject, Selection{candidates[i], std::move(draft)});
    }
  }

  /// Several at a time, since setting the runner up for a step takes a while.
  void propose(Subject& subject) {
    std::vector<Candidate> mutants;
    for (size_t tries = 0; mutants.size() < burst() && tries < 40 * burst(); tries++) {
      tick();
      if (auto mutant = subject.next_explorer().grow()) mutants.push_back(std::move(*mutant));
    }
    subject.finished = mutants.empty();
    offer(subject, mutants);
  }

  /// Measures the oldest candidate that is built, if there is one.
  bool play_one() {
    for (auto entry = pending_.begin(); entry != pending_.end(); ++entry) {
      auto binaries = workshop_.binaries(entry->second.draft);
      if (!binaries) continue;
      entry->second.binaries = std::move(*binaries);
      play(*entry->first, std::move(entry->second));
      pending_.erase(entry);
      return true;
    }
    return false;
  }

  void play(Subject& subject, Selection selection) {
    const Step& step = *subject.step;
    Result result{space_.print(step, selection.candidate),
                  code_hash(selection.draft, space_.target())};
    try {
      // The best of either kind may be chosen, so both need the full check.
      const std::optional<Selection>& best = subject.kinds[selection.draft.has_stream].best;
      const double to_beat = best ? Subject::seconds_of(*best) : INFINITY;
      subject.examiner->measure(selection, to_beat, subject.stack_bytes,
                                1 + 50 * subject.first_seconds);
      if (Subject::seconds_of(selection) < to_beat) subject.examiner->check_on_hard_data(selection);
      progress_.measured++;
      result = selection.result.value_or(result);
      log(step, selection.candidate, fmt::format("{:.2f} us", 1e6 * result.seconds));
      subject.record(selection);
      subject.leaders.insert(
          std::ranges::upper_bound(subject.leaders, result.seconds, {}, Subject::seconds_of),
          selection);
      subject.leaders.resize(std::min(subject.leaders.size(), leaders_kept));
    } catch (const Error& error) {
      progress_.dropped++;
      log(step, selection.candidate, fmt::format("dropped: {}", error.what()));
    }
    choose(step, subject.holds_place && subject.start ? *subject.start : subject.leaders[0],
           {result});
  }

  void choose(const Step& step, const Selection& winner, const std::vector<Result>& trials = {}) {
    selections_[step.hash] = winner;
    if (winner.result) results_.save(space_.key(step), trials, *winner.result);
  }

  /// The lower and the upper quartile of a few runs.
  std::pair<double, double> time_whole(Rehearsal& rehearsal) {
    std::vector<double> times;
    for (int i = 0; i < 9; i++) {
      tick();
      times.push_back(rehearsal.time());
    }
    std::ranges::sort(times);
    return {times[2], times[6]};
  }

  void confirm_kinds(Rehearsal& rehearsal) {
    if (std::ranges::none_of(
            subjects_, [](const auto& entry) { return entry.second.kinds[1].best.has_value(); }))
      return;
    for (const size_t kind : {0, 1}) {
      const double before = time_whole(rehearsal).first;
      for (const auto& [hash, subject] : subjects_)
        install(hash, subject.kinds[kind].best.value_or(selections_.at(hash)));
      const double with = time_whole(rehearsal).second;
      if (debug_level() >= 3)
        fmt::print(stderr, "all of kind {} in place: {:.1f} us against {:.1f}\n", kind, 1e6 * with,
                   1e6 * before);
      for (const auto& [hash, subject] : subjects_) {
        if (const auto& best = subject.kinds[kind].best; best && with < before)
          choose(*subject.step, *best);
        install(hash, selections_.at(hash));
      }
    }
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

  /// Neighbours overlap and share the cache, so the fastest alone may not be the fastest in place.
  void confirm(Rehearsal& rehearsal) {
    std::multimap<double, Subject*> by_share;
    for (auto& [hash, subject] : subjects_) {
      install(hash, selections_.at(hash));
      by_share.emplace(-subject.count * subject.seconds(), &subject);
    }
    confirm_kinds(rehearsal);
    for (size_t rank = 0; rank <= leaders_kept; rank++) {
      double before = 0;  // 0 until the current selections have been timed.
      for (const auto& [share, subject] : by_share) {
        if (!subject->start || rank > subject->leaders.size()) continue;
        const Hash step = subject->step->hash;
        const Selection& rival = rank == 0 ? *subject->start : subject->leaders[rank - 1];
        const bool is_checked =
            rank == 0 || Subject::seconds_of(rival) < contending * subject->seconds();
        if (!is_checked || rival.draft.hash == selections_.at(step).draft.hash) continue;
        if (before == 0) before = time_whole(rehearsal).first;
        install(step, rival);
        const double with = time_whole(rehearsal).second;
        log(*subject->step, rival.candidate,
            fmt::format("in place, {:.1f} us against {:.1f}", 1e6 * with, 1e6 * before));
        if (with < before && (rank == 0 || passes_hard_data(*subject, rival))) {
          choose(*subject->step, rival);
          before = 0;
        }
        install(step, selections_.at(step));
      }
    }
  }

  Executable& executable_;
  Space& space_;
  Selections& selections_;
  Results& results_;
  const CompileOptions& options_;
  Backend& backend_;
  Stopwatch watch_;
  double deadline_;
  bool replacing_ = false;  ///< While a wrong kernel is in place, nothing ends the search.
  Stopwatch since_attended_;
  SearchProgress progress_;
  Random random_{std::random_device()()};
  std::map<Hash, Subject> subjects_;
  Workshop workshop_;
  std::list<std::pair<Subject*, Selection>> pending_;  ///< Ordered, and not yet measured.
  Worker runner_;  ///< The only one that holds a context on a GPU.
};

}  // namespace

SearchProgress search(Executable& executable, Space& space, Selections& selections,
                      Results& results, const CompileOptions& options, const Device& device) {
  if (!find_worker().empty())
    return Search(executable, space, selections, results, options, *device.backend()).run();
  warn(
      "there is no search, since snell-worker is neither beside this program nor on PATH; "
      "SNELL_WORKER can name it");
  return {};
}

}  // namespace snell
