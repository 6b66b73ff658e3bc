// The HTTP server that Snell's protocols share: routes, keys, limits and a graceful end.
//
// Each connection has a thread, on which its handlers run and may block. /health and /metrics are
// always there.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "serve/http/metrics.hpp"
#include "snell/error.hpp"

namespace snell::serve {

/// Thrown by a handler to answer with `status`. Any other Error is a 400, but for OutOfMemory (503)
/// and InternalError (500).
struct HttpError : Error {
  HttpError(int status, const std::string& message, std::string parameter = "",
            std::string code = "")
      : Error(message), status(status), parameter(std::move(parameter)), code(std::move(code)) {}
  int status;
  std::string parameter;  ///< The part of the request that is at fault, if one is.
  std::string code;       ///< OpenAI's name for this kind of error, if it has one.
};

/// It lives until its response has been sent.
class Request {
 public:
  /// What the route's wildcards matched, decoded.
  std::vector<std::string> captures;
  /// The API key that called. Empty if the server has none, or the route needs none.
  std::string key;
  /// What a handler adds to the request's line in the log. None of it is the client's own text.
  struct {
    std::string model;
    int64_t prompt_tokens = 0;
    int64_t completion_tokens = 0;
    bool has_failed = false;  ///< After the head of a stream has gone out.
  } logged;

  /// These two are empty if there is no such thing.
  virtual std::string header(const std::string& name) const = 0;
  virtual std::string query(const std::string& name) const = 0;
  /// Hands over the body piece by piece, once, and only while the handler runs. Throws HttpError if
  /// it is cut off or over the route's limit.
  virtual void read_body(const std::function<void(std::string_view)>& take) = 0;
  std::string body();
  /// Whether the client has closed the connection, or the server has stopped waiting for this
  /// request. It does not block.
  virtual bool is_abandoned() const = 0;

 protected:
  ~Request() = default;
};

struct Response {
  /// Sends a piece at once. False if the client has gone.
  using Write = std::function<bool(std::string_view)>;

  int status = 200;
  std::string content_type = "application/json";
  std::string body;
  std::vector<std::pair<std::string, std::string>> headers;
  /// In place of `body`: called once, after the headers have gone out. If it throws, the connection
  /// is cut.
  std::function<void(const Write&)> stream;
};

enum class Access : uint8_t {
  Open,    ///< Needs no key.
  Keyed,   ///< Needs a key, if the server has any.
  Queued,  ///< Likewise, and counts towards `max_requests`.
};

struct Route {
  std::string method;  ///< GET, POST, PUT or DELETE.
  /// A segment `*` matches any one segment, and a last `**` all that is left.
  std::string path;
  std::function<Response(Request&)> handler;
  size_t max_body = 0;  ///< In bytes, after decompression.
  Access access = Access::Queued;
  /// The JSON body of an error. By default, OpenAI's. An unknown path gets that of the first route
  /// with the same first segment.
  std::function<std::string(const HttpError&)> describe;
};

struct HttpOptions {
  std::string host = "127.0.0.1";  ///< Any address but loopback needs a key.
  int port = 8000;                 ///< 0 takes a free one.
  std::vector<std::string> api_keys;
  /// The web pages that may call, as "https://example.com", or "*" for all.
  std::vector<std::string> allowed_origins;
  /// Gets a line of JSON for each request, on that request's thread.
  std::function<void(const std::string&)> log;
  int max_requests = 256;  ///< Running or waiting. One more is answered 429.
  /// For a request's head to arrive, for each read or write, and between two requests.
  std::chrono::milliseconds timeout = std::chrono::seconds(30);
  std::chrono::milliseconds grace = std::chrono::seconds(30);  ///< See `stop`.
};

/// {"error": {"message": …, "type": …, "param": …, "code": …}}
std::string openai_error(const HttpError& error);

class HttpServer {
 public:
  /// Takes the port, but refuses connections until `run`.
  explicit HttpServer(HttpOptions options);
  ~HttpServer();

  /// Before `run`. The first route that matches is taken.
  void add(Route route);
  Metrics& metrics();
  /// Before `run`. While any such check is false, /health answers 503.
  void add_health_check(std::function<bool()> is_healthy);
  std::string url() const;
  /// Those of Access::Queued that are running or waiting.
  int requests() const;

  /// Serves until `stop`. `on_ready` is called once clients can connect.
  void run(const std::function<void()>& on_ready = {});
  /// Takes no more requests, and abandons those that outlast `grace` or a second call. It may be
  /// called from a signal handler.
  void stop();

  struct State;

 private:
  std::unique_ptr<State> state_;
};

}  // namespace snell::serve
