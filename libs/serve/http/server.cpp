// The listening socket, and a thread for each connection.
#include <arpa/inet.h>
#include <fmt/core.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <cstring>
#include <list>
#include <thread>

#include "serve/http/state.hpp"

namespace snell::serve {
namespace {

/// Beyond the queue's length: for connections that are idle, or are about to be refused.
constexpr size_t spare_connections = 512;

void switch_on(int socket, int level, int option) {
  const int on = 1;
  setsockopt(socket, level, option, &on, sizeof on);
}

bool is_loopback(const sockaddr* address) {
  if (address->sa_family == AF_INET6) {
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr);
  }
  return ntohl(reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr) >> 24 == 127;
}

Error cannot_listen(const HttpOptions& options, std::string_view cause) {
  return Error(fmt::format("cannot listen on {}, port {}: {}", options.host, options.port, cause));
}

int bound_socket(const HttpOptions& options) {
  for (const std::string& key : options.api_keys) {
    if (key.empty()) throw Error("an API key is empty");
  }
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const std::string port = std::to_string(options.port);
  if (const int error = getaddrinfo(options.host.c_str(), port.c_str(), &hints, &found)) {
    throw cannot_listen(options, gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  int error = 0;
  for (; found; found = found->ai_next) {
    if (options.api_keys.empty() && !is_loopback(found->ai_addr)) {
      throw cannot_listen(options, "any address but loopback needs an API key (--api-key)");
    }
    const int number = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (number >= 0) switch_on(number, SOL_SOCKET, SO_REUSEADDR);
    if (number >= 0 && bind(number, found->ai_addr, found->ai_addrlen) == 0) return number;
    error = errno;
    if (number >= 0) close(number);
    if (error == EADDRINUSE) break;
  }
  throw cannot_listen(options, std::strerror(error));
}

/// A connection's thread. The socket outlives it, so that it can be shut down from outside.
struct Worker {
  Worker(HttpServer::State& server, int number) : socket(number) {
    switch_on(socket, IPPROTO_TCP, TCP_NODELAY);
    thread = std::jthread([this, &server] {
      serve_connection(server, socket);
      shutdown(socket, SHUT_RDWR);
      done = true;
    });
  }
  ~Worker() { shutdown(socket, SHUT_RDWR); }

  Descriptor socket;
  std::atomic<bool> done = false;
  std::jthread thread;
};

}  // namespace

HttpServer::HttpServer(HttpOptions options)
    : state_(new State{options, Descriptor(bound_socket(options)),
                       Descriptor(eventfd(0, EFD_CLOEXEC))}) {
  using enum Metrics::Kind;
  metrics().declare("snell_http_responses_total", Counter, "Responses, by route and status.");
  metrics().declare("snell_http_requests", Gauge, "Requests that are running or waiting.",
                    [this] { return state_->requests.load(); });
  const auto health = [this](Request&) {
    for (const std::function<bool()>& is_healthy : state_->health_checks) {
      if (!is_healthy()) throw HttpError(503, "a model has failed, and has not run since");
    }
    return Response{.body = R"({"status":"ok"})"};
  };
  const auto scrape = [this](Request&) {
    return Response{.content_type = "text/plain; version=0.0.4", .body = metrics().text()};
  };
  add({.method = "GET", .path = "/health", .handler = health, .access = Access::Open});
  add({.method = "GET", .path = "/metrics", .handler = scrape, .access = Access::Keyed});
}

HttpServer::~HttpServer() = default;

void HttpServer::add(Route route) { state_->routes.push_back(std::move(route)); }
Metrics& HttpServer::metrics() { return state_->metrics; }
void HttpServer::add_health_check(std::function<bool()> is_healthy) {
  state_->health_checks.push_back(std::move(is_healthy));
}
int HttpServer::requests() const { return state_->requests; }

std::string HttpServer::url() const {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  char host[NI_MAXHOST] = {};
  char port[NI_MAXSERV] = {};
  getsockname(state_->listener, address, &size);
  getnameinfo(address, size, host, sizeof host, port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV);
  return address->sa_family == AF_INET6 ? fmt::format("http://[{}]:{}", host, port)
                                        : fmt::format("http://{}:{}", host, port);
}

void HttpServer::run(const std::function<void()>& on_ready) {
  using namespace std::chrono_literals;
  State& server = *state_;
  if (listen(server.listener, SOMAXCONN) != 0) {
    throw cannot_listen(server.options, std::strerror(errno));
  }
  if (on_ready) on_ready();

  std::list<Worker> workers;
  const auto reap = [&] { workers.remove_if([](const Worker& one) { return one.done.load(); }); };
  for (; server.stops == 0; reap()) {
    pollfd events[] = {{server.listener, POLLIN}, {server.stopping, POLLIN}};
    if (poll(events, 2, 1000) <= 0 || !events[0].revents) continue;
    // Without a thread or a descriptor to spare, a connection waits in the backlog.
    const bool has_room = workers.size() < server.options.max_requests + spare_connections;
    const int socket = has_room ? accept4(server.listener, nullptr, nullptr, SOCK_CLOEXEC) : -1;
    try {
      if (socket >= 0) workers.emplace_back(server, socket);
    } catch (const std::system_error&) {
      // The thread did not start, and the client finds its connection closed.
    }
    if (socket < 0) std::this_thread::sleep_for(10ms);
  }

  shutdown(server.listener, SHUT_RDWR);
  const auto deadline = std::chrono::steady_clock::now() + server.options.grace;
  while (!workers.empty() && server.stops < 2 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(10ms);
    reap();
  }
  for (const Worker& worker : workers) shutdown(worker.socket, SHUT_RDWR);
}

void HttpServer::stop() {
  state_->stops++;
  eventfd_write(state_->stopping, 1);
}

}  // namespace snell::serve
