// The prelude of a target whose lanes are threads, on top of its hardware's wrappers.
#define LIBRARY(name, function)                        \
  FUNCTION f32 name(f32 x) { return function##f(x); }  \
  FUNCTION f64 name(f64 x) { return function(x); }
LIBRARY(op_sin, sin) LIBRARY(op_cos, cos) LIBRARY(op_tanh, tanh) LIBRARY(op_log2, log2)
LIBRARY(op_sqrt, sqrt) LIBRARY(op_rsqrt, rsqrt) LIBRARY(op_floor, floor) LIBRARY(op_round, rint)
FUNCTION f64 op_exp2(f64 x) { return exp2(x); }
FUNCTION f32 op_mod(f32 a, f32 b) { return fmodf(a, b); }
FUNCTION f64 op_mod(f64 a, f64 b) { return fmod(a, b); }
FUNCTION f32 multiply_add(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
FUNCTION f64 multiply_add(f64 a, f64 b, f64 c) { return fma(a, b, c); }
FUNCTION f32 quick_div(f32 a, f32 b) { return a * quick_recip(b); }
// The same for a divisor of any size.
FUNCTION f32 scaled_div(f32 a, f32 b) {
  const f32 scale = fabsf(b) < 0x1p-126f ? 0x1p24f : fabsf(b) > 0x1p125f ? 0x1p-3f : 1.f;
  return quick_div(a * scale, b * scale);
}
FUNCTION f32 from_bf16(bf16 x) { return bitcast<f32>(u32(x) << 16); }
#ifdef HAS_E4M3
FUNCTION f32 from_e4m3(e4m3 x) { return from_f16(from_e4m3_pair(x)); }
#endif

template <int Distance, class T> FUNCTION T swap_lanes(T x) {
  if constexpr (sizeof(T) == 8) {
    const u64 bits = bitcast<u64>(x);
    const u32 low = shuffle_xor(u32(bits), Distance);
    return bitcast<T>(u64(shuffle_xor(u32(bits >> 32), Distance)) << 32 | low);
  } else if constexpr (sizeof(T) == 4) {
    return bitcast<T>(shuffle_xor(bitcast<u32>(x), Distance));
  } else {
    return T(shuffle_xor(u32(x), Distance));
  }
}

// An atomic maximum, whose bits do not depend on the order of the calls. The bits of negative floats
// are in reverse order. A NaN that is there stays, and a new one is written as the greatest integer.
#define RAISE(Signed, Unsigned, Float)                                                     \
  FUNCTION void raise_##Signed(Signed* at, Signed x) { atomic_max(at, x); }                \
  FUNCTION void raise_##Unsigned(Unsigned* at, Unsigned x) { atomic_max(at, x); }          \
  FUNCTION void raise_##Float(Float* at, Float x) {                                        \
    const Float old = atomic_load(at);                                                     \
    if (old != old || old > x) return;                                                     \
    const Signed bits = x != x ? Signed(~Unsigned(0) >> 1) : bitcast<Signed>(x);           \
    if (bits >= 0) atomic_max(reinterpret_cast<Signed*>(at), bits);                        \
    if (bits < 0) atomic_min(reinterpret_cast<Unsigned*>(at), Unsigned(bits));             \
  }
RAISE(i32, u32, f32) RAISE(i64, u64, f64)

// N adjacent elements, aligned to their size. Held as words, they take no more registers than
// they have to.
template <int Bytes> struct alignas(Bytes) Raw { u32 word[Bytes / 4]; };
template <> struct Raw<2> { u16 word[1]; };
template <class T, int N> struct Pack : Raw<N * sizeof(T)> {};

template <int N, bool Streaming, class T> FUNCTION Pack<T, N> load_pack(const T* from) {
  if constexpr (Streaming && N * sizeof(T) == 16) {
    Pack<T, N> pack;
    load_streaming(pack.word, from);
    return pack;
  } else {
    return *reinterpret_cast<const Pack<T, N>*>(from);
  }
}

template <class T, int N> FUNCTION T part(const Pack<T, N>& pack, int i) {
  if constexpr (sizeof(T) == 8) {
    return bitcast<T>(u64(pack.word[2 * i + 1]) << 32 | pack.word[2 * i]);
  } else if constexpr (sizeof(T) == 4) {
    return bitcast<T>(pack.word[i]);
  } else {
    constexpr int bits = 8 * sizeof(T);
    return T(pack.word[i * bits / 32] >> (i * bits % 32) & ((1 << bits) - 1));
  }
}

template <class T, class... Rest> FUNCTION void store_pack(T* to, Rest... values) {
  constexpr int count = sizeof...(Rest);
  struct alignas(count * sizeof(T)) Elements { T at[count]; };
  const Elements elements{{T(values)...}};
  if constexpr (sizeof(Elements) == 16) {
    if (store_at_once(to, bitcast<Raw<16>>(elements).word)) return;
  }
  *reinterpret_cast<Elements*>(to) = elements;
}

template <class T, int N> FUNCTION void copy_pack(T* to, const Pack<T, N>& pack) { *reinterpret_cast<Pack<T, N>*>(to) = pack; }
template <class P> FUNCTION P pack_or_zeros(bool keeps, P pack) {
  for (auto& word : pack.word) word = keeps ? word : 0;
  return pack;
}

// An element of a pack, as an f32. A byte is planted in the mantissa of 2^23, since the conversion
// unit is too slow to keep up with memory.
template <class P> FUNCTION f32 widen_u8(const P& pack, int i, u32 flip = 0) {
  return bitcast<f32>(permute_bytes(pack.word[i / 4] ^ flip * 0x01010101, 0x4b000000, 0x7650 + i % 4)) - (8388608.f + flip);
}
template <class P> FUNCTION f32 widen_i8(const P& pack, int i) { return widen_u8(pack, i, 128); }
template <class P> FUNCTION f32 widen_bf16(const P& pack, int i) {
  return bitcast<f32>(i % 2 ? pack.word[i / 2] & 0xffff0000 : pack.word[i / 2] << 16);
}
template <class P> FUNCTION f32 widen_f16(const P& pack, int i) { return from_f16(part(pack, i)); }
template <class P> FUNCTION f32 widen_e5m2(const P& pack, int i) { return from_e5m2(part(pack, i)); }
template <class P> FUNCTION f32 widen_e4m3(const P& pack, int i) {
#ifdef HAS_E4M3
  return from_f16(from_e4m3_pair(pack.word[i / 4] >> i % 4 / 2 * 16) >> i % 2 * 16);
#else
  return from_e4m3(part(pack, i));
#endif
}

// A permutation picks from eight bytes, by four digits of three bits.
FUNCTION u32 op_lookup(u64 low, u64 high, u32 entries) {
  const u32 digits = permute_bytes(entries | entries >> 4, 0, 0x20);
  const auto from = [&](u64 half) { return permute_bytes(half, half >> 32, digits & 0x7777); };
  return permute_bytes(from(low), from(high), 0x3210 | (digits & 0x8888) >> 1);
}

// No entry has its sign set, so a digit of 8 or more picks a zero.
FUNCTION u64 op_lookup_halves(u64 low, u64 high, u32 word) {
  const auto four = [&](u32 digits) {
    return permute_bytes(low, low >> 32, digits) + permute_bytes(high, high >> 32, digits ^ 0x8888);
  };
  return four(word) | u64(four(word >> 16)) << 32;
}

// For TF32, whose instruction wants depths t and t + 4 in the lane that has 2t and 2t + 1. It
// ignores the low 13 bits, so adding half of them rounds.
FUNCTION u64 pair_f32(f32 low, f32 high, i32 thread) {
  const f32 first = swap_lanes<1>(thread & 1 ? low : high);
  low = thread & 1 ? first : low, high = thread & 1 ? high : first;
  const f32 second = swap_lanes<2>(thread & 2 ? low : high);
  low = thread & 2 ? second : low, high = thread & 2 ? high : second;
  return bitcast<u32>(low) + (low == low ? 0x1000 : 0) | u64(bitcast<u32>(high) + (high == high ? 0x1000 : 0)) << 32;
}

// An operand of a matrix instruction: its slot in shared memory, its first row or column, its first
// depth, and the bytes of a panel.
struct Tile { u32 slot, own, depth, pitch; };
FUNCTION Tile tile(u32 slot, u32 own, u32 depth, u32 pitch) { return {slot, own, depth, pitch}; }
FUNCTION i32 swizzled(i32 byte) { return byte ^ (byte >> 3 & 0x70); }
// Where an element lies in a slot, before the swizzle.
template <int Transposed, int Bytes> FUNCTION u32 locate(u32 pitch, u32 own, u32 depth) {
  const u32 along = (Transposed ? own : depth) * Bytes;
  return along / 128 * pitch + (Transposed ? depth : own) * 128 + along % 128;
}
