// The floats of Vulkan's prelude. GLSL's own sine, logarithm and power promise little, have no
// forms for f64, and round to halves as they like, so these are made of arithmetic.

// ---- Short floats ----

// The mantissa has m bits, `top` is the code of everything that is too large, and `nan` a NaN's.
u32 to_short_float(f32 x, u32 width, u32 m, u32 bias, u32 top, u32 nan) {
  const u32 anchor = (127 + 24 - bias - m) << 23;  // Adding it leaves a subnormal in the low bits.
  const u32 size = bits_of(x) & 0x7fffffff;
  precise f32 anchored = uintBitsToFloat(size) + uintBitsToFloat(anchor);
  const u32 normal = (size - ((127 - bias) << 23) + (1 << (22 - m)) - 1 + (size >> (23 - m) & 1)) >> (23 - m);
  const u32 code = size < (128 - bias) << 23 ? bits_of(anchored) - anchor : normal;
  return bits_of(x) >> 31 << (width - 1) | (size > 0x7f800000 ? nan : min(code, top));
}
f16 to_f16(f32 x) { return f16(to_short_float(x, 16, 10, 15, 0x7c00, 0x7e00)); }
e5m2 to_e5m2(f32 x) { return e5m2(to_short_float(x, 8, 2, 15, 0x7c, 0x7f)); }
e4m3 to_e4m3(f32 x) { return e4m3(to_short_float(x, 8, 3, 7, 0x7e, 0x7f)); }
bf16 to_bf16(f32 x) {
  const u32 bits = bits_of(x);
  return bf16((bits & 0x7fffffff) > 0x7f800000 ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// An element of a pack, as an f32. A byte is planted in the mantissa of 2^23, since conversion
// units are too slow to keep up with memory.
f32 widen_byte(uvec4 pack, i32 i, u32 flip) {
  precise f32 result = uintBitsToFloat(field_1(pack, i) & 0xff ^ (0x4b000000 | flip)) - f32(0x800000 + flip);
  return result;
}
f32 widen_u8(uvec4 pack, i32 i) { return widen_byte(pack, i, 0); }
f32 widen_i8(uvec4 pack, i32 i) { return widen_byte(pack, i, 128); }
f32 widen_bf16(uvec4 pack, i32 i) { return uintBitsToFloat((i & 1) != 0 ? pack[i >> 1] & 0xffff0000u : pack[i >> 1] << 16); }
f32 widen_f16(uvec4 pack, i32 i) { return unpackHalf2x16(pack[i >> 1])[i & 1]; }
f32 widen_e5m2(uvec4 pack, i32 i) { return unpackHalf2x16(field_1(pack, i) << 8).x; }
// Over 256 it is an f16. Only a NaN's digits carry into the exponent's top bit.
f32 widen_e4m3(uvec4 pack, i32 i) {
  const u32 bits = field_1(pack, i) << 7, size = bits & 0x3f80;
  return unpackHalf2x16(size | (size + 0x80) & 0x4000 | (bits & 0x4000) << 1).x * 256;
}
f32 from_bf16(bf16 x) { return widen_bf16(uvec4(x), 0); }
f32 from_f16(f16 x) { return widen_f16(uvec4(x), 0); }
f32 from_e5m2(e5m2 x) { return widen_e5m2(uvec4(x), 0); }
f32 from_e4m3(e4m3 x) { return widen_e4m3(uvec4(x), 0); }

// ---- Angles ----

// 2 / pi, from its digit for 2^63 down.
const u32 two_over_pi[] = {0u, 0u,
  0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu, 0xdebbc561u,
  0xb7246e3au, 0x424dd2e0u, 0x06492eeau, 0x09d1921cu, 0xfe1deb1cu, 0xb129a73eu, 0xe88235f5u, 0x2ebb4484u,
  0xe99c7026u, 0xb45f7e41u, 0x3991d639u, 0x835339f4u, 0x9c845f8bu, 0xbdf9283bu, 0x1ff897ffu, 0xde05980fu,
  0xef2f118bu, 0x5a0a6d1fu, 0x6d367ecfu, 0x27cb09b7u, 0x4f463f66u, 0x9e5fea2du, 0x7527bac7u, 0xebe5f17bu,
  0x3d0739f7u, 0x8a5292eau, 0x6bfb5fb1u, 0x1f8d5d08u, 0x56033046u};

// The angle mantissa * 2^exponent in quarter turns: the nearest whole number modulo 4, and 128 bits
// of the distance from it. Only 192 digits of 2 / pi matter to any one exponent.
struct Turns { u32 whole; bool short_of_it; u64 high, low; };
Turns in_turns(u64 mantissa, i32 exponent) {
  const i32 first = clamp(exponent + 62, 0, 1033);
  u32 product[] = {0u, 0u, 0u, 0u, 0u, 0u};
  [[unroll]] for (i32 i = 0; i < 2; i++) {
    u64 carry = 0;
    [[unroll]] for (i32 k = i; k < 6; k++) {
      const i32 at = (first >> 5) + 5 - (k - i);
      const u32 digits = two_over_pi[at] << (first & 31) | two_over_pi[at + 1] >> 1 >> (31 - (first & 31));
      carry += u64(digits) * u64(u32(mantissa >> 32 * i)) + u64(product[k]);
      product[k] = u32(carry);
      carry >>= 32;
    }
  }
  const u64 high = pack64(uvec2(product[4], product[5])) << 2 | u64(product[3] >> 30);
  const u64 flip = u64(i64(high) >> 63);
  return Turns((product[5] + 0x20000000) >> 30, flip != 0, high ^ flip, pack64(uvec2(product[2], product[3])) << 2 ^ flip);
}

// ---- Functions ----

// T has `digits` stored digits. The series stop at these powers, where the next is below rounding.
#define REAL(T, U, from_bits, digits, bias, growth_terms, log_terms, sine_terms)                   \
  bool op_less(T a, T b) { return a < b; }                                                         \
  T op_max(T a, T b) { return a > b || isnan(a) ? a : b; }                                         \
  T op_recip(T x) { return 1 / x; }                                                                \
  T op_sqrt(T x) { return sqrt(x); }                                                               \
  T op_rsqrt(T x) { return inversesqrt(x); }                                                       \
  T op_floor(T x) { return floor(x); }                                                             \
  T op_round(T x) { return roundEven(x); }                                                         \
  T multiply_add(T a, T b, T c) { return fma(a, b, c); }                                           \
  T with_sign(T size, T x) { return from_bits(bits_of(size) | bits_of(x) & ~(~U(0) >> 1)); }       \
  T scaled(T x, i32 n) {                                                                           \
    precise T result = x * from_bits(U(bias + (n >> 1)) << digits) * from_bits(U(bias + n - (n >> 1)) << digits); \
    return result;                                                                                 \
  }                                                                                                \
  /* |x| = mantissa * 2^exponent */                                                                \
  i32 exponent_of(T x) { return max(i32(bits_of(x) << 1 >> (digits + 1)), 1) - bias - digits; }    \
  u64 mantissa_of(T x) { return u64((bits_of(x) << 1 >> 1) - (U(exponent_of(x) + bias + digits - 1) << digits)); } \
  /* 2^f - 1, for f within a half of 0. */                                                         \
  T growth(T f) {                                                                                  \
    const T t = f * T(0.693147180559945309lf);                                                     \
    T p = 1;                                                                                       \
    [[unroll]] for (i32 k = growth_terms; k > 1; k--) p = fma(p, t * (1 / T(k)), T(1));            \
    return p * t;                                                                                  \
  }                                                                                                \
  T op_exp2(T x) {                                                                                 \
    precise T bounded = clamp(x, T(2 - 2 * bias), T(2 * bias)), n = roundEven(bounded), f = bounded - n; \
    return isnan(x) ? x : scaled(growth(f) + 1, i32(n));                                           \
  }                                                                                                \
  T quick_exp2(T x) { return op_exp2(x); }                                                         \
  T scaled_div(T a, T b) { return a / b; }                                                         \
  T correction(T lost) { return isnan(lost) || isinf(lost) || lost == 0 ? T(-0.0) : lost; }        \
  T lost_by_adding(T a, T b, T sum) {                                                              \
    precise T lost = (a - (sum - (sum - a))) + (b - (sum - a));                                    \
    return correction(lost);                                                                       \
  }                                                                                                \
  T op_tanh(T x) {                                                                                 \
    precise T y = min(abs(x), T(20)) * T(2.88539008177792681lf), n = roundEven(y), f = y - n;      \
    const T power = from_bits(U(bias + i32(n)) << digits), grown = fma(growth(f), power, power - 1); \
    return isnan(x) ? x : with_sign(grown > 1e4 ? 1 - 2 / (grown + 2) : grown / (grown + 2), x);   \
  }                                                                                                \
  /* log2(m) = 2 atanh((m - 1) / (m + 1)) / ln 2, for m within a factor of sqrt(2) of 1. */        \
  T op_log2(T x) {                                                                                 \
    const U infinity = U(2 * bias + 1) << digits, whole = bits_of(T(mantissa_of(x)));              \
    const i32 n = i32((whole - bits_of(T(0.707106781186547524lf))) >> digits);                     \
    precise T m = from_bits(whole - (U(n) << digits)), s = (m - 1) / (m + 1), p = 0;               \
    [[unroll]] for (i32 k = log_terms; k > 1; k -= 2) p = (p + 1 / T(k)) * (s * s);                \
    precise T t = s * T(2.88539008177792681lf), result = fma(t, p, t) + T(n + exponent_of(x));     \
    return bits_of(x) << 1 == 0 ? -from_bits(infinity) : bits_of(x) > infinity ? from_bits(infinity | infinity >> 1) : isinf(x) ? x : result; \
  }                                                                                                \
  /* The sine of |x| plus so many quarter turns. */                                                \
  T sine(T x, u32 quarters) {                                                                      \
    precise T t = abs(x);                                                                          \
    if (t > 0.78) {                                                                                \
      const Turns turns = in_turns(mantissa_of(x), exponent_of(x));                                \
      t = scaled(T(turns.high) + scaled(T(turns.low), -64), -64) * T(1.57079632679489662lf);       \
      t = turns.short_of_it ? -t : t;                                                              \
      quarters += turns.whole;                                                                     \
    }                                                                                              \
    const bool cosine = (quarters & 1) != 0;                                                       \
    T p = 1;                                                                                       \
    [[unroll]] for (i32 k = sine_terms; k > 0; k -= 2)                                             \
      p = fma(p, t * t * (cosine ? -1 / T(k * (k - 1)) : -1 / T(k * (k + 1))), T(1));              \
    p *= cosine ? 1 : t;                                                                           \
    return isinf(x) || isnan(x) ? from_bits(~U(0)) : (quarters & 2) != 0 ? -p : p;                 \
  }                                                                                                \
  T op_cos(T x) { return sine(x, 1); }                                                             \
  T op_sin(T x) { return from_bits(bits_of(sine(x, 0)) ^ bits_of(with_sign(T(0), x))); }           \
  /* Exact, by long division. */                                                                   \
  T op_mod(T a, T b) {                                                                             \
    if (isinf(a) || isnan(a) || isnan(b) || mantissa_of(b) == 0) return from_bits(~U(0));          \
    if (bits_of(a) << 1 < bits_of(b) << 1) return a;                                               \
    u64 rest = mantissa_of(a) % mantissa_of(b);                                                    \
    for (i32 left = exponent_of(a) - exponent_of(b); left > 0; left -= 10)                         \
      rest = (rest << min(left, 10)) % mantissa_of(b);                                             \
    return with_sign(scaled(T(rest), exponent_of(b)), a);                                          \
  }
REAL(f32, u32, uintBitsToFloat, 23, 127, 8, 11, 10)
REAL(f64, u64, uint64BitsToDouble, 52, 1023, 14, 23, 18)
