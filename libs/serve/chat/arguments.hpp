// A call's arguments as JSON, from any of the styles that models write them in.
#pragma once

#include <set>

#include "formats/json.hpp"
#include "serve/chat/syntax.hpp"

namespace snell::serve {

/// Reads the arguments that `text` starts with, and if they are whole, removes them. `json` gets
/// as much of them as more text cannot change. JSON itself is taken in every style.
Fit take_arguments(std::string_view& text, ArgumentStyle style, std::string_view schema,
                   std::string& json);

/// The names of the JSON types that a part of `root` allows, with "number" for "integer" too.
/// Empty if it names none.
std::set<std::string> types_of(const OrderedJson& part, const OrderedJson& root);

}  // namespace snell::serve
