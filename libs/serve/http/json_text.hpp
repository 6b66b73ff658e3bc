// JSON as it was written. Parsing it and writing it again would round a long number.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/json.hpp"

namespace snell::serve {

/// Throws HttpError if `text` is not JSON, or would take too much stack or time to parse. Members
/// keep their order, since a chat template prints a tool's schema as it was written.
OrderedJson parse_bounded(std::string_view text);
/// The same, but unset in place of the error.
std::optional<OrderedJson> parse_if_valid(std::string_view text);

/// The text without the blanks that start it, or that end it. Those are what JSON allows between
/// its tokens.
std::string_view after_blanks(std::string_view text);
std::string_view before_blanks(std::string_view text);

/// The length of the JSON value that `text` starts with, or npos if the text ends first. A value
/// that is not valid may end at a '<', so that one tag's faulty JSON does not take in later tags.
size_t value_length(std::string_view text);

/// The values of the members of `object`, which must be a valid JSON object. Of several with one
/// name, the last counts.
std::map<std::string, std::string_view> member_texts(std::string_view object);
/// One of them, or empty if there is none.
std::string_view member_text(std::string_view object, std::string_view name);
/// The items of a valid array, as they were written. Any other value has none.
std::vector<std::string_view> item_texts(std::string_view array);

}  // namespace snell::serve
