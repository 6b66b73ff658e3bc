// Each rule of the grammar stands for a list of subschemas that one value must satisfy together.
// So `allOf` and `$ref` only lengthen a list, and recursion comes back to a list that has its rule.
#include "json_schema.hpp"

#include <fmt/core.h>

#include <cmath>

#include "schema_objects.hpp"

namespace snell::constraint {
namespace {

int type_bit_of(const Json& value) {
  if (value.is_number())
    return value.get<double>() == std::floor(value.get<double>()) ? Integers : Fractions;
  if (value.is_structured()) return value.is_object() ? Objects : Arrays;
  return value.is_string() ? Strings : value.is_boolean() ? Booleans : Nulls;
}

class SchemaCompiler {
 public:
  SchemaCompiler(std::string_view text, Grammar& grammar)
      : grammar_(grammar), document_(text, budget_) {}

  void compile() {
    grammar_.root = rule_for({{{&document_.root()}}});
    for (size_t i = 0; i < pending_.size(); i++) {
      const auto [goal, rule] = pending_[i];
      rule->parts = {body_of(*goal)};
    }
    grammar_.analyse();
    for (const auto& [rule, options, first, second] : overlaps_) {
      if (!rule->has_texts) continue;
      document_.refuse(
          *options, fmt::format("the keyword 'oneOf' cannot be enforced, since a value may satisfy "
                                "both its branch {} and its branch {}; 'anyOf' allows that",
                                first, second));
    }
  }

 private:
  /// The values of one branch of a `oneOf` that satisfy another too. There must be none.
  struct Overlap {
    const Node* rule;
    const Json* options;
    size_t first, second;
  };

  const Node* rule_for(Goal goal) {
    goal.schemas = document_.flattened(goal.schemas);
    budget_.spend(8 + 2 * goal.decided.size());
    const auto [entry, is_new] = rules_.try_emplace(std::move(goal));
    if (is_new) pending_.emplace_back(&entry->first, entry->second = grammar_.add({Node::Rule}));
    return entry->second;
  }

  const Node* body_of(const Goal& goal) {
    if (document_.types(goal.schemas) == 0) return nothing_;
    for (const std::string_view keyword : {"const", "enum", "anyOf", "oneOf"}) {
      for (const Demand& options : document_.find(goal.schemas, keyword)) {
        if (goal.decided.contains(options)) continue;
        Goal rest = goal;
        rest.decided.insert(options);
        if (keyword == "const") return one_value(rest, {&*options, 1});
        if (keyword == "enum") return one_value(rest, options->get_ref<const Json::array_t&>());
        return one_branch(rest, options, keyword == "oneOf");
      }
    }
    return typed(goal);
  }

  const Node* one_value(Goal goal, std::span<const Json> values) {
    if (goal.value) {
      const auto is_candidate = [&](const Json& each) { return are_equal(each, *goal.value); };
      return std::ranges::any_of(values, is_candidate) ? rule_for(goal) : nothing_;
    }
    std::vector<const Node*> options;
    for (const Json& each : values) {
      goal.value = &each;
      budget_.spend(8 + 2 * goal.decided.size());
      options.push_back(body_of(goal));
    }
    return grammar_.choice(std::move(options));
  }

  /// Unlike ==, it ignores the order of members.
  bool are_equal(const Json& a, const Json& b) {
    budget_.spend(1 + (a.is_string() ? document_.string(a).size() / 64 : a.size() / 4));
    if (!a.is_structured()) return a == b;
    if (a.type() != b.type() || a.size() != b.size()) return false;
    size_t index = 0;
    for (auto part = a.begin(); part != a.end(); ++part) {
      const Json* other = a.is_array() ? &b[index++] : document_.member(b, part.key());
      if (!other || !are_equal(*part, *other)) return false;
    }
    return true;
  }

  const Node* one_branch(const Goal& goal, Demand branches, bool are_exclusive) {
    std::vector<const Node*> options;
    for (size_t i = 0; i < branches->size(); i++) {
      Goal taken = goal;
      taken.schemas.push_back(branches.with((*branches)[i]));
      options.push_back(rule_for(taken));
      if (!are_exclusive || has_rival(goal.schemas)) continue;
      for (size_t j = 0; j < branches->size(); j++) {
        if (j == i) continue;
        Goal both = taken;
        both.schemas.push_back({&(*branches)[j], /*is_rival=*/true});
        overlaps_.push_back({rule_for(std::move(both)), branches.json, i, j});
      }
    }
    return grammar_.choice(std::move(options));
  }

  /// For a goal with nothing left to decide.
  const Node* typed(const Goal& goal) {
    const auto& [schemas, decided, value] = goal;
    document_.forbid(schemas, {"$dynamicRef", "$recursiveRef"});
    for (const Demand& schema : schemas) {
      if (document_.find(*schema, "then") || document_.find(*schema, "else"))
        document_.forbid({schema}, {"if"});
    }
    const int types = document_.types(schemas) & (value ? type_bit_of(*value) : ~0);
    if (value && value->is_primitive()) {
      // The parser has rounded it, if it was an integer.
      if (value->is_number_float() && std::abs(value->get<double>()) >= 0x1p63)
        document_.refuse(*value, "a fixed number must fit in 64 bits");
      const bool fits =
          types != 0 && ((types & (Nulls | Booleans)) || scalars_.allows(schemas, *value));
      return fits ? grammar_.text(value->dump()) : nothing_;
    }
    std::vector<const Node*> options;
    if (types & Nulls) options.push_back(null_);
    if (types & Booleans) options.push_back(boolean_);
    if (types & Integers) options.push_back(scalars_.number(schemas, types & Fractions));
    if (types & Strings) options.push_back(scalars_.string(schemas));
    if (types & Arrays) options.push_back(array(schemas, value));
    if (types & Objects) options.push_back(objects_.object(schemas, value));
    return grammar_.choice(std::move(options));
  }

  /// The list of schemas for the first items, and the schema for the later ones. Either may be
  /// null.
  std::pair<const Json*, const Json*> item_keywords(const Json& schema) const {
    const Json* items = document_.find(schema, "items");
    // Before 2020, a list in `items` did the work of `prefixItems`.
    if (items && items->is_array()) return {items, document_.find(schema, "additionalItems")};
    return {document_.find(schema, "prefixItems"), items};
  }

  const Node* item(const Demands& schemas, size_t index, const Json* value) {
    Goal goal{.value = value};
    for (const Demand& schema : schemas) {
      const auto [first, later] = item_keywords(*schema);
      const Json* own = first && index < first->size() ? &(*first)[index] : later;
      if (own) goal.schemas.push_back(schema.with(*own));
    }
    budget_.spend(schemas.size());
    return rule_for(std::move(goal));
  }

  const Node* array(const Demands& schemas, const Json* value) {
    document_.forbid(schemas, {"contains", "unevaluatedItems"});
    int64_t least = document_.least(schemas, "minItems"),
            most = document_.most(schemas, "maxItems");
    size_t listed = 0;
    for (const Demand& schema : schemas) {
      if (const Json* first = item_keywords(*schema).first)
        listed = std::max(listed, first->size());
    }
    if (value) {
      listed = value->size();
      least = std::max<int64_t>(least, listed);
      most = std::min<int64_t>(most, listed);
    }
    for (const Demand& unique : document_.find(schemas, "uniqueItems")) {
      if (*unique == true && most > 1)
        document_.refuse(*unique, "the keyword 'uniqueItems' cannot be enforced");
    }
    std::vector<const Node*> first;
    for (size_t i = 0; i < listed; i++)
      first.push_back(item(schemas, i, value ? &(*value)[i] : nullptr));
    return layout_.array(first, value ? nothing_ : item(schemas, listed, nullptr), least, most);
  }

  Grammar& grammar_;
  Budget& budget_ = grammar_.budget;
  SchemaDocument document_;
  JsonLayout layout_{grammar_};
  SchemaScalars scalars_{document_, grammar_, layout_};
  SchemaObjects objects_{document_, grammar_, layout_, scalars_,
                         [this](Goal goal) { return rule_for(std::move(goal)); }};
  const Node* nothing_ = grammar_.nothing();
  const Node* null_ = grammar_.text("null");
  const Node* boolean_ = grammar_.choice({grammar_.text("true"), grammar_.text("false")});
  std::map<Goal, Node*> rules_;
  std::vector<std::pair<const Goal*, Node*>>
      pending_;  ///< Every rule, in the order of its first use.
  std::vector<Overlap> overlaps_;
};

}  // namespace

void read_json_schema(std::string_view schema, Grammar& grammar) {
  SchemaCompiler(schema, grammar).compile();
}

}  // namespace snell::constraint
