#include "nfa.hpp"

#include <ranges>
#include <set>

#include "text/unicode.hpp"

namespace snell::constraint {

Nfa::Nfa(Budget& budget) : budget_(budget) {
  add({});
  add({.edges = {{{0, last_character}, any_rest}}, .options = {end}});
}

int32_t Nfa::add(State state) {
  budget_.spend(4 + state.edges.size() + state.options.size());
  states_.push_back(std::move(state));
  return static_cast<int32_t>(states_.size() - 1);
}

int32_t Nfa::character(const CharSet& set, int32_t next) {
  State state;
  for (const Range& range : set) state.edges.push_back({range, next});
  return add(std::move(state));
}

int32_t Nfa::branch(std::vector<int32_t> options, Guard guard) {
  return add({.options = std::move(options), .guard = guard});
}

int32_t Nfa::skip_to(int32_t next) {
  const int32_t loop = branch({next});
  add_option(loop, character({{0, last_character}}, loop));
  return loop;
}

int32_t Nfa::one_of(std::span<const std::string> texts, int32_t next) {
  std::vector<int32_t> starts;
  for (const std::string& each : texts) {
    const std::u32string characters = text::to_utf32(each);
    int32_t start = next;
    for (const char32_t c : characters | std::views::reverse) start = character({{c, c}}, start);
    starts.push_back(start);
  }
  return branch(std::move(starts));
}

int32_t Nfa::embed(const Dfa& dfa) {
  const auto start = static_cast<int32_t>(states_.size());
  for (const auto& [edges, accepts] : dfa.states) {
    State state{.edges = edges};
    for (Edge& edge : state.edges) edge.target += start;
    if (accepts) state.options = {end};
    add(std::move(state));
  }
  return start;
}

std::vector<int32_t> Nfa::closure(std::vector<int32_t> pending, bool at_start, bool at_end) {
  visit_++;
  std::vector<int32_t> reached;
  for (size_t i = 0; i < pending.size(); i++) {
    State& state = states_[pending[i]];
    const bool is_barred = state.guard == (at_start ? Guard::PastStart : Guard::AtStart) ||
                           (state.guard == Guard::AtEnd && !at_end);
    if (is_barred || state.last_visit == visit_) continue;
    state.last_visit = visit_;
    reached.push_back(pending[i]);
    pending.insert(pending.end(), state.options.begin(), state.options.end());
  }
  budget_.spend(1 + pending.size() / 2);
  return reached;
}

Dfa Nfa::deterministic(int32_t from, bool at_start) {
  using Key = std::pair<std::vector<int32_t>, bool>;  // The states, and whether at the start.
  return explore(Key({from}, at_start), budget_, [&](const Key& key, const auto& edge) {
    std::vector<int32_t> reached = closure(key.first, key.second, /*at_end=*/false);
    if (std::ranges::count(reached, any_rest) > 0) reached = {any_rest};
    // Where each edge's range begins, and where it has ended.
    std::vector<std::tuple<char32_t, bool, int32_t>> borders;
    for (const int32_t state : reached) {
      budget_.spend(2 * states_[state].edges.size());
      for (const auto& [range, target] : states_[state].edges) {
        borders.emplace_back(range.first, true, target);
        borders.emplace_back(range.last + 1, false, target);
      }
    }
    std::ranges::sort(borders);
    std::multiset<int32_t> targets;
    char32_t first = 0;
    for (const auto& [place, begins, target] : borders) {
      if (place > first && !targets.empty()) {
        budget_.spend(targets.size() / 4);
        Key next;
        std::ranges::unique_copy(targets, std::back_inserter(next.first));
        edge({first, place - 1}, next);
      }
      first = place;
      begins ? targets.insert(target) : targets.erase(targets.find(target));
    }
    return std::ranges::count(closure(key.first, key.second, /*at_end=*/true), end) > 0;
  });
}

}  // namespace snell::constraint
