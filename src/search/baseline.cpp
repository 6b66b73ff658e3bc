// Finds a correct kernel for a step, which the search's candidates then have to beat.
#include "search/search_state.hpp"

namespace snell {

std::optional<Selection> find_baseline(SearchState& state, TunedStep& tuned) {
  constexpr double far_off = 0.05;
  constexpr int most_failures_to_run = 4;
  const Step& step = *tuned.step;
  std::vector<Candidate> candidates = {state.selections.at(step.hash).candidate};
  std::optional<Selection> right_on_ordinary_data;
  std::string first_reason;
  bool is_far_off = false;
  int failures_to_run = 0;
  for (size_t i = 0; i < candidates.size() && failures_to_run < most_failures_to_run; i++) {
    Selection selection = i == 0 ? state.selections.at(step.hash)
                                 : Selection{candidates[i], state.space.draft(step, candidates[i])};
    if (!tuned.tried.insert(code_hash(selection.draft, state.space.target())).second) continue;
    bool was_measured = false;
    try {
      while (selection.binaries.size() < selection.draft.launches.size())
        selection.binaries.push_back(
            state.backend.compile(selection.draft.launches[selection.binaries.size()].text));
      tuned.stack_bytes = std::max(tuned.stack_bytes, tuned.tester->measure(selection));
      was_measured = true;
      tuned.tester->check_on_hard_data(selection);
      return selection;
    } catch (const Error& error) {
      state.progress.dropped++;
      state.log(step, selection.candidate, fmt::format("dropped: {}", error.what()));
      const auto* deviation = dynamic_cast<const Deviation*>(&error);
      failures_to_run += deviation == nullptr;
      if (was_measured && !right_on_ordinary_data) right_on_ordinary_data = selection;
      if (i > 0) continue;
      first_reason = error.what();
      is_far_off = deviation && !was_measured && deviation->size > far_off;
      state.replacing = true;
      std::ranges::move(tuned.groups[0].explorer->replacements(), std::back_inserter(candidates));
    }
  }
  if (right_on_ordinary_data) {
    // Every form failed on some hard data. Find out which, and leave it out of later checks.
    state.passes_hard_data(tuned, *right_on_ordinary_data);
    tuned.tester->forget_failed_data();
    warn(fmt::format("no form of kernel {} passes every check: {}", hex(step.hash), first_reason));
  } else if (is_far_off) {
    fail("kernel {} is wrong, and nothing can replace it: {}", hex(step.hash), first_reason);
  } else {
    warn(fmt::format("kernel {} is not searched: {}", hex(step.hash), first_reason));
  }
  return right_on_ordinary_data;
}

}  // namespace snell
