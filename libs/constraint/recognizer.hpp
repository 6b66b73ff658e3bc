// Reads a grammar byte by byte, as a deterministic automaton whose states are made on first use.
//
// A place is a point inside a node, with a link to the place where reading goes on after that node.
// So it stands for a whole parser stack, and equal stacks are stored once. A state is a set of
// places. The places that call a rule at the same byte become one place, a fork, so that an
// ambiguous grammar does not multiply the stacks.
#pragma once

#include <map>
#include <span>
#include <unordered_map>

#include "grammar.hpp"

namespace snell::constraint {

class Recognizer {
 public:
  using State = int32_t;
  static constexpr State dead = 0;

  /// Both must outlive it. Any method may throw Error, when the budget is spent.
  Recognizer(const Grammar& grammar, Budget& budget);

  State start() { return state_of({number_of({grammar_->root})}); }
  /// Unless it is `dead`, some text leads from the result to a complete state.
  State next(State state, uint8_t byte) {
    const State known = transitions_[256 * size_t{static_cast<uint32_t>(state)} + byte];
    return known != unknown ? known : find_next(state, byte);
  }
  State next(State state, std::string_view bytes);
  bool is_complete(State state) const { return states_[state].is_complete; }
  /// Any run of this many `plain_characters` can be read. A longer one may be too.
  int32_t plain_run(State state) const { return states_[state].plain_run; }
  /// True only if no run of more than `length` `plain_characters` can be read.
  bool ends_plain_run(State state, int length);

  /// What is left of each Literal that is being read.
  std::vector<std::string_view> literals(State state) const;
  /// As `next`, but only inside one of those.
  State next_in_literal(State state, std::string_view bytes);

  /// About how much memory it holds.
  size_t bytes() const { return bytes_; }
  /// Forgets all states but one, and returns that one's new number.
  State keep_only(State state);

 private:
  using PlaceId = int32_t;
  static constexpr PlaceId finished = 0;
  static constexpr State unknown = -1, several = -2;

  struct Place {
    const Node* node = nullptr;  ///< None for a fork.
    PlaceId then = finished;
    int32_t at = 0;     ///< A part, a byte of a text, a state of an automaton, or a fork's number.
    int32_t count = 0;  ///< Of repetitions, or of an automaton's steps, where there is a bound.

    bool operator==(const Place&) const = default;
  };
  struct PlaceHash {
    size_t operator()(const Place& place) const;
  };
  struct Option {
    const ByteSet* bytes;
    PlaceId then;
  };
  struct StateData {
    const std::vector<PlaceId>* places = nullptr;
    std::vector<Option> options;  ///< For the next byte.
    std::vector<Place> literals;
    int32_t plain_run = 0;
    State after_plain = unknown;
    bool is_complete = false;
  };
  class Expansion;

  PlaceId number_of(const Place& place);
  PlaceId fork_of(std::vector<PlaceId> places);
  /// The place that lies `bytes` further in a text.
  PlaceId skip(Place place, size_t bytes);
  State state_of(std::vector<PlaceId> places);
  State find_next(State state, uint8_t byte);
  /// The state that every readable plain character leads to: `dead` if none can be read, and
  /// `several` if they differ.
  State after_plain(State state);

  const Grammar* grammar_;
  Budget* budget_;
  std::vector<Place> places_;  ///< A place refers only to earlier ones.
  std::unordered_map<Place, PlaceId, PlaceHash> place_numbers_;
  std::vector<State> expanded_in_;  ///< For each place, the last state that reached it.
  std::vector<const std::vector<PlaceId>*> forks_;
  std::map<std::vector<PlaceId>, int32_t> fork_numbers_;
  std::vector<StateData> states_;
  std::map<std::vector<PlaceId>, State> state_numbers_;
  std::vector<State> transitions_;  ///< 256 for each state, each `unknown` until it is needed.
  size_t bytes_ = 0;
};

}  // namespace snell::constraint
