#include "serve/http/socket.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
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
  return !unread_.empty() || (await_any(events, timeout_) && events[0].revents && receive());
}

void Socket::allow(size_t bytes) {
  allowed_ = bytes;
  deadline_ = Clock::now() + timeout_;
}

std::string_view Socket::read(size_t most) {
  await_bytes();
  const std::string_view bytes = unread_.substr(0, std::min(most, allowed_));
  unread_.remove_prefix(bytes.size());
  allowed_ -= bytes.size();
  return bytes;
}

std::string Socket::read_line() {
  std::string line;
  while (!line.ends_with('\n')) {
    await_bytes();
    line += read(std::min(unread_.find('\n'), unread_.size()) + 1);
  }
  if (line.find('\r') != line.size() - 2 || !line.ends_with("\r\n"))
    throw HttpError(400, "the request is not valid HTTP: a line does not end in CRLF");
  line.resize(line.size() - 2);
  return line;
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
  while (Clock::now() < end && is_ready(POLLIN, end - Clock::now()) && receive()) continue;
}

bool Socket::is_ready(short event, Clock::duration time) const {
  pollfd events[] = {{number_, event}};
  return await_any(events, time);
}

bool Socket::receive() {
  const ssize_t count = recv(number_, buffer_, sizeof buffer_, MSG_DONTWAIT);
  unread_ = {buffer_, static_cast<size_t>(std::max<ssize_t>(count, 0))};
  return count > 0;
}

void Socket::await_bytes() {
  if (allowed_ == 0) throw HttpError(400, "the request's headers or chunks are too long");
  if (!unread_.empty()) return;
  if (!is_ready(POLLIN, std::min<Clock::duration>(timeout_, deadline_ - Clock::now())) ||
      !receive())
    throw HttpError(400, "the request is cut off, or comes too slowly");
  deadline_ += std::chrono::duration_cast<Clock::duration>(
      std::chrono::duration<double>(static_cast<double>(unread_.size()) / least_bytes_per_second));
}

}  // namespace snell::serve
