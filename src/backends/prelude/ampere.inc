// What channels and products need of sm_80, and of every later GPU but Hopper: the producer's lanes
// copy with cp.async, and each warp multiplies its own 16 rows with mma.sync.
struct CopyMap { u64 address; i64 columns, rows, stride, unused[12]; };
constexpr int arrivals_of_a_copy = 32;

FUNCTION void wait_for_barrier(u32 barrier, u32 parity) {
  for (u32 done = 0; !done;) {
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                 : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
  }
  __syncwarp();
}

FUNCTION void start_channels() {
  barrier();
  wait_for_earlier_launches();
}

FUNCTION u32 swizzled(u32 address) { return address ^ (address >> 3 & 0x70); }

FUNCTION void fence_for_copies() {}
template <int Panels, int Rows, int Bytes>
FUNCTION void copy_in(u32 to, u32 arrived, const CopyMap* map, i32 along, i32 across, i32 rest, bool) {
  const i32 lane = threadIdx.x % 32;
  const i32 rows = op_min<i64>(map->rows - across, Rows);
  for (int panel = 0; panel < Panels; panel++) {
    const i64 column = along + (8 * panel + lane % 8) * (16 / Bytes);
    const i32 bytes = op_max<i64>(op_min<i64>(Bytes * (map->columns - column), 16), 0);
    u64 from = map->address + 16 * i64(rest) + Bytes * ((across + lane / 8) * map->stride + column);
    _Pragma("unroll 8") for (i32 row = lane / 8; row < Rows; row += 4, from += 4 * Bytes * map->stride) {
      const i32 size = row < rows ? bytes : 0;
      copy_unit(swizzled(to + (panel * Rows + row) * 128 + lane % 8 * 16), pointer<char>(size ? from : map->address), size);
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

// Eight by eight halves from each eight lanes' addresses.
template <int Transposed> FUNCTION void load_matrices(u32 (&to)[4], u32 address) {
#define LOAD(how) asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(swizzled(address)) : "memory")
  if constexpr (Transposed) LOAD(".trans"); else LOAD("");
#undef LOAD
}

// Where element (own, depth) of a tile is, before the swizzle.
template <int Transposed> FUNCTION u32 locate(Tile tile, u32 own, u32 depth) {
  return tile.slot + tile.offset + (Transposed ? own / 64 * tile.panel_bytes + depth * 128 + own % 64 * 2 : own * 128 + depth * 2);
}

// cp.async brings an f32 as it is, and the instruction would cut it short. Halves need nothing.
template <int Bytes> FUNCTION void round_to_tf32(u32 (&words)[4]) {
  _Pragma("unroll") for (int i = 0; Bytes == 4 && i < 4; i++) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(words[i]) : "f"(bitcast<f32>(words[i])));
}

template <int Transposed, int Bytes> FUNCTION Fragment fragment_of(Fragment left) { return left; }
template <int Transposed, int Bytes> FUNCTION Fragment fragment_of(Tile left) {
  const u32 lane = threadIdx.x % 32;
  Fragment result;
  const u32 own = threadIdx.x / 32 % 4 * 16 + lane / 8 % 2 * 8 + (Transposed ? 0 : lane % 8);
  load_matrices<Transposed>(result.pair, locate<Transposed>(left, own, lane / 16 * 8 + (Transposed ? lane % 8 : 0)));
  round_to_tf32<Bytes>(result.pair);
  return result;
}

#define PRODUCT(type, how)                                                                                     \
  template <int TransposedLeft, int Transposed, int N, class Left>                                             \
  FUNCTION void product_##type(f32 (&d)[N], Left left, Tile right, int accumulates) {                          \
    const u32 lane = threadIdx.x % 32;                                                                         \
    const Fragment a = fragment_of<TransposedLeft, sizeof(type)>(left);                                        \
    u32 b[4];                                                                                                  \
    _Pragma("unroll") for (int i = 0; i < N; i += 4) {                                                         \
      const u32 own = 2 * i + (i + 4 < N ? lane / 16 * 8 : 0) + (Transposed ? 0 : lane % 8);                   \
      if (i % 8 == 0) load_matrices<Transposed>(b, locate<Transposed>(right, own, lane / 8 % 2 * 8 + (Transposed ? lane % 8 : 0))); \
      if (i % 8 == 0) round_to_tf32<sizeof(type)>(b);                                                          \
      if (!accumulates) d[i] = d[i + 1] = d[i + 2] = d[i + 3] = 0;                                             \
      asm volatile("mma.sync.aligned." how ".f32"                                                              \
          " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                   \
          : "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])                                         \
          : "r"(a.pair[0]), "r"(a.pair[1]), "r"(a.pair[2]), "r"(a.pair[3]), "r"(b[i % 8 / 2]), "r"(b[i % 8 / 2 + 1])); \
    }                                                                                                          \
  }
PRODUCT(f16, "m16n8k16.row.col.f32.f16.f16") PRODUCT(bf16, "m16n8k16.row.col.f32.bf16.bf16")
PRODUCT(f32, "m16n8k8.row.col.f32.tf32.tf32")

// Without this, NVRTC 13.0 never finishes a loop that carries only one instruction's sums.
template <int N> FUNCTION void pin(f32 (&sums)[N]) {
  _Pragma("unroll") for (int i = 0; i < N; i++) asm volatile("" : "+f"(sums[i]));
}
FUNCTION void begin_products() {}
FUNCTION void commit_products() {}
template <int StillRunning> FUNCTION void wait_for_products() { __syncwarp(); }
