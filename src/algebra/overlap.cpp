// window: an operand of a matrix product reads overlapping windows of a tensor, as in a
// convolution. Storing the operand would store each element many times. So an earlier stage stores
// the tensor once, in the order in which the windows can be gathered 16 bytes at a time.
#include <algorithm>

#include "algebra/contraction.hpp"
#include "algebra/rewrites.hpp"
#include "algebra/window.hpp"

namespace snell {
namespace {

/// A load that takes its tensor as [outer, digit, inner], where only the digit's own axis moves
/// along the middle. For an image with channels first, these are the batch, channel and pixel.
struct Planes {
  Term load;
  Expr digit;
  Expr outer, inner;
  Expr outer_extent, inner_extent;
};

/// What the index gains with each step of an axis or of its clamp, if that is a size.
std::optional<Expr> step_along(const Expr& index, const Expr& axis) {
  Expr sum = 0;
  for (const Monomial& monomial : monomials(index)) {
    Expr others = monomial.coefficient;
    for (const AtomPtr& atom : monomial.atoms)
      others = to_expr(atom) == axis ? others : others * to_expr(atom);
    if (others * axis == to_expr(monomial)) sum = sum + others;
  }
  const bool is_linear = !has_all_axes_of(index_term(index - sum * axis), index_term(axis));
  return is_linear && sum.min() > 0 && index_term(sum)->axes.empty() ? std::optional(sum)
                                                                     : std::nullopt;
}

/// The part of the index that moves with the digit: the digit, or a clamp of it where the tensor is
/// one piece of a concatenation.
Expr moving_part(const Expr& index, const Expr& digit) {
  for (const Monomial& monomial : monomials(index)) {
    for (const AtomPtr& atom : monomial.atoms) {
      if (step_of(to_expr(atom), digit) == 1 && index_term(to_expr(atom))->axes.size() == 1)
        return to_expr(atom);
    }
  }
  return digit;
}

/// How many times the index holds `part`, to judge by one of the part's addends.
int64_t multiple_of(const Expr& part, const Expr& index) {
  if (part.constant()) return 0;
  const Monomial& first = monomials(part)[0];
  const auto found = std::ranges::find(monomials(index), first.hash, &Monomial::hash);
  return found == monomials(index).end() ? 0 : found->coefficient / first.coefficient;
}

std::optional<Planes> as_planes(const Term& load, const Expr& digit, const Param& param) {
  const Expr moving = moving_part(load->index[0], digit);
  const auto step = load->loaded.empty() ? step_along(load->index[0], moving) : std::nullopt;
  if (!step) return std::nullopt;
  const Expr rest = load->index[0] - *step * moving;
  const Expr plane = *step * (moving == digit ? extent_of(digit) : moving.max() + 1);
  // The addends that are whole planes make the outer position.
  Expr outer = offset_of(rest) / plane;
  for (const Monomial& monomial : monomials(rest)) {
    const Expr whole = to_expr(monomial) / plane;
    if (whole * plane == to_expr(monomial)) outer = outer + whole;
  }
  const Planes planes{load, digit, outer, rest - outer * plane, numel(param.shape) / plane, *step};
  const bool fits = planes.outer_extent * plane == numel(param.shape) && planes.inner.min() >= 0 &&
                    provably_less(planes.inner, *step);
  return fits ? std::optional(planes) : std::nullopt;
}

class WindowPacker {
 public:
  WindowPacker(Form& form, const Instruction& instruction)
      : form_(form), instruction_(instruction) {}

  std::vector<Term> stages;

  Term run(const Term& stage) {
    return rewrite(stage, [&](const Term& t, Rewriter& self) {
      if (t->kind != Kind::Fold || t->height > 1) return t->height > 0 ? self.descend(t) : t;
      return reordered(open(t, first_id)).value_or(t);
    });
  }

 private:
  static constexpr int first_id = 500;  // Above the axis ids that a Rewriter uses.

  /// The fold with the planes' digit last and padded to whole units, reading the stored tensors.
  std::optional<Term> reordered(const Loop& loop) {
    const auto is_product = [](const Term& x) {
      return x->op == Op::Add && !x->stateful && is_map(x->operands[0], Op::Mul);
    };
    if (loop.bounded() || !std::ranges::all_of(loop.members, is_product)) return std::nullopt;
    std::vector<Expr> digits = digits_of(group(loop.members), loop.axis, first_id + 1);
    const Term members = with_digits(group(loop.members), loop.axis, digits);
    const auto planes = find_planes(members->operands[0]->operands[0], loop, digits);
    if (!planes) return std::nullopt;

    const Expr& count = extent_of(planes->digit);
    const int unit = unit_of(instruction_.operand);
    const Expr padded = make_axis(id_of(planes->digit), ceil_div(count, unit) * unit);
    std::erase(digits, planes->digit);
    digits.push_back(padded);
    Loop result(make_axis(first_id, numel(extents_of(digits))));
    bool stores = false;
    for (const Term& old : members->operands) {
      std::vector<Term> factors = old->operands[0]->operands;
      for (Term& factor : factors) {
        const auto [condition, value] = as_masked(factor);
        const bool varies = condition && depends_on(condition, planes->digit);
        const Term copy = varies || !overlaps(factor) ? nullptr : stored(value, *planes, padded);
        stores |= copy != nullptr;
        factor = copy ? with_mask(condition, copy) : with_padding(factor, planes->digit, padded);
      }
      result.members.push_back(
          without_digits(member(Op::Add, map(Op::Mul, factors)), result.axis, digits));
    }
    return stores ? std::optional(close(result)) : std::nullopt;
  }

  /// Whether the operand has more elements than the tensors that it reads.
  bool overlaps(const Term& operand) const {
    return std::ranges::all_of(parts_of(operand, Kind::Load), [&](const Term& load) {
      return typical_elements(form_.params[load->id]) < volume(operand);
    });
  }

  /// For the longest digit along which an overlapping factor's largest loads have planes.
  std::optional<Planes> find_planes(const Term& body, const Loop& loop,
                                    const std::vector<Expr>& digits) const {
    std::optional<Planes> best;
    for (size_t side = 0; side < 2; side++) {
      const Term& factor = body->operands[side];
      const Term& whole = loop.members[0]->operands[0]->operands[side];
      std::vector<Term> loads = parts_of(factor, Kind::Load);
      if (loads.empty() || whole->axes.size() < 2 || !overlaps(factor) ||
          operand_window(whole, whole->axes[0], loop.axis, instruction_))
        continue;
      // A mask or a scale has fewer axes than the image. The image may be in several pieces.
      const double most = volume(std::ranges::max(loads, {}, volume));
      std::erase_if(loads, [&](const Term& x) { return volume(x) < most; });
      const auto rank = [](const Planes& x) {
        return std::pair(length_of(x.digit), typical(x.inner_extent));
      };
      for (const Term& load : loads) {
        for (const Expr& digit : digits) {
          const auto planes = as_planes(load, digit, form_.params[load->id]);
          if (planes && (!best || rank(*planes) > rank(*best))) best = planes;
        }
      }
    }
    return best;
  }

  /// The term with zeros for the positions of `padded` that the digit lacks.
  static Term with_padding(const Term& term, const Expr& digit, const Expr& padded) {
    const Expr& count = extent_of(digit);
    return with_mask(map(Op::LessThan, {index_term(padded), index_term(count)}),
                     substitute(term, {{id_of(digit), min(padded, count - 1)}}));
  }

  /// Stores the value as [outer, inner, digit], and returns a load of it. Null if the value
  /// depends on more than its place in the planes.
  Term stored(const Term& value, const Planes& planes, const Expr& padded) {
    const int fresh = 2 * first_id;
    const Expr outer = make_axis(fresh, planes.outer_extent);
    const Expr inner = make_axis(fresh + 1, planes.inner_extent);
    const Term at_place = in_terms_of(value, planes, outer, inner);
    if (!at_place) return nullptr;
    const DType type = instruction_.operand;
    const Term element = with_padding(at_place, planes.digit, padded);
    const auto offset = [&](const Expr& a, const Expr& b) {
      return (a * planes.inner_extent + b) * extent_of(padded) + padded;
    };
    // The digit becomes the stage's last axis.
    const auto stage_for = [&](int param) {
      return substitute(group({store(param, {offset(outer, inner)},
                                     type == DType::F32 ? rounded_to_tf32(element) : element)}),
                        {{id_of(padded), make_axis(fresh + 2, extent_of(padded))}});
    };
    const auto [entry, is_new] = stored_.try_emplace(stage_for(0)->hash, form_.params.size());
    const int param = entry->second;
    if (is_new) {
      form_.params.push_back({type, {planes.outer_extent, planes.inner_extent, extent_of(padded)}});
      stages.push_back(stage_for(param));
    }
    const Term copy = load(param, type, {offset(planes.outer, planes.inner)});
    return type == DType::F32 ? truncated_to_tf32(copy) : cast(value->type, copy);
  }

  /// The value as a function of the digit and of these two axes, or null.
  Term in_terms_of(const Term& value, const Planes& planes, const Expr& outer,
                   const Expr& inner) const {
    // An axis that is a digit of the outer position, such as the batch, follows from it.
    std::map<int, Expr> known;
    const Term position = index_term(planes.outer);
    for (const Expr& axis : position->axes) {
      const auto step = step_along(planes.outer, axis);
      if (step && planes.outer / *step % extent_of(axis) == axis)
        known[id_of(axis)] = outer / *step % extent_of(axis);
    }
    const Expr plane = planes.inner_extent * extent_of(planes.digit);
    const Expr moves_inside = inner - planes.inner, moves_outside = (outer - planes.outer) * plane;
    const auto is_placed = [&](const Term& term) {
      return std::ranges::all_of(term->axes, [&](const Expr& axis) {
        return axis == outer || axis == inner || axis == planes.digit;
      });
    };
    const Term result = rewrite(value, [&](const Term& t, Rewriter& self) {
      if (t->kind != Kind::Load) return self.descend(t);
      // Another piece of the image may have other channels, or have them last.
      const Expr in_own_order = multiple_of(planes.inner, t->index[0]) * moves_inside +
                                multiple_of(planes.outer, t->index[0]) * (outer - planes.outer);
      for (const Expr& shift :
           {moves_inside + moves_outside, moves_inside, Expr(0), in_own_order}) {
        Term moved = substitute(load(t->id, t->type, {t->index[0] + shift}), known);
        const Expr& index = moved->index[0];
        if (is_placed(moved) && index.min() >= 0 &&
            provably_less(index, numel(form_.params[t->id].shape)))
          return moved;
      }
      return t;
    });
    return is_placed(result) ? result : nullptr;
  }

  Form& form_;
  const Instruction& instruction_;
  std::map<Hash, int> stored_;
};

}  // namespace

std::vector<Form> pack_overlapping_operands(const Form& form, const Derivation& derivation) {
  const Instruction* instruction = permitted_instruction(derivation.kernel, derivation.target);
  Form packed = form;
  WindowPacker packer(packed, *instruction);
  packed.stages[0] = packer.run(form.stages[0]);
  if (packer.stages.empty()) return {};
  std::vector<Form> forms = packed_forms(packed, instruction, derivation.target);
  for (Form& each : forms) {
    each.stages.insert(each.stages.begin(), packer.stages.begin(), packer.stages.end());
    each.matrix_rows.insert(each.matrix_rows.begin(), packer.stages.size(), -1);
  }
  return forms;
}

}  // namespace snell
