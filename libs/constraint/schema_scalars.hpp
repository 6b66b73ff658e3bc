// The strings and numbers that satisfy a list of subschemas.
#pragma once

#include "json_layout.hpp"
#include "schema_document.hpp"
#include "speller.hpp"

namespace snell::constraint {

class SchemaScalars {
 public:
  SchemaScalars(const SchemaDocument& document, Grammar& grammar, JsonLayout& layout)
      : document_(document), grammar_(grammar), layout_(layout) {}

  // The lists are flattened, and their `enum` and `const` are left to the caller.
  const Node* string(const Demands& schemas);
  const Node* number(const Demands& schemas, bool with_fractions);
  /// Whether a string or a number satisfies them.
  bool allows(const Demands& schemas, const Json& value);

  /// The contents of the strings that satisfy all but `maxLength`.
  Dfa contents(const Demands& schemas);
  const Node* quoted(const Dfa& contents, int64_t longest) {
    return layout_.quoted(escaping_.automaton(contents, longest));
  }
  /// The texts in which `pattern` matches. An error names the path of `owner`.
  const Dfa& pattern(const std::string& pattern, const Json& owner);

 private:
  /// A keyword that limits numbers.
  struct Limit {
    int side;  ///< 1 for a lower bound, -1 for an upper one, and 0 for multipleOf.
    bool with_bound;
    std::string decimal;

    auto operator<=>(const Limit&) const = default;
  };

  /// Each one's automaton is then in `limits_`.
  std::vector<Limit> limits_of(const Demands& schemas);

  const SchemaDocument& document_;
  Grammar& grammar_;
  JsonLayout& layout_;
  Budget& budget_ = grammar_.budget;
  Speller escaping_{grammar_, Spelling::JsonString};
  std::map<std::string, Dfa> patterns_;
  std::map<Limit, Dfa> limits_;
  /// By the values of their keywords, since a schema often repeats those.
  std::map<std::string, const Node*> strings_;
  std::map<std::pair<std::vector<Limit>, bool>, const Node*> numbers_;
};

}  // namespace snell::constraint
