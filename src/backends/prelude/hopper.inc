// What rings and products need of sm_90a: the copy engine, and warpgroup instructions.
struct alignas(64) CopyMap { u64 opaque[16]; };
constexpr int arrivals_of_a_copy = 1;

FUNCTION void wait_for_barrier(u32 barrier, u32 parity) {
  for (u32 done = 0; !done;) {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                 : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
  }
}

// Only this fence orders the threads' accesses to shared memory with those of the copy engine and of wgmma.
FUNCTION void fence_for_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

FUNCTION void start_rings() {
  fence_for_copies();
  barrier();
}

template <int Panels, int Rows, int Bytes, int RowBytes>
FUNCTION void copy_in(u32 to, u32 arrived, const CopyMap* map, i32 along, i32 across, i32 rest, bool leads) {
  if (leads) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(arrived), "r"(Panels * Rows * RowBytes) : "memory");
    _Pragma("unroll") for (int panel = 0; panel < Panels; panel++) {
      asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
                   :: "r"(to + panel * Rows * 128), "l"(map), "r"(along + 128 / Bytes * panel), "r"(across), "r"(rest), "r"(arrived) : "memory");
    }
  }
  __syncwarp();  // No lane may fall a lap behind.
}

FUNCTION void copy_out(u32 panel, const CopyMap* map, i32 along, i32 across, i32 rest, const u32 (&pairs)[16], u32 lane) {
  if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
  __syncwarp();
  _Pragma("unroll") for (int i = 0; i < 4; i++) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(panel + lane % 16 * 128 + ((2 * i + lane / 16) ^ lane % 8) * 16),
                    "r"(pairs[4 * i]), "r"(pairs[4 * i + 1]), "r"(pairs[4 * i + 2]), "r"(pairs[4 * i + 3]) : "memory");
  }
  fence_for_copies();
  __syncwarp();
  if (lane != 0) return;
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4]; cp.async.bulk.commit_group;"
               :: "l"(map), "r"(along), "r"(across), "r"(rest), "r"(panel) : "memory");
}
// Shared memory has to outlive the copies that read it.
FUNCTION void finish_copies() { asm volatile("cp.async.bulk.wait_group.read 0; cp.async.wait_all;" ::: "memory"); }

// True in one lane. Under any other such test, ptxas wraps a bulk copy in a loop over the lanes.
FUNCTION bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, ~0; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}
FUNCTION u32 count_lanes(bool holds) { return __popc(__ballot_sync(~0u, holds)); }
// A range of aligned 16-byte units that is read once. The barrier must be told how many bytes come.
FUNCTION void copy_once(u32 to, const void* from, u32 bytes, u32 arrived) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               :: "r"(to), "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(arrived), "l"(read_once()) : "memory");
}
FUNCTION void arrive_after_bytes(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}

// Counts between blocks, and within one. Whoever sees a count also sees what was written before it.
FUNCTION void count_arrival(u32* count) { asm volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"(__cvta_generic_to_global(count)) : "memory"); }
FUNCTION void wait_for_count(u32* count, u32 needed) {
  for (u32 seen = 0; seen < needed;) asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(__cvta_generic_to_global(count)) : "memory");
}
FUNCTION void announce(u32* count, u32 reached) { asm volatile("st.release.cta.shared.u32 [%0], %1;" :: "r"(shared_address((char*)count)), "r"(reached) : "memory"); }
FUNCTION bool has_reached(u32* count, u32 needed) {
  u32 seen;
  asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(seen) : "r"(shared_address((char*)count)) : "memory");
  return seen >= needed;
}
FUNCTION void wait_until_reached(u32* count, u32 needed) { while (!has_reached(count, needed)) {} }
template <int Threads> FUNCTION void numbered_barrier(u32 number) { asm volatile("bar.sync %0, %1;" :: "r"(number), "n"(Threads) : "memory"); }
FUNCTION u32 own_thread() { return threadIdx.x; }

// The shuffle keeps ptxas from computing the address again for each tile.
FUNCTION char* all_shared() {
  extern __shared__ __align__(1024) char declared[];
  return (char*)__builtin_assume_aligned(__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(declared), 0)), 1024);
}
// For lambdas. NVRTC 13.0 stops inlining them into a long kernel, and may then never finish.
#define INLINED __attribute__((always_inline))
// The head of a function of `block`, `thread` and `arguments`, which a kernel calls.
#define KERNEL_FOR_A_UNIT(threads, Arguments)                                                                       \
  FUNCTION void run_block(u32, i32, const Arguments&);                                                              \
  extern "C" __global__ __launch_bounds__(threads, 1) void snell_kernel(const __grid_constant__ Arguments arguments) { \
    run_block(blockIdx.x, threadIdx.x, arguments);                                                                  \
  }                                                                                                                 \
  FUNCTION void run_block(u32 block, i32 thread, const Arguments& arguments)

// Under launch bounds, ptxas saves registers by computing addresses again for each tile.
#ifdef __maxnreg__
#define HALF_OF_A_UNIT(threads) __maxnreg__(96)
#else
#define HALF_OF_A_UNIT(threads) __launch_bounds__(threads, 2)
#endif
#define ENTRY_WITH_STREAM(threads)                                                                  \
  extern "C" __global__ HALF_OF_A_UNIT(threads) void snell_kernel(const Arguments arguments) {      \
    run_job(blockIdx.x, threadIdx.x, all_shared(), arguments);                                      \
  }

template <int Own, int Others> FUNCTION void keep_registers() {
  if constexpr (Own < Others) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(Own));
  else asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(Own));
}

// In 16-byte units. Bits 0-13: the address. 16-29: the step to the next panel, for a transposed
// operand. 32-45: the step to the next eight rows. 62: the 128-byte swizzle.
template <int Transposed, int Bytes> FUNCTION u64 describe(Tile tile) {
  const u32 start = tile.slot + locate<Transposed, Bytes>(tile.pitch, tile.own, 0);
  const u32 low = (start & 0x3ffff) / 16 + (locate<Transposed, Bytes>(tile.pitch, 0, tile.depth) / 16 | tile.pitch / 16 << 16);
  return low | u64(1024 / 16) << 32 | u64(1) << 62;
}

// Emits nothing, but no work on these registers moves across it.
template <int N> FUNCTION void pin(f32 (&sums)[N]) {
  _Pragma("unroll") for (int i = 0; i < N; i++) asm volatile("" : "+f"(sums[i]) :: "memory");
}
FUNCTION void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FUNCTION void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int StillRunning> FUNCTION void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(StillRunning) : "memory");
}
