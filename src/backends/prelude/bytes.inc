// For every target, on top of its halves: floats of 8 bits, and words that hold four bytes.

// The mantissa has M bits, and `top` is the code of everything that is too large.
template <int M, u32 bias, u32 top, class X> FUNCTION auto to_byte_float(X x) {
  using U = like<u32, X>;
  constexpr u32 anchor = (127 + 24 - bias - M) << 23;  // Adding it leaves a subnormal in the low bits.
  const U bits = bitcast<U>(x);
  const U size = bits & 0x7fffffff;
  const U subnormal = bitcast<U>(bitcast<X>(size) + bitcast<f32>(anchor)) - anchor;
  const U normal = (size - ((127 - bias) << 23) + (1 << (22 - M)) - 1 + (size >> (23 - M) & 1)) >> (23 - M);
  const U code = size < (128 - bias) << 23 ? subnormal : normal;
  return convert<u8>((bits >> 24 & 0x80) | (size > 0x7f800000 ? U{} + 0x7f : code > top ? U{} + top : code));
}
template <class X> FUNCTION auto to_e4m3(X x) { return to_byte_float<3, 7, 0x7e>(x); }
template <class X> FUNCTION auto to_e5m2(X x) { return to_byte_float<2, 15, 0x7c>(x); }
template <class X> FUNCTION auto from_e5m2(X x) { return from_f16(convert<u16>(convert<u16>(x) << 8)); }
// Over 256 it is an f16. Only a NaN's digits carry into the exponent's top bit.
template <class X> FUNCTION auto from_e4m3(X x) {
  const auto bits = convert<u16>(x) << 7;
  const auto size = bits & 0x3f80;
  return from_f16(convert<u16>(size | ((size + 0x80) & 0x4000) | (bits & 0x4000) << 1)) * 256;
}

#ifndef HAS_DOTS
template <class T> FUNCTION i32 dot_add(i32 a, T b, i32 sum) {
  for (int at = 0; at < 32; at += 8) sum += i8(a >> at) * (T(-1) < 0 ? i8(b >> at) : u8(b >> at));
  return sum;
}
FUNCTION i32 dot_add(i32 a, u64 b, i32 sum) {
  for (int at = 0; at < 32; at += 8) sum += i8(a >> at) * i16(b >> 2 * at);
  return sum;
}
#endif
template <class A, class B> FUNCTION A op_dot(A a, B b) { return dot_add(a, b, A{}); }
