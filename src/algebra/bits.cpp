#include "algebra/bits.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

namespace snell {
namespace {

// ---- Where each bit of an integer comes from ----

/// A zero, an unknown, or the bit of a parameter at `address`, which counts bits. Or its inverse.
struct Bit {
  static constexpr int constant = -1, unknown = -2;
  int param = constant;
  bool inverted = false;
  Expr address;

  bool operator==(const Bit&) const = default;
  Bit operator~() const { return {param, !inverted, address}; }
  Bit operator+(const Expr& by) const { return {param, inverted, param < 0 ? 0 : address + by}; }
};

/// Lowest first. The last one is the sign, which all higher bits repeat.
using Bits = std::vector<Bit>;

Bit bit_at(const Bits& x, int64_t j) { return j < 0 ? Bit() : j < std::ssize(x) ? x[j] : x.back(); }

/// `c ? a : b`. Every other operation on bits is made of this one.
Bit choose(const Bit& c, Bit a, Bit b) {
  if (c.param == Bit::constant) return c.inverted ? a : b;
  if (c.param >= 0 && (a == c || a == ~c)) a = {.inverted = a == c};
  if (c.param >= 0 && (b == c || b == ~c)) b = {.inverted = b != c};
  if (a.param == Bit::constant && a == ~b) return a.inverted ? c : ~c;
  return a == b ? a : Bit{Bit::unknown};
}

Bit operator^(const Bit& a, const Bit& b) { return choose(a, ~b, b); }

/// Bit `j` of a shift. The count may vary, if all the bits that it can pick lie in a row in memory.
Bit shifted_bit(const Term& shift, const Bits& x, const Bits& count, int j) {
  if (count.size() > 7 || count.back() != Bit()) return {Bit::unknown};
  int most = 0;
  for (int i = 0; i < std::ssize(count); i++) most |= (count[i] != Bit()) << i;
  const bool is_known = std::ranges::count(count, Bit::constant, &Bit::param) == std::ssize(count);
  const Expr by = is_known ? most : clamped(shift->operands[1], most + 1);
  const Expr from = shift->op == Op::ShiftRight ? j + by : j - by;
  const Bit first = bit_at(x, from.min());
  for (int64_t i = from.min() + 1; i <= from.max(); i++) {
    if (bit_at(x, i) != first + (i - from.min())) return {Bit::unknown};
  }
  return first + (from - from.min());
}

/// Bit `j` of a term whose operands have the bits `x`. An addition passes `carry` from bit to bit.
Bit bit_of(const Term& term, const std::vector<Bits>& x, int j, Bit& carry) {
  if (term->kind == Kind::Literal) return {.inverted = (term->value.bits >> j & 1) != 0};
  if (term->kind == Kind::Load && is_integer(term->type))
    return {term->id, false, term->index[0] * (8 * size_of(term->type)) + j};
  if (term->kind == Kind::Index && term->index[0].min() >= 0) {
    const Expr bit = term->index[0].max() >> j == 0 ? 0 : term->index[0] / (int64_t{1} << j) % 2;
    return {bit.constant() ? Bit::constant : Bit::unknown, bit == 1};
  }
  if (term->kind != Kind::Map) return {Bit::unknown};
  const Op op = term->op;
  const Bit a = bit_at(x.front(), j), b = bit_at(x.back(), j);
  if ((op == Op::Cast || op == Op::Bitcast) && is_integer(term->type)) return a;
  if (op == Op::And) return choose(a, b, Bit());
  if (op == Op::Or) return choose(a, ~Bit(), b);
  if (op == Op::Xor) return a ^ b;
  if (op == Op::Add) return a ^ b ^ std::exchange(carry, choose(a ^ b, carry, a));
  if (op == Op::ShiftLeft || op == Op::ShiftRight) return shifted_bit(term, x[0], x[1], j);
  // Only powers of two are followed. A term that is not a literal has the value 0.
  const bool swapped = op == Op::Mul && term->operands[0]->kind == Kind::Literal;
  const int64_t factor = (swapped ? term->operands[0] : term->operands.back())->value.bits;
  const int power = std::countr_zero<uint64_t>(factor);
  if (factor <= 0 || factor != int64_t{1} << power) return {Bit::unknown};
  if (op == Op::Mul) return bit_at(x[swapped], j - power);
  if (op == Op::Div && x[0].back() == Bit()) return bit_at(x[0], j + power);
  if (op == Op::Mod && x[0].back() == Bit()) return j < power ? a : Bit();
  return {Bit::unknown};
}

/// The bits of a term, without needless copies of the sign. `known` holds earlier results.
Bits bits_of(const Term& term, std::unordered_map<Hash, Bits>& known) {
  if (is_float(term->type)) return {{Bit::unknown}};
  if (known.contains(term->hash)) return known[term->hash];
  std::vector<Bits> operands;
  for (const Term& operand : term->operands) operands.push_back(bits_of(operand, known));
  Bits bits;
  Bit carry;
  for (size_t j = 0; j < 8 * size_of(term->type); j++)
    bits.push_back(bit_of(term, operands, j, carry));
  if (!is_signed(term->type)) bits.emplace_back();
  while (bits.size() > 1 && bits.back() == bits.end()[-2]) bits.pop_back();
  return known[term->hash] = bits;
}

// ---- Four integers at a time ----

/// One bit whose address is an expression in `axis`, and which is `values[i]` where the axis is i.
/// It is unknown unless each binary digit of the axis adds a fixed step to the address.
Bit bit_along(const Expr& axis, const Bits& values) {
  const auto step = [&](size_t i) { return values[i].address - values[0].address; };
  for (size_t i = 1; i < values.size(); i++) {
    if (values[i] != values[i & (i - 1)] + step(i & -i)) return {Bit::unknown};
  }
  Bit bit = values[0];
  // Neighbouring digits whose steps double are taken together, as one digit from `low` to `high`.
  for (size_t low = 1, high = 2; low < values.size(); high *= 2) {
    if (high < values.size() && step(high) == step(low) * (high / low)) continue;
    bit = bit + axis / low % (high / low) * step(low);
    low = high;
  }
  return bit;
}

/// The range that so many bits allow, and the flips of the sign that make it start at zero.
Bytes range_of(const Bits& x) {
  const int64_t end = int64_t{1} << std::min<size_t>(x.size() - 1, 16);
  const int64_t least = x.back() == Bit() ? 0 : -end;
  return {.flips = static_cast<uint32_t>(-least) * 0x01010101, .least = least, .most = end - 1};
}

/// Sorts a block's elements by where their lowest loaded bits lie: those that are `pitch` bits
/// apart come together, through all the words, so that one wide load serves neighbours. Returns the
/// new position of element `within`. If that is not an expression, the elements keep their order.
Expr sort_elements(std::vector<Bits>& elements, const Expr& within, int pitch) {
  const auto is_loaded = [](const Bit& bit) { return bit.param >= 0; };
  std::set<std::tuple<int64_t, int64_t, size_t>> order;
  for (const Bits& bits : elements) {
    const int64_t at = offset_of(std::ranges::max(bits, {}, is_loaded).address);
    order.emplace(at % pitch, at, order.size());
  }
  Bits places(elements.size());
  std::vector<Bits> sorted;
  for (const size_t i : std::views::elements<2>(order)) {
    places[i] = {.param = 0, .address = sorted.size()};
    sorted.push_back(elements[i]);
  }
  const Bit place = bit_along(within, places);
  if (is_loaded(place)) elements = sorted;
  return is_loaded(place) ? place.address : within;
}

Term shifted(Op op, const Term& x, const Expr& count) {
  return count == 0 ? x : map(op, {x, cast(x->type, index_term(count))});
}

/// As `as_bytes`, for loaded bits. Each integer takes `pitch` bits of a word, which is 8 or 4.
std::optional<Bytes> loaded_fields(const Term& term, const Expr& within, const Expr& word,
                                   int pitch, const Kernel& kernel) {
  std::unordered_map<Hash, Bits> known;
  std::vector<Bits> elements;
  Bytes bytes;
  for (int64_t i = 0; i < extent_of(within).max(); i++) {
    const Bytes own =
        range_of(elements.emplace_back(bits_of(substitute(term, {{id_of(within), i}}), known)));
    if (i == 0) bytes = own;
    if (own.least != bytes.least || own.most != bytes.most || (own.most - own.least) >> pitch != 0)
      return std::nullopt;
  }
  bytes.position = sort_elements(elements, within, pitch);
  // Bits that come from the same word by the same shift share a mask.
  std::map<Hash, std::pair<Term, uint32_t>> fields;
  for (int to = 0; to < 32; to++) {
    if ((bytes.most - bytes.least) >> to % pitch == 0) continue;
    Bits column;
    for (size_t i = to / pitch; i < elements.size(); i += 32 / pitch)
      column.push_back(bit_at(elements[i], to % pitch));
    const Bit bit = bit_along(word, column);
    if (bit.param == Bit::unknown) return std::nullopt;
    bytes.flips ^= uint32_t{bit.inverted} << to;
    if (bit.param == Bit::constant) continue;
    // A word may hold more than this block, but must not reach past the end of the parameter.
    const Param& param = kernel.params[bit.param];
    if (known_divisor(numel(param.shape)) * size_of(param.type) % 4 != 0) return std::nullopt;
    const int size = size_of(param.type) == 8 ? 64 : 32;
    const Term loaded = load(bit.param, size == 64 ? DType::U64 : DType::U32, {bit.address / size});
    // Only the shift to the right may vary from word to word.
    const Expr right = bit.address % size - to;
    const int64_t left = std::max<int64_t>(-right.min(), 0);
    const Term lowered = cast(DType::U32, shifted(Op::ShiftRight, loaded, right + left));
    const Term field = shifted(Op::ShiftLeft, lowered, left);
    fields[field->hash] = {field, fields[field->hash].second | 1u << to};
  }
  for (const auto& [field, mask] : std::views::values(fields)) {
    const Term masked = mask == ~0u ? field : map(Op::And, {field, number(DType::U32, mask)});
    bytes.word = bytes.word ? map(Op::Or, {bytes.word, masked}) : masked;
  }
  return bytes.word ? std::optional(bytes) : std::nullopt;
}

}  // namespace

std::optional<Bytes> as_bytes(const Term& term, const Expr& within, const Expr& word,
                              const Derivation& derivation) {
  std::unordered_map<Hash, Bits> known;
  const Bits bits = bits_of(term, known);
  const Atom* entry = as_atom(bits[0].address / 8);
  if (!entry || entry->kind != Atom::Kind::Loaded || entry->a != 16)
    return loaded_fields(term, within, word, 8, derivation.kernel);
  // The integer is the low bits of a table's entry.
  Bytes bytes = range_of(bits);
  const int64_t mask = bytes.most - bytes.least;
  for (int j = 0; mask >> j != 0; j++) {
    if (j == 8 || bits[j] != Bit{bits[0].param, false, bits[0].address / 8 * 8 + j})
      return std::nullopt;
  }
  const bool in_halves = derivation.target.dots.looks_up_halves && mask < 128;
  const Expr run = extent_of(word) / (in_halves ? 2 : 1);
  const auto entries =
      loaded_fields(term_of(*entry), within, word % run, in_halves ? 4 : 8, derivation.kernel);
  if (!entries || entries->least < 0 || entries->most > 15) return std::nullopt;
  const auto table = [&](int half) {
    const Term masks = literal(DType::U64, {static_cast<int64_t>(mask * 0x0101010101010101u)});
    return map(Op::And, {load(bits[0].param, DType::U64, {half}), masks});
  };
  const Op op = in_halves ? Op::LookupHalves : Op::Lookup;
  const Term found = map(op, {table(0), table(1), entries->value()});
  bytes.word = cast(DType::U32, shifted(Op::ShiftRight, found, word / run * 32));
  // A lookup of eight entries gives two words, which are `run` words apart in the block.
  const Expr at = entries->position;
  bytes.position = in_halves ? (at / 4 % 2 * run + at / 8) * 4 + at % 4 : at;
  return bytes;
}

}  // namespace snell
