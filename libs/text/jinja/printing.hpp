// Values as text, the way Python writes them.
#pragma once

#include "jinja/value.hpp"

namespace snell::jinja {

std::string str(const Value& value);
std::string repr(const Value& value);
/// Its text, escaped unless it is markup.
std::string html(const Value& value);

/// `pattern % values`, where `values` is a tuple, a dict or one value. In both kinds of format, a
/// pattern that is markup escapes its fields.
Value format_percent(const Value& pattern, const Value& values);

/// `pattern.format(...)`, for fields without a format specification.
Value format_braces(const Value& pattern, const Arguments& arguments);

}  // namespace snell::jinja
