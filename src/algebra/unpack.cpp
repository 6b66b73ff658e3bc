// unpack: packed weights become a matrix instruction's left operand in the threads' registers.
//
// The instruction gives a thread two neighbours in every eight elements of the depth. But a sum may
// take its elements in any order, so the depth is renumbered: each thread then has one run of the
// row, which a few wide loads bring. An earlier stage stores the other operand in that order.
#include <algorithm>
#include <bit>
#include <cmath>

#include "algebra/affine.hpp"
#include "algebra/contraction.hpp"
#include "algebra/pairs.hpp"
#include "algebra/rewrites.hpp"

namespace snell {
namespace {

using enum DType;

constexpr int64_t shortest_run = 16;

/// The most bytes for each element of the depth that one load of packed numbers in the term takes.
/// It is 0 if there is no such load.
double packed_bytes(const Term& term, const Expr& rows, const Expr& depth) {
  double most = 0;
  for (const Term& load : parts_of(term, Kind::Load)) {
    const bool is_packed = is_integer(load->type) || is_byte_float(load->type);
    if (!is_packed || !depends_on(load, rows) || !depends_on(load, depth)) continue;
    const auto at = [&](int64_t place) { return typical_at(load->index[0], depth, place); };
    const int64_t length = length_of(depth);
    const int64_t elements = std::abs(at(length - 1) - at(0)) + 1;
    most = std::max(
        most, static_cast<double>(elements * size_of(load->type)) / static_cast<double>(length));
  }
  return most;
}

/// The element whose new position is `place`, if `position` only reorders the binary digits of
/// `within`.
std::optional<Expr> element_at(const Expr& place, const Expr& position, const Expr& within) {
  const auto moved = [&](int64_t element) {
    return evaluate(position, [&](const Atom&) { return element; });
  };
  Expr element;
  for (int64_t digit = 1; digit < length_of(within); digit *= 2) {
    if (moved(0) != 0 || !std::has_single_bit<uint64_t>(moved(digit))) return std::nullopt;
    element = element + place / moved(digit) % 2 * digit;
  }
  return element;
}

/// Bytes `first` and `first + 2` of a word, each in the low byte of a half, and times 2^`raised`.
struct TwoBytes {
  Term bits;
  Expr raised;
};

/// A field in the high bits of a byte stays there, which saves a shift.
TwoBytes two_bytes(const Bytes& bytes, const Expr& first) {
  const auto shifted = [](Op op, const Term& x, const Expr& count) {
    return map(op, {x, cast(U32, index_term(count))});
  };
  const Term word = bytes.value();
  const int64_t top = bytes.most - bytes.least;
  const bool is_field = is_map(word, Op::And) && is_map(word->operands[0], Op::ShiftRight) &&
                        is_number(word->operands[1], static_cast<double>(top * 0x01010101));
  const auto count = is_field ? as_index(word->operands[0]->operands[1]) : std::nullopt;
  if (!count || count->min() < 0 || count->max() >= 8 || top << count->max() > UINT8_MAX)
    return {map(Op::And, {shifted(Op::ShiftRight, word, first * 8), number(U32, 0x00ff00ff)}), 0};
  const Term mask = shifted(Op::ShiftLeft, number(U32, static_cast<double>(top * 0x10001)), *count);
  return {map(Op::And, {shifted(Op::ShiftRight, word->operands[0]->operands[0], first * 8), mask}),
          *count};
}

/// The byte whose weight is nearest to zero, negated. With a scale of 0 it may be any.
Term minus_centre(const Affine& weight) {
  const auto& [bytes, scale, offset] = weight;
  const auto least = static_cast<double>(bytes.least), most = static_cast<double>(bytes.most);
  if (!offset) return number(F32, std::clamp(least, least - most, 0.0));
  const Term exact = plus(map(Op::Mul, {offset, map(Op::Recip, {scale})}), number(F32, least));
  const Term capped = map(Op::Max, {exact, number(F32, least - most)}), zero = number(F32, 0);
  return map(Op::Round, {map(Op::Select, {map(Op::LessThan, {capped, zero}), capped, zero})});
}

/// Two of a word's four weights, as halves: those of bytes `first` and `first + 2`.
///
/// A byte in the low bits of a half is a number on a straight line: a subnormal bf16, or an f16
/// from 1024 on. One exact multiply-add moves it to where its weight is nearest to zero. So the
/// roundings of the scale and the offset, which a whole block shares, are small beside each weight.
Term pair_of_weights(DType type, const Affine& weight, const Expr& first) {
  const auto& [bytes, scale, offset] = weight;
  const auto times = [](const Term& a, const Term& b) { return map(Op::Mul, {a, b}); };
  const auto real = [](double x) { return number(F32, x); };
  const Term shift = minus_centre(weight);
  const Term centre = plus(times(shift, real(-1)), real(static_cast<double>(bytes.least)));
  const Term at_centre = is_number(centre, 0) ? offset : plus(offset, times(scale, centre));

  // The centred numbers count in a small unit, and the scale grows by as much. An f16 has little
  // range, so there the unit is 1 unless the scale is small.
  const auto inverse_unit_to = [&](double power) {
    if (type == BF16) return real(std::exp2(6 * power));
    const Term is_small = map(Op::LessThan, {times(scale, scale), real(1)});
    return map(Op::Select, {is_small, real(std::exp2(8 * power)), real(1)});
  };
  const Term unit = inverse_unit_to(-1), to_centre = times(shift, unit);
  const auto [two, raised] = two_bytes(bytes, first);
  const auto both = [&](const Term& x) { return in_both_halves(type, x); };
  const Term lowering = cast(F32, cast(I32, index_term((127 - raised) * (1 << 23))), Op::Bitcast);
  const Term step = times(lowering, type == BF16 ? real(0x1p127) : unit);
  const Term centred =
      type == BF16 ? multiply_add_pairs(type, two, both(step), both(to_centre))
                   : multiply_add_pairs(type, map(Op::Or, {two, both(real(1024))}), both(step),
                                        both(plus(times(step, real(-1024)), to_centre)));
  return multiply_add_pairs(type, centred, both(times(scale, inverse_unit_to(1))),
                            both(at_centre ? at_centre : real(0)));
}

class Unpacker {
 public:
  Unpacker(Form& form, Expr rows, const Derivation& derivation)
      : form_(form), rows_(std::move(rows)), derivation_(derivation) {}

  /// The sum in the new order. Null unless it multiplies packed rows by an operand with columns.
  Term unpack(const Plain& sum) {
    if (sum.op != Op::Add || sum.body->type != F32 || !is_map(sum.body, Op::Mul)) return nullptr;
    const Expr& depth = sum.axis;
    const bool swapped = depends_on(sum.body->operands[1], rows_);
    const Term &weight = sum.body->operands[swapped], &x = sum.body->operands[!swapped];
    if (depends_on(x, rows_) || !depends_on(x, depth) || has_all_axes_of(weight, x) ||
        weight->height > 0 || x->height >= 2 || sum.body->stateful || !extent_of(depth).constant())
      return nullptr;
    const double bytes = packed_bytes(weight, rows_, depth);
    // Runs of 32 bytes are read from a swizzled panel with no two lanes in one bank.
    int64_t run = bytes > 0.75 ? 32 : 64;
    while (run >= shortest_run && length_of(depth) % (lanes_ * run) != 0) run /= 2;
    if (bytes == 0 || run < shortest_run) return nullptr;
    const auto [left, element] = in_runs(weight, depth, run);
    period_ = std::max(period_, lanes_ * run);
    const Term right = stored(substitute(x, {{id_of(depth), element}}), depth);
    return fold(Op::Add, depth, map(Op::Mul, {left, right}));
  }

  /// Each sum's order repeats after this many elements.
  int64_t period() const { return period_; }

 private:
  struct Renumbered {
    Term weight;   ///< At each place of the depth.
    Expr element;  ///< The one that is there.
  };

  Renumbered in_runs(const Term& weight, const Expr& depth, int64_t run) const {
    const Expr number = depth / (lanes_ * run) * lanes_ + depth / 2 % lanes_;
    const Expr pair = depth / (2 * lanes_);
    for (int64_t size = run; size >= shortest_run; size /= 2) {
      const Expr block = make_axis(block_id, extent_of(depth) / size);
      const Expr within = make_axis(within_id, size), word = make_axis(word_id, size / 4);
      const auto affine = as_affine(substitute(weight, {{id_of(depth), block * size + within}}),
                                    within, word, derivation_);
      if (!affine) continue;
      const Expr own_block = number * (run / size) + pair / (size / 2) % (run / size);
      const Expr own_word = pair / 2 % (size / 4);
      const auto element =
          element_at(own_word * 4 + depth % 2 * 2 + pair % 2, affine->bytes.position, within);
      if (!element) continue;
      const Term both = substitute(pair_of_weights(type_, *affine, pair % 2),
                                   {{block_id, own_block}, {word_id, own_word}});
      return {half_of(type_, both, depth), own_block * size + *element};
    }
    const Expr element = number * run + pair % (run / 2) * 2 + depth % 2;
    return {substitute(weight, {{id_of(depth), element}}), element};
  }

  /// Adds the stage that stores the operand as halves, and returns a load of it.
  Term stored(const Term& operand, const Expr& depth) {
    std::vector<Expr> axes = operand->axes;
    std::erase(axes, depth);
    axes.push_back(depth);
    const Shape shape = extents_of(axes);
    const Expr offset = flatten(axes, shape);
    const auto [entry, is_new] = stored_.try_emplace(
        renumber(group({operand, index_term(offset)}))->hash, form_.params.size());
    if (is_new) {
      form_.params.push_back({type_, shape});
      form_.stages.push_back(group({store(entry->second, {offset}, operand)}));
    }
    return cast(F32, load(entry->second, type_, {offset}));
  }

  Form& form_;
  Expr rows_;
  const Derivation& derivation_;
  DType type_ = form_.instruction->operand;
  int64_t lanes_ = form_.instruction->columns.lanes, period_ = 1;
  std::map<Hash, int> stored_;
};

/// Into how many parts the fold may be split, so that few rows still give each unit a tile. Each
/// part is whole periods of the order.
std::vector<int64_t> counts_of_parts(const Term& fold, const Expr& rows, int64_t period,
                                     const Target& target) {
  constexpr int64_t most_parts = 16;
  constexpr size_t most_counts = 3;
  constexpr double tile = 128;
  double tiles = 1;
  for (const Expr& axis : fold->axes)
    tiles *= std::ceil(static_cast<double>(length_of(axis)) / (axis == rows ? tile : 2 * tile));
  std::vector<int64_t> counts;
  for (int64_t parts = most_parts; parts > 1 && counts.size() < most_counts; parts--) {
    const bool divides = known_divisor(extent_of(fold->index[0])) % (parts * period) == 0;
    if (divides && tiles * static_cast<double>(parts) <= 2 * target.units) counts.push_back(parts);
  }
  return counts;
}

}  // namespace

/// Takes a form of one stage, whose folds have not been fused or repaired.
std::vector<Form> unpack_operands(const Form& form, const Derivation& derivation) {
  std::vector<Form> forms;
  const Term root = renumber(form.stages[0]);
  if (!suits_products(root)) return forms;
  for (const Expr& rows : root->axes) {
    Form earlier{.params = form.params,
                 .rules = form.rules,
                 .instruction = permitted_instruction(derivation.kernel, derivation.target)};
    Unpacker unpacker(earlier, rows, derivation);
    int next_id = 500;
    const Term renumbered = rewrite(root, [&](const Term& t, Rewriter& self) {
      if (t->height == 0) return t;
      const auto sum = as_plain(t, next_id++);
      const Term unpacked = sum ? unpacker.unpack(*sum) : nullptr;
      return unpacked ? unpacked : self.descend(t);
    });
    if (earlier.stages.empty()) continue;
    earlier.matrix_rows.assign(earlier.stages.size(), -1);
    earlier.rules.insert("matrix");

    const auto add = [&](const Form& rest) {
      Form all = earlier;
      all.params = rest.params;
      all.rules.insert(rest.rules.begin(), rest.rules.end());
      if (!add_product_stage(all, rest.stages[0], rows, derivation.target)) return;
      all.stages.insert(all.stages.end(), rest.stages.begin() + 1, rest.stages.end());
      forms.push_back(std::move(all));
    };
    const Form whole = apply_replacing_rules({earlier.params, {renumbered}}, derivation);
    add(whole);
    std::vector<Term> folds = outer_folds(whole.stages[0]);
    std::erase_if(folds, [&](const Term& x) { return !depends_on(x, rows); });
    if (folds.size() != 1 || folds[0]->height > 1) continue;
    for (const int64_t parts :
         counts_of_parts(folds[0], rows, unpacker.period(), derivation.target)) {
      for (Form& split : split_into_stages(whole, folds[0], parts, true)) {
        split.rules.insert("split");
        add(split);
      }
    }
  }
  return forms;
}

}  // namespace snell
