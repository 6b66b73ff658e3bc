// HEAD and GET requests over libcurl, which also brings proxy support. Redirects are followed here
// rather than by libcurl, so that the rule for who sees the token is in plain view.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "snell/error.hpp"

namespace snell {

/// The server could not be reached, or the connection broke.
class NetworkError : public Error {
 public:
  using Error::Error;
};

struct HttpResponse {
  long status = 0;
  /// By lower-case name. After redirects: the last response's, over those of the earlier ones.
  std::map<std::string, std::string> headers;

  bool ok() const { return status / 100 == 2; }
  /// Empty if there is no such header.
  std::string header(const std::string& name) const;
};

struct HttpOptions {
  /// Sent only to the scheme, host and port that a request starts at.
  std::string bearer_token;
  /// Where trusted certificates are; the system's if empty.
  std::string certificate_file;
  std::string certificate_folder;
  /// How long a server may stay silent.
  std::chrono::seconds timeout{};
};

/// Keeps connections open from one request to the next.
class HttpClient {
 public:
  /// Takes a piece of the body and its position in the whole resource.
  using BodySink = std::function<void(uint64_t position, std::span<const std::byte> piece)>;

  explicit HttpClient(HttpOptions options);

  /// Replaces that of the options.
  void set_timeout(std::chrono::seconds timeout);

  /// Stops early at a redirect that carries the header `enough`.
  HttpResponse head(const std::string& url, const std::string& enough);
  /// Asks for the bytes from `offset` on. A server may ignore that and start at position 0.
  HttpResponse get(const std::string& url, uint64_t offset, const BodySink& sink);

 private:
  struct Request;
  HttpResponse follow(const std::string& url, Request& request);
  void send(const std::string& url, bool with_token, Request& request);

  HttpOptions options_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

/// Percent-encodes all but letters, digits, "-._~" and the characters in `keep`.
std::string url_encode(std::string_view text, std::string_view keep = "");

std::string_view trim(std::string_view text, std::string_view characters = " \t\r\n");

}  // namespace snell
