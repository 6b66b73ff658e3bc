#include "serve/http/parser.hpp"

// A client could abort a debug build: Beast 1.74 asserts that the last chunk comes in few pieces.
#define BOOST_DISABLE_ASSERTS
#include <curl/curl.h>

#include <algorithm>
#include <boost/beast/http/buffer_body.hpp>
#include <boost/beast/http/parser.hpp>

#include "serve/http/http.hpp"

namespace snell::serve {
namespace {

namespace beast = boost::beast;
namespace http = beast::http;

[[noreturn]] void refuse(const std::string& fault) {
  throw HttpError(400, "the request is not valid HTTP: " + fault);
}

/// Removes and returns what comes before the first `separator`, and removes that too.
std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view before = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), before.size() + 1));
  return before;
}

/// Undoes percent-encoding. A percent sign without two hexadecimal digits stands for itself.
std::string decoded(std::string_view encoded, bool plus_is_space) {
  std::string text(encoded);
  if (plus_is_space) std::ranges::replace(text, '+', ' ');
  int size = 0;
  const std::unique_ptr<char, decltype(&curl_free)> plain(
      curl_easy_unescape(nullptr, text.c_str(), 0, &size), curl_free);
  if (!plain) throw std::bad_alloc();
  return {plain.get(), static_cast<size_t>(size)};
}

void split_target(std::string_view target, Head& head) {
  target = target.substr(0, target.find('#'));
  head.path = decoded(take_until(target, '?'), false);
  while (!target.empty()) {
    std::string_view pair = take_until(target, '&');
    const std::string name = decoded(take_until(pair, '='), true);
    head.query.emplace(name, decoded(pair, true));
  }
}

/// Beast allows a line feed in a chunk's quoted extension, where a proxy could end the line.
void refuse_line_feed(uint64_t, beast::string_view extensions, beast::error_code& error) {
  if (extensions.find('\n') != extensions.npos) error = http::error::bad_chunk_extension;
}

}  // namespace

struct RequestParser::State {
  http::request_parser<http::buffer_body> parser;
  http::fields headers;  ///< A copy, since the parser adds the trailers to its own.
};

RequestParser::RequestParser(Socket& socket) : socket_(socket), state_(std::make_unique<State>()) {
  auto& parser = state_->parser;
  parser.header_limit(max_head_bytes);
  parser.body_limit(UINT64_MAX);  // The route's limit is not known yet.
  parser.on_chunk_header(refuse_line_feed);

  socket.allow(max_head_bytes);
  while (socket.peek(2).starts_with("\r\n")) socket.skip(2);
  while (!parser.is_header_done()) {
    const std::string_view lines = advance();
    if (lines.find("\n ") != lines.npos || lines.find("\n\t") != lines.npos)
      refuse("a header is folded over several lines");
  }

  const auto& request = parser.get();
  head_.is_http_1_0 = request.version() == 10;
  const size_t encodings = request.count(http::field::transfer_encoding);
  const bool is_chunked = beast::iequals(request[http::field::transfer_encoding], "chunked");
  if (encodings > 0 && (encodings > 1 || !is_chunked || head_.is_http_1_0))
    refuse("the only Transfer-Encoding is chunked, in HTTP/1.1");
  head_.method = std::string(request.method_string());
  split_target(std::string(request.target()), head_);
  head_.keeps_alive = parser.keep_alive();
  head_.expects_continue = http::token_list(request[http::field::expect]).exists("100-continue");
  head_.has_body = !parser.is_done();
  head_.length = parser.content_length().value_or(0);
  state_->headers = request;
}

RequestParser::~RequestParser() = default;

std::string RequestParser::header(const std::string& name) const {
  return std::string(state_->headers[name]);
}

void RequestParser::read_body(const std::function<void(std::string_view)>& take) {
  auto& body = state_->parser.get().body();
  char block[32 << 10];
  while (!state_->parser.is_done()) {
    body.data = block;
    body.size = sizeof block;
    advance();
    if (body.size < sizeof block) take({block, sizeof block - body.size});
  }
}

std::string_view RequestParser::advance() {
  for (size_t least = 1;;) {
    const std::string_view bytes = socket_.peek(least);
    beast::error_code error;
    const size_t used = state_->parser.put(boost::asio::buffer(bytes.data(), bytes.size()), error);
    if (error && error != http::error::need_more && error != http::error::need_buffer)
      refuse(error.message());
    socket_.skip(used);
    if (used > 0) return bytes.substr(0, used);
    least = bytes.size() + 1;
  }
}

}  // namespace snell::serve
