// A graph is read, compiled, searched and run in a process of its own, so that one which takes too
// much memory or time, or crashes, costs only that process. Ending it unloads the model.
#pragma once

#include <chrono>
#include <functional>

#include "serve/store/store.hpp"
#include "serve/store/tensors.hpp"

namespace snell::serve {

using StoreClock = std::chrono::steady_clock;

inline double seconds_from(StoreClock::time_point start) {
  return std::chrono::duration<double>(StoreClock::now() - start).count();
}

inline constexpr size_t mebibytes(int count) { return static_cast<size_t>(count) << 20; }

/// One end of a socket. A message is the lengths of its two parts, and then those.
struct Channel {
  int socket = -1;
  /// Called at least every 10 ms of waiting. It may throw.
  std::function<void()> tick;

  /// These are false if the other end has gone, or has sent over `most_bytes`.
  bool send(const TensorMessage& message) const;
  bool receive(TensorMessage& message, size_t most_bytes) const;

 private:
  bool transfer(char* bytes, size_t count, bool sends) const;
};

class Runner {
 public:
  struct Patience {
    std::string_view task;  ///< Such as "compiling".
    double seconds;
    std::function<bool()> is_unwanted;
  };
  /// Thrown for `is_unwanted`.
  struct Cancelled {};

  /// The process opens the device at once, and the caller does not wait for that.
  explicit Runner(const StoreOptions& options);
  Runner(const Runner&) = delete;
  ~Runner() { end(); }

  /// Throws HttpError if the process refuses, ends or runs out of time.
  TensorMessage call(const TensorMessage& request, const Patience& patience);
  /// A further reply to the last call.
  TensorMessage await(const Patience& patience) { return exchange(nullptr, patience); }
  bool is_alive() const;

 private:
  TensorMessage exchange(const TensorMessage* request, const Patience& patience);
  /// Returns its status, as from waitpid.
  int end();

  size_t most_bytes_;  ///< Of a reply's data.
  int socket_ = -1;
  int process_ = -1;
};

}  // namespace snell::serve
