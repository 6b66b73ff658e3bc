// pack: an earlier stage stores an operand of a contraction the way that the target wants it.
#include <algorithm>

#include "algebra/contraction.hpp"
#include "algebra/window.hpp"

namespace snell {
namespace {

class Packer {
 public:
  /// Without `eager`, an operand is stored only if there is no other way.
  Packer(Form& form, Expr rows, const Target& target, bool eager)
      : form_(form), rows_(std::move(rows)), target_(target), eager_(eager) {}

  /// Adds the stage, and says whether it is left with a contraction that can run.
  bool add(const Term& stage) {
    const Term packed = rewrite(stage, [&](const Term& t, Rewriter& self) {
      if (t->kind != Kind::Fold) return t->height > 0 ? self.descend(t) : t;
      Loop loop = open(t, next_id_++);
      const auto found = contractions(loop, rows_);
      for (size_t k = 0; k < found.size(); k++) {
        if (const auto& contraction = found[k])
          loop.members[k] = pack(loop, loop.members[k], *contraction);
      }
      return self.descend(close(loop));
    });
    form_.stages.push_back(packed);
    form_.matrix_rows.push_back(target_.lanes_are_threads ? id_of(rows_) : -1);
    return any_ && possible_;
  }

 private:
  Term pack(const Loop& loop, const Term& old, const Contraction& contraction) {
    const auto [left, right] = target_.lanes_are_threads
                                   ? for_matrices(contraction, old->operands[0], loop.axis)
                                   : for_lanes(contraction, loop.axis);
    if (!possible_ || (same(left, contraction.left) && same(right, contraction.right))) return old;
    const Term body = map(Op::Mul, {left, right});
    if (old->operands.size() == 1) return member(Op::Add, body);
    const auto previous = [&](const Term& of) { return state_of(Kind::Previous, of, loop.axis); };
    return member(Op::Add, body,
                  replace(old->operands[1], previous(old), previous(member(Op::Add, body))));
  }

  /// The right operand has to be a window. The left one can be computed in registers.
  std::pair<Term, Term> for_matrices(Contraction contraction, const Term& body, const Expr& depth) {
    const DType type = form_.operands;
    // A factor that went over to the other f16 operand might take either out of range.
    if (type == DType::F16) {
      const bool swapped = depends_on(body->operands[1], rows_);
      contraction.left = body->operands[swapped];
      contraction.right = body->operands[!swapped];
      possible_ &= !depends_on(contraction.right, rows_) &&
                   !depends_on(contraction.left, contraction.columns) &&
                   depends_on(contraction.left, depth) && depends_on(contraction.right, depth);
      if (!possible_) return {contraction.left, contraction.right};
    }
    const auto prepared = [&](const Term& operand, const Expr& own, bool must) {
      const auto window = operand_window(operand, type, own, depth);
      const bool stays = window ? !window->gathered || !eager_ : !must && !eager_;
      const Term result = stays ? operand : stored(operand, type, depth);
      const bool is_cut = type == DType::F32 && window && window->gathered && same(result, operand);
      return is_cut ? from_rounded_copy(operand, window->access) : result;
    };
    const Term left = prepared(contraction.left, rows_, is_byte_float(type));
    const Term right = prepared(contraction.right, contraction.columns, true);
    any_ = true;
    possible_ &= operand_window(right, type, contraction.columns, depth).has_value();
    // Nothing may be rounded to 8 bits, and registers hold no such operand.
    const auto is_exact = [&](const Term& x) {
      return widens_byte_float(x) && x->operands[0]->type == type;
    };
    possible_ &=
        !is_byte_float(type) || (is_exact(contraction.left) && is_exact(contraction.right) &&
                                 operand_window(left, type, rows_, depth) &&
                                 extent_of(depth).max() <= target_.matrix.byte_depth);
    // Moving a factor out of an f16 operand may have taken it out of range.
    const auto is_safe = [&](const Term& x, const Expr& own) {
      return x->stateful || is_map(x, Op::Cast) || operand_window(x, type, own, depth);
    };
    possible_ &=
        type != DType::F16 || !form_.rules.contains("factor") ||
        (is_safe(contraction.left, rows_) && is_safe(contraction.right, contraction.columns));
    return {left, right};
  }

  /// SIMD lanes lie along the rows, which come in panels. The other operand is broadcast.
  std::pair<Term, Term> for_lanes(const Contraction& contraction, const Expr& depth) {
    constexpr int64_t least_reuse = 8;
    const auto [left, right, columns] = contraction;
    if (volume(group({left, right})) < least_reuse * volume(left)) return {left, right};
    const Term panels = stored(left, DType::F32, depth, 2 * target_.lanes);
    any_ |= !same(panels, left);
    return {panels, eager_ && right->kind != Kind::Load ? stored(right, DType::F32, depth) : right};
  }

  /// With the depth last, or followed only by a `panel` of rows.
  Term stored(const Term& operand, DType type, const Expr& depth, int panel = 1) {
    // Whether to store what a fold makes is the planner's choice.
    if (operand->stateful || operand->height > 0) return operand;
    // A large intermediate is never stored. Constants may have as few as two bits an element.
    double read = 0;
    walk(operand, [&](const Term& t) {
      if (t->kind == Kind::Load)
        read += std::min(typical_bytes(form_.params[t->id]), 8 * volume(t)) *
                (form_.params[t->id].constant && t->type == DType::U8 ? 2 : 1);
      return true;
    });
    if (volume(operand) > 2 * read) return operand;
    std::vector<Expr> index;
    Shape shape;
    const auto add = [&](const Expr& position, const Expr& extent) {
      index.push_back(position);
      shape.push_back(extent);
    };
    for (const Expr& axis : operand->axes) {
      const int size = axis == rows_ ? panel : 1;
      if (axis != depth) add(axis / size, ceil_div(extent_of(axis), size));
    }
    const int unit = panel > 1 ? 1 : unit_of(type);
    add(depth, ceil_div(extent_of(depth), unit) * unit);
    if (panel > 1) add(rows_ % panel, panel);
    Expr offset = 0;
    for (size_t i = 0; i < index.size(); i++) offset = offset * shape[i] + index[i];
    const auto [entry, is_new] = stored_.try_emplace(
        mix(renumber(group({operand, index_term(offset)}))->hash, panel), form_.params.size());
    if (is_new) add_stage({type, shape}, offset, operand);
    return cast(DType::F32, load(entry->second, type, {offset}));
  }

  /// What is gathered reaches the instruction as it lies in memory, and an f32 is then cut short
  /// to TF32, always toward zero. So the operand reads a copy that has been rounded.
  Term from_rounded_copy(const Term& operand, const Term& access) {
    const auto [entry, is_new] = stored_.try_emplace(hash_of(access->id), form_.params.size());
    if (is_new) {
      const Param copy{DType::F32, form_.params[access->id].shape};
      const Expr place = make_axis(0, numel(copy.shape));
      const Term x = load(access->id, DType::F32, {place});
      const Term raised =
          map(Op::Add, {cast(DType::I32, x, Op::Bitcast), number(DType::I32, 4096)});
      const Term rounded =
          cast(DType::F32, map(Op::And, {raised, number(DType::I32, -8192)}), Op::Bitcast);
      add_stage(copy, place, map(Op::Select, {map(Op::Equal, {x, x}), rounded, x}));
    }
    return replace(operand, access, load(entry->second, DType::F32, access->index));
  }

  /// Adds a parameter, and the stage that fills it.
  void add_stage(const Param& param, const Expr& offset, const Term& value) {
    form_.stages.push_back(group(
        {store(static_cast<int>(form_.params.size()), {offset}, value, number(DType::Bool, 1))}));
    form_.params.push_back(param);
    form_.matrix_rows.push_back(-1);
    form_.rules.insert("pack");
  }

  Form& form_;
  Expr rows_;
  const Target& target_;
  bool eager_;
  bool any_ = false;
  bool possible_ = true;
  int next_id_ = 500;  ///< Clear of the ids that a Rewriter opens folds on.
  std::map<Hash, int> stored_;
};

/// The free axes, in classes that the same loads in folds vary with. The longest come first.
std::vector<std::vector<Expr>> alike_axes(const Term& stage) {
  std::map<Hash, std::vector<Expr>> by_loads;
  for (const Expr& axis : stage->axes) {
    Hash loads = 0;
    walk(group(outer_folds(stage)), [&](const Term& t) {
      if (t->kind == Kind::Load && depends_on(t, axis)) loads = mix(loads, t->hash);
      return t->kind != Kind::Load;
    });
    by_loads[loads].push_back(axis);
  }
  std::vector<std::vector<Expr>> classes;
  for (auto& [loads, axes] : by_loads) {
    std::ranges::stable_sort(axes, {}, [](const Expr& axis) { return -length_of(axis); });
    classes.push_back(std::move(axes));
  }
  std::ranges::sort(classes, {}, [](const std::vector<Expr>& axes) {
    double length = 1;
    for (const Expr& axis : axes) length *= static_cast<double>(length_of(axis));
    return std::pair(-length, id_of(axes[0]));
  });
  return classes;
}

}  // namespace

std::vector<Form> packed_forms(const Form& form, DType type, const Target& target) {
  constexpr size_t most_choices_of_rows = 2;
  /// An axis that fills this many rows is worth trying without those that are like it.
  constexpr int64_t enough_rows = 128;
  std::vector<Form> forms;
  const Term first = renumber(form.stages[0]);
  if (std::ranges::any_of(first->operands,
                          [](const Term& store) { return !store->index.back().constant(); }))
    return forms;
  const auto add = [&](const Term& stage, const Expr& rows) {
    const size_t before = forms.size();
    for (const bool eager : {true, false}) {
      Form packed{form.params, {}, form.rules, {}, type};
      if (target.lanes_are_threads) packed.rules.insert("matrix");
      if (!same(stage, first)) packed.rules.insert("merge-axes");
      if (!Packer(packed, rows, target, eager).add(stage)) break;
      packed.stages.insert(packed.stages.end(), form.stages.begin() + 1, form.stages.end());
      if (forms.size() == before || forms.back().stages.size() != packed.stages.size())
        forms.push_back(std::move(packed));
    }
  };
  size_t choices = 0;
  for (const std::vector<Expr>& axes : alike_axes(first)) {
    const size_t before = forms.size();
    const bool joins = target.lanes_are_threads && axes.size() > 1;
    if (joins ? length_of(axes[0]) >= enough_rows
              : target.lanes_are_threads || length_of(axes[0]) >= target.lanes)
      add(first, axes[0]);
    if (joins) {
      const Term joined = join_free_axes(first, axes);
      add(joined, joined->axes.back());
    }
    if (forms.size() > before && ++choices == most_choices_of_rows) break;
  }
  return forms;
}

}  // namespace snell
