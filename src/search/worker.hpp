// Candidates are built and run in snell-worker processes: a fault or a hang then costs one process,
// and NVRTC, which does not scale on threads, runs in parallel.
#pragma once

#include <functional>

#include "runtime/system.hpp"
#include "search/trial.hpp"
#include "snell/device.hpp"

namespace snell {

/// $SNELL_WORKER, else the one beside this program, on PATH or where it was installed. "" if none.
std::string find_worker();
/// The worker's side: answers requests on the standard input until it ends.
void serve_requests(const Device& device);

/// Takes one request at a time, and starts a new process after any failure.
class Worker {
 public:
  explicit Worker(const Backend& backend);

  /// Returns at once: `poll` gives the binary.
  void compile(const std::string& source);
  /// Waits for the outcome, and calls `tick` meanwhile. `setup` is sent only if it differs from the
  /// last request's.
  Outcome run(Setup& setup, Trial trial, double time_limit, const std::function<void()>& tick);

  bool busy() const { return busy_; }
  /// The reply, if it arrives within the time. Throws Error if the request failed.
  std::optional<std::string> poll(int milliseconds);
  /// Ends the process, since a bad candidate may have written anywhere in it.
  void stop();
  /// To be called before the last setup is destroyed, since a setup is known by its address.
  void forget_setup() { setup_ = nullptr; }

 private:
  void send(const std::string& message, double time_limit);

  std::vector<std::string> command_;
  std::optional<Process> process_;
  const Setup* setup_ = nullptr;
  std::string received_;
  bool busy_ = false;
  Stopwatch watch_;
  double time_limit_ = 0;
};

}  // namespace snell
