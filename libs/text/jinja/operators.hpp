// What Python's operators do to values. Strings are indexed by character, not by byte.
#pragma once

#include "jinja/value.hpp"

namespace snell::jinja {

/// Any of + - * / // % ** ~ == != < <= > >= in, and "not in".
Value apply_operator(std::string_view op, const Value& left, const Value& right);

bool equal(const Value& left, const Value& right);
bool less(const Value& left, const Value& right);
bool contains(const Value& container, const Value& item);

/// What a loop goes through: the items of a list or a generator, a dict's keys or a string's
/// characters. For any other value, the first read fails.
Reader reader_of(const Value& value);
/// All of them at once.
List items_of(const Value& value);
/// A dict's entries as tuples.
List pairs_of(const Dict& dict);
size_t length_of(const Value& value);

/// `object.name` prefers a method to an entry, and `object[key]` the other way round.
Value get_attribute(const Value& object, const std::string& name);
Value get_item(const Value& object, const Value& key);
Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step);

}  // namespace snell::jinja
