// A model's settings, from a JSON file such as config.json.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace snell::nn {

/// A place in the file, which may hold nothing: null counts as nothing. Reading a value of another
/// kind, or nothing without a fallback, throws an Error that names the file and the setting.
class Config {
 public:
  explicit Config(const std::filesystem::path& file);

  Config operator[](std::string_view key) const;
  Config operator[](int64_t index) const;
  bool exists() const;
  bool is_object() const;
  /// The values in a list or an object. None if there is nothing here.
  std::vector<Config> items() const;

  int64_t integer(std::optional<int64_t> fallback = {}) const;
  /// An integer from 1 to 2^31 - 1.
  int64_t size(std::optional<int64_t> fallback = {}) const;
  double number(std::optional<double> fallback = {}) const;
  std::vector<double> numbers() const;
  bool flag(std::optional<bool> fallback = {}) const;
  std::string text(const std::optional<std::string>& fallback = {}) const;

  /// Checks settings that the model's code assumes. `settings` is a JSON object, and each of its
  /// members that is here too must have the same value.
  void expect(std::string_view settings) const;
  /// Throws an Error that says that this value is not supported.
  [[noreturn]] void refuse() const;

 private:
  struct Place;
  explicit Config(Place place);

  std::shared_ptr<const Place> place_;
};

}  // namespace snell::nn
