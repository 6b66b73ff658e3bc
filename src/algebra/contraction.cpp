#include "algebra/contraction.hpp"

#include <algorithm>

namespace snell {
namespace {

int64_t length(const Expr& axis) { return typical(extent_of(axis)); }

std::optional<Contraction> as_contraction(const Term& member, const Expr& depth, const Expr& rows) {
  if (member->op != Op::Add || member->type != DType::F32) return std::nullopt;
  const std::vector<Term> parts = factors(member->operands[0]);
  std::vector<Term> left;
  std::ranges::copy_if(parts, std::back_inserter(left),
                       [&](const Term& part) { return depends_on(part, rows); });
  const Term with_rows = group(left);
  const auto is_new = [&](const Expr& axis) { return !depends_on(with_rows, axis); };
  std::vector<Term> right;
  left.clear();
  for (const Term& part : parts)
    (std::ranges::any_of(part->axes, is_new) ? right : left).push_back(part);
  Contraction found{product(DType::F32, left), product(DType::F32, right)};
  if (!depends_on(with_rows, depth) || !depends_on(found.right, depth) || found.right->stateful)
    return std::nullopt;
  for (const Expr& axis : found.right->axes) {
    if (is_new(axis) && (found.columns == 0 || length(axis) >= length(found.columns)))
      found.columns = axis;
  }
  return found;
}

/// Moves the operands that need it into stages of their own.
class Packer {
 public:
  Packer(Form& form, Expr rows, DType type, bool packs_left)
      : form_(form), rows_(std::move(rows)), type_(type), packs_left_(packs_left) {}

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
    form_.matrix_rows.push_back(id_of(rows_));
    return any_ && possible_;
  }

 private:
  Term pack(const Loop& loop, const Term& old, const Contraction& contraction) {
    any_ = true;
    const Term left =
        packs_left_ ? as_stored(contraction.left, rows_, loop.axis) : contraction.left;
    const Term right = as_stored(contraction.right, contraction.columns, loop.axis);
    possible_ &= operand_window(right, type_, contraction.columns, loop.axis).has_value();
    // Moving a factor out of an f16 operand may have taken it out of range.
    const auto is_safe = [](const Term& x) { return x->stateful || is_map(x, Op::Cast); };
    possible_ &= type_ != DType::F16 || !form_.rules.contains("factor") ||
                 (is_safe(contraction.left) && is_safe(contraction.right));
    if (same(left, contraction.left) && same(right, contraction.right)) return old;
    const Term body = map(Op::Mul, {left, right});
    if (old->operands.size() == 1) return member(Op::Add, body);
    const auto previous = [&](const Term& of) { return state_of(Kind::Previous, of, loop.axis); };
    return member(Op::Add, body,
                  replace(old->operands[1], previous(old), previous(member(Op::Add, body))));
  }

  Term as_stored(const Term& operand, const Expr& own, const Expr& depth) {
    // Whether to store what a fold makes is the planner's choice.
    if (operand->stateful || operand->height > 0 || operand_window(operand, type_, own, depth))
      return operand;
    // A large intermediate is never stored.
    double read = 0;
    walk(operand, [&](const Term& t) {
      if (t->kind == Kind::Load)
        read += std::min(typical_bytes(form_.params[t->id]), 8 * volume(t));
      return true;
    });
    if (volume(operand) > 2 * read) return operand;

    std::vector<Expr> axes = operand->axes;
    std::erase(axes, depth);
    axes.push_back(depth);
    Shape shape;
    for (const Expr& axis : axes) shape.push_back(extent_of(axis));
    shape.back() = ceil_div(shape.back(), window_alignment) * window_alignment;
    const auto [entry, is_new] = stored_.try_emplace(renumber(operand)->hash, form_.params.size());
    if (is_new) {
      form_.params.push_back({type_, shape});
      form_.stages.push_back(
          group({store(entry->second, {flatten(axes, shape)}, operand, number(DType::Bool, 1))}));
      form_.matrix_rows.push_back(-1);
      form_.rules.insert("pack");
    }
    return cast(DType::F32, load(entry->second, type_, {flatten(axes, shape)}));
  }

  Form& form_;
  Expr rows_;
  DType type_;
  bool packs_left_;
  bool any_ = false;
  bool possible_ = true;
  int next_id_ = 500;  ///< Clear of the ids that a Rewriter opens folds on.
  std::map<Hash, int> stored_;
};

}  // namespace

std::vector<std::optional<Contraction>> contractions(const Loop& loop, const Expr& rows) {
  std::vector<std::optional<Contraction>> found;
  for (const Term& member : loop.members) found.push_back(as_contraction(member, loop.axis, rows));
  // Threads agree at every step on a state that others read, which only a maximum can bear.
  for (const Term& member : loop.members) {
    const Term running = state_of(Kind::Running, member, loop.axis);
    if (member->op != Op::Max && contains(group(loop.members), running))
      found.assign(found.size(), std::nullopt);
  }
  return found;
}

std::optional<Window> as_window(const Term& access, const Expr& a, const Expr& b) {
  if (std::ranges::any_of(access->loaded, [&](const Term& t) {
        return depends_on(t, a) || depends_on(t, b) || t->height > 0;
      }))
    return std::nullopt;
  const Expr& index = access->index[0];
  const auto at = [&](int64_t x, int64_t y) {
    return substitute(index, [&](const Atom& atom) -> std::optional<Expr> {
      const bool is_axis = atom.kind == Atom::Kind::Axis;
      return is_axis && atom.id == id_of(a)   ? std::optional<Expr>(x)
             : is_axis && atom.id == id_of(b) ? std::optional<Expr>(y)
                                              : std::nullopt;
    });
  };
  const Expr rest = at(0, 0);
  const Expr by_a = at(1, 0) - rest;
  const Expr by_b = at(0, 1) - rest;
  if (index != rest + by_a * a + by_b * b || (by_a != 1 && by_b != 1)) return std::nullopt;
  const Window window =
      by_a == 1 ? Window{access->id, a, b, by_b, rest} : Window{access->id, b, a, by_a, rest};
  const Term stride = index_term(window.stride);
  const bool aligned = known_divisor(window.stride) % window_alignment == 0 &&
                       known_divisor(rest) % window_alignment == 0;
  // A stride may be 0 only when there is nothing to copy.
  const Expr width = ceil_div(extent_of(window.along), window_alignment) * window_alignment;
  const bool advances = window.stride.min() > 0 || (window.stride - width).min() >= 0;
  return aligned && advances && stride->axes.empty() && stride->loaded.empty()
             ? std::optional(window)
             : std::nullopt;
}

std::optional<Window> operand_window(const Term& operand, DType type, const Expr& own,
                                     const Expr& depth) {
  const bool widens = is_map(operand, Op::Cast) && operand->operands[0]->kind == Kind::Load &&
                      operand->operands[0]->type == type;
  return widens ? as_window(operand->operands[0], own, depth) : std::nullopt;
}

std::vector<Form> matrix_forms(const Form& form, DType type) {
  constexpr size_t most_choices_of_rows = 2;
  std::vector<Form> forms;
  const Term first = renumber(form.stages[0]);
  if (std::ranges::any_of(first->operands,
                          [](const Term& store) { return !store->index.back().constant(); }))
    return forms;
  std::vector<Expr> axes = first->axes;
  std::ranges::stable_sort(axes, {}, [](const Expr& axis) { return -length(axis); });
  size_t choices = 0;
  for (const Expr& rows : axes) {
    const size_t before = forms.size();
    for (const bool packs_left : {true, false}) {
      Form packed{form.params, {}, form.rules};
      packed.rules.insert("matrix");
      if (!Packer(packed, rows, type, packs_left).add(first)) break;
      packed.stages.insert(packed.stages.end(), form.stages.begin() + 1, form.stages.end());
      if (forms.size() == before || forms.back().stages.size() != packed.stages.size())
        forms.push_back(std::move(packed));
    }
    if (forms.size() > before && ++choices == most_choices_of_rows) break;
  }
  return forms;
}

}  // namespace snell
