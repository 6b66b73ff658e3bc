// The objects that satisfy a list of subschemas.
#pragma once

#include <functional>

#include "schema_scalars.hpp"

namespace snell::constraint {

class SchemaObjects {
 public:
  /// `rule_for` gives the node for a member's value.
  SchemaObjects(const SchemaDocument& document, Grammar& grammar, JsonLayout& layout,
                SchemaScalars& scalars, std::function<const Node*(Goal)> rule_for)
      : document_(document),
        grammar_(grammar),
        layout_(layout),
        scalars_(scalars),
        rule_for_(std::move(rule_for)) {}

  /// The list is flattened. `value` is as in Goal.
  const Node* object(const Demands& schemas, const Json* value);

 private:
  struct ListedNames;
  /// Whether a member's name matches a pattern, which comes with its subschema.
  using Matches = std::function<bool(const std::string& pattern, const Json& schema)>;

  /// `name` is null for a member that is not listed.
  const Node* member_value(const Demands& schemas, const std::string* name, const Json* value,
                           const Matches& matches);
  /// What `propertyNames` allows, and the most characters in a name.
  std::pair<Dfa, int64_t> allowed_names(const Demands& schemas);
  Dfa one_of(const std::vector<std::string>& texts);
  /// A member that has one of `names`. With `needs_pattern`, it must match one of the patterns.
  const Node* unlisted_member(const Demands& schemas, Dfa names, int64_t longest,
                              bool needs_pattern);
  void list_names(const Demands& schemas, ListedNames& listed) const;
  /// Whether a model is offered only the names that are listed or match a pattern. Where the
  /// standard would allow others by default, they would only invite it to ramble.
  bool is_closed(const Demands& offered) const;

  const SchemaDocument& document_;
  Grammar& grammar_;
  JsonLayout& layout_;
  SchemaScalars& scalars_;
  std::function<const Node*(Goal)> rule_for_;
  Budget& budget_ = grammar_.budget;
};

}  // namespace snell::constraint
