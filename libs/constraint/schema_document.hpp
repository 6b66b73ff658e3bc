// The JSON of a schema: its references, the types of its keywords, and the paths that errors name.
#pragma once

#include <nlohmann/json.hpp>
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
  const std::string& string(const Json& part) const;
  /// Refuses the first of the keywords that any of the schemas has.
  void forbid(const Demands& schemas, std::initializer_list<std::string_view> keywords) const;

 private:
  void note_parents(const Json& parent);
  std::string path_of(const Json& part) const;
  const Json& target_of(const Json& reference) const;
  int64_t count(const Json& part) const;

  Budget& budget_;
  Json root_;
  std::unordered_map<const Json*, const Json*> parents_;
};

}  // namespace snell::constraint
