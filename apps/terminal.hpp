// The standard streams and Ctrl-C. Under mpirun they are the first rank's.
#pragma once

#include <chrono>
#include <csignal>
#include <string>
#include <string_view>

namespace snell::cli {

/// Writes to stdout at once. Throws if it cannot.
void print_result(std::string_view text);
/// Writes a line to stderr.
void note(std::string_view text);

bool stdin_is_terminal();
std::string read_stdin();

/// "12.3 µs", "4.56 ms" or "7.89 s".
std::string format_seconds(double seconds);

/// A line on stderr that is redrawn, and wiped at the end. A log gets a new bar every few seconds
/// in its place, and no labels.
class StatusLine {
 public:
  StatusLine() = default;
  StatusLine(const StatusLine&) = delete;
  ~StatusLine() { clear(); }

  void label(std::string_view text);
  void bar(std::string_view title, double fraction, std::string_view detail);
  void clear();

 private:
  std::chrono::steady_clock::time_point next_bar_;
  bool drawn_ = false;
};

/// While it lives, Ctrl-C sets a flag and no longer ends the process.
class InterruptGuard {
 public:
  /// With a deadline, Ctrl-C still ends the process a second later if nothing else has.
  enum class Deadline { None, OneSecond };

  explicit InterruptGuard(Deadline deadline);
  InterruptGuard(const InterruptGuard&) = delete;
  ~InterruptGuard();

  bool interrupted() const;

 private:
  struct sigaction previous_ {};
};

/// Ends the process as Ctrl-C would have, so that a script that called it stops too.
[[noreturn]] void exit_interrupted();

}  // namespace snell::cli
