// Values as text, the way Python writes them.
#pragma once

#include "jinja/value.hpp"

namespace snell::jinja {

std::string str(const Value& value);
std::string repr(const Value& value);
/// Its text, escaped unless it is markup.
std::string html(const Value& value);

/// `format % values`, where `values` is a tuple, a dict or one value.
std::string format_percent(std::string_view format, const Value& values);

/// `format.format(...)`, for fields without a format specification.
std::string format_braces(std::string_view format, const Arguments& arguments);

}  // namespace snell::jinja
