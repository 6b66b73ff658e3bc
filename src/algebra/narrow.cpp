// narrow: a contraction with small integers runs on dot instructions, four bytes at a time. An
// earlier stage scales the other operand into integers too, block by block.
//
//   Σ (s·q + m)·x  →  Σ over blocks of  s·u·Σ q·round(x / u)  +  m·u·Σ round(x / u)
#include <algorithm>
#include <cmath>

#include "algebra/contraction.hpp"
#include "algebra/rewrites.hpp"

namespace snell {
namespace {

using enum DType;

// Above the axis ids that a Rewriter uses.
constexpr int block_id = 600, within_id = 601, word_id = 602, byte_id = 603;
constexpr int digit_bits = 7;

Term times(const Term& a, const Term& b) { return map(Op::Mul, {a, b}); }
Term plus(const Term& a, const Term& b) { return !a ? b : !b ? a : map(Op::Add, {a, b}); }
Term repeated(const Term& byte) { return times(cast(U32, byte), number(U32, 0x01010101)); }

/// A term's four values along an axis, as the bytes of a u32.
struct Bytes {
  Term word;
  int64_t least = 0, most = 255;

  bool fits(DType type, int64_t shift = 0) const {
    const auto holds = [&](int64_t x) { return fit(type, {x}).bits == x; };
    return holds(least + shift) && holds(most + shift) && (is_signed(type) || least + shift >= 0);
  }
};

std::optional<Bytes> as_bytes(const Term& term, const Expr& axis);

std::optional<Bytes> loaded_bytes(const Term& term, const Expr& axis) {
  const int64_t least = is_signed(term->type) ? -128 : 0;
  const Expr start = term->index[0] - axis;
  if (known_divisor(start) % 4 == 0 && !depends_on(index_term(start), axis))
    return Bytes{load(term->id, U32, {start / 4}), least, least + 255};
  const Atom* entry = as_atom(term->index[0]);
  if (!entry || entry->kind != Atom::Kind::Loaded || entry->a != 16) return std::nullopt;
  const auto entries = as_bytes(term_of(*entry), axis);
  if (!entries || entries->least < 0 || entries->most > 15) return std::nullopt;
  return Bytes{map(Op::Lookup, {load(term->id, U64, {0}), load(term->id, U64, {1}), entries->word}),
               least, least + 255};
}

/// Computes four values of an integer term at once, in one u32. Returns nothing unless each byte of
/// the result depends only on the same byte of the loaded words.
std::optional<Bytes> as_bytes(const Term& term, const Expr& axis) {
  if (!is_integer(term->type)) return std::nullopt;
  if (term->kind == Kind::Literal && term->value.bits >= 0 && term->value.bits < 256)
    return Bytes{repeated(term), 0, term->value.bits};
  if (!depends_on(term, axis))
    return term->type == U8 ? std::optional(Bytes{repeated(term)}) : std::nullopt;
  if (term->kind == Kind::Load)
    return size_of(term->type) == 1 ? loaded_bytes(term, axis) : std::nullopt;
  const auto a = term->kind == Kind::Map ? as_bytes(term->operands[0], axis) : std::nullopt;
  if (!a) return std::nullopt;
  if (term->op == Op::Cast || term->op == Op::Bitcast) {
    const int64_t least = is_signed(term->type) ? -128 : 0;
    if (a->fits(term->type)) return a;
    return size_of(term->type) == 1 ? std::optional(Bytes{a->word, least, least + 255})
                                    : std::nullopt;
  }
  if (a->least < 0) return std::nullopt;
  const Term& other = term->operands.back();
  if (term->op == Op::ShiftRight && !depends_on(other, axis) && size_of(other->type) <= 4) {
    // The mask drops what comes in from the next byte.
    const auto shifted = [&](const Term& x) { return map(Op::ShiftRight, {x, cast(U32, other)}); };
    return Bytes{map(Op::And, {shifted(a->word), repeated(shifted(number(U32, 255)))}), 0, a->most};
  }
  const auto b = as_bytes(other, axis);
  if (!b || b->least < 0) return std::nullopt;
  const bool by_literal = other->kind == Kind::Literal;
  const auto all_ones = [](int64_t x) { return (int64_t{1} << std::bit_width<uint64_t>(x)) - 1; };
  const int64_t most = term->op == Op::And                         ? std::min(a->most, b->most)
                       : term->op == Op::Or || term->op == Op::Xor ? all_ones(a->most | b->most)
                       : term->op == Op::Add                       ? a->most + b->most
                       : term->op == Op::Mul && by_literal         ? a->most * b->most
                       : term->op == Op::ShiftLeft && by_literal
                           ? a->most << std::min<int64_t>(b->most, 8)
                           : 256;
  const bool scales = term->op == Op::Mul || term->op == Op::ShiftLeft;
  const Bytes result{map(term->op, {a->word, scales ? cast(U32, other) : b->word}), 0, most};
  return most < 256 && result.fits(term->type) ? std::optional(result) : std::nullopt;
}

/// scale·(bytes + shift) + offset, where only the bytes vary within a block. `offset` may be null.
struct Affine {
  Bytes bytes;
  double shift = 0;
  Term scale = number(F32, 1), offset;
};

std::optional<Affine> as_affine(const Term& term, const Expr& within) {
  if (!depends_on(term, within)) return std::nullopt;
  if (is_integer(term->type)) {
    const Expr byte = make_axis(byte_id, 4);
    const Expr word = make_axis(word_id, extent_of(within) / 4);
    if (const auto bytes = as_bytes(substitute(term, {{within_id, 4 * word + byte}}), byte))
      return Affine{*bytes};
  }
  if (term->kind != Kind::Map || (term->type != F32 && !is_integer(term->type)))
    return std::nullopt;
  const bool swapped = !depends_on(term->operands[0], within);
  const Term& other = term->operands[swapped ? 0 : term->operands.size() - 1];
  std::optional<Affine> result = as_affine(term->operands[swapped], within);
  if (!result || (term->op != Op::Cast && depends_on(other, within))) return std::nullopt;
  const bool is_plain = is_number(result->scale, 1) && !result->offset;
  if (term->op == Op::Add && other->kind == Kind::Literal && is_plain) {
    result->shift += to_double(other->type, other->value);
  } else if (term->op == Op::Add && term->type == F32) {
    result->offset = plus(result->offset, other);
  } else if (term->op == Op::Mul && term->type == F32) {
    result->scale = times(result->scale, other);
    if (result->offset) result->offset = times(result->offset, other);
  } else if (term->op != Op::Cast) {
    return std::nullopt;
  }
  const bool is_whole = std::abs(result->shift) < 1024 && std::rint(result->shift) == result->shift;
  const bool is_exact =
      term->type == F32 ||
      (is_plain && is_whole && result->bytes.fits(term->type, static_cast<int64_t>(result->shift)));
  return is_exact ? result : std::nullopt;
}

/// 4-bit numbers in this order: the low nibbles of `run` words, then their high nibbles, and so on.
struct Nibbles {
  Term word, shift;
  int64_t run = 1;
};

std::optional<Nibbles> as_nibbles(const Term& numbers) {
  if (!is_map(numbers, Op::And) || !is_number(numbers->operands[1], 0x0f0f0f0f))
    return std::nullopt;
  const Term& masked = numbers->operands[0];
  if (!is_map(masked, Op::And) || !is_map(masked->operands[0], Op::ShiftRight)) return std::nullopt;
  Nibbles nibbles{masked->operands[0]->operands[0], masked->operands[0]->operands[1]};
  const std::vector<Expr>& axes = nibbles.shift->axes;
  const Term all_ones = repeated(map(Op::ShiftRight, {number(U32, 255), nibbles.shift}));
  if (axes.size() != 1 || id_of(axes[0]) != word_id || !same(masked->operands[1], all_ones))
    return std::nullopt;
  const int64_t count = extent_of(axes[0]).max();
  const auto at = [](const Term& x, int64_t word) { return substitute(x, {{word_id, word}}); };
  while (nibbles.run < count && is_number(at(nibbles.shift, nibbles.run), 0)) nibbles.run++;
  bool regular = count % (2 * nibbles.run) == 0;
  for (int64_t word = 0; regular && word < count; word++) {
    const int64_t high = word / nibbles.run % 2;
    regular = is_number(at(nibbles.shift, word), high == 1 ? 4 : 0) &&
              same(at(nibbles.word, word), at(nibbles.word, word - high * nibbles.run));
  }
  return regular ? std::optional(nibbles) : std::nullopt;
}

/// Rewrites `word` to look up all eight nibbles of a word at once, in a table of 7-bit entries.
/// That reorders the block, so this returns the new position of element `within`.
Expr look_up_nibbles(Term& word, const Expr& within) {
  if (!is_map(word, Op::And) || !is_map(word->operands[0], Op::Lookup) ||
      !is_number(word->operands[1], 0x7f7f7f7f))
    return within;
  const std::vector<Term> x = word->operands[0]->operands;
  const auto nibbles = as_nibbles(x[2]);
  if (!nibbles) return within;
  const auto masked = [](const Term& table) {
    return map(Op::And, {table, literal(U64, {0x7f7f7f7f7f7f7f7f})});
  };
  const Term all = map(Op::LookupHalves, {masked(x[0]), masked(x[1]), nibbles->word});
  word = cast(U32, map(Op::ShiftRight, {all, cast(U64, times(nibbles->shift, number(U32, 8)))}));
  const int64_t bytes = 4 * nibbles->run;
  const Expr high = within / bytes % 2;
  const Expr byte = within % 4;
  return within - high * bytes - byte + byte / 2 * bytes + byte % 2 * 2 + high;
}

class Narrower {
 public:
  Narrower(Form& form, const DotUnit& dots) : form_(form), dots_(dots) {}

  /// The sum on dot instructions. Null unless it multiplies small integers by a reused operand.
  Term narrow(const Plain& sum) {
    constexpr double least_reuse = 16;
    for (int64_t size = 256; size >= 16; size /= 2) {
      if (known_divisor(extent_of(sum.axis)) % size != 0) continue;
      const Expr block = make_axis(block_id, extent_of(sum.axis) / size);
      const Expr within = make_axis(within_id, size);
      const Term body = substitute(sum.body, {{id_of(sum.axis), block * size + within}});
      std::optional<Affine> weight;
      std::vector<Term> varying, fixed;
      for (const Term& part : factors(body)) {
        if (!weight && (weight = as_affine(part, within))) continue;
        (depends_on(part, within) ? varying : fixed).push_back(part);
      }
      if (!weight || varying.empty()) continue;
      Term x = product(F32, varying);
      for (const Term& part : fixed) {
        if (volume(group({x, part})) == volume(x)) {
          x = times(x, part);
          continue;
        }
        weight->scale = times(weight->scale, part);
        if (weight->offset) weight->offset = times(weight->offset, part);
      }
      if (least_reuse * volume(x) <= volume(body) && x->height < 2)
        return fold(Op::Add, block, block_sum(*weight, x, block, within));
    }
    return nullptr;
  }

 private:
  bool in_shorts() const { return dots_.takes_shorts && dots_.digits == 2; }

  Term block_sum(Affine weight, const Term& x, const Expr& block, const Expr& within) {
    auto& [bytes, shift, scale, offset] = weight;
    const Expr moved = dots_.looks_up_halves ? look_up_nibbles(bytes.word, within) : within;
    // Flipping the top bit converts between signed and unsigned bytes, and shifts them by 128.
    const bool flips = dots_.takes_signed ? bytes.most > 127 : bytes.least < 0;
    if (flips) bytes.word = map(Op::Xor, {bytes.word, number(U32, 0x80808080)});
    if (flips) shift += bytes.least < 0 ? -128 : 128;
    if ((bytes.least < 0) != flips || in_shorts()) bytes.word = cast(I32, bytes.word, Op::Bitcast);
    if (offset && shift != 0) offset = plus(offset, times(scale, number(F32, shift)));

    std::vector<Expr> axes = x->axes;
    std::erase_if(axes, [&](const Expr& axis) { return axis == within || axis == block; });
    if (!block.constant()) axes.push_back(block);
    const Shape shape = extents_of(axes);
    const Expr at = flatten(axes, shape);
    const int first = quantise(x, at, numel(shape), within, moved, offset ? 1 : shift);

    const Expr word = make_axis(word_id, extent_of(within) / 4);
    Term whole;
    if (in_shorts())
      whole = fold(Op::Add, word,
                   map(Op::Dot, {bytes.word, load(first + 2, U64, {at * extent_of(word) + word})}));
    for (int digit = 0; digit < dots_.digits && !in_shorts(); digit++) {
      const Term own = load(first + 2 + digit, I32, {at * extent_of(word) + word});
      whole = plus(whole ? times(whole, number(I32, 1 << digit_bits)) : nullptr,
                   fold(Op::Add, word, map(Op::Dot, {own, bytes.word})));
    }
    const Term products = times(load(first, F32, {at}), cast(F32, whole));
    const Term total = load(first + 1, F32, {at});
    if (offset) return plus(times(scale, products), times(offset, total));
    return times(scale, shift == 0 ? products : plus(products, total));
  }

  /// Adds the stage that quantises x, and returns the first of its new parameters. They hold each
  /// block's quantisation step (`unit`), `weight` times each block's sum, and then x / unit as one
  /// i16 or as one or two i8 digits, at position `moved` in the block. No digit is -128.
  int quantise(const Term& x, const Expr& at, const Expr& blocks, const Expr& within,
               const Expr& moved, double weight) {
    const auto [entry, is_new] =
        staged_.try_emplace(hash_of(x->hash, hash(at), hash(moved), Scalar::from_real(weight).bits),
                            form_.params.size());
    const int first = entry->second;
    if (!is_new) return first;
    const double most = in_shorts() ? INT16_MAX : 127 << digit_bits * (dots_.digits - 1);
    const Term size = map(Op::Max, {x, times(x, number(F32, -1))});
    const Term peak = map(Op::Max, {fold(Op::Max, within, size), number(F32, 0x1p-100)});
    const Term unit = times(peak, number(F32, 1 / most));
    // Adding 1.5·2²³ to an f32 rounds it, and leaves the integer in the low bits of the sum.
    const Term rounder = number(F32, 0x1.8p23);
    const Term rounded = plus(times(x, map(Op::Div, {number(F32, most), peak})), rounder);
    const Term whole = plus(cast(I32, rounded, Op::Bitcast), number(I32, -0x4b400000));
    const Term total = times(unit, cast(F32, fold(Op::Add, within, whole)));

    std::vector<Term> stores;
    const auto add = [&](const Term& value, DType type, const Expr& index, const Expr& count) {
      stores.push_back(store(static_cast<int>(form_.params.size()), {index}, cast(type, value),
                             number(Bool, 1)));
      form_.params.push_back({type, {count}});
    };
    add(unit, F32, at, blocks);
    add(weight == 0 ? number(F32, 0) : times(total, number(F32, weight)), F32, at, blocks);
    const Expr place = at * extent_of(within) + moved;
    const Expr count = blocks * extent_of(within);
    const Term high = map(Op::ShiftRight, {plus(whole, number(I32, 64)), number(I32, digit_bits)});
    const Term low = plus(whole, times(high, number(I32, -(1 << digit_bits))));
    if (in_shorts()) {
      add(cast(I32, rounded, Op::Bitcast), I16, place, count);
    } else {
      for (const Term& digit : dots_.digits == 1 ? std::vector{whole} : std::vector{high, low})
        add(digit, I8, place, count);
    }
    form_.stages.push_back(group(stores));
    return first;
  }

  Form& form_;
  DotUnit dots_;
  std::map<Hash, int> staged_;
};

}  // namespace

/// Takes a form of one stage, whose folds have not been fused or repaired.
std::vector<Form> narrow_operands(const Form& form, const Derivation& derivation) {
  constexpr size_t terms_kept = 2;
  Form result{form.params, {}, form.rules};
  Narrower narrower(result, derivation.target.dots);
  int next_id = 500;
  const Term rest = rewrite(form.stages[0], [&](const Term& t, Rewriter& self) {
    if (t->height == 0) return t;
    const auto sum = t->type == F32 ? as_plain(t, next_id++) : std::nullopt;
    const Term narrowed = sum && sum->op == Op::Add ? narrower.narrow(*sum) : nullptr;
    return narrowed ? narrowed : self.descend(t);
  });
  if (result.stages.empty()) return {};
  result.stages.push_back(rest);
  std::vector<Form> forms = apply_fold_rules(result, terms_kept, derivation);
  for (Form& each : forms) each = apply_replacing_rules(each, derivation);
  return forms;
}

}  // namespace snell
