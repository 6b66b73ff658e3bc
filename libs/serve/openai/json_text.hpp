// JSON as it was written. Parsing it and writing it again would round a long number.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace snell::serve {

/// What JSON allows between its tokens.
inline constexpr const char* json_blanks = " \t\r\n";

/// If a string starts at `at`, the place of its closing quote, or the text's end if it has none.
/// Otherwise `at` itself.
size_t skip_string(std::string_view text, size_t at);

/// The length of the JSON value that `text` starts with, or all of it if that never ends.
size_t value_length(std::string_view text);

/// The values of the members of `object`, which must be a valid JSON object. Of several with one
/// name, the last counts.
std::map<std::string, std::string_view> member_texts(std::string_view object);
/// One of them, or empty if there is none.
std::string_view member_text(std::string_view object, std::string_view name);
/// The items of a valid array, as they were written. Any other value has none.
std::vector<std::string_view> item_texts(std::string_view array);

}  // namespace snell::serve
