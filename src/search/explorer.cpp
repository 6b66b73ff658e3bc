#include "search/explorer.hpp"

#include <algorithm>
#include <ranges>

namespace snell {

std::multimap<double, Candidate> Explorer::alternatives() const {
  std::multimap<double, Candidate> ranked;
  for (Candidate& other : space_.alternatives(step_))
    ranked.emplace(space_.estimate(step_, other), std::move(other));
  return ranked;
}

std::vector<Candidate> Explorer::replacements() const {
  constexpr size_t best_estimates = 3, most = 16;
  std::multimap<double, Candidate> ranked = alternatives();
  // The kernels of a step may all have the same fault, so each form is also tried for all at once.
  std::map<size_t, Candidate> by_form;
  for (const auto& [estimate, other] : ranked | std::views::reverse) {
    for (size_t k = 0; k < other.size(); k++)
      by_form.try_emplace(other[k].form, ranked.begin()->second).first->second[k] = other[k];
  }
  for (const auto& [form, other] : by_form) ranked.emplace(space_.estimate(step_, other), other);

  std::vector<Candidate> chosen;
  std::set<std::string> texts;
  std::set<std::vector<size_t>> tried_forms;
  for (const auto& [estimate, other] : ranked) {
    std::vector<size_t> forms;
    for (const Choice& choice : other) forms.push_back(choice.form);
    const bool is_wanted = tried_forms.insert(forms).second || chosen.size() < best_estimates;
    if (is_wanted && chosen.size() < most && texts.insert(space_.print(step_, other)).second)
      chosen.push_back(other);
  }
  return chosen;
}

std::vector<Candidate> Explorer::open(size_t count) {
  std::vector<Candidate> chosen;
  const std::multimap<double, Candidate> ranked = alternatives();
  for (const auto& [estimate, other] : ranked) {
    const bool is_promising = estimate < 2 * ranked.begin()->first && chosen.size() < count;
    const bool has_library =
        std::ranges::any_of(other, [](const Choice& x) { return x.stages.empty(); });
    if ((is_promising || has_library) && proposed_.insert(space_.print(step_, other)).second)
      chosen.push_back(other);
  }
  return chosen;
}

std::optional<Candidate> Explorer::grow() {
  takes_neighbour_ = !takes_neighbour_;
  while (takes_neighbour_ && !neighbours_.empty()) {
    Candidate next = std::move(neighbours_.extract(neighbours_.begin()).mapped());
    if (proposed_.insert(space_.print(step_, next)).second) return next;
  }
  return mutant();
}

std::optional<Candidate> Explorer::mutant() {
  const auto rank = static_cast<ptrdiff_t>(draw(random_, 1 + draw(random_, leaders_.size())));
  const Candidate& parent = std::next(leaders_.begin(), rank)->second;
  const auto moves = static_cast<int>(1 + draw(random_, 1 + draw(random_, 4)));
  // Keep the best estimate among 1 to 8 mutants. With more of them, the cost model matters more.
  double least = 2 * space_.estimate(step_, parent);
  std::optional<Candidate> chosen;
  for (size_t mutants = size_t{1} << draw(random_, 4); mutants > 0; mutants--) {
    Candidate other = space_.mutate(step_, parent, moves, random_);
    const double estimate = space_.estimate(step_, other);
    if (estimate >= least || proposed_.contains(space_.print(step_, other))) continue;
    least = estimate;
    chosen = std::move(other);
  }
  if (chosen) proposed_.insert(space_.print(step_, *chosen));
  return chosen;
}

void Explorer::record(const Candidate& candidate, double seconds) {
  proposed_.insert(space_.print(step_, candidate));
  if (leaders_.empty() || seconds < leaders_.begin()->first) {
    neighbours_.clear();
    for (Candidate& other : space_.neighbours(step_, candidate))
      neighbours_.emplace(space_.estimate(step_, other), std::move(other));
  }
  leaders_.emplace(seconds, candidate);
  if (leaders_.size() > leaders_kept) leaders_.erase(std::prev(leaders_.end()));
}

}  // namespace snell
