// Reads one HTTP/1.x request from a socket. Boost.Beast parses it.
//
// It also refuses what Beast accepts but a proxy in front of the server could read in another way,
// such as a folded header or an unknown Transfer-Encoding.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "serve/http/socket.hpp"

namespace snell::serve {

/// What a request's first line and its headers say.
struct Head {
  std::string method;
  std::string path;                          ///< Decoded.
  std::map<std::string, std::string> query;  ///< Decoded. Of equal names, the first counts.
  /// Some proxies use HTTP/1.0. It has no chunked encoding, so a stream ends by closing the socket.
  bool is_http_1_0 = false;
  bool keeps_alive = false;
  bool expects_continue = false;
  bool has_body = false;
  size_t length = 0;  ///< Of a body that is not chunked.
};

class RequestParser {
 public:
  /// Reads the head. Throws HttpError if it is malformed, too long or too slow.
  explicit RequestParser(Socket& socket);
  ~RequestParser();

  const Head& head() const { return head_; }
  /// The first header of this name, in either case. Empty if there is none.
  std::string header(const std::string& name) const;
  /// Hands the body to `take` piece by piece, without the chunks' own headers and the trailers.
  /// Throws HttpError if it is cut off or malformed.
  void read_body(const std::function<void(std::string_view)>& take);

 private:
  struct State;

  /// Parses at least one more part of the request, and returns its bytes as they were sent.
  std::string_view advance();

  Socket& socket_;
  std::unique_ptr<State> state_;
  Head head_;
};

}  // namespace snell::serve
