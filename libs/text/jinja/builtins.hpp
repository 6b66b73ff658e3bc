// What a template can call: filters, tests, methods and global functions.
//
// Each kind is one table in one file, so a new entry is one edit.
#pragma once

#include <deque>

#include "jinja/value.hpp"

namespace snell::jinja {

/// `subject | name(arguments)`
Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments);
bool has_filter(std::string_view name);

/// `subject is name(arguments)`
bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments);

/// `object.name` as a function, or undefined if the object has no such method.
Value find_method(const Value& object, std::string_view name);
Value call_method(const Value& object, std::string_view name, const Arguments& arguments);

/// `range`, `namespace`, `raise_exception` and the like. New namespaces are kept in `namespaces`.
Dict global_functions(std::deque<Dict>& namespaces);

}  // namespace snell::jinja
