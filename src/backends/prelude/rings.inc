// Rings between the warp that copies tiles and those that multiply them, on top of the
// hardware's wrappers. Addresses in shared memory are u32. A panel is rows of 128 bytes, in which a
// 16-byte unit's index is XORed with the low three bits of its row. A panel of narrower rows is plain.

// The producer and each consumer have their own copy of this, and count their own steps. One warp
// fills it with whole tiles of elements of this many bytes, or four warps gather for it.
template <int Slots, int Panels, int Rows, int Bytes, bool Gathered, int RowBytes> struct Ring {
  static constexpr u32 panel_bytes = Rows * RowBytes;
  u32 slots, barriers;
  u32 row, unit;  // That this thread gathers first.
  bool leads;
  u32 next = 0, lap = 0, oldest = 0, held = 0;

  FUNCTION Ring(u32 slots, u32 barriers, i32 thread, int consumers) : slots(slots), barriers(barriers), row(thread / 8 % 16), unit(thread % 8 ^ row % 8), leads(thread % 32 == 0) {
    for (int slot = 0; thread == 0 && slot < Slots; slot++) {
      init_barrier(full(slot), Gathered ? 128 : arrivals_of_a_copy);
      init_barrier(empty(slot), consumers);
    }
  }
  FUNCTION u32 full(u32 slot) const { return barriers + 16 * slot; }
  FUNCTION u32 empty(u32 slot) const { return barriers + 16 * slot + 8; }
  FUNCTION u32 advance() {
    const u32 address = slots + next * (Panels * panel_bytes);
    if (++next == Slots) next = 0, lap ^= 1;
    return address;
  }

  // A new barrier counts the lap before the first as over.
  FUNCTION void open() { wait_for_barrier(empty(next), lap ^ 1); }
  FUNCTION void fill(const CopyMap* map, i32 along, i32 across, i32 rest) {
    const u32 arrived = full(next);
    open();
    copy_in<Panels, Rows, Bytes, RowBytes>(advance(), arrived, map, along, across, rest, leads);
  }
  FUNCTION void put(u32 panel, u32 below, const void* from, bool wanted, bool is_read_again) {
    if (below + 16 > Rows && below + row >= Rows) return;
    copy_unit(slots + (next * Panels + panel) * panel_bytes + (below + row) * 128 + unit * 16, from, wanted ? 16 : 0, is_read_again);
  }
  FUNCTION void close() {
    arrive_after_units(full(next));
    advance();
  }
  FUNCTION u32 take() {
    wait_for_barrier(full(next), lap);
    if (Gathered) fence_for_copies();
    held++;
    return advance();
  }
  // For a strip, of which only one slot is ever held.
  FUNCTION u32 hold(bool is_new) {
    if (is_new) wait_for_barrier(full(next), lap);
    return slots + next * (Panels * panel_bytes);
  }
  FUNCTION void let_go() {
    if (leads) arrive_at_barrier(empty(next));
    advance();
  }
  // As `release(1)`, with no branch. With one between products, ptxas waits for each of them.
  FUNCTION void release_older() {
    const bool frees = held > 1;
    arrive_at_barrier_if(leads & frees, empty(oldest));
    oldest += frees, held -= frees;
    oldest = oldest == Slots ? 0 : oldest;
  }
  FUNCTION void release(u32 keep) {
    if (held <= keep) return;
    if (leads) arrive_at_barrier(empty(oldest));
    if (++oldest == Slots) oldest = 0;
    held--;
  }
};

// Each group of four warps has a barrier, at which the warps of the group before it arrive.
template <int Warps> struct Turns {
  u32 barriers, warp, lap = 0;
  bool leads;

  FUNCTION Turns(u32 barriers, i32 thread, i32 warp) : barriers(barriers), warp(warp), leads(thread % 32 == 0) {
    for (int group = 1; thread == 0 && group < Warps / 4; group++) init_barrier(barriers + 8 * group, 4);
  }
  FUNCTION void follow() {
    if (warp >= 4) wait_for_barrier(barriers + warp / 4 * 8, lap);
    lap ^= 1;
  }
  FUNCTION void lead() {
    if (leads && warp + 4 < Warps) arrive_at_barrier(barriers + warp / 4 * 8 + 8);
  }
};

// What thread `owner` of the eight that gather a row has. This one is thread `unit`.
FUNCTION i32 from_unit(i32 x, i32 unit, i32 owner) { return shuffle_xor(x, unit ^ owner); }
FUNCTION i64 from_unit(i64 x, i32 unit, i32 owner) {
  const u32 low = shuffle_xor(u32(x), unit ^ owner);
  return u64(shuffle_xor(u32(x >> 32), unit ^ owner)) << 32 | low;
}

// A warp's two panels of 16 rows. One is written while the other may still be on its way out.
struct Outlet {
  u32 panels, lane, turn = 0;
  FUNCTION Outlet(u32 panels, i32 thread) : panels(panels), lane(thread % 32) {}
  FUNCTION void send(const CopyMap* map, i32 along, i32 across, i32 rest, const u32 (&pairs)[16]) {
    copy_out(panels + (turn ^= 2048), map, along, across, rest, pairs, lane);
  }
};
