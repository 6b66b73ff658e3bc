// Typed reads of a JSON file, with errors that name the setting.
#include "snell/nn/config.hpp"

#include "formats/json.hpp"

namespace snell::nn {

using nlohmann::json;

struct Config::Place {
  std::string file;
  std::shared_ptr<const json> root;
  std::string name;
  const json* value;  // null if there is nothing

  Place child(const std::string& child_name, const json* found) const {
    return {file, root, child_name, found && !found->is_null() ? found : nullptr};
  }

  [[noreturn]] void fail(const std::string& complaint) const {
    const std::string subject = file + ": " + (name.empty() ? "the top level" : "'" + name + "'");
    if (!value) throw Error(subject + " is missing");
    const std::string shown = value->is_array()    ? "a list"
                              : value->is_object() ? "an object"
                                                   : value->dump();
    throw Error(subject + " is " + shown + ", " + complaint);
  }

  template <class T>
  T read(bool (json::*is_kind)() const noexcept, const char* kind,
         const std::optional<T>& fallback) const {
    if (!value && fallback) return *fallback;
    if (!value || !(value->*is_kind)()) fail(std::string("but must be ") + kind);
    return value->get<T>();
  }
};

Config::Config(Place place) : place_(std::make_shared<Place>(std::move(place))) {}

Config::Config(const std::filesystem::path& file) {
  const auto root = std::make_shared<const json>(read_json_file(file));
  place_ = std::make_shared<Place>(Place{file.string(), root, "", root.get()});
}

Config Config::operator[](std::string_view key) const {
  const json* value = place_->value;
  if (value && !value->is_object()) place_->fail("but must be an object");
  const std::string member(key);
  return Config(place_->child(place_->name.empty() ? member : place_->name + "." + member,
                              value && value->contains(member) ? &value->at(member) : nullptr));
}

Config Config::operator[](int64_t index) const {
  const json* value = place_->value;
  if (value && !value->is_array()) place_->fail("but must be a list");
  const bool found = value && index >= 0 && index < std::ssize(*value);
  return Config(place_->child(place_->name + "[" + std::to_string(index) + "]",
                              found ? &value->at(index) : nullptr));
}

bool Config::exists() const { return place_->value != nullptr; }

bool Config::is_object() const { return exists() && place_->value->is_object(); }

std::vector<Config> Config::items() const {
  std::vector<Config> items;
  if (!exists()) return items;
  const json& value = *place_->value;
  for (auto item = value.begin(); item != value.end(); ++item)
    items.push_back(value.is_object() ? (*this)[item.key()] : (*this)[std::ssize(items)]);
  return items;
}

int64_t Config::integer(std::optional<int64_t> fallback) const {
  const int64_t result = place_->read(&json::is_number_integer, "an integer", fallback);
  if (result < 0 && exists() && place_->value->is_number_unsigned())
    place_->fail("which is too large");
  return result;
}

int64_t Config::size(std::optional<int64_t> fallback) const {
  const int64_t result = integer(fallback);
  if (result < 1 || result > INT32_MAX) place_->fail("but must be from 1 to 2147483647");
  return result;
}

double Config::number(std::optional<double> fallback) const {
  return place_->read(&json::is_number, "a number", fallback);
}

std::vector<double> Config::numbers() const {
  if (!exists()) refuse();
  std::vector<double> values;
  for (const Config& item : items()) values.push_back(item.number());
  return values;
}

bool Config::flag(std::optional<bool> fallback) const {
  return place_->read(&json::is_boolean, "true or false", fallback);
}

std::string Config::text(const std::optional<std::string>& fallback) const {
  return place_->read(&json::is_string, "a string", fallback);
}

void Config::expect(std::string_view settings) const {
  const json expected = json::parse(settings, nullptr, /*allow_exceptions=*/false);
  if (!expected.is_object()) throw Error("expect: not a JSON object: " + std::string(settings));
  for (auto wanted = expected.begin(); wanted != expected.end(); ++wanted) {
    const Config found = (*this)[wanted.key()];
    if (found.exists() && *found.place_->value != *wanted)
      found.place_->fail("but only " + wanted->dump() + " is supported");
  }
}

void Config::refuse() const { place_->fail("which is not supported"); }

}  // namespace snell::nn
