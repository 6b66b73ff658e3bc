#include "serve/http/origins.hpp"

#include <algorithm>

namespace snell::serve {

bool is_from_own_page(const Request& request) {
  const std::string host = request.header("Host");
  const std::string name = host.substr(0, host.find(':', host.find(']') + 1));
  const bool is_loopback =
      name == "localhost" || name == "[::1]" ||
      (name.starts_with("127.") && name.find_first_not_of(".0123456789") == name.npos);
  return is_loopback && request.header("Origin") == "http://" + host;
}

bool is_from_allowed_origin(const Request& request, const HttpOptions& options) {
  const std::string origin = request.header("Origin");
  return !origin.empty() &&
         std::ranges::any_of(options.allowed_origins, [&](const std::string& each) {
           return each == origin || each == "*";
         });
}

Response answer_preflight(const Request& request, const HttpOptions& options) {
  if (!is_from_allowed_origin(request, options))
    throw HttpError(403, "--allow-origin does not name this web page");
  // The parser lets no line break into a header's value, so it can be sent back as it is.
  return {.body = "{}",
          .headers = {
              {"Access-Control-Allow-Methods", "GET, POST, PUT, DELETE"},
              {"Access-Control-Allow-Headers", request.header("Access-Control-Request-Headers")},
              {"Access-Control-Max-Age", "600"}}};
}

void allow_reading(Response& response, const Request& request, const HttpOptions& options) {
  if (!options.allowed_origins.empty()) response.headers.emplace_back("Vary", "Origin");
  if (!is_from_allowed_origin(request, options)) return;
  response.headers.emplace_back("Access-Control-Allow-Origin", request.header("Origin"));
  response.headers.emplace_back("Access-Control-Expose-Headers", "*");
}

}  // namespace snell::serve
