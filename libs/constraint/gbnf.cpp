#include "gbnf.hpp"

#include "scanner.hpp"
#include "speller.hpp"

namespace snell::constraint {
namespace {

class GbnfParser {
 public:
  GbnfParser(std::string_view source, Grammar& grammar) : in_(source), grammar_(grammar) {}

  void parse() {
    in_.take("\xEF\xBB\xBF");
    for (skip_space(); !in_.at_end();) definition();
    grammar_.root = rule("root");
    for (const auto& [name, node] : rules_) {
      if (node->parts.empty()) throw Error(fmt::format("the rule '{}' is not defined", name));
    }
    if (const Node* node = grammar_.left_recursive_rule()) {
      throw Error(fmt::format(
          "the rule '{}' can begin with itself by way of another rule, a group or an empty text, "
          "which is not supported",
          node->text));
    }
  }

 private:
  using Parts = std::vector<const Node*>;

  void skip_space() {
    for (in_.take_all_of(" \t\r\n"); in_.take("#"); in_.take_all_of(" \t\r\n")) {
      while (!in_.at_end() && !in_.sees_one_of("\r\n")) in_.character();
    }
  }

  std::string_view name() {
    return in_.take_all_of("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_");
  }

  Node* rule(std::string_view name) {
    Node*& node = rules_[name];
    if (!node) node = grammar_.add({.kind = Node::Rule, .text = std::string(name)});
    return node;
  }

  bool sees_definition() {
    const size_t start = in_.offset();
    name();
    skip_space();
    const bool is_definition = in_.take("::=");
    in_.go_to(start);
    return is_definition;
  }

  void definition() {
    const std::string_view own_name = name();
    if (own_name.empty()) in_.fail("a rule's name is missing");
    Node* own = rule(own_name);
    if (!own->parts.empty()) in_.fail(fmt::format("the rule '{}' is defined twice", own_name));
    skip_space();
    in_.expect("::=");
    // `a ::= a x | y` is read as `a ::= y x*`.
    Parts starts, continuations;
    do {
      Parts parts = sequence(0);
      const bool continues = !parts.empty() && parts[0] == own;
      if (continues) parts.erase(parts.begin());
      (continues ? continuations : starts).push_back(grammar_.sequence(std::move(parts)));
    } while (in_.take("|"));
    own->parts = {grammar_.choice(std::move(starts))};
    if (continuations.empty()) return;
    const Node* rest = grammar_.repeat(grammar_.choice(std::move(continuations)), 0, {});
    own->parts = {grammar_.sequence({own->parts[0], rest})};
  }

  Parts sequence(int depth) {
    Parts parts;
    for (skip_space(); !in_.at_end() && !in_.sees_one_of("|)") && !sees_definition();
         skip_space()) {
      if (const std::optional<Repetition> repetition = in_.repetition(" \t")) {
        if (parts.empty()) in_.fail("there is nothing to repeat");
        parts.back() = grammar_.repeat(parts.back(), repetition->least, repetition->most);
      } else {
        parts.push_back(element(depth));
      }
    }
    return parts;
  }

  const Node* element(int depth) {
    if (in_.take("\"")) return quoted();
    if (in_.take("[")) return bracket();
    if (in_.take(".")) return speller_.character(valid_characters());
    if (in_.take("(")) return group(depth + 1);
    if (in_.sees_one_of("<!")) in_.fail("a token in a grammar is not supported");
    const std::string_view used = name();
    if (used.empty()) in_.fail("a name, a string, a set or a group is missing");
    return rule(used);
  }

  const Node* group(int depth) {
    if (depth > Scanner::deepest_nesting) in_.fail("groups nest deeper than the limit of 100");
    Parts options;
    do options.push_back(grammar_.sequence(sequence(depth)));
    while (in_.take("|"));
    in_.expect(")");
    return grammar_.choice(std::move(options));
  }

  const Node* quoted() {
    std::string text;
    while (!in_.take("\"")) text::append_character(text, character());
    return grammar_.text(std::move(text));
  }

  const Node* bracket() {
    const bool is_negated = in_.take("^");
    std::vector<Range> ranges;
    while (!in_.take("]")) {
      const char32_t first = character();
      const char32_t last = !in_.rest().starts_with("-]") && in_.take("-") ? character() : first;
      if (last < first) in_.fail("this is not a range");
      ranges.push_back({first, last});
    }
    return speller_.character(is_negated ? complement(united(ranges)) : united(ranges));
  }

  char32_t character() { return in_.take("\\") ? in_.escaped() : in_.character(); }

  Scanner in_;
  Grammar& grammar_;
  Speller speller_{grammar_, Spelling::Utf8};
  std::map<std::string_view, Node*> rules_;
};

}  // namespace

void read_gbnf(std::string_view source, Grammar& grammar) { GbnfParser(source, grammar).parse(); }

}  // namespace snell::constraint
