#include "json.hpp"

#include "terminal.hpp"

namespace snell::cli {

Json Json::object(const Members& members) {
  Json result(nlohmann::ordered_json::object());
  for (const auto& [name, member] : members) result.value_[name] = member.value_;
  return result;
}

void Json::print() const {
  // Only the library's multi-line form has a space after each colon. Its lines are joined again,
  // with a space after each comma.
  std::string line;
  for (const char c : value_.dump(0, ' ', false, nlohmann::json::error_handler_t::replace)) {
    if (c != '\n' || line.ends_with(',')) line += c == '\n' ? ' ' : c;
  }
  print_result(line + "\n");
}

}  // namespace snell::cli
