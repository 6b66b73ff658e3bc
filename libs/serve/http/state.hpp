// What a server's connections share.
#pragma once

#include <unistd.h>

#include <atomic>

#include "serve/http/http.hpp"

namespace snell::serve {

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  operator int() const { return number_; }

 private:
  int number_;
};

struct HttpServer::State {
  HttpOptions options;
  Descriptor listener;
  Descriptor stopping;  ///< An event that is readable from the first `stop` on.
  std::atomic<int> stops = 0;
  std::atomic<int> requests = 0;  ///< Those that count towards the limit.
  std::vector<std::function<bool()>> health_checks;
  std::vector<Route> routes;
  Metrics metrics;
};

/// One request's way through the keys, the limits and its handler. It keeps its place in the queue
/// for as long as it lives.
class Dispatch {
 public:
  explicit Dispatch(HttpServer::State& server) : server_(server) {}
  Dispatch(const Dispatch&) = delete;
  ~Dispatch() { server_.requests -= queued_; }

  /// Errors become responses too.
  Response answer(const std::string& method, const std::string& path, Request& request);
  /// Writes the request's line to the log, once its response has been sent or has been given up.
  void log(const std::string& method, const Request& request, int status, bool is_sent) const;
  /// Known once a handler runs.
  size_t max_body() const { return route_->max_body; }

 private:
  void find_route(const std::string& method, const std::string& path, Request& request);
  void admit(Request& request);
  Response refusal(const HttpError& error) const;

  HttpServer::State& server_;
  const Route* route_ = nullptr;
  const Route* kin_ = nullptr;  ///< Of the same protocol, for a path that has no route.
  bool queued_ = false;
  std::chrono::steady_clock::time_point arrival_ = std::chrono::steady_clock::now();
};

/// Answers the requests that arrive on the socket `number`, until either side has had enough.
void serve_connection(HttpServer::State& server, int number);

}  // namespace snell::serve
