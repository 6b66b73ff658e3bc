// Everything through which generated CUDA reaches the hardware. The tests have a version of this
// file for the host, on which the rest of the prelude and the kernels run unchanged.
#define ROLLED _Pragma("unroll 1")

template <class T> FUNCTION T* pointer(u64 address) { return static_cast<T*>(__cvta_global_to_generic(address)); }
FUNCTION void barrier() { __syncthreads(); }
template <int Threads> FUNCTION void barrier_among() { asm volatile("bar.sync 1, %0;" :: "n"(Threads) : "memory"); }
FUNCTION void gather_lanes() { __syncwarp(); }
FUNCTION i32 own_lane() { return threadIdx.x % 32; }
FUNCTION u32 shuffle_xor(u32 x, int distance) { return __shfl_xor_sync(~0u, x, distance); }
template <class T> FUNCTION T atomic_load(T* at) { return *static_cast<volatile T*>(at); }
template <class T> FUNCTION void atomic_max(T* at, T x) { atomicMax(at, x); }
template <class T> FUNCTION void atomic_min(T* at, T x) { atomicMin(at, x); }
// Each of the selector's four low digits picks a byte, or from 8 up gives eight copies of its sign.
FUNCTION u32 permute_bytes(u32 a, u32 b, u32 selector) { u32 r; asm("prmt.b32 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(selector)); return r; }
#define HAS_DOTS
FUNCTION i32 dot_add(i32 a, i32 b, i32 sum) { asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b)); return sum; }
FUNCTION i32 dot_add(i32 a, u32 b, i32 sum) { asm("dp4a.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b)); return sum; }
FUNCTION i32 dot_add(i32 a, u64 b, i32 sum) {
  asm("dp2a.lo.s32.s32 %0, %1, %3, %0; dp2a.hi.s32.s32 %0, %2, %3, %0;" : "+r"(sum) : "r"(u32(b)), "r"(u32(b >> 32)), "r"(a));
  return sum;
}

// mma.sync on 16 × 8 sums, 8 words deep. The type of the last argument says what the words hold.
#define MMA(Sum, kind, constraint, how)                                                                             \
  struct kind {};                                                                                                    \
  FUNCTION void mma_words(Sum* d, const u32* a, u32 b0, u32 b1, kind) {                                              \
    asm volatile("mma.sync.aligned." how " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"          \
                 : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])                            \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                                    \
  }
MMA(f32, of_f16, "+f", "m16n8k16.row.col.f32.f16.f16.f32") MMA(f32, of_bf16, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
MMA(f32, of_f32, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32") MMA(i32, of_i8, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
FUNCTION void mma_words(f64* d, f64 a0, f64 a1, f64 a2, f64 a3, f64 b0, f64 b1) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3]) : "d"(a0), "d"(a1), "d"(a2), "d"(a3), "d"(b0), "d"(b1));
#else
  const auto quarter = [](f64& low, f64& high, f64 a, f64 b) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};" : "+d"(low), "+d"(high) : "d"(a), "d"(b));
  };
  quarter(d[0], d[1], a0, b0), quarter(d[2], d[3], a1, b0), quarter(d[0], d[1], a2, b1), quarter(d[2], d[3], a3, b1);
#endif
}
// Without this, NVRTC 13.0 never finishes a loop that carries only one instruction's sums.
FUNCTION void hold(f32& sum) { asm volatile("" : "+f"(sum)); }
FUNCTION void hold(f64& sum) { asm volatile("" : "+d"(sum)); }
FUNCTION void hold(i32& sum) { asm volatile("" : "+r"(sum)); }
// Eight by eight halves from each eight lanes' addresses.
template <int Transposed> FUNCTION void load_matrices(u32* to, u32 address) {
#define LOAD(how) asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory")
  if constexpr (Transposed) LOAD(".trans"); else LOAD("");
#undef LOAD
}
template <class T> FUNCTION T* at_shared_address(u32 address) { return static_cast<T*>(__cvta_shared_to_generic(address)); }
FUNCTION f32 to_tf32(f32 x) { u32 r; asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(r) : "f"(x)); return bitcast<f32>(r); }

// A launch may start while the one before it ends. Until it has waited, it reads only constants.
#if __CUDA_ARCH__ >= 900
FUNCTION void let_next_launch_start() { asm volatile("griddepcontrol.launch_dependents;"); }
FUNCTION void wait_for_earlier_launches() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
FUNCTION void let_next_launch_start() {}
FUNCTION void wait_for_earlier_launches() {}
#endif

// What is read once is the first to leave the L2 cache. Otherwise it pushes out code and
// activations, which then wait behind it for memory.
FUNCTION u64 read_once() { u64 policy; asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy)); return policy; }
// Sixteen aligned bytes. Not ld.global.nc, which ptxas moves below the wait.
FUNCTION void load_streaming(u32* to, const void* from) {
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from), "l"(read_once()));
}
// Sixteen aligned bytes, if they go to global memory. NVRTC 13.0 may cut a plain store into pieces.
FUNCTION bool store_at_once(void* to, const u32* words) {
  if (!__isGlobal(to)) return false;
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :: "l"(__cvta_generic_to_global(to)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
  return true;
}

FUNCTION f32 from_f16(f16 x) { f32 r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(x)); return r; }
FUNCTION f16 to_f16(f32 x) { f16 r; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(r) : "f"(x)); return r; }
FUNCTION bf16 to_bf16(f32 x) { bf16 r; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(r) : "f"(x)); return r; }
#if __CUDA_ARCH__ >= 890
#define HAS_E4M3
FUNCTION u32 from_e4m3_pair(u16 x) { u32 r; asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(r) : "h"(x)); return r; }
#endif
FUNCTION f32 op_max(f32 a, f32 b) { f32 r; asm("max.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r; }
// NVRTC 13.0 takes seconds over the ranges of many clamped indices, if it can see them.
FUNCTION i32 op_min(i32 a, i32 b) { i32 r; asm("min.s32 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b)); return r; }
FUNCTION f32 op_exp2(f32 x) { f32 r; asm("ex2.approx.f32 %0, %1;" : "=f"(r) : "f"(x)); return r; }

// Results under 2^-126 are 0.
FUNCTION f32 quick_exp2(f32 x) { f32 r; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x)); return r; }
// Within 2 units in the last place, for divisors that are normal and under 2^126.
FUNCTION f32 quick_recip(f32 x) { f32 r; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x)); return r; }
// Within 2^-11 of its value.
FUNCTION f32 quick_tanh(f32 x) { f32 r; asm("tanh.approx.f32 %0, %1;" : "=f"(r) : "f"(x)); return r; }

// `jobs` must fit on a unit at once. Unless it is told that a job has its unit to itself, ptxas saves registers by loading in turn.
#define ENTRY(threads, shared_bytes) ENTRY_WITHIN(shared_bytes, threads)
#define ENTRY_FOR(jobs, threads, shared_bytes) ENTRY_WITHIN(shared_bytes, threads, jobs)
#define ENTRY_WITHIN(shared_bytes, ...)                                                           \
  extern "C" __global__ __launch_bounds__(__VA_ARGS__) void snell_kernel(                         \
      const Arguments arguments) {                                                                \
    __shared__ __align__(shared_bytes < 1024 ? 16 : 1024) char shared[shared_bytes];              \
    let_next_launch_start();                                                                      \
    run_job(blockIdx.x, threadIdx.x, shared, arguments);                                          \
  }

#define ENTRY_WITH_RINGS(jobs, threads)                                                           \
  extern "C" __global__ __launch_bounds__(threads, jobs) void snell_kernel(                       \
      const __grid_constant__ Arguments arguments) {                                              \
    extern __shared__ __align__(1024) char shared[];                                              \
    let_next_launch_start();                                                                      \
    run_job(blockIdx.x, threadIdx.x, shared, arguments);                                          \
  }

FUNCTION u32 shared_address(const char* pointer) { return __cvta_generic_to_shared(pointer); }
// The shuffle tells ptxas that it is the same in every lane.
FUNCTION i32 warp_number(i32 thread) { return __shfl_sync(~0u, thread / 32, 0); }
FUNCTION u32 pair_f16(f32 low, f32 high) { u32 r; asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low)); return r; }
FUNCTION u32 pair_bf16(f32 low, f32 high) { u32 r; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low)); return r; }
FUNCTION u32 op_multiply_add_f16s(u32 a, u32 b, u32 c) { u32 r; asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c)); return r; }
FUNCTION u32 op_multiply_add_bf16s(u32 a, u32 b, u32 c) { u32 r; asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c)); return r; }
FUNCTION void init_barrier(u32 barrier, int arrivals) { asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory"); }
FUNCTION void arrive_at_barrier(u32 barrier) { asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" :: "r"(barrier) : "memory"); }
FUNCTION void arrive_at_barrier_if(bool arrives, u32 barrier) {
  asm volatile("{.reg .pred p; .reg .b64 state; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared.b64 state, [%0];}" :: "r"(barrier), "r"(u32(arrives)) : "memory");
}
// Copies the first of 16 aligned bytes to shared memory, in the background, and zeroes the rest.
// With `is_read_again`, they stay in the L1 cache on their way.
FUNCTION void copy_unit(u32 to, const void* from, i32 bytes, bool is_read_again = false) {
#define COPY(how) asm volatile("cp.async." how ".shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(__cvta_generic_to_global(from)), "r"(bytes) : "memory")
  if (is_read_again) COPY("ca"); else COPY("cg");
#undef COPY
}
FUNCTION void arrive_after_units(u32 barrier) { asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(barrier) : "memory"); }
