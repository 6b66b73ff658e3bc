// Values from and to JSON, as Python's json module has it. Keys keep their order.
#pragma once

#include "jinja/value.hpp"

namespace snell {
struct JsonStyle;
}

namespace snell::jinja {

Value parse_json(std::string_view source);

std::string to_json(const Value& value, JsonStyle style, bool sort_keys);

}  // namespace snell::jinja
