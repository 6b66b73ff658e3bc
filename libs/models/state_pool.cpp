#include "state_pool.hpp"

#include <algorithm>
#include <utility>

namespace snell::models {

/// A state is as large as the keys and values of thousands of tokens, so snapshots are few.
int64_t StatePool::slots_for(int64_t sequences) {
  return 1 + sequences + std::max<int64_t>(3, sequences / 2);
}

StatePool::StatePool(int64_t sequences) {
  for (auto slot = static_cast<int32_t>(slots_for(sequences) - 1); slot > 0; slot--)
    slot > sequences ? snapshots_.push_front({slot}) : free_.push_back(slot);
}

bool StatePool::has_snapshot(uint64_t serial) const {
  return std::ranges::count(snapshots_, std::optional(serial), &Snapshot::serial) > 0;
}

void StatePool::move_to(StateHolding& holding, int32_t slot) {
  const auto add_holders = [&](int32_t number, int count) {
    const auto found = std::ranges::find(snapshots_, number, &Snapshot::slot);
    if (found == snapshots_.end()) return;
    found->holders += count;
    snapshots_.splice(snapshots_.end(), snapshots_, found);
  };
  add_holders(std::exchange(holding.current, slot), -1);
  add_holders(slot, 1);
}

void StatePool::admit(StateHolding& holding, std::optional<uint64_t> serial) {
  holding.own = free_.back();
  free_.pop_back();
  move_to(holding,
          serial ? std::ranges::find(snapshots_, serial, &Snapshot::serial)->slot : holding.own);
}

void StatePool::release(StateHolding& holding) {
  if (holding.own == 0) return;
  move_to(holding, 0);
  free_.push_back(std::exchange(holding.own, 0));
}

StateSlots StatePool::step(StateHolding& holding, bool keeps_snapshot) {
  StateSlots slots{holding.current, holding.own};
  const auto unheld = std::ranges::find(snapshots_, 0, &Snapshot::holders);
  if (keeps_snapshot && unheld != snapshots_.end()) {
    unheld->serial.reset();
    slots.to = unheld->slot;
  }
  move_to(holding, slots.to);
  return slots;
}

void StatePool::name(const StateHolding& holding, uint64_t serial) {
  const auto found = std::ranges::find(snapshots_, holding.current, &Snapshot::slot);
  if (found != snapshots_.end() && !has_snapshot(serial)) found->serial = serial;
}

}  // namespace snell::models
