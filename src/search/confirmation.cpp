// The last stage of a search. Neighbouring kernels overlap and share the cache, so the candidate
// that is fastest alone may not be the fastest in the program. Here the whole program is timed.
#include "search/search_state.hpp"

namespace snell {
namespace {

/// Switches all steps at once to their best kernel that does not stream, and then to their best
/// that does. A switch is kept if the program gets faster.
void confirm_groups(SearchState& state, DryRun& dry_run) {
  if (std::ranges::none_of(
          state.steps, [](const auto& entry) { return entry.second.groups[1].best.has_value(); }))
    return;
  for (const size_t group : {0, 1}) {
    const double before = time_whole(state, dry_run).first;
    for (const auto& [hash, tuned] : state.steps)
      state.install(hash, tuned.groups[group].best.value_or(state.selections.at(hash)));
    const double after = time_whole(state, dry_run).second;
    if (debug_level() >= 3)
      fmt::print(stderr, "all of group {} in the program: {:.1f} us against {:.1f}\n", group,
                 1e6 * after, 1e6 * before);
    for (const auto& [hash, tuned] : state.steps) {
      if (const auto& best = tuned.groups[group].best; best && after < before)
        state.choose(*tuned.step, *best);
      state.install(hash, state.selections.at(hash));
    }
  }
}

}  // namespace

std::pair<double, double> time_whole(SearchState& state, DryRun& dry_run) {
  std::vector<double> times;
  for (int i = 0; i < 9; i++) {
    state.tick();
    times.push_back(dry_run.time(state.executable));
  }
  std::ranges::sort(times);
  return {times[2], times[6]};
}

void confirm_leaders(SearchState& state, DryRun& dry_run) {
  std::multimap<double, TunedStep*> by_share;
  for (auto& [hash, tuned] : state.steps) {
    state.install(hash, state.selections.at(hash));
    by_share.emplace(-tuned.count * tuned.seconds(), &tuned);
  }
  confirm_groups(state, dry_run);
  // Rank 0 is the baseline, and rank n is the nth leader.
  for (size_t rank = 0; rank <= SearchState::leaders_kept; rank++) {
    double before = 0;  // 0 until the current selections have been timed.
    for (const auto& [share, tuned] : by_share) {
      if (!tuned->baseline || rank > tuned->leaders.size()) continue;
      const Hash step = tuned->step->hash;
      const Selection& rival = rank == 0 ? *tuned->baseline : tuned->leaders[rank - 1];
      const bool was_fully_checked = rank == 0 || rival.seconds() < near_best * tuned->seconds();
      if (!was_fully_checked || rival.draft.hash == state.selections.at(step).draft.hash) continue;
      if (before == 0) before = time_whole(state, dry_run).first;
      state.install(step, rival);
      const double after = time_whole(state, dry_run).second;
      state.log(*tuned->step, rival.candidate,
                fmt::format("in the program, {:.1f} us against {:.1f}", 1e6 * after, 1e6 * before));
      if (after < before && (rank == 0 || state.passes_hard_data(*tuned, rival))) {
        state.choose(*tuned->step, rival);
        before = 0;
      }
      state.install(step, state.selections.at(step));
    }
  }
}

}  // namespace snell
