#include "graph/scalar.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "graph/base.hpp"

namespace snell {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

int bits_of(DType type) { return static_cast<int>(8 * size_of(type)); }

/// Rounds to `digits` binary digits, ties to even, with subnormals below 2^(1 - bias).
double round_float(double x, int digits, int bias, double overflow) {
  if (!std::isfinite(x) || x == 0) return x;
  const int unit = std::max(std::ilogb(x), 1 - bias) - (digits - 1);
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(x, -unit)), unit);
  return std::abs(rounded) >= overflow ? std::copysign(infinity, x) : rounded;
}

uint64_t encode(DType type, Scalar value) {
  const double x = value.real();
  if (type == DType::F32) return std::bit_cast<uint32_t>(static_cast<float>(x));
  if (type == DType::BF16) return std::bit_cast<uint32_t>(static_cast<float>(x)) >> 16;
  if (type == DType::E5M2) return encode(DType::F16, value) >> 8;
  if (type == DType::E4M3)  // Divided by 256, it is an f16 whose exponent's top bit is 0.
    return (std::signbit(x) ? 0x80 : 0) |
           (std::isnan(x) ? 0x7f : encode(DType::F16, Scalar::from_real(std::abs(x) / 256)) >> 7);
  if (type != DType::F16) return value.bits;
  const uint64_t sign = std::signbit(x) ? 0x8000 : 0;
  if (!std::isfinite(x)) return sign | (std::isnan(x) ? 0x7e00 : 0x7c00);
  // Scaling by 2^-112 lines an f32's exponent up with an f16's, subnormals included.
  return sign | std::bit_cast<uint32_t>(static_cast<float>(std::abs(x) * 0x1p-112)) >> 13;
}

Scalar decode(DType type, uint64_t bits) {
  const auto as_float = [](uint64_t word) {
    return std::bit_cast<float>(static_cast<uint32_t>(word));
  };
  if (type == DType::F32) return Scalar::from_real(as_float(bits));
  if (type == DType::BF16) return Scalar::from_real(as_float(bits << 16));
  if (type == DType::E5M2) return decode(DType::F16, bits << 8);
  if (type == DType::E4M3) {
    const double size = (bits & 0x7f) == 0x7f ? NAN : decode(DType::F16, (bits & 0x7f) << 7).real();
    return Scalar::from_real(size * (bits & 0x80 ? -256 : 256));
  }
  if (type != DType::F16) return fit(type, {static_cast<int64_t>(bits)});
  const uint64_t rest = bits & 0x7fff;
  const double size = rest < 0x7c00    ? as_float(rest << 13) * 0x1p112
                      : rest == 0x7c00 ? infinity
                                       : NAN;
  return Scalar::from_real(bits & 0x8000 ? -size : size);
}

Scalar cast(DType to, DType from, Scalar x) {
  if (to == DType::F32 && from == DType::I64) return Scalar::from_real(static_cast<float>(x.bits));
  if (is_float(to) || is_float(from)) return make_scalar(to, to_double(from, x));
  return fit(to, x);
}

double max_or_nan(double a, double b) { return a > b || std::isnan(a) ? a : b; }

template <class Integer>
uint64_t apply_integer(Op op, Integer a, Integer b, int bits) {
  const auto x = static_cast<uint64_t>(a);
  const auto y = static_cast<uint64_t>(b);
  const bool minus_one = std::is_signed_v<Integer> && y == ~uint64_t{0};
  const bool shifts_out = y >= static_cast<uint64_t>(bits);
  switch (op) {
    case Op::Add:
      return x + y;
    case Op::Mul:
      return x * y;
    case Op::Div:
      return b == 0 ? 0 : minus_one ? -x : a / b;
    case Op::Mod:
      return b == 0 || minus_one ? 0 : a % b;
    case Op::Max:
      return std::max(a, b);
    case Op::And:
      return x & y;
    case Op::Or:
      return x | y;
    case Op::Xor:
      return x ^ y;
    case Op::ShiftLeft:
      return shifts_out ? 0 : x << y;
    case Op::ShiftRight:
      return shifts_out ? a >> 63 >> 1 : a >> y;
    default:
      throw InternalError("internal error: not a function of integers");
  }
}

Scalar apply_to_bytes(Op op, DType last, std::span<const Scalar> x) {
  int64_t result = 0;
  for (int at = 0; at < 32; at += 8) {
    const int64_t byte =
        last == DType::U64
            ? fit(DType::I16, {x.back().bits >> 2 * at}).bits
            : fit(is_signed(last) ? DType::I8 : DType::U8, {x.back().bits >> at}).bits;
    result += op == Op::Dot ? byte * fit(DType::I8, {x[0].bits >> at}).bits
                            : (x[byte / 8 % 2].bits >> byte % 8 * 8 & 255) << at;
  }
  return {result};
}

Scalar multiply_add_pairs(DType type, std::span<const Scalar> x) {
  uint64_t result = 0;
  for (const int at : {0, 16}) {
    const auto half = [&](int i) { return decode(type, x[i].bits >> at & 0xffff).real(); };
    result |= encode(type, make_scalar(type, half(0) * half(1) + half(2))) << at;
  }
  return {static_cast<int64_t>(result)};
}

}  // namespace

const OpInfo& info(Op op) {
  using enum OpInfo::Domain;
  static constexpr OpInfo table[] = {
      {"log2", 1, Float, true, 20, [](double a, double) { return std::log2(a); }},
      {"exp2", 1, Float, true, 8, [](double a, double) { return std::exp2(a); }},
      {"sin", 1, Float, true, 40, [](double a, double) { return std::sin(a); }},
      {"sqrt", 1, Float, true, 8, [](double a, double) { return std::sqrt(a); }},
      {"recip", 1, Float, true, 8, [](double a, double) { return 1 / a; }},
      {"add", 2, Any, true, 1, [](double a, double b) { return a + b; }},
      {"mul", 2, Any, true, 1, [](double a, double b) { return a * b; }},
      {"div", 2, Any, true, 10, [](double a, double b) { return a / b; }},
      {"mod", 2, Any, false, 30, [](double a, double b) { return std::fmod(a, b); }},
      {"less", 2, Any, false, 1},
      {"select", 3, Any, true, 1},
      {"bit_and", 2, Integer, true, 1},
      {"bit_or", 2, Integer, true, 1},
      {"bit_xor", 2, Integer, true, 1},
      {"shift_left", 2, Integer, true, 1},
      {"shift_right", 2, Integer, true, 1},
      {"cast", 1, Any, false, 1},
      {"bitcast", 1, Any, false, 1},
      {"floor", 1, Float, false, 1, [](double a, double) { return std::floor(a); }},
      {"round", 1, Float, false, 1, [](double a, double) { return std::nearbyint(a); }},
      {"max", 2, Any, true, 1, max_or_nan},
      {"equal", 2, Any, false, 1},
      {"cos", 1, Float, true, 40, [](double a, double) { return std::cos(a); }},
      {"tanh", 1, Float, true, 20, [](double a, double) { return std::tanh(a); }},
      {"rsqrt", 1, Float, true, 8, [](double a, double) { return 1 / std::sqrt(a); }},
      {"dot", 2, Integer, true, 1},
      {"lookup", 3, Integer, true, 2},
      {"lookup_halves", 3, Integer, true, 4},
      {"two_f16s", 1, Float, false, 1},
      {"two_bf16s", 1, Float, false, 1},
      {"multiply_add_f16s", 3, Integer, true, 1},
      {"multiply_add_bf16s", 3, Integer, true, 1},
  };
  static_assert(std::size(table) == static_cast<size_t>(Op::MultiplyAddBF16s) + 1);
  return table[static_cast<size_t>(op)];
}

Scalar fit(DType type, Scalar value) {
  if (type == DType::F64) return value;
  if (type == DType::F32) return Scalar::from_real(static_cast<float>(value.real()));
  if (type == DType::F16) return Scalar::from_real(round_float(value.real(), 11, 15, 0x1p16));
  if (type == DType::BF16) return Scalar::from_real(round_float(value.real(), 8, 127, 0x1p128));
  if (type == DType::E5M2) return Scalar::from_real(round_float(value.real(), 3, 15, 0x1p16));
  if (type == DType::E4M3)
    return Scalar::from_real(round_float(std::clamp(value.real(), -448.0, 448.0), 4, 7, 512));
  if (type == DType::Bool) return {value.bits != 0};
  const int spare = 64 - bits_of(type);
  const uint64_t high = static_cast<uint64_t>(value.bits) << spare;
  return {is_signed(type) ? static_cast<int64_t>(high) >> spare
                          : static_cast<int64_t>(high >> spare)};
}

Scalar make_scalar(DType type, double value) {
  if (is_float(type)) return fit(type, Scalar::from_real(value));
  if (type == DType::Bool) return {value != 0};
  if (value >= 0x1p63 && value < 0x1p64)
    return fit(type, {static_cast<int64_t>(static_cast<uint64_t>(value))});
  return fit(type, {value >= -0x1p63 && value < 0x1p63 ? static_cast<int64_t>(value) : 0});
}

double to_double(DType type, Scalar value) {
  if (is_float(type)) return value.real();
  return is_signed(type) ? static_cast<double>(value.bits)
                         : static_cast<double>(static_cast<uint64_t>(value.bits));
}

std::string to_string(DType type, Scalar value) {
  if (is_float(type)) return fmt::format("{:g}", value.real());
  return is_signed(type) ? std::to_string(value.bits)
                         : std::to_string(static_cast<uint64_t>(value.bits));
}

Scalar identity(Op op, DType type) {
  if (op != Op::Max) return make_scalar(type, op == Op::Mul ? 1 : 0);
  if (is_float(type)) return Scalar::from_real(-infinity);
  return {is_signed(type) ? std::numeric_limits<int64_t>::min() >> (64 - bits_of(type)) : 0};
}

Scalar apply(Op op, DType result, DType operand, std::span<const Scalar> x) {
  const Scalar a = x.front();
  const Scalar b = x.back();
  const auto unsigned_a = static_cast<uint64_t>(a.bits);
  const auto unsigned_b = static_cast<uint64_t>(b.bits);
  if (op == Op::Select) return a.bits ? x[1] : x[2];
  if (op == Op::LookupHalves) {
    int64_t entries = 0;
    for (int half = 0; half < 8; half++) {
      const int64_t entry = x[2].bits >> 4 * half & 15;
      entries |= (x[entry / 8].bits >> entry % 8 * 8 & 127) << 8 * half;
    }
    return {entries};
  }
  if (op == Op::Dot || op == Op::Lookup) return apply_to_bytes(op, operand, x);
  if (op == Op::TwoF16s || op == Op::TwoBF16s) {
    const DType half = op == Op::TwoF16s ? DType::F16 : DType::BF16;
    return {static_cast<int64_t>(encode(half, fit(half, a)) * 0x10001)};
  }
  if (op == Op::MultiplyAddF16s) return multiply_add_pairs(DType::F16, x);
  if (op == Op::MultiplyAddBF16s) return multiply_add_pairs(DType::BF16, x);
  if (op == Op::Cast) return cast(result, operand, a);
  if (op == Op::Bitcast) return decode(result, encode(operand, fit(operand, a)));
  if (op == Op::Equal) return {is_float(operand) ? a.real() == b.real() : a == b};
  if (op == Op::LessThan) {
    return {is_float(operand)    ? a.real() < b.real()
            : is_signed(operand) ? a.bits < b.bits
                                 : unsigned_a < unsigned_b};
  }
  if (is_float(result)) {
    ensure(info(op).on_floats, "not a function of floats");
    return Scalar::from_real(info(op).on_floats(a.real(), b.real()));
  }
  const uint64_t bits = is_signed(result)
                            ? apply_integer(op, a.bits, b.bits, bits_of(result))
                            : apply_integer(op, unsigned_a, unsigned_b, bits_of(result));
  return fit(result, {static_cast<int64_t>(bits)});
}

static_assert(std::endian::native == std::endian::little);

Scalar read_element(DType type, const void* data, int64_t index) {
  uint64_t bits = 0;
  std::memcpy(&bits, static_cast<const char*>(data) + index * size_of(type), size_of(type));
  return decode(type, bits);
}

void write_element(DType type, void* data, int64_t index, Scalar value) {
  const uint64_t bits = encode(type, fit(type, value));
  std::memcpy(static_cast<char*>(data) + index * size_of(type), &bits, size_of(type));
}

}  // namespace snell
