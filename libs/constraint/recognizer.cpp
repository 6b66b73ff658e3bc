#include "recognizer.hpp"

#include <array>
#include <bit>
#include <utility>

namespace snell::constraint {
namespace {

const ByteSet& only_byte(char byte) {
  static const std::array<ByteSet, 256> sets = [] {
    std::array<ByteSet, 256> all;
    for (size_t i = 0; i < all.size(); i++) all[i].set(i);
    return all;
  }();
  return sets[static_cast<uint8_t>(byte)];
}

void sort_and_deduplicate(std::vector<int32_t>& numbers) {
  std::ranges::sort(numbers);
  numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
}

}  // namespace

/// Follows a new state's places until each waits for a byte.
class Recognizer::Expansion {
 public:
  Expansion(Recognizer& owner, State state) : owner_(owner), state_(state) {}

  StateData run(const std::vector<PlaceId>& places) {
    data_.places = &places;
    for (const PlaceId place : places) resume(place);
    for (size_t done = 0; done < pending_.size();) {
      for (; done < pending_.size(); done++) expand(pending_[done]);
      // Rules wait until now, so that all their callers are known.
      for (auto& [body, callers] : std::exchange(calls_, {})) {
        resume(owner_.number_of({body, owner_.fork_of(std::move(callers))}));
      }
    }
    return std::move(data_);
  }

 private:
  void resume(PlaceId place) {
    if (std::exchange(owner_.expanded_in_[place], state_) == state_) return;
    if (place == finished) {
      data_.is_complete = true;
    } else {
      pending_.push_back(owner_.places_[place]);
    }
  }

  void enter(const Node* node, PlaceId then) {
    owner_.budget_->spend(1);
    if (node->has_texts) pending_.push_back({node, then});
  }

  /// By value, since `pending_` grows.
  void expand(Place place) {
    if (!place.node) {
      owner_.budget_->spend(owner_.forks_[place.at]->size());
      for (const PlaceId branch : *owner_.forks_[place.at]) resume(branch);
      return;
    }
    const Node& node = *place.node;
    switch (node.kind) {
      case Node::Byte:
        return data_.options.push_back({&node.bytes, place.then});
      case Node::Text:
      case Node::Literal:
        if (node.text.empty()) return resume(place.then);
        if (node.kind == Node::Literal) data_.literals.push_back(place);
        return data_.options.push_back({&only_byte(node.text[place.at]), owner_.skip(place, 1)});
      case Node::Sequence:
        return expand_sequence(node, place);
      case Node::Choice:
        for (const Node* option : node.parts) enter(option, place.then);
        return;
      case Node::Repeat:
        return expand_repeat(node, place);
      case Node::Rule:
        return calls_[node.parts[0]].push_back(place.then);
      case Node::Automaton:
        return expand_automaton(node, place);
    }
  }

  void expand_sequence(const Node& node, const Place& place) {
    const size_t left = node.parts.size() - place.at;
    if (left == 0) return resume(place.then);
    // The last part takes over the sequence's link, so right recursion needs no stack.
    const Place after =
        left == 2 ? Place{node.parts.back(), place.then} : Place{&node, place.then, place.at + 1};
    enter(node.parts[place.at], left == 1 ? place.then : owner_.number_of(after));
  }

  void expand_repeat(const Node& node, Place place) {
    if (place.count >= node.least) {
      // A lower count allows all that a higher one does. This also ends a loop of empty texts.
      const auto [lowest, is_new] = lowest_counts_.try_emplace({&node, place.then}, place.count);
      if (!is_new && lowest->second <= place.count) return;
      lowest->second = place.count;
      resume(place.then);
    }
    if (place.count == node.most) return;
    if (node.parts[0]->takes_any_plain)
      data_.plain_run = std::max(data_.plain_run, node.most - place.count);
    if (node.most < unbounded || place.count < node.least) place.count++;
    enter(node.parts[0], owner_.number_of(place));
  }

  void expand_automaton(const Node& node, const Place& place) {
    const AutomatonState& state = node.states[place.at];
    const int32_t room = node.most - place.count;
    const int32_t count = node.most < unbounded ? place.count + 1 : 0;
    if (state.distance == 0) resume(place.then);
    data_.plain_run =
        std::max(data_.plain_run, std::min(state.plain_run, room - node.greatest_distance));
    for (const auto& [character, target] : state.steps) {
      if (node.states[target].distance >= room) continue;
      enter(character, owner_.number_of({&node, place.then, target, count}));
    }
  }

  Recognizer& owner_;
  State state_;
  StateData data_;
  std::vector<Place> pending_;
  std::map<const Node*, std::vector<PlaceId>> calls_;  ///< By the rule's part.
  std::map<std::pair<const Node*, PlaceId>, int32_t> lowest_counts_;
};

size_t Recognizer::PlaceHash::operator()(const Place& place) const {
  size_t hash = std::hash<const Node*>()(place.node);
  for (const int32_t part : {place.then, place.at, place.count}) {
    hash = (hash ^ static_cast<size_t>(part)) * 0x9e3779b97f4a7c15;
  }
  return hash;
}

Recognizer::Recognizer(const Grammar& grammar, Budget& budget)
    : grammar_(&grammar), budget_(&budget), places_(1), expanded_in_(1, dead) {
  state_of({});
}

Recognizer::PlaceId Recognizer::number_of(const Place& place) {
  const auto [entry, is_new] = place_numbers_.try_emplace(place, places_.size());
  budget_->spend(is_new ? 3 : 1);
  if (is_new) {
    places_.push_back(place);
    expanded_in_.push_back(dead);
    bytes_ += 4 * sizeof(Place);
  }
  return entry->second;
}

Recognizer::PlaceId Recognizer::fork_of(std::vector<PlaceId> places) {
  sort_and_deduplicate(places);
  if (places.size() == 1) return places[0];
  const auto [entry, is_new] = fork_numbers_.try_emplace(std::move(places), forks_.size());
  if (is_new) {
    forks_.push_back(&entry->first);
    bytes_ += 96 + sizeof(PlaceId) * entry->first.size();
  }
  return number_of({.at = entry->second});
}

Recognizer::PlaceId Recognizer::skip(Place place, size_t bytes) {
  place.at += static_cast<int32_t>(bytes);
  return place.at == std::ssize(place.node->text) ? place.then : number_of(place);
}

Recognizer::State Recognizer::state_of(std::vector<PlaceId> places) {
  sort_and_deduplicate(places);
  budget_->spend(2 + places.size() / 2);
  const auto [entry, is_new] = state_numbers_.try_emplace(std::move(places), states_.size());
  if (!is_new) return entry->second;
  budget_->spend(24);
  const StateData& data = states_.emplace_back(Expansion(*this, entry->second).run(entry->first));
  ByteSet readable;
  for (const Option& option : data.options) readable |= *option.bytes;
  for (size_t byte = 0; byte < 256; byte++) transitions_.push_back(readable[byte] ? unknown : dead);
  bytes_ += 1280 + sizeof(PlaceId) * entry->first.size() + sizeof(Option) * data.options.size() +
            sizeof(Place) * data.literals.size();
  return entry->second;
}

Recognizer::State Recognizer::find_next(State state, uint8_t byte) {
  budget_->spend(4 + states_[state].options.size() / 16);
  std::vector<PlaceId> places;
  ByteSet alike = ~ByteSet();  // The bytes that the same options take.
  for (const auto& [bytes, then] : states_[state].options) {
    if ((*bytes)[byte]) places.push_back(then);
    alike &= (*bytes)[byte] ? *bytes : ~*bytes;
  }
  const State target = state_of(std::move(places));
  for (size_t other = 0; other < 256; other++) {
    if (alike[other]) transitions_[256 * static_cast<size_t>(state) + other] = target;
  }
  return target;
}

Recognizer::State Recognizer::next(State state, std::string_view bytes) {
  for (const char byte : bytes) state = next(state, static_cast<uint8_t>(byte));
  return state;
}

Recognizer::State Recognizer::after_plain(State state) {
  if (states_[state].after_plain != unknown) return states_[state].after_plain;
  std::array<std::vector<State>, 4> reached;  // By the bytes that the character still lacks.
  const auto add = [&](int lacking, State target) {
    if (target != dead && std::ranges::count(reached[lacking], target) == 0)
      reached[lacking].push_back(target);
  };
  for (uint8_t byte = ' '; byte < 0x7F; byte++) {
    if (byte != '"' && byte != '\\') add(0, next(state, byte));
  }
  for (uint8_t byte = 0xC2; byte <= 0xF4; byte++) add(std::countl_one(byte) - 1, next(state, byte));
  for (int lacking = 3; lacking > 0; lacking--) {
    for (const State inside : reached[lacking]) {
      for (uint8_t byte = 0x80; byte < 0xC0; byte++) add(lacking - 1, next(inside, byte));
    }
  }
  const std::vector<State>& ends = reached[0];
  return states_[state].after_plain = ends.empty() ? dead : ends.size() == 1 ? ends[0] : several;
}

bool Recognizer::ends_plain_run(State state, int length) {
  for (; length >= 0 && state != several; length--) state = after_plain(state);
  return state == dead;
}

std::vector<std::string_view> Recognizer::literals(State state) const {
  std::vector<std::string_view> rests;
  for (const Place& place : states_[state].literals) {
    rests.push_back(std::string_view(place.node->text).substr(place.at));
  }
  return rests;
}

Recognizer::State Recognizer::next_in_literal(State state, std::string_view bytes) {
  budget_->spend(states_[state].literals.size() / 8);
  std::vector<PlaceId> places;
  for (const Place& place : states_[state].literals) {
    if (place.node->text.compare(place.at, bytes.size(), bytes) != 0) continue;
    places.push_back(skip(place, bytes.size()));
  }
  return state_of(std::move(places));
}

Recognizer::State Recognizer::keep_only(State state) {
  std::vector<bool> is_needed(places_.size());
  for (const PlaceId place : *states_[state].places) is_needed[place] = true;
  for (size_t number = places_.size() - 1; number != finished; number--) {
    if (!is_needed[number]) continue;
    const Place& place = places_[number];
    is_needed[place.then] = true;
    if (place.node) continue;
    for (const PlaceId branch : *forks_[place.at]) is_needed[branch] = true;
  }

  Recognizer fresh(*grammar_, *budget_);
  std::vector<PlaceId> new_numbers(places_.size(), finished);
  const auto renumbered = [&](std::vector<PlaceId> places) {
    for (PlaceId& place : places) place = new_numbers[place];
    return places;
  };
  for (size_t number = 1; number < places_.size(); number++) {
    if (!is_needed[number]) continue;
    Place place = places_[number];
    place.then = new_numbers[place.then];
    new_numbers[number] =
        place.node ? fresh.number_of(place) : fresh.fork_of(renumbered(*forks_[place.at]));
  }
  const State kept = fresh.state_of(renumbered(*states_[state].places));
  *this = std::move(fresh);
  return kept;
}

}  // namespace snell::constraint
