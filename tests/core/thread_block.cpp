// Fibers switch by _longjmp, since swapcontext makes a system call. The fortified _longjmp refuses
// to change stacks.
#undef _FORTIFY_SOURCE

#include "thread_block.hpp"

#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <span>
#include <stdexcept>
#include <utility>

namespace {

/// makecontext passes no pointer.
thread_local ThreadBlock* entering = nullptr;

void shuffle(std::span<int> items, Dice& dice) {
  for (int i = 1; i < std::ssize(items); i++) std::swap(items[i], items[dice.below(i + 1)]);
}

[[noreturn]] void refuse(int thread, const char* what) {
  throw std::runtime_error(fmt::format("thread {}: {}", thread, what));
}

}  // namespace

void ThreadBlock::enter() {
  ThreadBlock* volatile const block = entering;
  if (_setjmp(block->fibers_[block->made_].start) != 0) {
    block->body_(block->current_);
    block->fibers_[block->current_].state = State::Ended;
  }
  _longjmp(block->scheduler_, 1);
}

void ThreadBlock::add_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = &stacks_[made_ * stack_bytes], .ss_size = stack_bytes};
  makecontext(&context, enter, 0);
  entering = this;
  if (_setjmp(scheduler_) == 0) setcontext(&context);
  made_++;
}

void ThreadBlock::resume(int thread) {
  current_ = thread;
  in_fiber_ = true;
  if (_setjmp(scheduler_) == 0) {
    Fiber& fiber = fibers_[current_];
    _longjmp(std::exchange(fiber.started, true) ? fiber.resume : fiber.start, 1);
  }
  in_fiber_ = false;
  if (fault_) refuse(current_, std::exchange(fault_, nullptr));
}

void ThreadBlock::stop_at(State state, const void* site) {
  Fiber& fiber = fibers_[current_];
  fiber.state = state;
  fiber.site = site;
  if (_setjmp(fiber.resume) == 0) _longjmp(scheduler_, 1);
}

void ThreadBlock::barrier(const void* site) { stop_at(State::AtBarrier, site); }

uint32_t ThreadBlock::shuffle_xor(uint32_t value, int distance, const void* site) {
  if (distance < 0 || distance >= lanes) fault("a shuffle leaves its warp");
  fibers_[current_].given = value;
  fibers_[current_].distance = distance;
  stop_at(State::AtShuffle, site);
  return fibers_[current_].taken;
}

void ThreadBlock::wait_until(const void* site, const std::function<bool()>& condition) {
  fibers_[current_].condition = &condition;
  stop_at(State::Waiting, site);
}

void ThreadBlock::fault(const char* what) {
  if (!in_fiber_) throw std::runtime_error(what);
  fault_ = what;
  _longjmp(scheduler_, 1);
}

void ThreadBlock::run_warp(int warp, Dice& dice) {
  const int first = warp * lanes;
  std::array<int, lanes> order;
  std::iota(order.begin(), order.end(), first);
  shuffle(order, dice);
  do {
    for (const int thread : order) resume(thread);
    const Fiber& leader = fibers_[first];
    for (const int thread : order) {
      Fiber& fiber = fibers_[thread];
      if (fiber.state != leader.state || (fiber.state != State::Ended && fiber.site != leader.site))
        refuse(thread, "a shuffle or a barrier waits for lanes that have ended or gone elsewhere");
      if (fiber.state == State::AtShuffle) fiber.taken = fibers_[thread ^ fiber.distance].given;
    }
  } while (fibers_[first].state == State::AtShuffle);
}

void ThreadBlock::start(int threads, Dice& dice, std::function<void(int)> body) {
  if (threads < lanes || threads > max_threads || threads % lanes != 0)
    refuse(threads, "a job is from 1 to 32 whole warps");
  while (made_ < threads) add_fiber();
  body_ = std::move(body);
  for (int thread = 0; thread < threads; thread++) {
    fibers_[thread].started = false;
    fibers_[thread].state = State::Ready;
  }
  warps_.resize(threads / lanes);
  std::iota(warps_.begin(), warps_.end(), 0);
  // A producer comes last, and an eager one overwrites a slot the moment that it is released.
  last_first_ = dice.chance(0.4);
}

bool ThreadBlock::go_on(Dice& dice, const std::function<bool(bool)>& advance) {
  const auto leader = [&](int warp) -> Fiber& { return fibers_[warp * lanes]; };
  const auto can_run = [&](int warp) {
    const Fiber& fiber = leader(warp);
    return fiber.state == State::Ready || (fiber.state == State::Waiting && (*fiber.condition)());
  };
  while (!warps_.empty()) {
    // Mostly the same warp goes on, so that it gets far ahead.
    if (!can_run(warps_[0]) || dice.chance(0.3)) shuffle(warps_, dice);
    if (last_first_) std::ranges::sort(warps_, std::greater());
    if (const auto next = std::ranges::find_if(warps_, can_run); next != warps_.end()) {
      std::iter_swap(next, warps_.begin());
      run_warp(warps_[0], dice);
      if (leader(warps_[0]).state == State::Ended) warps_.erase(warps_.begin());
      while (!warps_.empty() && advance(false)) continue;
    } else if (!advance(true)) {
      for (const int warp : warps_) {
        if (leader(warp).state == State::Waiting) return false;
      }
      for (const int warp : warps_) {
        if (leader(warp).site != leader(warps_[0]).site)
          refuse(warp * lanes, "the warps wait at different barriers");
        leader(warp).state = State::Ready;
      }
    }
  }
  return true;
}
