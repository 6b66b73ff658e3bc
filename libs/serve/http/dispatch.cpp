#include <fmt/chrono.h>
#include <strings.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "formats/json.hpp"
#include "serve/http/origins.hpp"
#include "serve/http/state.hpp"

namespace snell::serve {
namespace {

/// What the wildcards of `pattern` stand for, if it matches.
std::optional<std::vector<std::string>> match_path(std::string_view pattern,
                                                   std::string_view path) {
  std::vector<std::string> captures;
  for (size_t star; (star = pattern.find('*')) != pattern.npos;) {
    if (!path.starts_with(pattern.substr(0, star))) return std::nullopt;
    path.remove_prefix(star);
    const bool takes_all = pattern.substr(star) == "**";
    const size_t length = takes_all ? path.size() : std::min(path.find('/'), path.size());
    if (length == 0) return std::nullopt;
    captures.emplace_back(path.substr(0, length));
    path.remove_prefix(length);
    pattern.remove_prefix(star + (takes_all ? 2 : 1));
  }
  return path == pattern ? std::optional(captures) : std::nullopt;
}

std::string_view first_segment(std::string_view path) { return path.substr(0, path.find('/', 1)); }

/// Compares in a time that depends only on the length of `given`, so that timing does not reveal
/// the key. `key` must not be empty.
bool is_key(std::string_view given, std::string_view key) {
  volatile size_t difference = given.size() ^ key.size();
  for (size_t i = 0; i < given.size(); i++) {
    difference = difference | static_cast<unsigned char>(given[i] ^ key[i % key.size()]);
  }
  return difference == 0;
}

}  // namespace

std::string openai_error(const HttpError& error) {
  const char* type = error.status >= 500   ? "server_error"
                     : error.status == 429 ? "rate_limit_error"
                                           : "invalid_request_error";
  const auto or_null = [](const std::string& text) {
    return text.empty() ? OrderedJson() : OrderedJson(text);
  };
  return json_text({{"error",
                     {{"message", error.what()},
                      {"type", type},
                      {"param", or_null(error.parameter)},
                      {"code", or_null(error.code)}}}});
}

std::string Request::body() {
  std::string all;
  read_body([&](std::string_view piece) { all += piece; });
  return all;
}

void Dispatch::find_route(const std::string& method, const std::string& path, Request& request) {
  bool has_path = false;
  for (const Route& route : server_.routes) {
    auto captures = match_path(route.path, path);
    has_path |= captures.has_value();
    if (captures || (!kin_ && first_segment(route.path) == first_segment(path))) kin_ = &route;
    if (!captures || route.method != (method == "HEAD" ? "GET" : method)) continue;
    request.captures = std::move(*captures);
    route_ = &route;
    return;
  }
  throw has_path ? HttpError(405, fmt::format("{} does not take {}", path, method))
                 : HttpError(404, fmt::format("there is nothing at {}", path));
}

void Dispatch::admit(Request& request) {
  const HttpOptions& options = server_.options;
  if (route_->access == Access::Open) return;
  if (options.api_keys.empty()) {
    // Any page that is open in a browser on this machine can post to loopback.
    if (!request.header("Origin").empty() && !is_from_own_page(request) &&
        !is_from_allowed_origin(request, options)) {
      throw HttpError(403,
                      "a server with no API key takes requests only from the web pages that "
                      "--allow-origin names");
    }
  } else {
    constexpr std::string_view scheme = "Bearer ";
    const std::string authorization = request.header("Authorization");
    const bool has_bearer = strncasecmp(authorization.c_str(), scheme.data(), scheme.size()) == 0;
    // Anthropic's clients send the second.
    const std::string given[] = {has_bearer ? authorization.substr(scheme.size()) : "",
                                 request.header("X-Api-Key")};
    if (!has_bearer && given[1].empty()) {
      throw HttpError(401, "an API key is needed, in the header 'Authorization: Bearer KEY'");
    }
    for (const std::string& key : options.api_keys) {
      if (is_key(given[0], key) || is_key(given[1], key)) request.key = key;
    }
    if (request.key.empty()) throw HttpError(401, "the API key is wrong", "", "invalid_api_key");
  }
  if (route_->access != Access::Queued) return;
  if (++server_.requests > options.max_requests) {
    server_.requests--;
    throw HttpError(
        429, fmt::format("the server is busy with its limit of {} requests", options.max_requests),
        "", "rate_limit_exceeded");
  }
  queued_ = true;
}

Response Dispatch::refusal(const HttpError& error) const {
  Response response{.status = error.status};
  const Route* route = route_ ? route_ : kin_;
  response.body = route && route->describe ? route->describe(error) : openai_error(error);
  if (error.status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (error.status == 429) response.headers.emplace_back("Retry-After", "1");
  return response;
}

Response Dispatch::answer(const std::string& method, const std::string& path, Request& request) {
  Response response;
  try {
    if (method == "OPTIONS" && !request.header("Origin").empty()) {
      response = answer_preflight(request, server_.options);
    } else {
      find_route(method, path, request);
      admit(request);
      response = route_->handler(request);
    }
  } catch (const HttpError& error) {
    response = refusal(error);
  } catch (const OutOfMemory& error) {
    response = refusal({503, error.what()});
  } catch (const InternalError& error) {
    response = refusal({500, std::string("a fault in Snell itself: ") + error.what()});
  } catch (const Error& error) {
    response = refusal({400, error.what()});
  } catch (const std::exception& error) {
    response = refusal({500, error.what()});
  }
  allow_reading(response, request, server_.options);
  server_.metrics.add(
      "snell_http_responses_total", 1,
      {{"route", route_ ? route_->path : "none"}, {"status", std::to_string(response.status)}});
  return response;
}

void Dispatch::log(const std::string& method, const Request& request, int status,
                   bool is_sent) const {
  if (!server_.options.log) return;
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - arrival_;
  // The route's pattern stands for the path, which is the client's own text.
  OrderedJson line = {{"time", fmt::format("{:%FT%TZ}", fmt::gmtime(std::time(nullptr)))},
                      {"method", method.substr(0, std::size("OPTIONS"))},
                      {"route", route_ ? OrderedJson(route_->path) : OrderedJson()},
                      {"status", request.logged.has_failed ? 500
                                 : is_sent                 ? status
                                                           : 499},
                      {"seconds", std::round(taken.count() * 1e4) / 1e4}};
  if (!request.logged.model.empty()) {
    line["model"] = request.logged.model;
    line["prompt_tokens"] = request.logged.prompt_tokens;
    line["completion_tokens"] = request.logged.completion_tokens;
  }
  server_.options.log(json_text(line));
}

}  // namespace snell::serve
