#include "terminal.hpp"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "snell/distributed.hpp"
#include "snell/error.hpp"

namespace snell::cli {
namespace {

using namespace std::chrono_literals;

// A signal handler can reach nothing but a global.
std::atomic<bool> interrupt_seen = false;

void on_interrupt(int) { interrupt_seen = true; }

void on_interrupt_with_deadline(int) {
  if (interrupt_seen.exchange(true)) return;
  std::signal(SIGALRM, [](int) { exit_interrupted(); });
  alarm(1);
}

/// Of several ranks, the first speaks for all.
bool speaks() { return distributed::World().rank() == 0; }

void write_stderr(std::string_view text) {
  if (speaks()) std::fwrite(text.data(), 1, text.size(), stderr);
}

size_t terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

void print_result(std::string_view text) {
  if (!speaks()) return;
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw Error(fmt::format("cannot write the result: {}", std::strerror(errno)));
  }
}

void note(std::string_view text) { write_stderr(fmt::format("{}\n", text)); }

bool stdin_is_terminal() { return distributed::World().size() == 1 && isatty(STDIN_FILENO); }

std::string read_stdin() {
  std::string text;
  char block[1 << 16];
  while (const size_t count = speaks() ? std::fread(block, 1, sizeof block, stdin) : 0)
    text.append(block, count);
  if (std::ferror(stdin)) throw Error(fmt::format("cannot read stdin: {}", std::strerror(errno)));
  return distributed::World().gather(text)[0];
}

std::string format_seconds(double seconds) {
  if (seconds < 1e-3) return fmt::format("{:.1f} µs", seconds * 1e6);
  return seconds < 1 ? fmt::format("{:.2f} ms", seconds * 1e3) : fmt::format("{:.2f} s", seconds);
}

void StatusLine::label(std::string_view text) {
  if (!isatty(STDERR_FILENO)) return;
  // A line that wraps could not be redrawn.
  write_stderr(fmt::format("\r{:.{}}\033[K", text, terminal_columns() - 1));
  drawn_ = true;
}

void StatusLine::bar(std::string_view title, double fraction, std::string_view detail) {
  constexpr int width = 16;
  const bool on_terminal = isatty(STDERR_FILENO);
  const auto now = std::chrono::steady_clock::now();
  if (now < next_bar_) return;
  next_bar_ = now + (on_terminal ? 100ms : 5s);
  const std::string filled(static_cast<size_t>(std::clamp(fraction, 0.0, 1.0) * width), '#');
  const std::string line = fmt::format("{} [{:<{}}] {}", title, filled, width, detail);
  on_terminal ? label(line) : note(line);
}

void StatusLine::clear() {
  if (drawn_) write_stderr("\r\033[K");
  drawn_ = false;
}

InterruptGuard::InterruptGuard(Deadline deadline) {
  interrupt_seen = false;
  struct sigaction action {};
  action.sa_handler = deadline == Deadline::None ? on_interrupt : on_interrupt_with_deadline;
  action.sa_flags = SA_RESTART;
  sigaction(SIGINT, &action, &previous_);
}

InterruptGuard::~InterruptGuard() { sigaction(SIGINT, &previous_, nullptr); }

bool InterruptGuard::interrupted() const { return interrupt_seen; }

void exit_interrupted() {
  std::signal(SIGINT, SIG_DFL);
  std::raise(SIGINT);
  _exit(128 + SIGINT);
}

}  // namespace snell::cli
