#include "dfa.hpp"

#include "text/unicode.hpp"

namespace snell::constraint {
namespace {

constexpr int32_t no_state = -1;

/// The texts of `a` for which being in `b` equals `is_in_b`.
Dfa product(const Dfa& a, const Dfa& b, bool is_in_b, Budget& budget) {
  using Pair = std::pair<int32_t, int32_t>;
  const Dfa::State rejecting;
  return explore(Pair(0, 0), budget, [&](Pair pair, const auto& edge) {
    const Dfa::State& left = a.states[pair.first];
    const Dfa::State& right = pair.second == no_state ? rejecting : b.states[pair.second];
    budget.spend((left.edges.size() + right.edges.size()) / 8);
    auto other = right.edges.begin();
    for (const auto& [range, target] : left.edges) {
      for (char32_t first = range.first, last = 0; first <= range.last; first = last + 1) {
        while (other != right.edges.end() && other->range.last < first) ++other;
        const bool has_more = other != right.edges.end();
        const bool is_shared = has_more && other->range.first <= first;
        last = range.last;
        if (has_more)
          last = std::min<char32_t>(last, is_shared ? other->range.last : other->range.first - 1);
        if (is_shared || !is_in_b)
          edge({first, last}, {target, is_shared ? other->target : no_state});
      }
    }
    return left.accepts && right.accepts == is_in_b;
  });
}

}  // namespace

bool Dfa::accepts(std::string_view text) const {
  int32_t state = 0;
  for (const char32_t character : text::to_utf32(text)) {
    const std::vector<Edge>& edges = states[state].edges;
    const auto edge = std::ranges::partition_point(
        edges, [&](const Edge& each) { return each.range.last < character; });
    if (edge == edges.end() || edge->range.first > character) return false;
    state = edge->target;
  }
  return states[state].accepts;
}

/// `explore` makes only states that can be reached.
bool Dfa::is_empty() const { return std::ranges::none_of(states, &State::accepts); }

Dfa any_text(int64_t least, Budget& budget) {
  return explore(least, budget, [](int64_t missing, const auto& edge) {
    edge({0, last_character}, std::max<int64_t>(missing - 1, 0));
    return missing == 0;
  });
}

Dfa intersection(const Dfa& a, const Dfa& b, Budget& budget) { return product(a, b, true, budget); }
Dfa difference(const Dfa& a, const Dfa& b, Budget& budget) { return product(a, b, false, budget); }

}  // namespace snell::constraint
