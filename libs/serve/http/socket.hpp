// A client's socket, with limits on how much it may send and how long it may take.
#pragma once

#include <chrono>
#include <string>
#include <string_view>

namespace snell::serve {

/// Also the most that a socket holds unread.
inline constexpr size_t max_head_bytes = 64 << 10;

class Socket {
 public:
  Socket(int number, std::chrono::milliseconds timeout) : number_(number), timeout_(timeout) {}
  Socket(const Socket&) = delete;

  /// Waits for a request to start. False at the timeout, at the end of the connection, or if
  /// `event` comes first.
  bool awaits_request(int event);
  /// Reads fail after this many more bytes, or if they come too slowly.
  void allow(size_t bytes);
  /// Waits until `least` bytes are unread, and gives all that are. They last until the next call.
  /// Throws HttpError if they do not come, or are more than is allowed.
  std::string_view peek(size_t least);
  /// Marks this many of the bytes that `peek` gave as read.
  void skip(size_t count);
  /// False if the client has gone, or has stopped reading.
  bool write(std::string_view bytes) const;
  bool is_closed() const;
  /// Call it before closing with data unread, which would reset the connection and could lose the
  /// response.
  void linger();

 private:
  using Clock = std::chrono::steady_clock;

  bool is_ready(short event, Clock::duration time) const;
  /// Adds to the unread bytes, and returns how many it added.
  size_t receive();

  int number_;
  std::chrono::milliseconds timeout_;
  Clock::time_point deadline_;
  size_t allowed_ = 0;
  std::string_view unread_;
  char buffer_[max_head_bytes];
};

}  // namespace snell::serve
