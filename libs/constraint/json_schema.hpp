// A JSON Schema as a grammar. Every text of the grammar is valid, but of the ways to write a value
// it takes only some: docs/constraints.md lists which.
#pragma once

#include "grammar.hpp"

namespace snell::constraint {

/// Fills an empty grammar, sets its root, and analyses it.
void read_json_schema(std::string_view schema, Grammar& grammar);

}  // namespace snell::constraint
