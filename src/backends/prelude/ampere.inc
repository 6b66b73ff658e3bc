// What rings need of sm_80, and of every later GPU but Hopper: the producer's lanes
// copy with cp.async.
struct CopyMap { u64 address; i64 columns, rows, stride, unused[12]; };
constexpr int arrivals_of_a_copy = 32;

FUNCTION void wait_for_barrier(u32 barrier, u32 parity) {
  for (u32 done = 0; !done;) {
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                 : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
  }
  __syncwarp();
}

FUNCTION void start_rings() { barrier(); }

FUNCTION void fence_for_copies() {}
template <int Panels, int Rows, int Bytes, int RowBytes>
FUNCTION void copy_in(u32 to, u32 arrived, const CopyMap* map, i32 along, i32 across, i32 rest, bool) {
  constexpr int units = RowBytes / 16, apart = 32 / units;
  const i32 lane = threadIdx.x % 32;
  const i32 rows = op_min<i64>(map->rows - across, Rows);
  for (int panel = 0; panel < Panels; panel++) {
    const i64 column = along + (units * panel + lane % units) * (16 / Bytes);
    const i32 bytes = op_max<i64>(op_min<i64>(Bytes * (map->columns - column), 16), 0);
    u64 from = map->address + 16 * i64(rest) + Bytes * ((across + lane / units) * map->stride + column);
    _Pragma("unroll 8") for (i32 row = lane / units; row < Rows; row += apart, from += apart * Bytes * map->stride) {
      const i32 size = row < rows ? bytes : 0;
      const u32 plain = to + (panel * Rows + row) * RowBytes + lane % units * 16;
      copy_unit(RowBytes == 128 ? swizzled(plain) : plain, pointer<char>(size ? from : map->address), size);
    }
  }
  arrive_after_units(arrived);
}
// There is no copy engine, so the panel is not needed.
FUNCTION void copy_out(u32, const CopyMap* map, i32 along, i32 across, i32 rest, const u32 (&pairs)[16], u32 lane) {
  _Pragma("unroll") for (int i = 0; i < 16; i++) {
    const i64 row = across + lane / 4 + i % 2 * 8;
    const i64 column = along + i / 2 * 8 + lane % 4 * 2;
    u16* to = pointer<u16>(map->address) + 8 * i64(rest) + row * map->stride + column;
    if (row < map->rows && column + 1 < map->columns) *reinterpret_cast<u32*>(to) = pairs[i];
    if (row < map->rows && column + 1 == map->columns) *to = pairs[i];
  }
}
FUNCTION void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
