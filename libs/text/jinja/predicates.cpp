// Jinja's tests: what can follow `is`, or be named in `select`.
#include "jinja/builtins.hpp"
#include "jinja/operators.hpp"
#include "jinja/printing.hpp"

namespace snell::jinja {
namespace {

using In = const Value&;

bool is_sequence(In value) {
  return !value.is_defined() || value.is<std::string>() || value.is<List>() || value.is<Dict>();
}

bool has_remainder(In value, In divisor, int remainder) {
  return equal(apply_operator("%", value, divisor), remainder);
}

bool is_test(In name);

const std::map<std::string_view, bool (*)(In)> properties = {
    {"boolean", [](In value) { return value.is<bool>(); }},
    {"callable", [](In value) { return value.is<Function>(); }},
    {"defined", [](In value) { return value.is_defined(); }},
    {"escaped", [](In value) { return value.is_markup(); }},
    {"even", [](In value) { return has_remainder(value, 2, 0); }},
    {"false", [](In value) { return value.is<bool>() && !value.truth(); }},
    {"filter", [](In value) { return has_filter(value.string()); }},
    {"float", [](In value) { return value.is<double>(); }},
    {"integer", [](In value) { return value.is<int64_t>() || value.is<LongInteger>(); }},
    {"iterable", [](In value) { return is_sequence(value) || value.is<Generator>(); }},
    {"lower", [](In value) { return call_method(str(value), "islower", {}).truth(); }},
    {"mapping", [](In value) { return value.is<Dict>(); }},
    {"none", [](In value) { return value.is<None>(); }},
    {"number", [](In value) { return value.is_number() || value.is<LongInteger>(); }},
    {"odd", [](In value) { return has_remainder(value, 2, 1); }},
    {"sequence", is_sequence},
    {"string", [](In value) { return value.is<std::string>(); }},
    {"test", is_test},
    {"true", [](In value) { return value.is<bool>() && value.truth(); }},
    {"undefined", [](In value) { return !value.is_defined(); }},
    {"upper", [](In value) { return call_method(str(value), "isupper", {}).truth(); }},
};

const std::map<std::string_view, bool (*)(In, In)> relations = {
    {"divisibleby", [](In value, In divisor) { return has_remainder(value, divisor, 0); }},
    {"sameas", [](In a, In b) { return a.type_name() == b.type_name() && equal(a, b); }},
};

const std::map<std::string_view, std::string_view> operators = {
    {"==", "=="}, {"eq", "=="},         {"equalto", "=="}, {"!=", "!="}, {"ne", "!="}, {"in", "in"},
    {"<", "<"},   {"lt", "<"},          {"lessthan", "<"}, {"<=", "<="}, {"le", "<="}, {">", ">"},
    {"gt", ">"},  {"greaterthan", ">"}, {">=", ">="},      {"ge", ">="},
};

bool is_test(In name) {
  const std::string& key = name.string();
  return properties.contains(key) || relations.contains(key) || operators.contains(key);
}

}  // namespace

bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments) {
  check_time();
  if (properties.contains(name)) {
    arguments.bind_all({});
    return properties.at(name)(subject);
  }
  if (!is_test(name)) fail("the test '{}' is not supported", name);
  if (arguments.positional.size() != 1) fail("the test '{}' takes one argument", name);
  const Value& other = arguments.positional[0];
  if (relations.contains(name)) return relations.at(name)(subject, other);
  return apply_operator(operators.at(name), subject, other).truth();
}

}  // namespace snell::jinja
