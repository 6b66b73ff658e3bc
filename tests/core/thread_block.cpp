// Fibers switch by _longjmp, since swapcontext makes a system call. The fortified _longjmp refuses
// to change stacks.
#undef _FORTIFY_SOURCE

#include "thread_block.hpp"

#include <ucontext.h>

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
    (*block->body_)(block->current_);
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
  if (_setjmp(scheduler_) == 0) {
    Fiber& fiber = fibers_[current_];
    _longjmp(std::exchange(fiber.started, true) ? fiber.resume : fiber.start, 1);
  }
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
  if (distance < 1 || distance >= lanes) fault("a shuffle leaves its warp");
  fibers_[current_].given = value;
  fibers_[current_].distance = distance;
  stop_at(State::AtShuffle, site);
  return fibers_[current_].taken;
}

void ThreadBlock::fault(const char* what) {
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

void ThreadBlock::run(int threads, Dice& dice, const std::function<void(int)>& body) {
  if (threads < lanes || threads > max_threads || threads % lanes != 0)
    refuse(threads, "a job is from 1 to 32 whole warps");
  while (made_ < threads) add_fiber();
  body_ = &body;
  for (int thread = 0; thread < threads; thread++) fibers_[thread].started = false;
  std::vector<int> warps(threads / lanes);
  std::iota(warps.begin(), warps.end(), 0);
  while (!warps.empty()) {
    shuffle(warps, dice);
    for (const int warp : warps) run_warp(warp, dice);
    std::erase_if(warps, [&](int warp) { return fibers_[warp * lanes].state == State::Ended; });
    for (const int warp : warps) {
      if (fibers_[warp * lanes].site != fibers_[warps[0] * lanes].site)
        refuse(warp * lanes, "the warps wait at different barriers");
    }
  }
}
