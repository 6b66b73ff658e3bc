// The last stage of a search. Neighbouring kernels overlap and share the cache, so the candidate
// that is fastest alone may not be the fastest in the program. Here the whole program is timed.
#include "search/search_state.hpp"

namespace snell {
namespace {

/// The lower and the upper quartile of the seconds that nine runs of the program take.
std::pair<double, double> time_whole(SearchState& state, Rehearsal& rehearsal) {
  std::vector<double> times;
  for (int i = 0; i < 9; i++) {
    state.tick();
    times.push_back(rehearsal.time());
  }
  std::ranges::sort(times);
  return {times[2], times[6]};
}

/// Switches all steps at once to their best kernel that does not stream, and then to their best
/// that does. A switch is kept if the program gets faster.
void confirm_kinds(SearchState& state, Rehearsal& rehearsal) {
  if (std::ranges::none_of(
          state.subjects, [](const auto& entry) { return entry.second.kinds[1].best.has_value(); }))
    return;
  for (const size_t kind : {0, 1}) {
    const double before = time_whole(state, rehearsal).first;
    for (const auto& [hash, subject] : state.subjects)
      state.install(hash, subject.kinds[kind].best.value_or(state.selections.at(hash)));
    const double with = time_whole(state, rehearsal).second;
    if (debug_level() >= 3)
      fmt::print(stderr, "all of kind {} in place: {:.1f} us against {:.1f}\n", kind, 1e6 * with,
                 1e6 * before);
    for (const auto& [hash, subject] : state.subjects) {
      if (const auto& best = subject.kinds[kind].best; best && with < before)
        state.choose(*subject.step, *best);
      state.install(hash, state.selections.at(hash));
    }
  }
}

}  // namespace

void confirm_leaders(SearchState& state, Rehearsal& rehearsal) {
  std::multimap<double, Subject*> by_share;
  for (auto& [hash, subject] : state.subjects) {
    state.install(hash, state.selections.at(hash));
    by_share.emplace(-subject.count * subject.seconds(), &subject);
  }
  confirm_kinds(state, rehearsal);
  for (size_t rank = 0; rank <= SearchState::leaders_kept; rank++) {
    double before = 0;  // 0 until the current selections have been timed.
    for (const auto& [share, subject] : by_share) {
      if (!subject->start || rank > subject->leaders.size()) continue;
      const Hash step = subject->step->hash;
      const Selection& rival = rank == 0 ? *subject->start : subject->leaders[rank - 1];
      const bool is_checked =
          rank == 0 || Subject::seconds_of(rival) < contending * subject->seconds();
      if (!is_checked || rival.draft.hash == state.selections.at(step).draft.hash) continue;
      if (before == 0) before = time_whole(state, rehearsal).first;
      state.install(step, rival);
      const double with = time_whole(state, rehearsal).second;
      state.log(*subject->step, rival.candidate,
                fmt::format("in place, {:.1f} us against {:.1f}", 1e6 * with, 1e6 * before));
      if (with < before && (rank == 0 || state.passes_hard_data(*subject, rival))) {
        state.choose(*subject->step, rival);
        before = 0;
      }
      state.install(step, state.selections.at(step));
    }
  }
}

}  // namespace snell
