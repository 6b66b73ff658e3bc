#include "snell/constraint.hpp"

#include <fmt/core.h>

#include <functional>

#include "gbnf.hpp"
#include "json_schema.hpp"
#include "nfa.hpp"
#include "recognizer.hpp"
#include "regex.hpp"
#include "speller.hpp"
#include "text/unicode.hpp"

namespace snell {
namespace {

using constraint::Grammar;
using constraint::Node;

/// `fill` sets the root. Any Error gets `what` in front.
std::shared_ptr<const Grammar> built(std::string_view what,
                                     const std::function<void(Grammar&)>& fill) {
  const auto grammar = std::make_shared<Grammar>();
  try {
    fill(*grammar);
    if (!grammar->root->has_texts) throw Error("nothing satisfies it");
  } catch (const Error& error) {
    throw Error(fmt::format("{}: {}", what, error.what()));
  }
  return grammar;
}

void check_source(std::string_view source) {
  if (source.size() > 1 << 20) {
    throw Error(fmt::format("it has {} bytes, and the limit is 1 MiB", source.size()));
  }
  text::require_utf8(source, "its text");
}

std::vector<const Node*> borrow_all(Grammar& grammar, const std::vector<Constraint>& parts) {
  std::vector<const Node*> nodes;
  for (const Constraint& part : parts) nodes.push_back(grammar.borrow(part.compiled()));
  return nodes;
}

void set_automaton(Grammar& grammar, const constraint::Dfa& dfa) {
  grammar.root = constraint::Speller(grammar, constraint::Spelling::Utf8).automaton(dfa);
  grammar.analyse();
}

}  // namespace

Constraint Constraint::json_object() {
  static const Constraint any_object = json_schema(R"({"type": "object"})");
  return any_object;
}

Constraint Constraint::json_schema(std::string_view schema) {
  return Constraint(built("the JSON schema", [&](Grammar& grammar) {
    check_source(schema);
    constraint::read_json_schema(schema, grammar);
  }));
}

Constraint Constraint::regex(std::string_view pattern) {
  return Constraint(built("the regular expression", [&](Grammar& grammar) {
    check_source(pattern);
    set_automaton(grammar, constraint::whole_matches(pattern, grammar.budget));
  }));
}

Constraint Constraint::grammar(std::string_view gbnf) {
  return Constraint(built("the grammar", [&](Grammar& grammar) {
    check_source(gbnf);
    constraint::read_gbnf(gbnf, grammar);
    grammar.analyse();
  }));
}

Constraint Constraint::literal(std::string_view text) {
  return Constraint(built("a literal", [&](Grammar& grammar) {
    check_source(text);
    grammar.root = grammar.add({.kind = Node::Literal, .text = std::string(text)});
  }));
}

Constraint Constraint::text_without(std::vector<std::string> markers) {
  return Constraint(built("a text without markers", [&](Grammar& grammar) {
    using constraint::Nfa;
    for (const std::string& marker : markers) check_source(marker);
    constraint::Budget& budget = grammar.budget;
    Nfa nfa(budget);
    const constraint::Dfa marked =
        nfa.deterministic(nfa.skip_to(nfa.one_of(markers, Nfa::any_rest)));
    set_automaton(grammar, difference(any_text(0, budget), marked, budget));
  }));
}

Constraint Constraint::sequence(std::vector<Constraint> parts) {
  return Constraint(built("a sequence", [&](Grammar& grammar) {
    grammar.root = grammar.sequence(borrow_all(grammar, parts));
  }));
}

Constraint Constraint::choice(std::vector<Constraint> options) {
  return Constraint(built("a choice", [&](Grammar& grammar) {
    if (options.empty()) throw Error("it has no options");
    grammar.root = grammar.choice(borrow_all(grammar, options));
  }));
}

Constraint Constraint::repeat(Constraint part, int64_t least, std::optional<int64_t> most) {
  return Constraint(built("a repetition", [&](Grammar& grammar) {
    if (least < 0 || least > most.value_or(least)) {
      throw Error(fmt::format("its least count is {}, but must be from 0 to its greatest", least));
    }
    grammar.root = grammar.repeat(grammar.borrow(part.compiled()), least, most);
  }));
}

Constraint Constraint::after_thinking(Constraint answer, std::string_view prompt,
                                      std::string_view open, std::string_view close) {
  prompt = prompt.substr(0, prompt.find_last_not_of(" \t\r\n") + 1);
  if (prompt.ends_with(close)) return answer;
  const Constraint gap = regex("[ \n]{0,2}");
  const Constraint rest =
      sequence({text_without({std::string(close)}), literal(close), gap, answer});
  return prompt.ends_with(open) ? rest : choice({sequence({literal(open), rest}), answer});
}

bool Constraint::matches(std::string_view text) const {
  constraint::Budget budget(8'000'000, "matching the text passes the limit of 8,000,000 steps");
  constraint::Recognizer recognizer(*compiled_, budget);
  return recognizer.is_complete(recognizer.next(recognizer.start(), text));
}

}  // namespace snell
