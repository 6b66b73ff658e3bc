// A client's socket, with limits on how much it may send and how long it may take.
#pragma once

#include <chrono>
#include <string>
#include <string_view>

namespace snell::serve {

class Socket {
 public:
  Socket(int number, std::chrono::milliseconds timeout) : number_(number), timeout_(timeout) {}
  Socket(const Socket&) = delete;

  /// Waits for a request to start. False at the timeout, at the end of the connection, or if
  /// `event` comes first.
  bool awaits_request(int event);
  /// Reads fail after this many more bytes, or if they come too slowly.
  void allow(size_t bytes);
  /// From 1 to `most` bytes, which last until the next read. Throws HttpError if there are none.
  std::string_view read(size_t most);
  /// The same for a line, which is given without its CRLF.
  std::string read_line();
  /// False if the client has gone, or has stopped reading.
  bool write(std::string_view bytes) const;
  bool is_closed() const;
  /// Call it before closing with data unread, which would reset the connection and could lose the
  /// response.
  void linger();

 private:
  using Clock = std::chrono::steady_clock;

  bool is_ready(short event, Clock::duration time) const;
  bool receive();
  void await_bytes();

  int number_;
  std::chrono::milliseconds timeout_;
  Clock::time_point deadline_;
  size_t allowed_ = 0;
  std::string_view unread_;
  char buffer_[32 << 10];
};

}  // namespace snell::serve
