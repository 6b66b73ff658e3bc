// The threads of one GPU job, as fibers. Warps run in seeded random order, each as far ahead of the
// others as the barriers allow, and so do the lanes of a warp between its shuffles.
#pragma once

#include <array>
#include <csetjmp>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "dice.hpp"

class ThreadBlock {
 public:
  static constexpr int lanes = 32;
  static constexpr int max_threads = 1024;

  /// Every thread is about to run `body`.
  void start(int threads, Dice& dice, std::function<void(int thread)> body);
  /// Runs them until they end, and says so, or until all that are left wait for something outside.
  /// Throws std::runtime_error if one faults. `advance` is what happens beside the threads: it says
  /// whether it did anything, and is told when no warp can go on without it.
  bool go_on(Dice& dice, const std::function<bool(bool must)>& advance);

  // For the thread that is running. `site` tells apart the places in the code that call.

  int thread() const { return current_; }
  bool is_on_stack(const void* address) const {
    return static_cast<size_t>(static_cast<const char*>(address) - stacks_.get()) <
           max_threads * stack_bytes;
  }
  /// As on the hardware, warps that have ended count as having arrived.
  void barrier(const void* site);
  uint32_t shuffle_xor(uint32_t value, int distance, const void* site);
  /// The warp stops as one, and others may run, until the condition holds.
  void wait_until(const void* site, const std::function<bool()>& condition);
  /// Ends the job without unwinding any thread's stack. `advance` may call it too.
  [[noreturn]] void fault(const char* what);

 private:
  static constexpr size_t stack_bytes = (256 << 10) + 64;
  enum class State : uint8_t { Ready, AtShuffle, Waiting, AtBarrier, Ended };

  struct Fiber {
    std::jmp_buf start, resume;
    bool started = false;
    State state = State::Ready;
    const void* site = nullptr;
    uint32_t given = 0, taken = 0;
    int distance = 0;
    const std::function<bool()>* condition = nullptr;
  };

  [[noreturn]] static void enter();
  void add_fiber();
  void resume(int thread);
  void stop_at(State state, const void* site);
  /// Until it waits, reaches a barrier or ends.
  void run_warp(int warp, Dice& dice);

  std::unique_ptr<char[]> stacks_{new char[max_threads * stack_bytes]};
  std::vector<Fiber> fibers_ = std::vector<Fiber>(max_threads);
  int made_ = 0;
  std::jmp_buf scheduler_;
  std::function<void(int)> body_;
  std::vector<int> warps_;  ///< That have not ended.
  bool last_first_ = false;
  int current_ = 0;
  bool in_fiber_ = false;
  const char* fault_ = nullptr;
};
