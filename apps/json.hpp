// What a command prints for `--json`. It is a nlohmann-json value that also takes optionals.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>

namespace snell::cli {

class Json {
 public:
  using Members = std::vector<std::pair<std::string, Json>>;

  /// A string, a bool or a number. NaN and the infinities are printed as null.
  Json(const auto& value) : value_(value) {}
  template <class T>
  Json(const std::optional<T>& value) : value_(value ? Json(*value).value_ : nullptr) {}
  template <class T>
  Json(const std::vector<T>& items) : value_(nlohmann::ordered_json::array()) {
    for (const T& item : items) value_.push_back(Json(item).value_);
  }
  static Json object(const Members& members);

  /// Writes one line to stdout.
  void print() const;

 private:
  nlohmann::ordered_json value_;
};

}  // namespace snell::cli
