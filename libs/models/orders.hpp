// How the ranks of a split BatchedModel stay in step.
//
// Rank 0 alone schedules and samples. Before it compiles or runs one of the model's programs, it
// orders the other ranks to do the same, and sends the inputs along.
#pragma once

#include <compare>
#include <functional>

#include "snell/program.hpp"

namespace snell::models {

/// Names one of an Engine's programs.
struct ProgramKey {
  enum Kind : uint8_t { Decode, Prefill, Scoring, Mixed };

  Kind kind = Decode;
  int64_t tokens = 0;  ///< The most that it takes at once; in a mixed one, of a prompt.
  int64_t reach = 0;   ///< Of decode: the most tokens in any of its sequences.

  auto operator<=>(const ProgramKey&) const = default;
};

struct Order {
  enum Action : uint8_t { Compile, Run, Rest, End };

  Action action = Run;
  ProgramKey program;
  Buffers inputs;  ///< In i32, on the host. For compiling, they are a search's examples.
  double search_seconds = 0;
};

/// Rank 0's side. Its destruction ends `follow_orders` on the other ranks.
class Followers {
 public:
  /// Without `are_there`, it sends nothing.
  explicit Followers(bool are_there) : are_there_(are_there) {}
  Followers(const Followers&) = delete;
  ~Followers();

  /// Sends the order, and then does this rank's part. If that throws, the others may be left
  /// waiting in a collective, so every later order throws too.
  void lead(const Order& order, const std::function<void()>& own_part);
  /// Lets them sleep until the next order. Otherwise they wait for it with a core each.
  void rest();

 private:
  void send(const Order& order);

  bool are_there_;
  bool are_resting_ = true;
  bool are_in_step_ = true;
};

/// Calls `obey` with each order to compile or run, until rank 0's Followers is destroyed.
void follow_orders(const std::function<void(const Order&)>& obey);

}  // namespace snell::models
