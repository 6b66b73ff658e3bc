// A ring of constants, on top of the hardware's wrappers. One warp fills it, from before the last
// launch has ended, and each of the others counts its own steps through it.
template <int Slots, int SlotBytes, int InFlight> struct Stream {
  static_assert(InFlight >= 2);
  u32 offset, slots, next = 0, lap = 0, filled = 0, bytes = 0;
  bool leads;

  FUNCTION Stream(char* shared, u32 offset, i32 thread, int consumers) : offset(offset), slots(shared_address(shared) + offset), leads(thread % 32 == 0) {
    if (thread < Slots) {
      init_barrier(full(thread), 1);
      init_barrier(empty(thread), consumers);
      fence_for_copies();
    }
    barrier();
    if (thread >= 32 * consumers) let_next_launch_start();
  }
  FUNCTION u32 full(u32 slot) const { return slots + Slots * SlotBytes + slot * 16; }
  FUNCTION u32 empty(u32 slot) const { return full(slot) + 8; }
  FUNCTION void advance() {
    if (++next == Slots) next = 0, lap ^= 1;
  }

  // With more on its way than keeps it busy, memory gets slower, and so does every other access.
  // The first lap has time to spare, and gives way to the launches before it. Returns whether this
  // lane is to put the slot's parts, and then to call `expect`.
  FUNCTION bool open() {
    const u32 most = InFlight - (filled < Slots);
    if (most < Slots && filled >= most) wait_for_barrier(full((filled - most) % Slots), (filled - most) / Slots & 1);
    wait_for_barrier(empty(next), lap ^ 1);
    bytes = 0;
    return is_elected();
  }
  FUNCTION void put(u32 at, const void* from, u32 count) {
    copy_once(slots + next * SlotBytes + at, from, count, full(next));
    bytes += count;
  }
  FUNCTION void expect() { arrive_after_bytes(full(next), bytes); }
  FUNCTION void close() {
    gather_lanes();
    advance();
    filled++;
  }

  // The next launch is let in once every unit has room for exactly one of its jobs.
  FUNCTION void wait() {
    wait_for_earlier_launches();
    let_next_launch_start();
  }
  // In units of 16 bytes.
  FUNCTION i32 take() {
    wait_for_barrier(full(next), lap);
    return offset / 16 + next * (SlotBytes / 16);
  }
  FUNCTION void release(u32) {
    if (leads) arrive_at_barrier(empty(next));
    advance();
  }
};
