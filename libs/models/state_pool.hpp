// Which slot holds which recurrent state.
//
// Pages let a sequence go on from any token, but a recurrent state is of one place only. Each
// running sequence has a slot of its own. The other slots hold snapshots: states at the end of a
// page, known by that page's serial. Only a prefix that ends at a snapshot can be reused.
#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <vector>

namespace snell::models {

/// A step reads a sequence's state from one slot, and writes it to another or the same. Slot 0
/// takes what the padding of a batch writes.
struct StateSlots {
  int32_t from = 0, to = 0;
};

/// One sequence's slots. Both are 0 while it waits.
struct StateHolding {
  int32_t own = 0;
  int32_t current = 0;  ///< Its own, or a snapshot that it has not left yet.
};

class StatePool {
 public:
  /// How many slots there are for this many sequences, slot 0 included.
  static int64_t slots_for(int64_t sequences);

  explicit StatePool(int64_t sequences);

  bool has_snapshot(uint64_t serial) const;
  /// Gives an empty holding its slots. With a `serial`, it goes on from that snapshot.
  void admit(StateHolding& holding, std::optional<uint64_t> serial);
  void release(StateHolding& holding);
  /// For the next step. A snapshot is written only if a slot is unheld, and then needs a `name`.
  StateSlots step(StateHolding& holding, bool keeps_snapshot = false);
  /// Makes the state that the last step wrote known, if it is in a snapshot's slot.
  void name(const StateHolding& holding, uint64_t serial);

 private:
  struct Snapshot {
    int32_t slot;
    std::optional<uint64_t> serial;
    int holders = 0;
  };

  void move_to(StateHolding& holding, int32_t slot);

  std::vector<int32_t> free_;
  std::list<Snapshot> snapshots_;  ///< The longest unused first.
};

}  // namespace snell::models
