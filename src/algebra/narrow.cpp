// narrow: a contraction with small integers runs on dot instructions, four bytes at a time. An
// earlier stage scales the other operand into integers too, block by block.
//
//   Σ (s·q + m)·x  →  Σ over blocks of  s·u·Σ q·round(x / u)  +  m·u·Σ round(x / u)
#include <algorithm>

#include "algebra/affine.hpp"
#include "algebra/contraction.hpp"
#include "algebra/rewrites.hpp"

namespace snell {
namespace {

using enum DType;

constexpr int digit_bits = 7;

Term times(const Term& a, const Term& b) { return map(Op::Mul, {a, b}); }

Expr word_axis(const Expr& within) { return make_axis(word_id, extent_of(within) / 4); }

class Narrower {
 public:
  Narrower(Form& form, const Derivation& derivation) : form_(form), derivation_(derivation) {}

  /// The sum on dot instructions. Null unless it multiplies small integers by a reused operand.
  Term narrow(const Plain& sum) {
    constexpr double least_reuse = 16;
    for (int64_t size = 256; size >= 16; size /= 2) {
      if (known_divisor(extent_of(sum.axis)) % size != 0) continue;
      const Expr block = make_axis(block_id, extent_of(sum.axis) / size);
      const Expr within = make_axis(within_id, size);
      const Term body = substitute(sum.body, {{id_of(sum.axis), block * size + within}});
      std::vector<Term> varying, fixed;
      for (const Term& part : factors(body))
        (depends_on(part, within) ? varying : fixed).push_back(part);
      // Try each factor as the weight. Its bits are analysed last, since that takes the longest.
      for (size_t i = 0; varying.size() > 1 && i < varying.size(); i++) {
        std::vector<Term> others = varying;
        others.erase(others.begin() + static_cast<ptrdiff_t>(i));
        Term weight = varying[i], x = product(F32, others);
        for (const Term& part : fixed) {
          Term& side = volume(group({x, part})) == volume(x) ? x : weight;
          side = times(side, part);
        }
        if (least_reuse * volume(x) > volume(body) || x->height >= 2) continue;
        if (const auto affine = as_affine(weight, within, word_axis(within), derivation_))
          return fold(Op::Add, block, block_sum(*affine, x, block, within));
      }
    }
    return nullptr;
  }

 private:
  bool in_shorts() const { return dots_.takes_shorts && dots_.digits == 2; }

  Term block_sum(Affine weight, const Term& x, const Expr& block, const Expr& within) {
    auto& [bytes, scale, offset] = weight;
    // Flipping the top bit makes an unsigned byte a signed one that is less by 128.
    const bool as_signed = dots_.takes_signed && bytes.most - bytes.least > 127;
    if (as_signed) bytes.flips ^= 0x80808080;
    const double shift = bytes.least + (as_signed ? 128 : 0);
    const Term four =
        as_signed || in_shorts() ? cast(I32, bytes.value(), Op::Bitcast) : bytes.value();
    if (offset && shift != 0) offset = plus(offset, times(scale, number(F32, shift)));

    std::vector<Expr> axes = x->axes;
    std::erase_if(axes, [&](const Expr& axis) { return axis == within || axis == block; });
    if (!block.constant()) axes.push_back(block);
    const Shape shape = extents_of(axes);
    const Expr at = flatten(axes, shape);
    const int first = quantise(x, at, numel(shape), within, bytes.position, offset ? 1 : shift);

    const Expr word = word_axis(within);
    Term whole;
    if (in_shorts())
      whole = fold(Op::Add, word,
                   map(Op::Dot, {four, load(first + 2, U64, {at * extent_of(word) + word})}));
    for (int digit = 0; digit < dots_.digits && !in_shorts(); digit++) {
      const Term own = load(first + 2 + digit, I32, {at * extent_of(word) + word});
      whole = plus(whole ? times(whole, number(I32, 1 << digit_bits)) : nullptr,
                   fold(Op::Add, word, map(Op::Dot, {own, four})));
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
  const Derivation& derivation_;
  const DotUnit& dots_ = derivation_.target.dots;
  std::map<Hash, int> staged_;
};

}  // namespace

/// Takes a form of one stage, whose folds have not been fused or repaired.
std::vector<Form> narrow_operands(const Form& form, const Derivation& derivation) {
  constexpr size_t terms_kept = 2;
  Form result{form.params, {}, form.rules};
  Narrower narrower(result, derivation);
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
