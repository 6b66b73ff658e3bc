#include "schema_document.hpp"

#include <fmt/core.h>

#include <charconv>
#include <cmath>
#include <map>

#include "formats/json.hpp"
#include "grammar.hpp"

namespace snell::constraint {
namespace {

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t at = 0; at < text.size(); at++) {
    uint8_t byte = 0;
    const char* digits = text.data() + at + 1;
    const bool is_escape = text[at] == '%' && at + 2 < text.size() &&
                           std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    decoded += is_escape ? static_cast<char>(byte) : text[at];
    if (is_escape) at += 2;
  }
  return decoded;
}

/// By the name that Json::type_name gives. A keyword that is not here is checked where it is read.
const std::map<std::string_view, std::string_view>& keyword_types() {
  static const std::map<std::string_view, std::string_view> types = {
      {"$ref", "string"},
      {"pattern", "string"},
      {"format", "string"},
      {"allOf", "array"},
      {"anyOf", "array"},
      {"oneOf", "array"},
      {"enum", "array"},
      {"required", "array"},
      {"prefixItems", "array"},
      {"properties", "object"},
      {"patternProperties", "object"},
      {"uniqueItems", "boolean"},
      {"minimum", "number"},
      {"maximum", "number"},
      {"multipleOf", "number"}};
  return types;
}

}  // namespace

SchemaDocument::SchemaDocument(std::string_view text, Budget& budget) : budget_(budget) {
  root_ = parse_json("it", text, {.depth = 128, .members = 1024});
  note_parents(root_);
  // Unknown keywords are passed over, so this slip would allow any value.
  if (root_.contains("schema") && (root_.contains("name") || root_.contains("strict")))
    refuse(root_["schema"],
           "give this schema alone, without OpenAI's 'name' and 'strict' around it");
}

void SchemaDocument::note_parents(const Json& parent) {
  if (!parent.is_structured()) return;
  for (const Json& child : parent) {
    parents_[&child] = &parent;
    note_parents(child);
  }
}

std::string SchemaDocument::path_of(const Json& part) const {
  if (&part == &root_) return "#";
  const Json& parent = *parents_.at(&part);
  auto child = parent.begin();
  while (&*child != &part) ++child;
  const std::string name =
      parent.is_object() ? child.key() : std::to_string(child - parent.begin());
  return path_of(parent) + (Json::json_pointer() / name).to_string();
}

void SchemaDocument::refuse(const Json& part, std::string_view cause) const {
  throw Error(fmt::format("{}: {}", path_of(part), cause));
}

const Json& SchemaDocument::target_of(const Json& reference) const {
  // A subschema with an $id of its own is the root for the references inside it.
  const auto id_of = [&](const Json& schema) -> std::string_view {
    const Json* id = find(schema, "$id");
    return id && id->is_string() && !string(*id).starts_with('#') ? string(*id)
                                                                  : std::string_view();
  };
  const Json* base = &reference;
  while (base != &root_ && id_of(*base).empty()) base = parents_.at(base);
  const std::string_view text = string(reference);
  budget_.spend(8 + text.size());
  const size_t hash = std::min(text.find('#'), text.size());
  if (hash > 0 && text.substr(0, hash) != id_of(*base)) {
    refuse(reference, "only a reference within the schema, such as #/$defs/name, is supported");
  }
  try {
    return base->at(
        Json::json_pointer(percent_decoded(text.substr(std::min(hash + 1, text.size())))));
  } catch (const Json::exception&) {
    refuse(reference, fmt::format("'{}' is not the path of a part of the schema", text));
  }
}

Demands SchemaDocument::flattened(const Demands& schemas) const {
  Demands flat, pending(schemas.rbegin(), schemas.rend());
  std::set<Demand> seen;
  while (!pending.empty()) {
    const Demand schema = pending.back();
    pending.pop_back();
    budget_.spend(2);
    if (!schema->is_object() && !schema->is_boolean()) {
      refuse(*schema, "a schema must be an object, true or false");
    }
    if (!seen.insert(schema).second) continue;
    flat.push_back(schema);
    if (const Json* all = find(*schema, "allOf")) {
      for (auto part = all->rbegin(); part != all->rend(); ++part)
        pending.push_back(schema.with(*part));
    }
    if (const Json* reference = find(*schema, "$ref"))
      pending.push_back(schema.with(target_of(*reference)));
  }
  return flat;
}

const Json* SchemaDocument::find(const Json& schema, std::string_view keyword) const {
  if (!schema.is_object()) return nullptr;
  budget_.spend(schema.size() / 16);
  for (const auto& [name, value] : schema.get_ref<const Json::object_t&>()) {
    if (name != keyword) continue;
    const auto type = keyword_types().find(keyword);
    if (type != keyword_types().end() && type->second != value.type_name()) {
      refuse(value, fmt::format("it must be of type {}, not {}", type->second, value.type_name()));
    }
    return &value;
  }
  return nullptr;
}

Demands SchemaDocument::find(const Demands& schemas, std::string_view keyword) const {
  budget_.spend(schemas.size() / 4);
  Demands values;
  for (const Demand& schema : schemas) {
    if (const Json* value = find(*schema, keyword)) values.push_back(schema.with(*value));
  }
  return values;
}

int64_t SchemaDocument::count(const Json& part) const {
  const double value = part.is_number() ? part.get<double>() : -1;
  if (value < 0 || value != std::floor(value)) refuse(part, "it must be a whole number, 0 or more");
  return static_cast<int64_t>(std::min<double>(value, unbounded));
}

int64_t SchemaDocument::least(const Demands& schemas, std::string_view keyword) const {
  int64_t bound = 0;
  for (const Demand& value : find(schemas, keyword)) bound = std::max(bound, count(*value));
  return bound;
}

int64_t SchemaDocument::most(const Demands& schemas, std::string_view keyword) const {
  int64_t bound = unbounded;
  for (const Demand& value : find(schemas, keyword)) bound = std::min(bound, count(*value));
  return bound;
}

int SchemaDocument::type_named(const Json& name) const {
  static const std::map<std::string, int> types = {{"null", Nulls},
                                                   {"boolean", Booleans},
                                                   {"object", Objects},
                                                   {"array", Arrays},
                                                   {"string", Strings},
                                                   {"integer", Integers},
                                                   {"number", Integers | Fractions}};
  const auto found = types.find(string(name));
  if (found == types.end()) refuse(name, fmt::format("{} is not a type", name.dump()));
  return found->second;
}

int SchemaDocument::types(const Demands& schemas) const {
  int common = ~0;
  for (const Demand& schema : schemas) {
    if (*schema == false) return 0;
    if (const Json* excluded = find(*schema, "not"); excluded && *excluded != false) {
      if (*excluded == true || (excluded->is_object() && excluded->empty())) return 0;
      forbid({schema}, {"not"});
    }
    const Json* type = find(*schema, "type");
    if (!type) continue;
    const Json* nullable = find(*schema, "nullable");
    int own = nullable && *nullable == true ? Nulls : 0;
    if (type->is_array()) {
      budget_.spend(type->size());
      for (const Json& name : *type) own |= type_named(name);
    } else {
      own |= type_named(*type);
    }
    common &= own;
  }
  return common;
}

const Json* SchemaDocument::member(const Json& object, const std::string& name) const {
  budget_.spend(1 + object.size() / 16);
  const auto found = object.find(name);
  return found == object.end() ? nullptr : &*found;
}

const std::string& SchemaDocument::string(const Json& part) const {
  if (!part.is_string()) refuse(part, "it must be a string");
  return part.get_ref<const std::string&>();
}

void SchemaDocument::forbid(const Demands& schemas,
                            std::initializer_list<std::string_view> keywords) const {
  for (const std::string_view keyword : keywords) {
    for (const Demand& value : find(schemas, keyword)) {
      refuse(*value, fmt::format("the keyword '{}' cannot be enforced", keyword));
    }
  }
}

}  // namespace snell::constraint
