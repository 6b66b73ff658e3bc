// The CPU's prelude: the scalar functions again for SIMD registers of LANES elements, memory, and
// the entry point. A SIMD bool is an i32 that is 0 or 1.
template <class T, int Count> struct Vector { typedef T type __attribute__((vector_size(Count * sizeof(T)))); };
template <class T> using Half = typename Vector<T, LANES / 2>::type;
// Lanes of 8 bytes fill two registers. As one vector, GCC would keep them in memory.
template <class T> struct Two {
  mutable Half<T> low, high;  // Without `mutable`, it would keep a const one there too.
  FUNCTION T operator[](int l) const { return l < LANES / 2 ? low[l] : high[l - LANES / 2]; }
};
template <class T> struct Simd : Vector<T, LANES> {};
template <class T> requires(sizeof(T) == 8) struct Simd<T> { using type = Two<T>; };
template <> struct Simd<bool> : Simd<i32> {};
template <class T> using simd = typename Simd<T>::type;
template <class V> concept Lanes = requires(V v) { v[0]; };
template <class T> T unqualified(T);
template <class V> using element = decltype(unqualified(V{}[0]));
template <int Bytes> struct Sized;
template <> struct Sized<1> { using type = u8; };
template <> struct Sized<2> { using type = u16; };
template <> struct Sized<4> { using type = u32; };
template <> struct Sized<8> { using type = u64; };
template <Lanes V> constexpr int lanes_in = sizeof(V) / sizeof(element<V>);
template <Lanes V> struct Wrapping<V> : Vector<typename Sized<sizeof(element<V>)>::type, lanes_in<V>> {};
template <class T, Lanes X> struct Like<T, X> { using type = simd<T>; };

#define EACH_LANE for (int l = 0; l < lanes_in<V>; l++)
#define ROLLED _Pragma("GCC unroll 1")
constexpr simd<i32> simd_lanes = LANE_NUMBERS;

template <class T> FUNCTION simd<T> broadcast(T x) {
  if constexpr (sizeof(T) == 8) return {x - Half<T>{}, x - Half<T>{}};
  else return x - simd<T>{};
}
template <> FUNCTION simd<bool> broadcast(bool x) { return i32(x) - simd<i32>{}; }
template <int Count, int... Numbers> struct LaneNumbers : LaneNumbers<Count - 1, Count - 1, Numbers...> {};
template <int... Numbers> struct LaneNumbers<0, Numbers...> {};
template <class T, int... L> FUNCTION simd<T> joined(Two<T> x, LaneNumbers<0, L...>) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(x.low, x.high, L...);
#else
  return simd<T>{x[L]...};
#endif
}
template <class T, class V, int... L> FUNCTION Two<T> widened(V x, LaneNumbers<0, L...>) {
  const auto all = __builtin_convertvector(x, typename Vector<T, LANES>::type);
  return {Half<T>{all[L]...}, Half<T>{all[LANES / 2 + L]...}};
}
template <class To, Lanes V> FUNCTION simd<To> convert(V x) {
  if constexpr (sizeof(V) > sizeof(simd<i32>)) {
    const Two<To> halves = {__builtin_convertvector(x.low, Half<To>), __builtin_convertvector(x.high, Half<To>)};
    if constexpr (sizeof(To) == 8) return halves;
    else return joined<To>(halves, LaneNumbers<LANES>{});
  } else if constexpr (sizeof(V) < sizeof(simd<i32>) && sizeof(To) >= 4) {
    // Compilers widen a register piece by piece, where the machine has an instruction.
    simd<i32> wide;
#if defined(__AVX2__) && !defined(__clang__)
    constexpr bool is_signed = element<V>(-1) < 0;
    if constexpr (sizeof(V) == LANES && is_signed) asm("vpmovsxbd %1, %0" : "=v"(wide) : "vm"(x));
    if constexpr (sizeof(V) == LANES && !is_signed) asm("vpmovzxbd %1, %0" : "=v"(wide) : "vm"(x));
    if constexpr (sizeof(V) > LANES && is_signed) asm("vpmovsxwd %1, %0" : "=v"(wide) : "vm"(x));
    if constexpr (sizeof(V) > LANES && !is_signed) asm("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(x));
#elif defined(__aarch64__)
    constexpr bool is_signed = element<V>(-1) < 0;
    if constexpr (sizeof(V) == LANES && is_signed) asm("sxtl %0.8h, %1.8b; sxtl %0.4s, %0.4h" : "=w"(wide) : "w"(bitcast<f32>(x)));
    if constexpr (sizeof(V) == LANES && !is_signed) asm("uxtl %0.8h, %1.8b; uxtl %0.4s, %0.4h" : "=w"(wide) : "w"(bitcast<f32>(x)));
    if constexpr (sizeof(V) > LANES && is_signed) asm("sxtl %0.4s, %1.4h" : "=w"(wide) : "w"(x));
    if constexpr (sizeof(V) > LANES && !is_signed) asm("uxtl %0.4s, %1.4h" : "=w"(wide) : "w"(x));
#else
    wide = __builtin_convertvector(x, simd<i32>);
#endif
    return convert<To>(wide);
  } else if constexpr (sizeof(To) == 8) {
    return widened<To>(x, LaneNumbers<LANES / 2>{});
  } else {
    return __builtin_convertvector(x, simd<To>);
  }
}

// GCC takes exponential time over chains of comparisons and choices, unless it is kept from looking.
template <Lanes V> FUNCTION V opaque(V x) {
#ifdef __AVX2__
  if constexpr (sizeof(V) == sizeof(simd<i32>)) asm("" : "+v"(x));
#elif defined(__aarch64__)
  if constexpr (sizeof(V) == sizeof(simd<i32>)) asm("" : "+w"(x));
#endif
  return x;
}
// Written like this, it has no branch that depends on which is greater.
FUNCTION f32 op_max(f32 a, f32 b) { const f32 greater = a > b ? a : b; return a == a ? greater : a; }
template <Lanes V> FUNCTION V op_max(V a, V b) { return opaque((a > b) | (a != a) ? a : b); }
template <Lanes V> FUNCTION simd<bool> truth(V mask) { return __builtin_convertvector(mask, simd<i32>) & 1; }
template <Lanes V> FUNCTION simd<bool> nonzero(V x) { return truth(x != 0); }
template <Lanes V> FUNCTION simd<bool> op_less(V a, V b) { return truth(a < b); }
template <Lanes V> FUNCTION simd<bool> op_equal(V a, V b) { return truth(a == b); }
template <Lanes V> FUNCTION V op_select(simd<bool> c, V a, V b) { return opaque(__builtin_convertvector(c, wrapping<V>) != 0 ? a : b); }

template <int Distance, Lanes V> FUNCTION V swap_lanes(V x) {
#ifdef __clang__
  V result;
  EACH_LANE result[l] = x[l ^ Distance];
  return result;
#else
  wrapping<V> others;
  _Pragma("GCC unroll 16") EACH_LANE others[l] = l ^ Distance;
  return __builtin_shuffle(x, others);
#endif
}

// ---- Halves ----

template <class X> FUNCTION auto from_bf16(X x) { return bitcast<like<f32, X>>(convert<u32>(x) << 16); }
template <class X> FUNCTION auto to_bf16(X x) {
  const auto bits = bitcast<like<u32, X>>(x);
  return convert<u16>(x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : bits >> 16 | 0x40);
}

template <class X> FUNCTION auto from_f16(X x) {
  using F = like<f32, X>;
#if defined(__F16C__) && defined(__AVX2__)
  if constexpr (Lanes<X>) {
    F result;
    asm("vcvtph2ps %1, %0" : "=v"(result) : "vm"(x));
    return result;
  } else {
    typedef f32 Four __attribute__((vector_size(16)));
    Four result;
    asm("vcvtph2ps %1, %0" : "=x"(result) : "x"(bitcast<f32>(u32(x))));
    return result[0];
  }
#elif defined(__aarch64__)
  F result;
  if constexpr (Lanes<X>) asm("fcvtl %0.4s, %1.4h" : "=w"(result) : "w"(x));
  if constexpr (!Lanes<X>) asm("fcvt %s0, %h1" : "=w"(result) : "w"(bitcast<f32>(u32(x))));
  return result;
#else
  const auto bits = convert<u32>(x);
  const auto size = (bits & 0x7fff) << 13;
  const auto finite = bitcast<like<u32, X>>(bitcast<F>(size) * 0x1p112f);
  return bitcast<F>((bits & 0x8000) << 16 | (size < 0x7c00 << 13 ? finite : size | 0x7f800000));
#endif
}

template <class X> FUNCTION auto to_f16(X x) {
  using U = like<u32, X>;
  const U bits = bitcast<U>(x);
  const U size = bits & 0x7fffffff;
  // Adding a half leaves a subnormal's rounded digits in the low bits.
  const U subnormal = bitcast<U>(bitcast<X>(size) + 0.5f) - 0x3f000000;
  const U normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const U beyond = size > 0x7f800000 ? U{} + 0x7e00 : U{} + 0x7c00;
  return convert<u16>((bits >> 16 & 0x8000) | (size >= 143u << 23 ? beyond : size < 113u << 23 ? subnormal : normal));
}

// ---- Functions of floats ----

#define LIBRARY(name, function)                                    \
  FUNCTION f32 name(f32 x) { return __builtin_##function##f(x); } \
  FUNCTION f64 name(f64 x) { return __builtin_##function(x); }
LIBRARY(op_sin, sin) LIBRARY(op_cos, cos) LIBRARY(op_tanh, tanh) LIBRARY(op_sqrt, sqrt)
LIBRARY(op_floor, floor) LIBRARY(op_round, rint)
FUNCTION f32 op_mod(f32 a, f32 b) { return __builtin_fmodf(a, b); }
FUNCTION f64 op_mod(f64 a, f64 b) { return __builtin_fmod(a, b); }
FUNCTION f64 op_exp2(f64 x) { return __builtin_exp2(x); }
FUNCTION f64 op_log2(f64 x) { return __builtin_log2(x); }

template <class X> FUNCTION X multiply_add(X a, X b, X c) { return a * b + c; }
#if defined(__FMA__) && defined(__AVX2__)
FUNCTION f32 multiply_add(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
FUNCTION simd<f32> multiply_add(simd<f32> a, simd<f32> b, simd<f32> c) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "%v"(a), "vm"(b));
  return c;
}
#elif defined(__aarch64__)
FUNCTION f32 multiply_add(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
FUNCTION simd<f32> multiply_add(simd<f32> a, simd<f32> b, simd<f32> c) {
  asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  return c;
}
#endif

// Within 2 units in the last place. Results under 2^-125 are 0.
template <class X> FUNCTION X quick_exp2(X x) {
  const X bounded = x > 128 ? X{} + 128 : x;
  const X shifted = bounded + 0x1.8p23f;
  const X f = bounded - (shifted - 0x1.8p23f);
  X p = X{} + 1.5353362e-4f;
  p = multiply_add(p, f, X{} + 1.3398874e-3f);
  p = multiply_add(p, f, X{} + 9.6184374e-3f);
  p = multiply_add(p, f, X{} + 5.5503324e-2f);
  p = multiply_add(p, f, X{} + 2.4022648e-1f);
  p = multiply_add(p, f, X{} + 6.9314720e-1f);
  p = multiply_add(p, f, X{} + 1);
  const X half_scale = bitcast<X>((bitcast<like<u32, X>>(shifted) + 126) << 23);
  return (x < -125 ? X{} : p + p) * (x < -125 ? X{} : half_scale);
}

template <class X> FUNCTION X exp2_with_subnormals(X x) {
  return quick_exp2(x < -125 ? x + 26 : x) * (x < -125 ? X{} + 0x1p-26f : X{} + 1);
}

// log2(m) = 2 atanh((m - 1) / (m + 1)) / ln 2, for m within a factor of sqrt(2) of 1.
template <class X> FUNCTION X log2_series(X x) {
  using I = like<i32, X>;
  const I bits = bitcast<I>(x < 0x1p-126f ? x * 0x1p24f : x) & 0x7fffffff;
  const I exponent = (bits - 0x3f3504f3) >> 23;
  const X m = bitcast<X>(bits - exponent * (1 << 23));
  const X s = (m - 1) / (m + 1);
  const X z = s * s;
  const X series = 2.88539008f + z * (0.961796694f + z * (0.577078016f + z * (0.412198583f + z * 0.320598898f)));
  const X result = multiply_add(s, series, convert<f32>(x < 0x1p-126f ? exponent - 24 : exponent));
  const X infinity = X{} + __builtin_inff();
  return x > 0 ? (x < infinity ? result : x) : x == 0 ? -infinity : X{} + __builtin_nanf("");
}
FUNCTION f32 op_exp2(f32 x) { return exp2_with_subnormals(x); }
FUNCTION f32 op_log2(f32 x) { return log2_series(x); }
FUNCTION simd<f32> op_exp2(simd<f32> x) { return exp2_with_subnormals(x); }
FUNCTION simd<f32> op_log2(simd<f32> x) { return log2_series(x); }

// Near 0 the quotient would cancel, so a series takes over.
FUNCTION simd<f32> op_tanh(simd<f32> x) {
  const simd<f32> z = x * x;
  const simd<f32> series = -0.333333333f + z * (0.133333333f + z * (-0.0539682540f + z * (0.0218694885f + z * (-0.00886323553f + z * 0.00359212804f))));
  // For a negative x the quotient would be near 2, and its rounding larger.
  const simd<u32> sign = bitcast<simd<u32>>(x) & 0x80000000;
  const simd<f32> size = 1 - 2 / (quick_exp2(bitcast<simd<f32>>(bitcast<simd<u32>>(x) ^ sign) * 2.88539008f) + 1);
  return z < 0.16f ? x * (1 + z * series) : bitcast<simd<f32>>(bitcast<simd<u32>>(size) | sign);
}

// What has no form of its own for registers is left to the compiler, a lane at a time.
#define UNARY(name) \
  template <Lanes V> FUNCTION V name(V x) { V r; EACH_LANE r[l] = name(element<V>(x[l])); return r; }
#define BINARY(name) \
  template <Lanes V> FUNCTION V name(V a, V b) { V r; EACH_LANE r[l] = name(element<V>(a[l]), element<V>(b[l])); return r; }
UNARY(op_sin) UNARY(op_cos) UNARY(op_tanh) UNARY(op_sqrt) UNARY(op_floor) UNARY(op_round) UNARY(op_exp2) UNARY(op_log2)
BINARY(op_div) BINARY(op_mod)
template <class X> FUNCTION X op_rsqrt(X x) { return op_recip(op_sqrt(x)); }

template <Lanes V> FUNCTION V op_shift_left(V a, V b) {
  constexpr int bits = 8 * sizeof(element<V>);
  return wrapping<V>(b) < bits ? V(wrapping<V>(a) << wrapping<V>(b & (bits - 1))) : V{};
}
template <Lanes V> FUNCTION V op_shift_right(V a, V b) {
  constexpr int bits = 8 * sizeof(element<V>);
  return wrapping<V>(b) < bits ? a >> (b & (bits - 1)) : a >> (bits - 1) >> 1;
}

// ---- Lanes of 8 bytes, a register at a time ----

#define OF_ONE(name) template <class T> FUNCTION Two<T> name(Two<T> x) { return {name(x.low), name(x.high)}; }
#define OF_TWO(name) template <class T> FUNCTION Two<T> name(Two<T> a, Two<T> b) { return {name(a.low, b.low), name(a.high, b.high)}; }
#define INFIX(sign) template <class T> FUNCTION Two<T> operator sign(Two<T> a, Two<T> b) { return {a.low sign b.low, a.high sign b.high}; }
OF_ONE(op_sin) OF_ONE(op_cos) OF_ONE(op_tanh) OF_ONE(op_sqrt) OF_ONE(op_floor) OF_ONE(op_round) OF_ONE(op_exp2) OF_ONE(op_log2)
OF_ONE(op_recip) OF_ONE(correction)
OF_TWO(op_add) OF_TWO(op_mul) OF_TWO(op_div) OF_TWO(op_mod) OF_TWO(op_max) OF_TWO(op_min) OF_TWO(op_shift_left) OF_TWO(op_shift_right)
OF_TWO(unsigned_div) OF_TWO(unsigned_mod) OF_TWO(floor_div) OF_TWO(floor_mod)
INFIX(+) INFIX(-) INFIX(*) INFIX(/) INFIX(&) INFIX(|) INFIX(^)

template <class To, class T> FUNCTION To bitcast(Two<T> x) requires(sizeof(T) == 8) { return {decltype(To::low)(x.low), decltype(To::low)(x.high)}; }
template <Lanes V> FUNCTION simd<bool> truth(V low, V high) {
#ifdef __clang__
  return convert<i32>(Two<i64>{Half<i64>(low), Half<i64>(high)}) & 1;
#else
  return __builtin_shuffle(simd<i32>(low), simd<i32>(high), simd_lanes * 2) & 1;
#endif
}
template <class T> FUNCTION simd<bool> nonzero(Two<T> x) { return truth(x.low != 0, x.high != 0); }
template <class T> FUNCTION simd<bool> op_less(Two<T> a, Two<T> b) { return truth(a.low < b.low, a.high < b.high); }
template <class T> FUNCTION simd<bool> op_equal(Two<T> a, Two<T> b) { return truth(a.low == b.low, a.high == b.high); }
template <class T> FUNCTION Two<T> op_select(simd<bool> c, Two<T> a, Two<T> b) {
  const Two<i64> wide = convert<i64>(c);
  return {opaque(wide.low != 0 ? a.low : b.low), opaque(wide.high != 0 ? a.high : b.high)};
}
template <int Distance, class T> FUNCTION Two<T> swap_lanes(Two<T> x) {
  if constexpr (2 * Distance == LANES) return {x.high, x.low};
  else return {swap_lanes<Distance>(x.low), swap_lanes<Distance>(x.high)};
}

// ---- Words of four bytes ----

FUNCTION u32 op_lookup(u64 low, u64 high, u32 entries) {
  u32 result = 0;
  for (int at = 0; at < 32; at += 8) result |= u32(u8((entries >> at & 8 ? high : low) >> (entries >> at & 7) * 8)) << at;
  return result;
}
#ifdef __AVX2__
FUNCTION simd<u32> op_lookup(u64 low, u64 high, simd<u32> entries) {
  const auto halves = [](u64 x, simd<i32> which) { return which & 1 ? broadcast<u32>(x >> 32) : broadcast<u32>(x); };
  const simd<u32> table = simd_lanes & 2 ? halves(high, simd_lanes) : halves(low, simd_lanes);
  asm("vpshufb %0, %1, %0" : "+v"(entries) : "v"(table));
  return entries;
}

// Without VNNI, pairs of products meet in 16 bits, where they fit because no byte of `b` is above
// 128 and none of `a` is -128.
template <Lanes V> FUNCTION simd<i32> dot_add(simd<i32> a, V b, simd<i32> sum) {
  if constexpr (element<V>(-1) < 0) asm("vpsignb %1, %0, %0; vpabsb %1, %1" : "+x"(a), "+x"(b));
#if LANES == 16
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(b), "vm"(a));
#elif defined(__AVXVNNI__)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(b), "xm"(a));
#else
  asm("vpmaddubsw %0, %1, %0; vpmaddwd %2, %0, %0" : "+&x"(a) : "x"(b), "xm"(broadcast<i32>(0x10001)));
  sum += a;
#endif
  return sum;
}
#elif defined(__aarch64__)
FUNCTION simd<u32> op_lookup(u64 low, u64 high, simd<u32> entries) {
  const simd<u32> table = {u32(low), u32(low >> 32), u32(high), u32(high >> 32)};
  asm("tbl %0.16b, {%1.16b}, %0.16b" : "+w"(entries) : "w"(table));
  return entries;
}

// An unsigned byte of `b` is under 128, so both are taken as signed.
template <Lanes V> FUNCTION simd<i32> dot_add(simd<i32> a, V b, simd<i32> sum) {
#ifdef __ARM_FEATURE_DOTPROD
  asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
#else
  simd<i32> low, high;
  asm("smull %1.8h, %3.8b, %4.8b; smull2 %2.8h, %3.16b, %4.16b; addp %1.8h, %1.8h, %2.8h; sadalp %0.4s, %1.8h"
      : "+w"(sum), "=&w"(low), "=&w"(high) : "w"(a), "w"(b));
#endif
  return sum;
}
#endif

// ---- Memory ----

template <class T> FUNCTION T* pointer(u64 address) { return reinterpret_cast<T*>(address); }

// The address need not be in any buffer.
FUNCTION void fetch_ahead(const void* at, i64 bytes) { __builtin_prefetch(reinterpret_cast<const void*>(u64(at) + bytes)); }

template <class T, Lanes V> FUNCTION simd<T> gather(const T* from, V offsets) {
  simd<T> result;
  if constexpr (sizeof(T) == 8) {
    _Pragma("GCC unroll 8") for (int l = 0; l < LANES / 2; l++) result.low[l] = from[offsets[l]], result.high[l] = from[offsets[LANES / 2 + l]];
  } else {
    EACH_LANE result[l] = from[offsets[l]];
  }
  return result;
}
template <class T, Lanes I, Lanes V> FUNCTION void scatter(T* to, I offsets, V x, simd<bool> mask) {
  EACH_LANE if (mask[l]) to[offsets[l]] = x[l];
}

// A mask for AVX-512. The count may be out of range on either side.
FUNCTION u16 first_lanes(i64 count) { return count <= 0 ? 0 : count >= 16 ? 0xffff : (1 << count) - 1; }
template <class T> __attribute__((noinline, cold)) static simd<T> load_some(const T* from, i64 count) {
  simd<T> result = {};
  for (int l = 0; l < count; l++) {
    if constexpr (sizeof(T) == 8) (l < LANES / 2 ? result.low : result.high)[l % (LANES / 2)] = from[l];
    else result[l] = from[l];
  }
  return result;
}
template <class T> FUNCTION simd<T> load_lanes(const T* from, i64 count) {
#if LANES == 16
  if constexpr (sizeof(T) == 4) {
    if (!__builtin_constant_p(count) || count < LANES)
      return simd<T>(__builtin_ia32_loaddqusi512_mask(reinterpret_cast<const int*>(from), simd<i32>{}, first_lanes(count)));
  }
#endif
  if (count < LANES) return load_some(from, count);
  if constexpr (sizeof(T) == 8) {
    typedef Half<T> __attribute__((aligned(1), may_alias)) Unaligned;
    return {reinterpret_cast<const Unaligned*>(from)[0], reinterpret_cast<const Unaligned*>(from)[1]};
  } else {
    typedef simd<T> __attribute__((aligned(1), may_alias)) Unaligned;
    return *reinterpret_cast<const Unaligned*>(from);
  }
}
FUNCTION simd<bool> load_lanes(const bool* from, i64 count) { return convert<i32>(load_lanes(reinterpret_cast<const u8*>(from), count)); }

template <class T, Lanes V> __attribute__((noinline, cold)) static simd<T> gather_seldom(const T* from, V offsets) { return gather(from, offsets); }
// The offsets rise from 0 to `last`, by Step from lane to lane except where a clamp holds them, as at a padded
// edge. The tensor ends `room` elements after `from`.
template <int Step, class T, Lanes V> FUNCTION simd<T> load_stepped(const T* from, i64 room, i64 last, V offsets) {
#ifndef __clang__
  if constexpr (sizeof(T) == 4) {
    if (room < Step * LANES) return gather_seldom(from, offsets);
    if constexpr (Step == 1) return __builtin_shuffle(load_lanes(from, LANES), convert<i32>(offsets));
    return __builtin_shuffle(load_lanes(from, LANES), load_lanes(from + LANES, LANES), convert<i32>(offsets));
  }
#endif
  return Step == 1 && last == LANES - 1 ? load_lanes(from, LANES) : gather(from, offsets);
}

template <class T, Lanes V> FUNCTION void store_lanes(T* to, V x, i64 count) {
#if LANES == 16
  if constexpr (sizeof(T) == 4) {
    if (!__builtin_constant_p(count) || count < LANES)
      return __builtin_ia32_storedqusi512_mask(reinterpret_cast<int*>(to), simd<i32>(x), first_lanes(count));
  }
#endif
  typedef V __attribute__((aligned(1), may_alias)) Unaligned;
  if (count >= lanes_in<V>) *reinterpret_cast<Unaligned*>(to) = x;
  if (count < lanes_in<V>) for (int l = 0; l < count; l++) to[l] = x[l];
}
template <class T> FUNCTION void store_lanes(T* to, Two<T> x, i64 count) {
  store_lanes(to, x.low, count);
  store_lanes(to + LANES / 2, x.high, count - LANES / 2);
}
FUNCTION void store_lanes(bool* to, simd<bool> x, i64 count) { store_lanes(reinterpret_cast<u8*>(to), convert<u8>(x), count); }

#define ENTRY(threads, shared_bytes)                                              \
  extern "C" void snell_kernel(const Arguments* given, i64 first, i64 end) {      \
    const Arguments arguments = *given;                                           \
    alignas(64) char shared[shared_bytes];                                        \
    for (i64 job = first; job < end; job++) run_job(job, 0, shared, arguments);   \
  }
