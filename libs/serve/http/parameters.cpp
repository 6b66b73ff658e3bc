#include "serve/http/parameters.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "serve/http/json_text.hpp"

namespace snell::serve {

bool is_id_list(const OrderedJson& value, uint64_t vocabulary) {
  return value.is_array() && std::ranges::all_of(value, [&](const OrderedJson& id) {
           return id.is_number_unsigned() && id.get<uint64_t>() < vocabulary;
         });
}

Body::Body(Request& request) : text_(request.body()), json_(parse_bounded(text_)) {}

Parameters::Parameters(const OrderedJson& object, std::string_view text, std::string path)
    : object_(object), text_(text), path_(std::move(path)) {
  if (object.is_object()) return;
  throw HttpError(400, (path_.empty() ? "the body" : "'" + path_ + "'") + " must be an object",
                  path_);
}

std::string Parameters::path_of(const std::string& name) const {
  return path_.empty() ? name : path_ + "." + name;
}

HttpError Parameters::error(const std::string& name, const std::string& complaint) const {
  return {400, fmt::format("'{}' {}", path_of(name), complaint), path_of(name)};
}

const OrderedJson* Parameters::find(const std::string& name) {
  asked_.insert(name);
  const auto found = object_.find(name);
  return found == object_.end() || found->is_null() ? nullptr : &*found;
}

const OrderedJson& Parameters::required(const std::string& name) {
  if (const OrderedJson* value = find(name)) return *value;
  throw error(name, "is missing");
}

std::optional<bool> Parameters::flag(const std::string& name) {
  const OrderedJson* value = find(name);
  if (value && !value->is_boolean()) throw error(name, "must be true or false");
  return value ? std::optional(value->get<bool>()) : std::nullopt;
}

std::optional<std::string> Parameters::text(const std::string& name) {
  const OrderedJson* value = find(name);
  if (value && !value->is_string()) throw error(name, "must be a string");
  return value ? std::optional(value->get<std::string>()) : std::nullopt;
}

std::string Parameters::required_text(const std::string& name) {
  required(name);
  return *text(name);
}

std::optional<int64_t> Parameters::integer(const std::string& name, int64_t least, int64_t most) {
  const OrderedJson* value = find(name);
  if (!value) return std::nullopt;
  const bool fits = value->is_number_integer() &&
                    !(value->is_number_unsigned() && value->get<uint64_t>() > INT64_MAX);
  if (fits && value->get<int64_t>() >= least && value->get<int64_t>() <= most) {
    return value->get<int64_t>();
  }
  throw error(name, fmt::format("must be a whole number from {} to {}", least, most));
}

std::optional<double> Parameters::number(const std::string& name, double least, double most) {
  const OrderedJson* value = find(name);
  if (!value) return std::nullopt;
  if (value->is_number() && value->get<double>() >= least && value->get<double>() <= most) {
    return value->get<double>();
  }
  throw error(name, fmt::format("must be a number from {} to {}", least, most));
}

std::vector<Parameters> Parameters::objects(const std::string& name) {
  const OrderedJson* list = find(name);
  if (list && !list->is_array()) throw error(name, "must be a list");
  std::vector<Parameters> all;
  const std::vector<std::string_view> texts = item_texts(list ? written(name) : "");
  for (size_t i = 0; list && i < list->size(); i++) {
    all.emplace_back((*list)[i], texts.at(i), fmt::format("{}[{}]", path_of(name), i));
  }
  return all;
}

Parameters Parameters::object(const std::string& name) {
  return {required(name), written(name), path_of(name)};
}

std::optional<Parameters> Parameters::object_if_given(const std::string& name) {
  return find(name) ? std::optional(object(name)) : std::nullopt;
}

std::string_view Parameters::written(const std::string& name) {
  required(name);
  return member_text(text_, name);
}

std::string Parameters::one_of(const std::string& name, std::vector<std::string_view> words,
                               std::optional<std::string_view> otherwise) {
  if (otherwise && !find(name)) return std::string(*otherwise);
  std::string word = required_text(name);
  if (std::ranges::count(words, word) > 0) return word;
  throw error(name, fmt::format("is supported only as {}", fmt::join(words, ", ")));
}

void Parameters::pass_over(std::initializer_list<const char*> names) {
  asked_.insert(names.begin(), names.end());
}

void Parameters::only(const std::string& name, std::string_view neutral) {
  const OrderedJson* value = find(name);
  if (value && *value != OrderedJson::parse(neutral)) {
    throw error(name, fmt::format("is supported only as {}", neutral));
  }
}

void Parameters::refuse_the_rest() const {
  for (const auto& [name, value] : object_.items()) {
    if (!value.is_null() && !asked_.contains(name)) throw error(name, "is not supported");
  }
}

}  // namespace snell::serve
