// Values from and to JSON, as Python's json module has it. Keys keep their order.
#pragma once

#include <optional>

#include "jinja/value.hpp"

namespace snell::jinja {

Value parse_json(std::string_view source);

struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;  // without one, everything is on one line
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

std::string to_json(const Value& value, const JsonStyle& style);

}  // namespace snell::jinja
