#include "http.hpp"

#include <curl/curl.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <exception>

namespace snell {
namespace {

constexpr int max_redirects = 10;
constexpr long partial_content = 206;
constexpr std::chrono::seconds connect_timeout{10};

/// "scheme://host:port".
std::string_view origin_of(std::string_view url) {
  return url.substr(0, url.find_first_of("/?#", url.find("://") + 3));
}

const char* null_if_empty(const std::string& text) { return text.empty() ? nullptr : text.c_str(); }

}  // namespace

/// One request's wishes, and its state while libcurl calls back.
struct HttpClient::Request {
  const BodySink* sink = nullptr;  ///< None for HEAD.
  uint64_t offset = 0;
  std::string enough;

  HttpResponse response;
  uint64_t position = 0;
  std::exception_ptr failure;

  void take_header(std::string_view line) {
    if (line.starts_with("HTTP/")) {
      const std::string status(line.substr(line.find(' ') + 1));
      response.status = std::strtol(status.c_str(), nullptr, 10);
      response.headers.erase("content-length");  // That was the length of a redirect's own body.
      position = response.status == partial_content ? offset : 0;
    } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
      std::string name(line.substr(0, colon));
      for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
      response.headers[name] = trim(line.substr(colon + 1));
    }
  }

  void take_body(std::string_view piece) {
    if (!response.ok() || sink == nullptr) return;
    if (response.status == partial_content &&
        !response.header("content-range").starts_with(fmt::format("bytes {}-", offset))) {
      throw NetworkError("the server sent another range than the one asked for");
    }
    (*sink)(position, std::as_bytes(std::span(piece)));
    position += piece.size();
  }

  // An exception must not unwind through libcurl, so it waits until the transfer has stopped.
  template <void (Request::*take)(std::string_view)>
  static size_t callback(char* data, size_t /*one*/, size_t size, void* self) {
    auto& request = *static_cast<Request*>(self);
    try {
      (request.*take)({data, size});
      return size;
    } catch (...) {
      request.failure = std::current_exception();
      return 0;
    }
  }
};

std::string HttpResponse::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

HttpClient::HttpClient(HttpOptions options)
    : options_(std::move(options)), curl_(nullptr, curl_easy_cleanup) {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  if (started == CURLE_OK) curl_.reset(curl_easy_init());
  if (!curl_) throw Error("cannot start libcurl");

  CURL* curl = curl_.get();
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "snell/" SNELL_VERSION);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  set_timeout(options_.timeout);
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, &Request::callback<&Request::take_header>);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &Request::callback<&Request::take_body>);
  if (const char* file = null_if_empty(options_.certificate_file)) {
    curl_easy_setopt(curl, CURLOPT_CAINFO, file);
  }
  if (const char* folder = null_if_empty(options_.certificate_folder)) {
    curl_easy_setopt(curl, CURLOPT_CAPATH, folder);
  }
}

void HttpClient::set_timeout(std::chrono::seconds timeout) {
  const auto to_connect = static_cast<long>(std::min(timeout, connect_timeout).count());
  curl_easy_setopt(curl_.get(), CURLOPT_CONNECTTIMEOUT, to_connect);
  curl_easy_setopt(curl_.get(), CURLOPT_LOW_SPEED_TIME, static_cast<long>(timeout.count()));
}

HttpResponse HttpClient::head(const std::string& url, const std::string& enough) {
  Request request{.enough = enough};
  return follow(url, request);
}

HttpResponse HttpClient::get(const std::string& url, uint64_t offset, const BodySink& sink) {
  Request request{.sink = &sink, .offset = offset};
  return follow(url, request);
}

HttpResponse HttpClient::follow(const std::string& url, Request& request) {
  std::string next = url;
  for (int redirects = 0; redirects <= max_redirects; ++redirects) {
    if (!next.starts_with("https://") && !next.starts_with("http://")) {
      throw NetworkError(fmt::format("{} is not an http or https address", next));
    }
    send(next, /*with_token=*/origin_of(next) == origin_of(url), request);
    const char* location = nullptr;
    curl_easy_getinfo(curl_.get(), CURLINFO_REDIRECT_URL, &location);
    if (location == nullptr || !request.response.header(request.enough).empty()) {
      return request.response;
    }
    next = location;
  }
  throw NetworkError(fmt::format("{}: too many redirects", origin_of(url)));
}

void HttpClient::send(const std::string& url, bool with_token, Request& request) {
  const std::string range = request.offset > 0 ? fmt::format("{}-", request.offset) : "";
  const char* token = with_token ? null_if_empty(options_.bearer_token) : nullptr;
  std::array<char, CURL_ERROR_SIZE> details{};

  CURL* curl = curl_.get();
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, request.sink != nullptr ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
  curl_easy_setopt(curl, CURLOPT_RANGE, null_if_empty(range));
  curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, token);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &request);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &request);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, details.data());
  const CURLcode result = curl_easy_perform(curl);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, nullptr);

  if (request.failure) std::rethrow_exception(request.failure);
  if (result != CURLE_OK) {
    const char* cause = details[0] != '\0' ? details.data() : curl_easy_strerror(result);
    throw NetworkError(fmt::format("{}: {}", origin_of(url), cause));
  }
}

std::string url_encode(std::string_view text, std::string_view keep) {
  const std::string plain = fmt::format("-._~{}", keep);
  std::string encoded;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool is_plain = (byte < 0x80 && std::isalnum(byte)) || plain.find(c) != std::string::npos;
    encoded += is_plain ? std::string(1, c) : fmt::format("%{:02X}", byte);
  }
  return encoded;
}

std::string_view trim(std::string_view text, std::string_view characters) {
  text.remove_prefix(std::min(text.find_first_not_of(characters), text.size()));
  return text.substr(0, text.find_last_not_of(characters) + 1);
}

}  // namespace snell
