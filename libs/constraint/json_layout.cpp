#include "json_layout.hpp"

#include <ranges>

namespace snell::constraint {

JsonLayout::JsonLayout(Grammar& grammar) : grammar_(grammar), quote_(grammar.text("\"")) {
  constexpr int deepest_indent = 40;
  const Node* indent =
      grammar.repeat(grammar.byte(ByteSet().set(' ').set('\t')), 0, deepest_indent);
  space_ = grammar.choice(
      {grammar.text(""), grammar.text(" "), grammar.sequence({grammar.text("\n"), indent})});
  // As a rule it is read once, however many optional members could follow it.
  comma_ = grammar.add({Node::Rule, {grammar.sequence({grammar.text(","), space_})}});
  colon_ = grammar.choice({grammar.text(":"), grammar.text(": ")});
}

const Node* JsonLayout::enclosed(const char* open, const Node* elements, bool may_be_empty,
                                 const char* close) {
  const Node* inside = grammar_.sequence({elements, space_});
  return grammar_.sequence({grammar_.text(open), space_,
                            may_be_empty ? grammar_.optional(inside) : inside,
                            grammar_.text(close)});
}

const Node* JsonLayout::array(const std::vector<const Node*>& first, const Node* later,
                              int64_t least, int64_t most) {
  if (least > most) return grammar_.nothing();
  if (most == 0) return enclosed("[", grammar_.nothing(), true, "]");
  const auto item = [&](int64_t index) { return index < std::ssize(first) ? first[index] : later; };
  const int64_t listed = std::clamp<int64_t>(std::ssize(first), 1, most);
  const Node* rest = grammar_.repeat(after_comma(later), std::max<int64_t>(least - listed, 0),
                                     most < unbounded ? most - listed : unbounded);
  for (int64_t index = listed - 1; index > 0; index--) {
    rest = grammar_.sequence({comma_, item(index), rest});
    if (index >= least) rest = grammar_.optional(rest);
  }
  return enclosed("[", grammar_.sequence({item(0), rest}), least == 0, "]");
}

const Node* JsonLayout::object(const std::vector<Element>& members, const Node* other,
                               int64_t most_others, bool may_be_empty) {
  // From the last member back: what may follow if no member has been written, and if one has.
  const Node* more = after_comma(other);
  const Node* rest = grammar_.repeat(more, 0, most_others);
  const Node* first = grammar_.nothing();
  if (most_others > 0) {
    first = grammar_.sequence(
        {other, most_others < unbounded ? grammar_.repeat(more, 0, most_others - 1) : rest});
  }
  for (const auto& [node, is_required] : members | std::views::reverse) {
    const Node* from_here = grammar_.sequence({node, rest});
    first = is_required ? from_here : grammar_.choice({from_here, first});
    rest = is_required ? after_comma(from_here) : grammar_.choice({after_comma(from_here), rest});
    may_be_empty = may_be_empty && !is_required;
  }
  return enclosed("{", first, may_be_empty, "}");
}

}  // namespace snell::constraint
