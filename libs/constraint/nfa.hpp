// A nondeterministic automaton. It is built from its end to its start, and then made deterministic.
#pragma once

#include <span>
#include <string>

#include "dfa.hpp"

namespace snell::constraint {

class Nfa {
 public:
  /// Where in the text a state can be entered.
  enum class Guard : uint8_t { Anywhere, AtStart, PastStart, AtEnd };
  static constexpr int32_t end = 0;       ///< The state that accepts.
  static constexpr int32_t any_rest = 1;  ///< The state that accepts whatever follows.

  explicit Nfa(Budget& budget);

  // Each of these returns a new state.
  int32_t character(const CharSet& set, int32_t next);
  int32_t branch(std::vector<int32_t> options, Guard guard = Guard::Anywhere);
  /// Any text, and then `next`.
  int32_t skip_to(int32_t next);
  /// One of `texts`, and then `next`.
  int32_t one_of(std::span<const std::string> texts, int32_t next);
  /// A text of `dfa`, and then the end.
  int32_t embed(const Dfa& dfa);

  /// Closes a loop.
  void add_option(int32_t branch, int32_t option) { states_[branch].options.push_back(option); }

  /// `at_start` says whether `from` stands at the start of the text.
  Dfa deterministic(int32_t from, bool at_start = true);

 private:
  struct State {
    std::vector<Edge> edges;
    std::vector<int32_t> options;  ///< Reached without reading a character.
    Guard guard = Guard::Anywhere;
    int64_t last_visit = 0;
  };

  int32_t add(State state);
  /// The states that are reached from `pending` without reading a character.
  std::vector<int32_t> closure(std::vector<int32_t> pending, bool at_start, bool at_end);

  Budget& budget_;
  std::vector<State> states_;
  int64_t visit_ = 0;
};

}  // namespace snell::constraint
