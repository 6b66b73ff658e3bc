#include "json.hpp"

#include "formats/json.hpp"
#include "terminal.hpp"

namespace snell::cli {

Json Json::object(const Members& members) {
  Json result(nlohmann::ordered_json::object());
  for (const auto& [name, member] : members) result.value_[name] = member.value_;
  return result;
}

void Json::print() const {
  print_result(json_text(value_, {.item_separator = ", ", .key_separator = ": "}) + "\n");
}

}  // namespace snell::cli
