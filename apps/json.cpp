#include "json.hpp"

#include <nlohmann/json.hpp>

#include "terminal.hpp"

namespace snell::cli {

Json::Json(const std::string& text)
    : text_(nlohmann::json(text).dump(-1, ' ', /*ensure_ascii=*/false,
                                      nlohmann::json::error_handler_t::replace)) {}

Json::Json(double number) : text_(nlohmann::json(number).dump()) {}

Json Json::object(const Members& members) {
  Json result;
  for (const auto& [name, value] : members) result.append(Json(name).text_ + ": " + value.text_);
  result.text_ = "{" + result.text_ + "}";
  return result;
}

void Json::print() const { print_result(text_ + "\n"); }

}  // namespace snell::cli
