// The JSON of a schema: its references, the types of its keywords, and the paths that errors name.
#pragma once

#include <nlohmann/json.hpp>
#include <set>
#include <unordered_map>

#include "budget.hpp"

namespace snell::constraint {

using Json = nlohmann::ordered_json;

/// A subschema that a value must satisfy, or the value of one of its keywords.
struct Demand {
  const Json* json;
  /// It is from another branch of a `oneOf`, which is only tested for an overlap. So it must not
  /// change what a model is offered.
  bool is_rival = false;

  const Json& operator*() const { return *json; }
  const Json* operator->() const { return json; }
  Demand with(const Json& other) const { return {&other, is_rival}; }
  auto operator<=>(const Demand&) const = default;
};
using Demands = std::vector<Demand>;

inline bool has_rival(const Demands& schemas) {
  return std::ranges::any_of(schemas, &Demand::is_rival);
}

/// What one value must satisfy.
struct Goal {
  Demands schemas;
  /// The `anyOf`, `oneOf`, `enum` and `const` from which an option has been taken already.
  std::set<Demand> decided;
  const Json* value = nullptr;  ///< The only candidate, if `enum` or `const` has given one.

  auto operator<=>(const Goal&) const = default;
};

enum TypeBit : uint8_t {
  Nulls = 1,
  Booleans = 2,
  Objects = 4,
  Arrays = 8,
  Strings = 16,
  Integers = 32,
  Fractions = 64
};

class SchemaDocument {
 public:
  SchemaDocument(std::string_view text, Budget& budget);
  SchemaDocument(const SchemaDocument&) = delete;

  const Json& root() const { return root_; }
  /// Throws an Error with the path of `part`.
  [[noreturn]] void refuse(const Json& part, std::string_view cause) const;

  /// The schemas with all that their `$ref` and `allOf` bring in, each once.
  Demands flattened(const Demands& schemas) const;
  /// A keyword's value, if the schema has it. One of the wrong type is refused.
  const Json* find(const Json& schema, std::string_view keyword) const;
  /// The same for each of the schemas that has it.
  Demands find(const Demands& schemas, std::string_view keyword) const;
  /// The greatest value of a keyword such as minLength, or 0.
  int64_t least(const Demands& schemas, std::string_view keyword) const;
  /// The least value of a keyword such as maxLength, or `unbounded`.
  int64_t most(const Demands& schemas, std::string_view keyword) const;
  /// The TypeBits that all the schemas allow.
  int types(const Demands& schemas) const;
  /// Any object's member, if it has it.
  const Json* member(const Json& object, const std::string& name) const;
  const std::string& string(const Json& part) const;
  /// Refuses the first of the keywords that any of the schemas has.
  void forbid(const Demands& schemas, std::initializer_list<std::string_view> keywords) const;

 private:
  void note_parents(const Json& parent);
  std::string path_of(const Json& part) const;
  const Json& target_of(const Json& reference) const;
  int64_t count(const Json& part) const;
  int type_named(const Json& name) const;

  Budget& budget_;
  Json root_;
  std::unordered_map<const Json*, const Json*> parents_;
};

}  // namespace snell::constraint
