// A JSON value, kept as its text: the command only ever writes JSON.
#pragma once

#include <concepts>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace snell::cli {

class Json {
 public:
  using Members = std::vector<std::pair<std::string, Json>>;

  Json(const std::string& text);
  Json(const char* text) : Json(std::string(text)) {}
  /// NaN and the infinities become null.
  Json(double number);
  Json(bool truth) : text_(truth ? "true" : "false") {}
  template <std::integral T>
  Json(T number) : text_(std::to_string(number)) {}
  template <class T>
  Json(const std::optional<T>& value) : text_(value ? Json(*value).text_ : "null") {}
  template <class T>
  Json(const std::vector<T>& items) {
    for (const T& item : items) append(Json(item).text_);
    text_ = "[" + text_ + "]";
  }
  static Json object(const Members& members);

  /// Writes one line to stdout.
  void print() const;

 private:
  Json() = default;
  void append(const std::string& item) { text_ += (text_.empty() ? "" : ", ") + item; }

  std::string text_;
};

}  // namespace snell::cli
