// One connection: its requests in turn, each with its response.
#include <fmt/core.h>

#include <optional>
#include <utility>

#include "serve/http/body.hpp"
#include "serve/http/state.hpp"

namespace snell::serve {
namespace {

/// HTTP lets it be empty, as it is for the other statuses.
std::string_view reason_for(int status) {
  static const std::map<int, std::string_view> reasons = {
      {200, "OK"},
      {400, "Bad Request"},
      {401, "Unauthorized"},
      {403, "Forbidden"},
      {404, "Not Found"},
      {405, "Method Not Allowed"},
      {413, "Content Too Large"},
      {415, "Unsupported Media Type"},
      {429, "Too Many Requests"},
      {500, "Internal Server Error"},
      {503, "Service Unavailable"},
      {507, "Insufficient Storage"},
  };
  return reasons.contains(status) ? reasons.at(status) : "";
}

std::string head_text(const Response& response, bool is_chunked, bool is_last) {
  std::string text = fmt::format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\n", response.status,
                                 reason_for(response.status), response.content_type);
  for (const auto& [name, value] : response.headers) text += fmt::format("{}: {}\r\n", name, value);
  if (!response.stream) text += fmt::format("Content-Length: {}\r\n", response.body.size());
  if (is_chunked) text += "Transfer-Encoding: chunked\r\n";
  if (is_last) text += "Connection: close\r\n";
  return text + "\r\n";
}

/// One request and its response.
class Exchange final : public Request {
 public:
  /// Reads the head. Throws HttpError if it cannot.
  Exchange(HttpServer::State& server, Socket& socket)
      : server_(server), socket_(socket), parser_(socket), dispatch_(server) {}

  std::string header(const std::string& name) const override { return parser_.header(name); }
  std::string query(const std::string& name) const override {
    return head_.query.contains(name) ? head_.query.at(name) : "";
  }
  bool is_abandoned() const override { return socket_.is_closed(); }

  void read_body(const std::function<void(std::string_view)>& take) override {
    if (!body_is_pending_ || !std::exchange(may_read_body_, false)) return;
    receive_body(socket_, parser_, dispatch_.max_body(), take);
    body_is_pending_ = false;
  }
  bool body_is_pending() const { return body_is_pending_; }

  /// Returns whether another request may follow on this connection.
  bool answer() {
    const Response response = dispatch_.answer(head_.method, head_.path, *this);
    may_read_body_ = false;
    // After an unread body, where the next request starts is not known.
    const bool is_last =
        body_is_pending_ || head_.is_http_1_0 || !head_.keeps_alive || server_.stops > 0;
    const bool is_chunked = response.stream && !head_.is_http_1_0;
    bool is_sent = socket_.write(head_text(response, is_chunked, is_last));
    if (is_sent && head_.method != "HEAD")
      is_sent = response.stream ? send_stream(response, is_chunked) : socket_.write(response.body);
    dispatch_.log(head_.method, *this, response.status, is_sent);
    return is_sent && !is_last && server_.stops == 0;
  }

 private:
  bool send_stream(const Response& response, bool is_chunked) const {
    bool is_open = true;
    response.stream([&](std::string_view piece) {
      is_open = is_open && !is_abandoned();
      // An empty chunk would end the stream.
      if (!is_open || piece.empty()) return is_open;
      is_open = is_chunked ? socket_.write(fmt::format("{:x}\r\n{}\r\n", piece.size(), piece))
                           : socket_.write(piece);
      return is_open;
    });
    return is_open && !is_abandoned() && (!is_chunked || socket_.write("0\r\n\r\n"));
  }

  HttpServer::State& server_;
  Socket& socket_;
  RequestParser parser_;
  const Head& head_ = parser_.head();
  Dispatch dispatch_;
  bool body_is_pending_ = head_.has_body;
  bool may_read_body_ = true;
};

void serve_requests(HttpServer::State& server, Socket& socket) {
  for (bool is_open = true; is_open && socket.awaits_request(server.stopping);) {
    std::optional<Exchange> exchange;
    try {
      exchange.emplace(server, socket);
    } catch (const HttpError& error) {
      const Response refusal{.status = error.status, .body = openai_error(error)};
      socket.write(head_text(refusal, false, true) + refusal.body);
      return socket.linger();
    }
    is_open = exchange->answer();
    if (exchange->body_is_pending()) {
      exchange.reset();  // Gives up its place in the queue before the wait.
      return socket.linger();
    }
  }
}

}  // namespace

void serve_connection(HttpServer::State& server, int number) {
  try {
    Socket socket(number, server.options.timeout);
    serve_requests(server, socket);
  } catch (const std::exception&) {
    // A streamed response failed midway. The client sees the connection close.
  }
}

}  // namespace snell::serve
