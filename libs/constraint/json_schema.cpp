// Each rule of the grammar stands for a list of subschemas that one value must satisfy together.
// So `allOf` and `$ref` only lengthen a list, and recursion comes back to a list that has its rule.
#include "json_schema.hpp"

#include <fmt/core.h>

#include <cmath>
#include <set>

#include "nfa.hpp"
#include "schema_scalars.hpp"
#include "text/unicode.hpp"

namespace snell::constraint {
namespace {

enum TypeBit : uint8_t {
  Nulls = 1,
  Booleans = 2,
  Objects = 4,
  Arrays = 8,
  Strings = 16,
  Integers = 32,
  Fractions = 64
};

int type_bit_of(const Json& value) {
  if (value.is_number())
    return value.get<double>() == std::floor(value.get<double>()) ? Integers : Fractions;
  if (value.is_structured()) return value.is_object() ? Objects : Arrays;
  return value.is_string() ? Strings : value.is_boolean() ? Booleans : Nulls;
}

/// What one value must satisfy.
struct Goal {
  Demands schemas;
  /// The `anyOf`, `oneOf`, `enum` and `const` from which an option has been taken already.
  std::set<Demand> decided;
  const Json* value = nullptr;  ///< The only candidate, if `enum` or `const` has given one.

  auto operator<=>(const Goal&) const = default;
};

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
    grammar_.find_dead_ends();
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

  /// The names that an object may have beside its listed ones, if they match the same patterns.
  struct NameClass {
    Dfa names;
    std::set<const Json*> matched;  ///< The subschemas of those patterns.
  };

  const Node* rule_for(Goal goal) {
    goal.schemas = document_.flattened(goal.schemas);
    budget_.spend(8 + 2 * goal.decided.size());
    const auto [entry, is_new] = rules_.try_emplace(std::move(goal));
    if (is_new) pending_.emplace_back(&entry->first, entry->second = grammar_.add({Node::Rule}));
    return entry->second;
  }

  static bool has_rival(const Demands& schemas) {
    return std::ranges::any_of(schemas, &Demand::is_rival);
  }

  const Node* body_of(const Goal& goal) {
    if (types_of(goal.schemas) == 0) return nothing_;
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
    budget_.spend(1 + a.size() / 4);
    if (!a.is_structured()) return a == b;
    if (a.type() != b.type() || a.size() != b.size()) return false;
    size_t index = 0;
    for (auto part = a.begin(); part != a.end(); ++part) {
      const Json* other = a.is_array() ? &b[index++] : member_of(b, part.key());
      if (!other || !are_equal(*part, *other)) return false;
    }
    return true;
  }

  const Json* member_of(const Json& object, const std::string& name) {
    budget_.spend(1 + object.size() / 16);
    const auto found = object.find(name);
    return found == object.end() ? nullptr : &*found;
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

  int type_named(const Json& name) const {
    static const std::map<std::string, int> types = {{"null", Nulls},
                                                     {"boolean", Booleans},
                                                     {"object", Objects},
                                                     {"array", Arrays},
                                                     {"string", Strings},
                                                     {"integer", Integers},
                                                     {"number", Integers | Fractions}};
    const auto found = types.find(document_.string(name));
    if (found == types.end()) document_.refuse(name, fmt::format("{} is not a type", name.dump()));
    return found->second;
  }

  int types_of(const Demands& schemas) const {
    int types = ~0;
    for (const Demand& schema : schemas) {
      if (*schema == false) return 0;
      if (const Json* excluded = document_.find(*schema, "not"); excluded && *excluded != false) {
        if (*excluded == true || (excluded->is_object() && excluded->empty())) return 0;
        document_.forbid({schema}, {"not"});
      }
      const Json* type = document_.find(*schema, "type");
      if (!type) continue;
      const Json* nullable = document_.find(*schema, "nullable");
      int own = nullable && *nullable == true ? Nulls : 0;
      if (type->is_array()) {
        budget_.spend(type->size());
        for (const Json& name : *type) own |= type_named(name);
      } else {
        own |= type_named(*type);
      }
      types &= own;
    }
    return types;
  }

  /// For a goal with nothing left to decide.
  const Node* typed(const Goal& goal) {
    const auto& [schemas, decided, value] = goal;
    document_.forbid(schemas, {"$dynamicRef", "$recursiveRef"});
    for (const Demand& schema : schemas) {
      if (document_.find(*schema, "then") || document_.find(*schema, "else"))
        document_.forbid({schema}, {"if"});
    }
    const int types = types_of(schemas) & (value ? type_bit_of(*value) : ~0);
    if (value && value->is_primitive()) {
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
    if (types & Objects) options.push_back(object(schemas, value));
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

  /// The rule for a member's value. `name` is null for a member that is not listed, and `matches`
  /// says whether the name matches a pattern, given with that pattern's subschema.
  const Node* member_value(const Demands& schemas, const std::string* name, const Json* value,
                           const std::function<bool(const std::string&, const Json&)>& matches) {
    Goal goal{.value = value};
    for (const Demand& schema : schemas) {
      const size_t before = goal.schemas.size();
      const Json* properties = document_.find(*schema, "properties");
      if (const Json* own = name && properties ? member_of(*properties, *name) : nullptr) {
        goal.schemas.push_back(schema.with(*own));
      }
      if (const Json* patterns = document_.find(*schema, "patternProperties")) {
        budget_.spend(patterns->size());
        for (const auto& [pattern, own] : patterns->get_ref<const Json::object_t&>()) {
          if (matches(pattern, own)) goal.schemas.push_back(schema.with(own));
        }
      }
      const Json* additional = document_.find(*schema, "additionalProperties");
      if (additional && goal.schemas.size() == before)
        goal.schemas.push_back(schema.with(*additional));
    }
    budget_.spend(schemas.size());
    return rule_for(std::move(goal));
  }

  /// What `propertyNames` allows, and the most characters in a name.
  std::pair<Dfa, int64_t> allowed_names(const Demands& schemas) {
    const Demands own = document_.flattened(document_.find(schemas, "propertyNames"));
    document_.forbid(own, {"anyOf", "oneOf", "if", "$dynamicRef", "$recursiveRef"});
    Dfa names = types_of(own) & Strings ? scalars_.contents(own) : one_of({});
    const auto keep_only = [&](std::span<const Json> values) {
      std::vector<std::string> texts;
      budget_.spend(values.size());
      for (const Json& each : values) {
        if (each.is_string()) texts.push_back(document_.string(each));
      }
      names = intersection(names, one_of(texts), budget_);
    };
    for (const Demand& value : document_.find(own, "const")) keep_only({&*value, 1});
    for (const Demand& list : document_.find(own, "enum"))
      keep_only(list->get_ref<const Json::array_t&>());
    return {std::move(names), document_.most(own, "maxLength")};
  }

  Dfa one_of(const std::vector<std::string>& texts) {
    Nfa nfa(budget_);
    return nfa.deterministic(nfa.one_of(texts, Nfa::end));
  }

  /// A member that has one of `names`. With `needs_pattern`, it must match one of the patterns.
  const Node* unlisted_member(const Demands& schemas, Dfa names, int64_t longest,
                              bool needs_pattern) {
    std::vector<NameClass> classes = {{std::move(names)}};
    for (const Demand& patterns : document_.find(schemas, "patternProperties")) {
      for (const auto& [pattern, own] : patterns->get_ref<const Json::object_t&>()) {
        const Dfa& matches = scalars_.pattern(pattern, own);
        for (NameClass& whole : std::exchange(classes, {})) {
          budget_.spend(4 * whole.matched.size());
          classes.push_back({difference(whole.names, matches, budget_), whole.matched});
          whole.matched.insert(&own);
          classes.push_back({intersection(whole.names, matches, budget_), whole.matched});
        }
        std::erase_if(classes, [](const NameClass& each) { return each.names.is_empty(); });
      }
    }
    std::vector<const Node*> options;
    for (const NameClass& each : classes) {
      if (needs_pattern && each.matched.empty()) continue;
      const auto matches = [&](const std::string&, const Json& own) {
        return each.matched.contains(&own);
      };
      options.push_back(layout_.member(scalars_.quoted(each.names, longest),
                                       member_value(schemas, nullptr, nullptr, matches)));
    }
    return grammar_.choice(std::move(options));
  }

  /// The names that an object's schemas speak of.
  struct ListedNames {
    std::vector<std::string> in_order;
    std::map<std::string, bool> is_required;

    void add(const std::string& name, bool required) {
      const auto [entry, is_new] = is_required.try_emplace(name, false);
      if (is_new) in_order.push_back(name);
      entry->second = entry->second || required;
    }
    int64_t required() const {
      return std::ranges::count_if(is_required, [](const auto& entry) { return entry.second; });
    }
  };

  void list_names(const Demands& schemas, ListedNames& listed) {
    const auto add = [&](const std::string& name, bool required) {
      budget_.spend(4 + name.size() / 8);
      listed.add(name, required);
    };
    for (const Demand& properties : document_.find(schemas, "properties")) {
      for (const auto& [name, own] : properties->get_ref<const Json::object_t&>()) add(name, false);
    }
    for (const Demand& names : document_.find(schemas, "required")) {
      for (const Json& name : *names) add(document_.string(name), true);
    }
    // pydantic leaves a union's tag out of `required` if it has a default, yet needs it to parse.
    for (const Demand& discriminator : document_.find(schemas, "discriminator")) {
      const Json* name = document_.find(*discriminator, "propertyName");
      if (name && !discriminator.is_rival) add(document_.string(*name), true);
    }
  }

  /// Whether a model is offered only the names that are listed or match a pattern. Where the
  /// standard would allow others by default, they would only invite it to ramble.
  bool is_closed(const Demands& offered) const {
    const Demands additional = document_.find(offered, "additionalProperties");
    if (!additional.empty())
      return std::ranges::any_of(additional, [](Demand each) { return *each == false; });
    return !document_.find(offered, "properties").empty() ||
           !document_.find(offered, "patternProperties").empty();
  }

  const Node* object(const Demands& schemas, const Json* value) {
    document_.forbid(schemas, {"dependencies", "dependentRequired", "dependentSchemas",
                               "unevaluatedProperties"});
    const int64_t least = document_.least(schemas, "minProperties");
    const int64_t most = document_.most(schemas, "maxProperties");
    Demands offered = schemas;
    std::erase_if(offered, std::mem_fn(&Demand::is_rival));

    ListedNames listed;
    if (value) {
      for (const auto& [name, own] : value->get_ref<const Json::object_t&>())
        listed.add(name, true);
    } else {
      list_names(offered, listed);
    }
    const size_t offered_names = listed.in_order.size();
    const bool needs_pattern = is_closed(offered) && least <= static_cast<int64_t>(offered_names);
    const bool has_others =
        !value && !(needs_pattern && document_.find(offered, "patternProperties").empty());
    list_names(schemas, listed);

    const int64_t required = listed.required();
    if (required > most || least > most) return nothing_;
    if (least > std::max<int64_t>(required, 1)) {
      if (value) return nothing_;
      document_.forbid(schemas, {"minProperties"});
    }
    // A test for an overlap asks only whether there is any value, so the smallest will do.
    const bool only_required = most == required || (has_rival(schemas) && least <= required);
    const auto [names, longest] = allowed_names(schemas);
    std::vector<JsonLayout::Element> members;
    for (size_t i = 0; i < listed.in_order.size(); i++) {
      const std::string& name = listed.in_order[i];
      const bool is_required = listed.is_required[name];
      const bool is_allowed = (i < offered_names || has_others) && names.accepts(name) &&
                              static_cast<int64_t>(text::count_characters(name)) <= longest;
      if (!is_allowed && is_required) return nothing_;
      if (!is_allowed || (only_required && !is_required)) continue;
      const auto matches = [&](const std::string& pattern, const Json& own) {
        budget_.spend(name.size() / 4);
        return scalars_.pattern(pattern, own).accepts(name);
      };
      const Node* content =
          member_value(schemas, &name, value ? member_of(*value, name) : nullptr, matches);
      members.push_back({layout_.member(grammar_.text(Json(name).dump()), content), is_required});
    }
    if (most < std::ssize(members)) document_.forbid(schemas, {"maxProperties"});
    const Node* other = nothing_;
    if (has_others && !only_required) {
      other = unlisted_member(schemas, difference(names, one_of(listed.in_order), budget_), longest,
                              needs_pattern);
    }
    return layout_.object(members, other, most < unbounded ? most - std::ssize(members) : most,
                          least == 0);
  }

  Grammar& grammar_;
  Budget& budget_ = grammar_.budget;
  SchemaDocument document_;
  JsonLayout layout_{grammar_};
  SchemaScalars scalars_{document_, grammar_, layout_};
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
