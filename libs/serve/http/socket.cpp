#include "serve/http/socket.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "serve/http/http.hpp"

namespace snell::serve {
namespace {

/// A request gets the timeout to arrive, plus one second for each this many bytes that it has sent.
constexpr double least_bytes_per_second = 16 << 10;

bool await_any(std::span<pollfd> events, std::chrono::steady_clock::duration time) {
  const int64_t milliseconds = std::chrono::ceil<std::chrono::milliseconds>(time).count();
  int ready = 0;
  do {
    ready =
        poll(events.data(), events.size(), static_cast<int>(std::max<int64_t>(milliseconds, 0)));
  } while (ready < 0 && errno == EINTR);
  return ready > 0;
}

}  // namespace

bool Socket::awaits_request(int event) {
  pollfd events[] = {{number_, POLLIN}, {event, POLLIN}};
  return !unread_.empty() || (await_any(events, timeout_) && events[0].revents && receive() > 0);
}

void Socket::allow(size_t bytes) {
  allowed_ = bytes;
  deadline_ = Clock::now() + timeout_;
}

std::string_view Socket::peek(size_t least) {
  if (least > std::min(allowed_, sizeof buffer_))
    throw HttpError(400, "the request's headers or chunks are too long");
  while (unread_.size() < least) {
    const auto time = std::min<Clock::duration>(timeout_, deadline_ - Clock::now());
    const size_t count = is_ready(POLLIN, time) ? receive() : 0;
    if (count == 0) throw HttpError(400, "the request is cut off, or comes too slowly");
    deadline_ += std::chrono::duration_cast<Clock::duration>(
        std::chrono::duration<double>(static_cast<double>(count) / least_bytes_per_second));
  }
  return unread_.substr(0, allowed_);
}

void Socket::skip(size_t count) {
  unread_.remove_prefix(count);
  allowed_ -= count;
}

bool Socket::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = send(number_, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count < 0 && !(errno == EAGAIN && is_ready(POLLOUT, timeout_))) return false;
    bytes.remove_prefix(std::max<ssize_t>(count, 0));
  }
  return true;
}

bool Socket::is_closed() const { return is_ready(POLLRDHUP, {}); }

void Socket::linger() {
  shutdown(number_, SHUT_WR);
  const auto end = Clock::now() + std::chrono::seconds(2);
  do {
    unread_ = {};
  } while (Clock::now() < end && is_ready(POLLIN, end - Clock::now()) && receive() > 0);
}

bool Socket::is_ready(short event, Clock::duration time) const {
  pollfd events[] = {{number_, event}};
  return await_any(events, time);
}

size_t Socket::receive() {
  const size_t kept = unread_.size();
  if (kept > 0) std::memmove(buffer_, unread_.data(), kept);
  const size_t count =
      std::max<ssize_t>(recv(number_, buffer_ + kept, sizeof buffer_ - kept, MSG_DONTWAIT), 0);
  unread_ = {buffer_, kept + count};
  return count;
}

}  // namespace snell::serve
