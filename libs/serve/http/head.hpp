// The head of an HTTP/1.x request: its first line and its headers.
//
// The parser is strict. It refuses whatever a proxy in front of the server could read in another
// way, such as a bare line feed, a folded header, or two statements of the body's length.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace snell::serve {

struct Head {
  std::string method;
  std::string path;                            ///< Decoded.
  std::map<std::string, std::string> query;    ///< Decoded. Of equal names, the first counts.
  std::map<std::string, std::string> headers;  ///< By lower-case name. Repeats are joined by ", ".
  /// Some proxies use HTTP/1.0. It has no chunked encoding, so a stream ends by closing the socket.
  bool is_http_1_0 = false;
  bool is_chunked = false;
  size_t length = 0;  ///< Of a body that is not chunked.

  /// Empty if there is none.
  std::string header(std::string_view name) const;
  /// Whether a header's comma-separated list has this lower-case word, in either case.
  bool lists(std::string_view name, std::string_view word) const;
};

/// Each line of `text` ends in CRLF, and the final empty line is left out. Throws HttpError.
Head parse_head(std::string_view text);

/// Null unless all of `digits` is a number that fits.
std::optional<size_t> parse_count(std::string_view digits, int base);

}  // namespace snell::serve
