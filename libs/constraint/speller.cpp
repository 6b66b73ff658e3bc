#include "speller.hpp"

namespace snell::constraint {
namespace {

/// Cuts each code into its `bits` low bits and the rest. For each set of low parts, the high parts
/// that go with just that set.
std::map<CharSet, CharSet> high_parts_by_low(const CharSet& codes, int bits, Budget& budget) {
  const char32_t mask = (char32_t{1} << bits) - 1;
  std::map<char32_t, CharSet> low_parts;
  for (const auto& [first, last] : codes) {
    for (char32_t high = first >> bits; high <= last >> bits; high++) {
      budget.spend(2);
      append(low_parts[high], {std::max<char32_t>(first, high << bits) & mask,
                               std::min<char32_t>(last, high << bits | mask) & mask});
    }
  }
  std::map<CharSet, CharSet> high_parts;
  for (const auto& [high, low] : low_parts) append(high_parts[low], {high, high});
  return high_parts;
}

CharSet shifted(CharSet codes, char32_t from, char32_t to) {
  for (Range& range : codes) range = {range.first - from + to, range.last - from + to};
  return codes;
}

/// For each state, the fewest steps to one of `goals`. `sources` lists the states with a step to
/// each.
std::vector<int32_t> distances_to(std::vector<int32_t> goals,
                                  const std::vector<std::vector<int32_t>>& sources) {
  std::vector<int32_t> distances(sources.size(), unbounded);
  for (const int32_t goal : goals) distances[goal] = 0;
  for (size_t i = 0; i < goals.size(); i++) {
    for (const int32_t source : sources[goals[i]]) {
      if (distances[source] != unbounded) continue;
      distances[source] = distances[goals[i]] + 1;
      goals.push_back(source);
    }
  }
  return distances;
}

bool is_surrogates(Range range) { return range.first >= 0xD800 && range.last <= 0xDFFF; }

std::vector<int32_t> distances_to_accept(const Dfa& dfa) {
  std::vector<std::vector<int32_t>> sources(dfa.states.size());
  std::vector<int32_t> accepting;
  for (int32_t state = 0; state < std::ssize(dfa.states); state++) {
    if (dfa.states[state].accepts) accepting.push_back(state);
    for (const auto& [range, target] : dfa.states[state].edges) {
      if (!is_surrogates(range)) sources[target].push_back(state);
    }
  }
  return distances_to(std::move(accepting), sources);
}

}  // namespace

const Node* Speller::digits(const CharSet& codes, Digit first, int more) {
  const Node*& known = digits_[{codes, first, more}];
  if (known) return known;
  constexpr std::array<uint8_t, 6> high_bits = {0, 0, 0x80, 0xC0, 0xE0, 0xF0};
  const bool is_hexadecimal = first == Digit::Hexadecimal;
  const int low_bits = more * (is_hexadecimal ? 4 : 6);
  std::vector<const Node*> options;
  for (const auto& [low, high] : high_parts_by_low(codes, low_bits, grammar_.budget)) {
    ByteSet bytes;
    for (const Range& range : high) {
      for (char32_t digit = range.first; digit <= range.last; digit++) {
        if (is_hexadecimal) {
          bytes.set("0123456789abcdef"[digit]).set("0123456789ABCDEF"[digit]);
        } else {
          bytes.set(high_bits[static_cast<size_t>(first)] | digit);
        }
      }
    }
    std::vector<const Node*> parts = {grammar_.byte(bytes)};
    if (more > 0)
      parts.push_back(digits(low, is_hexadecimal ? first : Digit::Continuation, more - 1));
    options.push_back(grammar_.sequence(std::move(parts)));
  }
  return known = grammar_.choice(std::move(options));
}

const Node* Speller::utf8(const CharSet& set) {
  constexpr std::array<Range, 4> by_length = {
      {{0, 0x7F}, {0x80, 0x7FF}, {0x800, 0xFFFF}, {0x10000, last_character}}};
  constexpr std::array leads = {Digit::Ascii, Digit::Lead2, Digit::Lead3, Digit::Lead4};
  std::vector<const Node*> options;
  for (int more = 0; more < 4; more++) {
    const CharSet codes = intersection(set, {by_length[more]});
    if (!codes.empty()) options.push_back(digits(codes, leads[more], more));
  }
  return grammar_.choice(std::move(options));
}

const Node* Speller::surrogate_pairs(const CharSet& set) {
  const Node*& known = pairs_[set];
  if (known) return known;
  std::vector<const Node*> options;
  for (const auto& [low, high] : high_parts_by_low(shifted(set, 0x10000, 0), 10, grammar_.budget)) {
    options.push_back(grammar_.sequence({digits(shifted(high, 0, 0xD800), Digit::Hexadecimal, 3),
                                         grammar_.text("\\u"),
                                         digits(shifted(low, 0, 0xDC00), Digit::Hexadecimal, 3)}));
  }
  return known = grammar_.choice(std::move(options));
}

const Node* Speller::escapes(const CharSet& set) {
  constexpr std::u32string_view meanings = U"\"\\/\b\f\n\r\t";
  ByteSet letters;
  for (size_t i = 0; i < meanings.size(); i++) {
    letters["\"\\/bfnrt"[i]] = !intersection(set, {{meanings[i], meanings[i]}}).empty();
  }
  std::vector<const Node*> codes;
  if (const CharSet short_codes = intersection(set, {{0, 0xFFFF}}); !short_codes.empty()) {
    codes.push_back(digits(short_codes, Digit::Hexadecimal, 3));
  }
  codes.push_back(surrogate_pairs(intersection(set, {{0x10000, last_character}})));
  std::vector<const Node*> options = {
      grammar_.sequence({grammar_.text("u"), grammar_.choice(std::move(codes))})};
  if (letters.any()) options.push_back(grammar_.byte(letters));
  return grammar_.sequence({grammar_.text("\\"), grammar_.choice(std::move(options))});
}

const Node* Speller::character(const CharSet& set) {
  grammar_.budget.spend(2 + set.size());
  const Node*& known = characters_[set];
  if (known) return known;
  const CharSet valid = intersection(set, valid_characters());
  if (spelling_ == Spelling::Utf8) {
    return known = grammar_.add({.kind = Node::Choice,
                                 .parts = {utf8(valid)},
                                 .takes_any_plain = has_all_plain(valid)});
  }
  const CharSet bare = intersection(valid, complement({{0, 0x1F}, {'"', '"'}, {'\\', '\\'}}));
  // A date or a name from a list needs no escapes, and is easier to read without them.
  if (bare == valid && (valid.empty() || valid.back().last < 0x7F)) return known = utf8(bare);
  return known = grammar_.choice({utf8(bare), escapes(valid)});
}

const Node* Speller::automaton(const Dfa& dfa, int64_t longest) {
  grammar_.budget.spend(8 * dfa.states.size());
  const std::vector<int32_t> distances = distances_to_accept(dfa);
  Node node{.kind = Node::Automaton,
            .most = static_cast<int32_t>(std::min<int64_t>(longest, unbounded))};
  std::vector<std::vector<int32_t>> plain_sources(dfa.states.size());
  std::vector<int32_t> lacking_plain;  // The states that refuse some plain character.
  for (int32_t number = 0; number < std::ssize(dfa.states); number++) {
    AutomatonState& state = node.states.emplace_back(AutomatonState{.distance = distances[number]});
    if (state.distance == unbounded) continue;
    node.greatest_distance = std::max(node.greatest_distance, state.distance);
    std::map<int32_t, CharSet> by_target;
    CharSet all;
    for (const auto& [range, target] : dfa.states[number].edges) {
      if (distances[target] == unbounded || is_surrogates(range)) continue;
      append(by_target[target], range);
      append(all, range);
    }
    for (const auto& [target, set] : by_target) {
      state.steps.push_back({character(set), target});
      if (!intersection(set, plain_characters()).empty()) plain_sources[target].push_back(number);
    }
    if (!has_all_plain(all)) lacking_plain.push_back(number);
  }
  const std::vector<int32_t> runs = distances_to(std::move(lacking_plain), plain_sources);
  for (size_t number = 0; number < runs.size(); number++)
    node.states[number].plain_run = runs[number];
  return grammar_.add(std::move(node));
}

}  // namespace snell::constraint
