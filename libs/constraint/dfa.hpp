// Deterministic finite automata over characters. Unlike grammars, they can be intersected and
// subtracted, as a string with both a pattern and a format needs.
#pragma once

#include <map>
#include <string_view>

#include "budget.hpp"
#include "characters.hpp"

namespace snell::constraint {

struct Edge {
  Range range;
  int32_t target = 0;
};

struct Dfa {
  struct State {
    std::vector<Edge> edges;  ///< In order, and disjoint.
    bool accepts = false;
  };
  std::vector<State> states;  ///< The first is the start.

  bool accepts(std::string_view text) const;
  bool is_empty() const;
};

/// The automaton whose states are the keys that can be reached from `start`. `describe(key, edge)`
/// calls `edge(range, next_key)` for disjoint ranges in order, and returns whether `key` accepts.
template <class Key>
Dfa explore(const Key& start, Budget& budget, const auto& describe) {
  std::map<Key, int32_t> numbers = {{start, 0}};
  std::vector<const Key*> keys = {&numbers.begin()->first};
  Dfa dfa;
  while (dfa.states.size() < keys.size()) {
    std::vector<Edge> edges;
    const bool accepts = describe(*keys[dfa.states.size()], [&](Range range, const Key& next) {
      const auto [entry, is_new] = numbers.try_emplace(next, keys.size());
      budget.spend(is_new ? 12 : 2);
      if (is_new) keys.push_back(&entry->first);
      const bool extends = !edges.empty() && edges.back().target == entry->second &&
                           edges.back().range.last + 1 == range.first;
      if (extends) {
        edges.back().range.last = range.last;
      } else {
        edges.push_back({range, entry->second});
      }
    });
    dfa.states.push_back({std::move(edges), accepts});
  }
  return dfa;
}

/// Every text of at least this many characters.
Dfa any_text(int64_t least, Budget& budget);
Dfa intersection(const Dfa& a, const Dfa& b, Budget& budget);
Dfa difference(const Dfa& a, const Dfa& b, Budget& budget);

}  // namespace snell::constraint
