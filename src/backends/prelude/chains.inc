// A chain runs many launches as the stages of one kernel, with a block on every unit. All its blocks
// run at once, or it is not launched, so one may wait for another. A block that has done its jobs of
// a stage adds 1 to a counter, and a stage starts at the count of all the arrivals before it.
//
// The warp that fills streams takes no part in that. One ring runs on through all the streams, and
// it fills that as far ahead as there is room.

// As `ChainTable` writes it. The stage's own arguments follow.
struct Stage {
  u32 jobs, arrivals_needed;
  u16 kind, words;
  u32 is_awaited;  // Otherwise it and the next stage are one job each, and so in one block.
};

// At the start of shared memory, before the stages' own.
struct Control {
  static constexpr u32 bytes = 1024, slots = 32, most_warps = 16;
  struct Cursor { u32 slot, place; };  // The slot counts on for ever.
  u64 full[slots], empty[slots];
  Cursor cursors[most_warps];  // Where each warp's last stream ended.
  u32 distances[slots];        // The bytes of the ring since each barrier's last slot began.
  u32* arrivals;
  u32 arrivals_seen, arrivals_needed[most_warps];
};
static_assert(sizeof(Control) <= Control::bytes);
FUNCTION Control& own_control() { return *reinterpret_cast<Control*>(all_shared()); }
FUNCTION u32 address_of(const u64& barrier) { return shared_address(reinterpret_cast<const char*>(&barrier)); }

// In place of `wait_for_earlier_launches`. One warp watches the counter, and tells the others.
FUNCTION void wait_for_earlier_stages() {
  Control& control = own_control();
  const u32 needed = control.arrivals_needed[own_thread() / 32];
  if (own_thread() < 32 && !has_reached(&control.arrivals_seen, needed)) {
    wait_for_count(control.arrivals, needed);
    announce(&control.arrivals_seen, needed);
  }
  wait_until_reached(&control.arrivals_seen, needed);
}

// Narrow jobs run side by side, each in a group of `Group` threads.
template <int Threads, int Group> FUNCTION void barrier_in_group() { numbered_barrier<Threads>(2 + own_thread() / Group); }

// In place of a Stream. The ring is the stages' shared memory from Start to End, and a slot that would
// pass its end starts it again.
template <int Start, int End, int SlotBytes, int FlightBytes> struct ChainedStream {
  static constexpr u32 room = End - Start;
  Control& control = own_control();
  Control::Cursor &kept, at;
  u32 barriers = address_of(control.full[0]), distance = 0, bytes = 0;
  bool fills;

  FUNCTION ChainedStream(i32 thread, int consumers) : kept(control.cursors[thread / 32]), at(kept), fills(thread >= 32 * consumers) {
    if (fills) distance = control.distances[own_lane()];
  }
  FUNCTION ~ChainedStream() {
    gather_lanes();
    kept = at;
    if (fills) control.distances[own_lane()] = distance;
  }
  FUNCTION u32 full(u32 slot) const { return barriers + slot % Control::slots * 8; }
  FUNCTION u32 empty(u32 slot) const { return full(slot) + Control::slots * 8; }
  FUNCTION static u32 lap(u32 slot) { return slot / Control::slots % 2; }
  FUNCTION void wrap() {
    if (at.place > room - SlotBytes) distance += room - at.place, at.place = 0;
  }
  FUNCTION void advance() { at.slot++, at.place += SlotBytes; }
  // The newest slot that does not fit into so many bytes with this one, or whose barriers this one takes.
  FUNCTION u32 slot_before(u32 limit, u32 least) const {
    const u32 count = count_lanes(distance + SlotBytes <= limit);
    return at.slot - 1 - (count < least ? least : count < Control::slots ? count : Control::slots - 1);
  }

  FUNCTION bool open() {
    wrap();
    const u32 held = slot_before(room, 0), coming = slot_before(FlightBytes, 1);
    wait_for_barrier(empty(held), lap(held));
    if (i32(coming - held) > 0) wait_for_barrier(full(coming), lap(coming));
    bytes = 0;
    return is_elected();
  }
  FUNCTION void put(u32 offset, const void* from, u32 count) {
    copy_once(barriers + Control::bytes + Start + at.place + offset, from, count, full(at.slot));
    bytes += count;
  }
  FUNCTION void expect() { arrive_after_bytes(full(at.slot), bytes); }
  FUNCTION void close() {
    distance = (own_lane() == at.slot % Control::slots ? 0 : distance) + SlotBytes;
    advance();
  }

  FUNCTION void wait() { wait_for_earlier_stages(); }
  FUNCTION i32 take() {
    wrap();
    wait_for_barrier(full(at.slot), lap(at.slot));
    return (Start + at.place) / 16;
  }
  FUNCTION void release(u32) {
    if (own_lane() == 0) arrive_at_barrier(empty(at.slot));
    advance();
  }
};

template <int Blocks, int Consumers> struct Chain {
  const Stage& stage;
  u32 block;
  i32 thread;

  template <int Threads, int Groups, int GroupBytes, class Arguments, void run_job(i64, i32, char*, const Arguments&)>
  FUNCTION void run() const {
    if (Threads <= Consumers && thread >= Consumers) return;
    const i32 group = Groups > 1 ? thread / Threads : 0;
    char* shared = all_shared() + Control::bytes + group * GroupBytes;
    ROLLED
    for (u32 first = block; first < stage.jobs; first += Groups * Blocks) {
      const u32 job = first + group * Blocks;
      if (thread < Groups * Threads && job < stage.jobs)
        run_job(job, thread - group * Threads, shared, *reinterpret_cast<const Arguments*>(&stage + 1));
      if (thread < Consumers) barrier_among<Consumers>();
    }
  }
};

// The table has the counter's address and its own length, and then the stages.
template <int Blocks, int Consumers, class Run> FUNCTION void run_chain(const u64* table, u32 block, i32 thread, Run run_stage) {
  static_assert(Consumers < 32 * Control::most_warps);
  Control& control = own_control();
  if (thread < Control::slots) {
    init_barrier(address_of(control.full[thread]), 1);
    init_barrier(address_of(control.empty[thread]), Consumers / 32);
    control.cursors[thread % Control::most_warps] = {};
    control.distances[thread] = 1 << 20;
    control.arrivals = pointer<u32>(table[0]);
    control.arrivals_seen = 0;
    fence_for_copies();
  }
  barrier();
  ROLLED
  for (u32 at = 2; at < u32(table[1]);) {
    const Stage& stage = *reinterpret_cast<const Stage*>(table + at);
    at += 2 + stage.words;
    if (block >= stage.jobs) continue;
    gather_lanes();
    control.arrivals_needed[thread / 32] = stage.arrivals_needed;
    run_stage(Chain<Blocks, Consumers>{stage, block, thread});
    if (thread == Consumers - 1 && stage.is_awaited) count_arrival(control.arrivals);
  }
}
