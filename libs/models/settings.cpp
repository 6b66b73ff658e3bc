#include "settings.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "formats/json.hpp"

namespace snell::models {
namespace {

using Json = nlohmann::json;
using enum Settings::Other;

Settings::Value value_of(const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number()) return json.get<double>();
  if (json.is_string()) return json.get<std::string>();
  if (json.empty()) return Null;
  if (json.is_object()) return Object;
  const auto all = [&](auto test) { return std::all_of(json.begin(), json.end(), test); };
  if (all(std::mem_fn(&Json::is_number))) return json.get<std::vector<double>>();
  if (all(std::mem_fn(&Json::is_string))) return json.get<std::vector<std::string>>();
  return MixedList;
}

void flatten(const Json& object, const std::string& prefix,
             std::map<std::string, Settings::Value>& values) {
  constexpr size_t longest_prefix = 128;  // No setting lies deeper, and this bounds the recursion.
  for (const auto& [key, member] : object.items()) {
    const std::string name = prefix + key;
    values[name] = value_of(member);
    const bool has_parts = member.is_object() || values[name] == Settings::Value(MixedList);
    if (has_parts && name.size() < longest_prefix) flatten(member, name + ".", values);
  }
}

std::map<std::string, Settings::Value> flatten(const Json& object) {
  std::map<std::string, Settings::Value> values;
  flatten(object, "", values);
  return values;
}

struct Show {
  std::string operator()(Settings::Other kind) const {
    return kind == Null ? "null" : kind == Object ? "an object" : "a list";
  }
  std::string operator()(const std::string& text) const { return '"' + text + '"'; }
  std::string operator()(const auto& value) const { return fmt::format("{}", value); }
};

}  // namespace

Settings Settings::from_json(const std::filesystem::path& file) {
  Settings settings(file);
  const Json json = read_json_file(file);
  if (!json.is_object()) throw settings.error("is not an object");
  for (auto& [name, value] : flatten(json)) settings.set(name, name, std::move(value));
  return settings;
}

void Settings::set(const std::string& name, const std::string& key, Settings::Value value) {
  entries_[name] = {key, std::move(value)};
}

void Settings::alias(const std::string& name, const std::string& key) {
  if (entries_.contains(key)) entries_[name] = entries_.at(key);
}

void Settings::lift(const std::string& object) {
  if (!has_object(object)) return;
  const std::string prefix = object + ".";
  for (const auto& [name, entry] : std::map(entries_)) {
    if (name.starts_with(prefix)) entries_.emplace(name.substr(prefix.size()), entry);
  }
}

void Settings::add_defaults(std::string_view members) {
  for (const auto& [name, value] : flatten(Json::parse(fmt::format("{{{}}}", members)))) {
    entries_.emplace(name, Entry{name, value});
    defaults_.insert(name);
  }
}

bool Settings::has(const std::string& name) const {
  const auto found = entries_.find(name);
  return found != entries_.end() && found->second.value != Settings::Value(Null);
}

std::string Settings::first_of(const std::vector<std::string>& names) const {
  const auto found = std::ranges::find_if(names, [&](const auto& name) { return has(name); });
  return found == names.end() ? names.front() : *found;
}

template <class T>
T Settings::get(const std::string& name, std::optional<T> fallback) const {
  if (!has(name)) {
    if (fallback) return *fallback;
    throw error((entries_.contains(name) ? entries_.at(name).key : name) + " is missing");
  }
  const T* value = std::get_if<T>(&entries_.at(name).value);
  if (!value) throw refusal(name, "which has the wrong type");
  return *value;
}

bool Settings::flag(const std::string& name, bool fallback) const {
  return get<bool>(name, fallback);
}

bool Settings::has_object(const std::string& name) const {
  const auto kind = get<Other>(name, Null);
  if (kind == MixedList) throw refusal(name, "which has the wrong type");
  return kind == Object;
}

std::string Settings::text(const std::string& name, std::optional<std::string> fallback) const {
  return get(name, std::move(fallback));
}

double Settings::number(const std::string& name, std::optional<double> fallback) const {
  const double value = get(name, fallback);
  if (has(name) && !std::isfinite(value)) throw refusal(name, "but must be finite");
  return value;
}

double Settings::unbounded(const std::string& name) const {
  const double value = get<double>(name, std::nullopt);
  return std::isinf(value) ? value : number(name);
}

double Settings::positive(const std::string& name, std::optional<double> fallback) const {
  const double value = number(name, fallback);
  if (has(name) && value <= 0) throw refusal(name, "but must be above 0");
  return value;
}

int64_t Settings::size(const std::string& name, std::optional<int64_t> fallback,
                       int64_t most) const {
  if (!has(name) && fallback) return *fallback;
  const double value = positive(name);
  if (value != std::floor(value) || value > static_cast<double>(most)) {
    throw refusal(name, fmt::format("but must be a whole number of at most {}", most));
  }
  return static_cast<int64_t>(value);
}

std::vector<std::string> Settings::texts(const std::string& name) const {
  if (has(name) && std::holds_alternative<std::string>(entries_.at(name).value))
    return {text(name)};
  return get(name, std::optional(std::vector<std::string>()));
}

std::vector<double> Settings::numbers(const std::string& name) const {
  if (has(name) && std::holds_alternative<double>(entries_.at(name).value)) return {number(name)};
  return get(name, std::optional(std::vector<double>()));
}

std::vector<int32_t> Settings::integers(const std::string& name) const {
  std::vector<int32_t> result;
  for (const double value : numbers(name)) {
    if (value != std::floor(value) || std::abs(value) > INT32_MAX) {
      throw refusal(name, "but must be whole and fit 32 bits");
    }
    result.push_back(static_cast<int32_t>(value));
  }
  return result;
}

std::vector<std::string> Settings::members(const std::string& object) const {
  std::vector<std::string> keys;
  if (!has_object(object)) return keys;
  const std::string prefix = object + ".";
  for (auto entry = entries_.lower_bound(prefix);
       entry != entries_.end() && entry->first.starts_with(prefix); ++entry) {
    const std::string key = entry->first.substr(prefix.size());
    if (key.find('.') == key.npos) keys.push_back(key);
  }
  return keys;
}

std::vector<std::string> Settings::items(const std::string& name) const {
  if (get<Other>(name, MixedList) != MixedList) throw refusal(name, "which has the wrong type");
  std::vector<std::string> names;
  for (std::string item; entries_.contains(item = fmt::format("{}.{}", name, names.size()));) {
    names.push_back(item);
  }
  return names;
}

Error Settings::error(std::string_view cause) const {
  return Error(fmt::format("{}: {}", file_.string(), cause));
}

Error Settings::refusal(const std::string& name, std::string_view reason) const {
  const auto& [key, value] = entries_.at(name);
  return error(fmt::format("{} is {}, {}", key, std::visit(Show(), value), reason));
}

}  // namespace snell::models
