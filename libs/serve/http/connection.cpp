// One connection. cpp-httplib parses its requests and writes its responses.
//
// Snell reads and writes the socket itself, because the library cannot limit the size of a
// request's headers, close after a refused body, or tell a handler that its client has gone.
#include <fmt/core.h>
#include <httplib.h>
#include <poll.h>

#include <charconv>
#include <optional>
#include <utility>

#include "serve/http/state.hpp"

namespace snell::serve {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t max_head_bytes = 64 << 10;
/// A request gets the timeout to arrive, plus one second for each this many bytes that it has sent.
constexpr double least_bytes_per_second = 16 << 10;

/// The socket as the library reads and writes it, with limits on size and time.
class SocketStream final : public httplib::Stream {
 public:
  SocketStream(int socket, std::chrono::milliseconds timeout)
      : socket_(socket), timeout_(timeout) {}

  /// Reads fail after this many more bytes, or if they come too slowly.
  void allow(size_t bytes) {
    allowed_ = bytes;
    deadline_ = Clock::now() + timeout_;
  }
  /// Waits for a request to start. False at the timeout, or if `event` comes first.
  bool awaits_request(int event) const {
    pollfd events[] = {{socket_, POLLIN}, {event, POLLIN}};
    return !unread_.empty() || (wait(events, 2, timeout_) && events[0].revents);
  }
  bool is_closed() const { return is_ready(POLLRDHUP, {}); }
  bool has_failed() const { return failed_; }

  /// Closing with data unread would reset the connection, and could lose the response.
  void linger() {
    shutdown(socket_, SHUT_WR);
    const auto end = Clock::now() + std::chrono::seconds(2);
    while (Clock::now() < end && is_ready(POLLIN, end - Clock::now()) &&
           recv(socket_, buffer_, sizeof buffer_, MSG_DONTWAIT) > 0) {
    }
  }

  ssize_t read(char* to, size_t size) override {
    if (unread_.empty() && allowed_ > 0 &&
        is_ready(POLLIN, std::min<Clock::duration>(timeout_, deadline_ - Clock::now()))) {
      unread_ = {buffer_, static_cast<size_t>(std::max<ssize_t>(
                              recv(socket_, buffer_, sizeof buffer_, MSG_DONTWAIT), 0))};
      deadline_ += std::chrono::duration_cast<Clock::duration>(
          std::chrono::duration<double>(unread_.size() / least_bytes_per_second));
    }
    const size_t count = unread_.copy(to, std::min(size, allowed_));
    unread_.remove_prefix(count);
    allowed_ -= count;
    failed_ |= count == 0;
    return count > 0 ? static_cast<ssize_t>(count) : -1;
  }

  ssize_t write(const char* from, size_t size) override {
    for (size_t done = 0; done < size;) {
      const ssize_t count = send(socket_, from + done, size - done, MSG_DONTWAIT | MSG_NOSIGNAL);
      if (count < 0 && !(errno == EAGAIN && is_ready(POLLOUT, timeout_))) {
        failed_ = true;
        return -1;
      }
      done += std::max<ssize_t>(count, 0);
    }
    return static_cast<ssize_t>(size);
  }

  bool is_readable() const override { return !unread_.empty(); }
  bool is_writable() const override { return true; }
  void get_remote_ip_and_port(std::string&, int&) const override {}
  void get_local_ip_and_port(std::string&, int&) const override {}
  socket_t socket() const override { return socket_; }

 private:
  static bool wait(pollfd* events, int count, Clock::duration time) {
    const int64_t milliseconds = std::chrono::ceil<std::chrono::milliseconds>(time).count();
    int ready = 0;
    do {
      ready = poll(events, count, static_cast<int>(std::max<int64_t>(milliseconds, 0)));
    } while (ready < 0 && errno == EINTR);
    return ready > 0;
  }
  bool is_ready(short event, Clock::duration time) const {
    pollfd wanted{socket_, event};
    return wait(&wanted, 1, time);
  }

  int socket_;
  std::chrono::milliseconds timeout_;
  Clock::time_point deadline_;
  size_t allowed_ = 0;
  bool failed_ = false;
  std::string_view unread_;
  char buffer_[32 << 10];
};

/// One request and its response.
class Exchange final : public Request {
 public:
  /// Keeps a copy of `head`, and strips the original so that the library does not route, compress,
  /// serve ranges or parse forms.
  Exchange(HttpServer::State& server, SocketStream& stream, httplib::Request& head)
      : stream_(stream), head_(head), dispatch_(server) {
    head.path = "/";
    head.ranges.clear();
    for (const char* name : {"Accept-Encoding", "Content-Type"}) head.headers.erase(name);
    const std::string length = header("Content-Length");
    const auto [end, error] =
        std::from_chars(length.data(), length.data() + length.size(), length_);
    if (!length.empty() && (error != std::errc() || *end != '\0')) length_ = SIZE_MAX;
    body_is_pending_ = length_ > 0 || head.has_header("Transfer-Encoding");
    stream_.allow(0);
  }

  std::string header(const std::string& name) const override {
    return head_.get_header_value(name);
  }
  std::string query(const std::string& name) const override { return head_.get_param_value(name); }
  bool is_abandoned() const override { return stream_.is_closed(); }
  /// Some proxies use HTTP/1.0. It has no chunked encoding, so a stream ends by closing the socket.
  bool is_http_1_0() const { return head_.version == "HTTP/1.0"; }
  bool body_is_pending() const { return body_is_pending_; }

  void read_body(const std::function<void(std::string_view)>& take) override {
    if (!body_is_pending_ || !reader_) return;
    const size_t limit = dispatch_.max_body();
    const HttpError too_large(413, fmt::format("the body is over the limit of {} bytes", limit));
    if (length_ > limit) throw too_large;
    stream_.allow(2 * limit + max_head_bytes);  // Room for the chunks' own headers.
    size_t total = 0;
    const bool is_whole = (*std::exchange(reader_, nullptr))([&](const char* data, size_t size) {
      if ((total += size) <= limit) take({data, size});
      return total <= limit;
    });
    if (total > limit) throw too_large;
    if (!is_whole || stream_.has_failed()) throw HttpError(400, "the body is cut off or damaged");
    body_is_pending_ = false;
  }

  void answer(httplib::Response& out, const httplib::ContentReader* reader) {
    reader_ = reader;
    Response response = dispatch_.answer(head_.method, head_.path, *this);
    reader_ = nullptr;
    out.status = response.status;
    for (const auto& [name, value] : response.headers) out.set_header(name, value);
    if (!response.stream) {
      out.body = std::move(response.body);
      return out.set_header("Content-Type", response.content_type);
    }
    const auto provide = [this, send = response.stream](size_t, httplib::DataSink& sink) {
      send([&](std::string_view piece) {
        return !is_abandoned() && (piece.empty() || sink.write(piece.data(), piece.size()));
      });
      if (is_abandoned()) return false;
      sink.done();
      return true;
    };
    if (is_http_1_0()) return out.set_content_provider(response.content_type, provide);
    out.set_chunked_content_provider(response.content_type, provide);
  }

 private:
  SocketStream& stream_;
  httplib::Request head_;
  Dispatch dispatch_;
  const httplib::ContentReader* reader_ = nullptr;
  size_t length_ = 0;
  bool body_is_pending_ = false;
};

class Connection final : httplib::Server {
 public:
  Connection(HttpServer::State& server, int socket)
      : server_(server), stream_(socket, server.options.timeout) {
    svr_sock_ = socket;  // Otherwise the library assumes that the server is shutting down.
    set_payload_max_length(SIZE_MAX);
    const HandlerWithContentReader with_body = [this](const auto&, auto& out, const auto& reader) {
      exchange_->answer(out, &reader);
    };
    Post("/", with_body).Put("/", with_body);
    set_pre_routing_handler([this](const httplib::Request& head, httplib::Response& out) {
      if (exchange_->body_is_pending() && (head.method == "POST" || head.method == "PUT")) {
        return HandlerResponse::Unhandled;
      }
      exchange_->answer(out, nullptr);
      return HandlerResponse::Handled;
    });
    set_post_routing_handler([this](const httplib::Request&, httplib::Response& out) {
      out.headers.erase("Keep-Alive");
      if (!can_go_on() && !out.has_header("Connection")) out.set_header("Connection", "close");
    });
  }

  void serve() {
    for (bool is_open = true; is_open && stream_.awaits_request(server_.stopping);) {
      stream_.allow(max_head_bytes);
      bool closed = false;
      is_open = process(*this, closed) && !closed && can_go_on();
      const bool is_read = exchange_ && !exchange_->body_is_pending();
      exchange_.reset();
      if (!is_read) stream_.linger();
    }
  }

 private:
  /// After a malformed head or an unread body, where the next request starts is not known.
  bool can_go_on() const {
    return exchange_ && !exchange_->body_is_pending() && !exchange_->is_http_1_0() &&
           !stream_.has_failed() && server_.stops == 0;
  }

  /// The one call that differs between Debian's 0.11 and conda-forge's 0.18, which also takes the
  /// addresses of both ends. No release is packaged by both.
  bool process(auto& self, bool& closed) {
    const auto start = [this](httplib::Request& head) {
      exchange_.emplace(server_, stream_, head);
    };
    if constexpr (requires { self.process_request(stream_, false, closed, nullptr); }) {
      return self.process_request(stream_, false, closed, start);
    } else {
      return self.process_request(stream_, "", 0, "", 0, false, closed, start);
    }
  }

  HttpServer::State& server_;
  SocketStream stream_;
  std::optional<Exchange> exchange_;
};

}  // namespace

void serve_connection(HttpServer::State& server, int socket) {
  try {
    Connection(server, socket).serve();
  } catch (const std::exception&) {
    // A streamed response failed midway. The client sees the connection close.
  }
}

}  // namespace snell::serve
