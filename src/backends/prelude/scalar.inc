// The start of every prelude: the types, and the scalar functions with the interpreter's meanings.
// It needs FUNCTION to be defined. No header is included, so that a kernel compiles quickly.
using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
// Floats of under 32 bits are only ever moved and converted.
using e4m3 = u8;
using e5m2 = u8;
using f16 = u16;
using bf16 = u16;

template <int N, int Alignment = 8> struct alignas(Alignment) Words { u64 at[N]; };

// The type in which arithmetic on T wraps.
template <class T> struct Wrapping { using type = u32; };
template <> struct Wrapping<i64> { using type = u64; };
template <> struct Wrapping<u64> { using type = u64; };
template <class T> using wrapping = typename Wrapping<T>::type;

// T, as a scalar or a SIMD register as X is.
template <class T, class X> struct Like { using type = T; };
template <class T, class X> using like = typename Like<T, X>::type;

template <class To, class From> FUNCTION To bitcast(From x) {
  union { From from; To to; } both = {x};
  return both.to;
}
template <class To, class From> FUNCTION To convert(From x) { return To(x); }
template <class T> FUNCTION bool nonzero(T x) { return x != 0; }

template <class T> FUNCTION T op_add(T a, T b) { return T(wrapping<T>(a) + wrapping<T>(b)); }
template <class T> FUNCTION T op_mul(T a, T b) { return T(wrapping<T>(a) * wrapping<T>(b)); }
template <class T> FUNCTION bool is_minus_one(T x) { return T(-1) < 0 && x == T(-1); }
template <class T> FUNCTION T op_div(T a, T b) { return b == 0 ? 0 : is_minus_one(b) ? op_mul(a, b) : T(a / b); }
template <class T> FUNCTION T op_mod(T a, T b) { return b == 0 || is_minus_one(b) ? 0 : T(a % b); }
template <class T> FUNCTION T op_shift_left(T a, T b) { return wrapping<T>(b) < 8 * sizeof(T) ? T(wrapping<T>(a) << b) : 0; }
template <class T> FUNCTION T op_shift_right(T a, T b) { return wrapping<T>(b) < 8 * sizeof(T) ? T(a >> b) : T(a < 0 ? -1 : 0); }
template <class T> FUNCTION bool op_less(T a, T b) { return a < b; }
template <class T> FUNCTION bool op_equal(T a, T b) { return a == b; }
template <class T> FUNCTION T op_select(bool c, T a, T b) { return c ? a : b; }
template <class T> FUNCTION T op_max(T a, T b) { return (a > b) | (a != a) ? a : b; }
template <class T> FUNCTION T op_min(T a, T b) { return a < b ? a : b; }
template <class T> FUNCTION T op_recip(T x) { return 1 / x; }
// What rounding has lost, to be added back. If that is 0 or not finite it is -0, which adds nothing.
template <class T> FUNCTION T correction(T lost) { return (lost - lost == 0) & (lost != 0) ? lost : -T{}; }
// It is exact, whichever addend is the larger (Knuth's two-sum).
template <class T> FUNCTION T lost_by_adding(T a, T b, T sum) { return correction((a - (sum - (sum - a))) + (b - (sum - a))); }

// For indices: the divisor is positive.
template <class T> FUNCTION T unsigned_div(T a, T b) { return T(wrapping<T>(a) / wrapping<T>(b)); }
template <class T> FUNCTION T unsigned_mod(T a, T b) { return T(wrapping<T>(a) % wrapping<T>(b)); }
template <class T> FUNCTION T floor_div(T a, T b) { return a < 0 ? ~(~a / b) : a / b; }
template <class T> FUNCTION T floor_mod(T a, T b) { return a - floor_div(a, b) * b; }
