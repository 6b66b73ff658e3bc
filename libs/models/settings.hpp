// A model's settings by name, whatever file they came from. Errors name the file and its own key.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "snell/error.hpp"

namespace snell::models {

/// The member `b` of an object `a` has the name "a.b", and the first item of a list of lists has
/// "a.0". A null counts as absent, but overrides a default.
class Settings {
 public:
  enum class Other : uint8_t { Null, Object, MixedList };
  using Value =
      std::variant<Other, bool, double, std::string, std::vector<double>, std::vector<std::string>>;

  explicit Settings(std::filesystem::path file) : file_(std::move(file)) {}
  static Settings from_json(const std::filesystem::path& file);

  /// `key` is what the file calls it.
  void set(const std::string& name, const std::string& key, Value value);
  /// Makes what the file calls `key` available as `name` too.
  void alias(const std::string& name, const std::string& key);
  /// Makes the members of an object available without its name, unless those names are taken.
  void lift(const std::string& object);
  /// Gives values to the names that have none yet. `members` is JSON without the outer braces.
  void add_defaults(std::string_view members);

  bool has(const std::string& name) const;
  /// Whether it is there, if only as a null.
  bool mentions(const std::string& name) const { return entries_.contains(name); }
  /// Whether it was among the defaults, if only as a null.
  bool has_default(const std::string& name) const { return defaults_.contains(name); }
  /// The first of these that is present, else the first.
  std::string first_of(const std::vector<std::string>& names) const;

  bool flag(const std::string& name, bool fallback = false) const;
  bool has_object(const std::string& name) const;
  std::string text(const std::string& name, std::optional<std::string> fallback = {}) const;
  double number(const std::string& name, std::optional<double> fallback = {}) const;
  /// A number that may be infinite.
  double unbounded(const std::string& name) const;
  double positive(const std::string& name, std::optional<double> fallback = {}) const;
  /// Token ids and positions are 32-bit, which also keeps products of two sizes in range.
  int64_t size(const std::string& name, std::optional<int64_t> fallback = {},
               int64_t most = INT32_MAX) const;
  /// These three are empty if it is absent. A single value is a list of one.
  std::vector<std::string> texts(const std::string& name) const;
  std::vector<double> numbers(const std::string& name) const;
  std::vector<int32_t> integers(const std::string& name) const;
  /// The names of the items in a list that holds lists. Empty if it is absent.
  std::vector<std::string> items(const std::string& name) const;
  /// The keys of an object, without its own name. Empty if it is absent.
  std::vector<std::string> members(const std::string& object) const;

  Error error(std::string_view cause) const;
  /// "FILE: KEY is VALUE, REASON"
  Error refusal(const std::string& name, std::string_view reason) const;

 private:
  struct Entry {
    std::string key;
    Value value;
  };

  template <class T>
  T get(const std::string& name, std::optional<T> fallback) const;

  std::filesystem::path file_;
  std::map<std::string, Entry> entries_;
  std::set<std::string> defaults_;
};

}  // namespace snell::models
