#include "schema_objects.hpp"

#include <utility>

#include "nfa.hpp"
#include "text/unicode.hpp"

namespace snell::constraint {
namespace {

/// The names that an object may have beside its listed ones, if they match the same patterns.
struct NameClass {
  Dfa names;
  std::set<const Json*> matched;  ///< The subschemas of those patterns.
};

}  // namespace

const Node* SchemaObjects::member_value(const Demands& schemas, const std::string* name,
                                        const Json* value, const Matches& matches) {
  Goal goal{.value = value};
  for (const Demand& schema : schemas) {
    const size_t before = goal.schemas.size();
    const Json* properties = document_.find(*schema, "properties");
    if (const Json* own = name && properties ? document_.member(*properties, *name) : nullptr) {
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
  return rule_for_(std::move(goal));
}

std::pair<Dfa, int64_t> SchemaObjects::allowed_names(const Demands& schemas) {
  const Demands own = document_.flattened(document_.find(schemas, "propertyNames"));
  document_.forbid(own, {"anyOf", "oneOf", "if", "$dynamicRef", "$recursiveRef"});
  Dfa names = document_.types(own) & Strings ? scalars_.contents(own) : one_of({});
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

Dfa SchemaObjects::one_of(const std::vector<std::string>& texts) {
  Nfa nfa(budget_);
  return nfa.deterministic(nfa.one_of(texts, Nfa::end));
}

const Node* SchemaObjects::unlisted_member(const Demands& schemas, Dfa names, int64_t longest,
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
struct SchemaObjects::ListedNames {
  Budget& budget;
  std::vector<std::string> in_order;
  std::map<std::string, bool> is_required;

  void add(const std::string& name, bool required) {
    budget.spend(4 + name.size() / 8);
    const auto [entry, is_new] = is_required.try_emplace(name, false);
    if (is_new) in_order.push_back(name);
    entry->second = entry->second || required;
  }
  int64_t required() const {
    return std::ranges::count_if(is_required, [](const auto& entry) { return entry.second; });
  }
};

void SchemaObjects::list_names(const Demands& schemas, ListedNames& listed) const {
  for (const Demand& properties : document_.find(schemas, "properties")) {
    for (const auto& [name, own] : properties->get_ref<const Json::object_t&>())
      listed.add(name, false);
  }
  for (const Demand& names : document_.find(schemas, "required")) {
    for (const Json& name : *names) listed.add(document_.string(name), true);
  }
  // pydantic leaves a union's tag out of `required` if it has a default, yet needs it to parse.
  for (const Demand& discriminator : document_.find(schemas, "discriminator")) {
    const Json* name = document_.find(*discriminator, "propertyName");
    if (name && !discriminator.is_rival) listed.add(document_.string(*name), true);
  }
}

bool SchemaObjects::is_closed(const Demands& offered) const {
  const Demands additional = document_.find(offered, "additionalProperties");
  if (!additional.empty())
    return std::ranges::any_of(additional, [](Demand each) { return *each == false; });
  return !document_.find(offered, "properties").empty() ||
         !document_.find(offered, "patternProperties").empty();
}

const Node* SchemaObjects::object(const Demands& schemas, const Json* value) {
  document_.forbid(
      schemas, {"dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"});
  const int64_t least = document_.least(schemas, "minProperties");
  const int64_t most = document_.most(schemas, "maxProperties");
  Demands offered = schemas;
  std::erase_if(offered, std::mem_fn(&Demand::is_rival));

  ListedNames listed{budget_};
  if (value) {
    for (const auto& [name, own] : value->get_ref<const Json::object_t&>()) listed.add(name, true);
  } else {
    list_names(offered, listed);
  }
  const size_t offered_names = listed.in_order.size();
  const bool needs_pattern = is_closed(offered) && least <= static_cast<int64_t>(offered_names);
  const bool has_others =
      !value && !(needs_pattern && document_.find(offered, "patternProperties").empty());
  list_names(schemas, listed);

  const int64_t required = listed.required();
  if (required > most || least > most) return grammar_.nothing();
  if (least > std::max<int64_t>(required, 1)) {
    if (value) return grammar_.nothing();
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
    if (!is_allowed && is_required) return grammar_.nothing();
    if (!is_allowed || (only_required && !is_required)) continue;
    const auto matches = [&](const std::string& pattern, const Json& own) {
      budget_.spend(name.size() / 4);
      return scalars_.pattern(pattern, own).accepts(name);
    };
    const Node* content =
        member_value(schemas, &name, value ? document_.member(*value, name) : nullptr, matches);
    members.push_back({layout_.member(grammar_.text(Json(name).dump()), content), is_required});
  }
  if (most < std::ssize(members)) document_.forbid(schemas, {"maxProperties"});
  const Node* other = grammar_.nothing();
  if (has_others && !only_required) {
    other = unlisted_member(schemas, difference(names, one_of(listed.in_order), budget_), longest,
                            needs_pattern);
  }
  return layout_.object(members, other, most < unbounded ? most - std::ssize(members) : most,
                        least == 0);
}

}  // namespace snell::constraint
