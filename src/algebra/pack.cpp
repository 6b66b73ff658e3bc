// matrix, pack: a sum of products runs on matrix instructions, or on a CPU's SIMD registers. An
// earlier stage may pack an operand, which is to store it in the type and layout that those need.
#include <algorithm>
#include <numeric>

#include "algebra/contraction.hpp"
#include "algebra/rewrites.hpp"
#include "algebra/window.hpp"

namespace snell {
namespace {

/// Which operands an earlier stage stores.
enum class Packing : uint8_t {
  All,   ///< each that might gain
  Some,  ///< each that could neither be copied as it is nor be computed in registers
  None,
};

class Packer {
 public:
  Packer(Form& form, Expr rows, const Target& target, Packing packing)
      : form_(form), rows_(std::move(rows)), target_(target), packing_(packing) {}

  /// Adds the stage to the form, after those that pack its operands. Returns whether it has a
  /// contraction, and all of its contractions can run.
  bool add(const Term& stage) {
    const Term packed = rewrite(stage, [&](const Term& t, Rewriter& self) {
      if (t->kind != Kind::Fold) return t->height > 0 ? self.descend(t) : t;
      Loop loop = open(t, next_id_++);
      const auto found = contractions(loop, rows_, sum_type());
      for (size_t k = 0; k < found.size(); k++) {
        if (!found[k].empty()) loop.members[k] = pack(loop, loop.members[k], found[k]);
      }
      return self.descend(close(loop));
    });
    form_.stages.push_back(packed);
    form_.matrix_rows.push_back(form_.instruction ? id_of(rows_) : -1);
    return has_product_ && possible_;
  }

 private:
  DType sum_type() const { return form_.instruction ? form_.instruction->sum : DType::F32; }

  Term pack(const Loop& loop, const Term& old, const std::vector<Contraction>& products) {
    std::vector<Term> parts = summands(old->operands[0]);
    // A kernel's permission to round does not speak for a sum of several products.
    possible_ &=
        !form_.instruction || parts.size() == 1 || has_property(form_, FormProperty::SplitOperands);
    Term body;
    for (size_t i = 0; i < parts.size(); i++) {
      const auto [left, right] = form_.instruction ? for_matrices(products[i], parts[i], loop.axis)
                                                   : for_simd(products[i], loop.axis);
      if (!same(left, products[i].left) || !same(right, products[i].right))
        parts[i] = map(Op::Mul, {left, right});
      body = plus(body, parts[i]);
    }
    return possible_ && !same(body, old->operands[0]) ? with_body(old, body, loop.axis) : old;
  }

  /// An operand must be able to go through shared memory, unless it can be computed in registers.
  std::pair<Term, Term> for_matrices(Contraction contraction, const Term& body, const Expr& depth) {
    const Instruction& instruction = *form_.instruction;
    const DType type = instruction.operand;
    // Keep f16 operands as written: moving a factor from one to the other might overflow either.
    if (type == DType::F16) {
      const bool swapped = depends_on(body->operands[1], rows_);
      contraction.left = body->operands[swapped];
      contraction.right = body->operands[!swapped];
      possible_ &= !depends_on(contraction.right, rows_) &&
                   !depends_on(contraction.left, contraction.columns) &&
                   depends_on(contraction.left, depth) && depends_on(contraction.right, depth);
      if (!possible_) return {contraction.left, contraction.right};
    }
    const auto prepared = [&](const Term& operand, const Expr& own, bool may_be_in_registers) {
      const auto window = operand_window(operand, own, depth, instruction);
      const Packing enough = window || may_be_in_registers ? Packing::Some : Packing::None;
      const bool stays = packing_ >= enough || (window && !window->gathered);
      // A copy is fastest if it keeps the order, which an instruction that transposes allows.
      const Term& source = uncast(operand);
      const bool keeps_order = instruction.transposes && source->kind == Kind::Load &&
                               source->type == type && step_of(source->index[0], own) == 1;
      const Term result = stays ? operand : stored(operand, type, keeps_order ? own : depth);
      possible_ &= may_be_in_registers || (!result->stateful && result->height == 0);
      const bool needs_rounding = type == DType::F32 && window && window->gathered &&
                                  !window->is_truncated && same(result, operand);
      return needs_rounding ? from_rounded_copy(operand, window->access) : result;
    };
    const Term left = prepared(contraction.left, rows_, instruction.takes_registers);
    const Term right = prepared(contraction.right, contraction.columns, false);
    has_product_ = true;
    // Only halves and TF32 may be rounded to. Operands of another type must have it already.
    possible_ &=
        size_of(type) == 2 || type == instruction.sum ||
        (uncast(contraction.left)->type == type && uncast(contraction.right)->type == type);
    possible_ &= instruction.longest_sum == 0 || extent_of(depth).max() <= instruction.longest_sum;
    // Moving a factor out of an f16 operand may have taken it out of range.
    const auto is_safe = [&](const Term& x, const Expr& own) {
      return x->stateful || is_map(x, Op::Cast) || operand_window(x, own, depth, instruction);
    };
    possible_ &=
        type != DType::F16 || !has_property(form_, FormProperty::MovedScale) ||
        (is_safe(contraction.left, rows_) && is_safe(contraction.right, contraction.columns));
    return {left, right};
  }

  /// SIMD lanes lie along the rows, which come in panels. The other operand is broadcast.
  std::pair<Term, Term> for_simd(const Contraction& contraction, const Expr& depth) {
    constexpr int64_t least_reuse = 8;
    const auto [left, right, columns] = contraction;
    if (volume(group({left, right})) < least_reuse * volume(left)) return {left, right};
    const Term panels = stored(left, DType::F32, depth, 2 * target_.lanes);
    has_product_ |= !same(panels, left);
    return {panels, packing_ == Packing::All && right->kind != Kind::Load
                        ? stored(right, DType::F32, depth)
                        : right};
  }

  /// Packs the operand and returns a load of it, or returns the operand if it should not be stored.
  /// `along` is the innermost axis in memory, unless a `panel` of rows comes inside it.
  Term stored(const Term& operand, DType type, const Expr& along, int panel = 1) {
    // The planner decides whether a fold's result is stored, so leave such operands alone.
    if (operand->stateful || operand->height > 0) return operand;
    // Don't store an operand that is much larger than what it is computed from. A constant's bytes
    // count double, since quantised weights may have as few as two bits an element.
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
      if (axis != along) add(axis / size, ceil_div(extent_of(axis), size));
    }
    // A copy engine is quicker if a tile's rows are whole lines of the cache. Long rows can afford
    // that.
    const int line = Rings::panel_bytes / static_cast<int>(size_of(type));
    const bool is_long = form_.instruction && length_of(along) > 4 * line;
    const int unit = panel > 1 ? 1 : is_long ? line : unit_of(type);
    add(along, ceil_div(extent_of(along), unit) * unit);
    if (panel > 1) add(rows_ % panel, panel);
    Expr offset = 0;
    for (size_t i = 0; i < index.size(); i++) offset = offset * shape[i] + index[i];
    const auto [entry, is_new] = stored_.try_emplace(
        mix(renumber(group({operand, index_term(offset)}))->hash, panel), form_.params.size());
    if (is_new) add_stage({type, shape}, offset, operand);
    return cast(operand->type, load(entry->second, type, {offset}));
  }

  /// A gathered f32 reaches the instruction unchanged, and is then truncated to TF32, which biases
  /// the sum toward zero. So make the operand read a copy that is rounded to nearest.
  Term from_rounded_copy(const Term& operand, const Term& access) {
    const auto [entry, is_new] = stored_.try_emplace(hash_of(access->id), form_.params.size());
    if (is_new) {
      const Param copy{DType::F32, form_.params[access->id].shape};
      const Expr place = make_axis(0, numel(copy.shape));
      add_stage(copy, place, rounded_to_tf32(load(access->id, DType::F32, {place})));
    }
    return replace(operand, access,
                   truncated_to_tf32(load(entry->second, DType::F32, access->index)));
  }

  /// Adds a parameter, and the stage that fills it. What is made of the same loads, and laid out
  /// alike, is filled by one stage.
  void add_stage(const Param& param, const Expr& offset, const Term& value) {
    const Term fill = store(static_cast<int>(form_.params.size()), {offset}, value);
    form_.params.push_back(param);
    form_.rules.insert("pack");
    const Hash kind = mix(group(parts_of(value, Kind::Load))->hash, hash(offset));
    const auto [entry, is_new] = stages_.try_emplace(kind, form_.stages.size());
    if (is_new) {
      form_.stages.push_back(group({}));
      form_.matrix_rows.push_back(-1);
    }
    std::vector<Term> stores = form_.stages[entry->second]->operands;
    stores.push_back(fill);
    form_.stages[entry->second] = group(std::move(stores));
  }

  Form& form_;
  Expr rows_;
  const Target& target_;
  Packing packing_;
  bool has_product_ = false;
  bool possible_ = true;
  int next_id_ = 500;  ///< Above the axis ids that a Rewriter uses.
  std::map<Hash, int> stored_;
  std::map<Hash, size_t> stages_;
};

/// The candidates for a product's rows: the free axes, grouped by which loads in the folds depend
/// on them. The longest groups come first, and so do the longest axes in a group.
std::vector<std::vector<Expr>> row_candidates(const Term& stage) {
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

/// An axis this long is also tried by itself, without the rest of its group.
constexpr int64_t long_axis = 128;

/// Which axes of a group to join into the columns: all of them, or only those that lie together in
/// the result, or none if one is long.
std::vector<std::vector<Expr>> ways_to_join(const Term& stage, const std::vector<Expr>& axes) {
  if (axes.size() < 2) return {{}};
  const std::vector<Expr> adjacent = adjacent_in_store(stage, axes);
  if (adjacent.size() > 1 && adjacent.size() < axes.size() &&
      typical(numel(extents_of(adjacent))) >= long_axis)
    return {adjacent, axes};
  if (length_of(axes[0]) >= long_axis) return {{}, axes};
  return {axes};
}

/// The free axes that only the right operands of the stage's products vary with, longest first.
std::vector<Expr> column_axes(const Term& stage, const Expr& rows, DType sum) {
  const std::vector<Term> folds = outer_folds(stage);
  if (folds.empty()) return {};
  const auto found = contractions(open(folds[0], fresh_id(stage)), rows, sum).back();
  for (const std::vector<Expr>& axes : row_candidates(stage)) {
    if (!found.empty() && std::ranges::count(axes, found[0].columns) > 0) return axes;
  }
  return {};
}

}  // namespace

bool suits_products(const Term& stage) {
  const auto is_ordered = [](const Term& store) { return !store->index.back().constant(); };
  return !stage->has_scans && std::ranges::none_of(stage->operands, is_ordered);
}

bool add_product_stage(Form& form, const Term& stage, const Expr& rows, const Target& target) {
  const Term renumbered = renumber(stage);
  const auto place = std::ranges::find(stage->axes, rows) - stage->axes.begin();
  return Packer(form, renumbered->axes.at(place), target, Packing::Some).add(renumbered);
}

/// The forms whose contractions have their operands as the instruction needs them. Without one,
/// they are in panels for SIMD registers.
std::vector<Form> packed_forms(const Form& form, const Instruction* instruction,
                               const Target& target) {
  constexpr size_t most_choices_of_rows = 2;
  std::vector<Form> forms;
  const Term first = renumber(form.stages[0]);
  if (!suits_products(first)) return forms;
  const auto add_packings = [&](const Term& stage, const Expr& rows) {
    const size_t before = forms.size();
    for (const Packing packing : {Packing::All, Packing::Some, Packing::None}) {
      Form packed{form.params, {}, form.rules, {}, instruction};
      if (instruction) packed.rules.insert("matrix");
      if (!same(stage, first)) packed.rules.insert("merge-axes");
      if (!Packer(packed, rows, target, packing).add(stage)) break;
      packed.stages.insert(packed.stages.end(), form.stages.begin() + 1, form.stages.end());
      if (forms.size() == before || forms.back().stages.size() != packed.stages.size())
        forms.push_back(std::move(packed));
    }
  };
  const auto add = [&](const Term& stage, const Expr& rows) {
    const std::vector<Expr> columns =
        instruction ? column_axes(stage, rows, instruction->sum) : std::vector<Expr>();
    for (const std::vector<Expr>& axes : ways_to_join(stage, columns)) {
      const Term joined = axes.empty() ? stage : join_free_axes(stage, axes);
      const auto gone =
          std::ranges::count_if(axes, [&](const Expr& x) { return id_of(x) < id_of(rows); });
      add_packings(joined, joined->axes[id_of(rows) - gone]);
    }
  };
  size_t choices = 0;
  for (const std::vector<Expr>& axes : row_candidates(first)) {
    const size_t before = forms.size();
    const bool joins = target.lanes_are_threads && axes.size() > 1;
    if (joins ? length_of(axes[0]) >= long_axis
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

std::vector<Form> pack_operands(const Form& form, const Derivation& derivation) {
  const Target& target = derivation.target;
  return packed_forms(form, permitted_instruction(derivation.kernel, target), target);
}

/// matrix-8: products of 8-bit floats or integers run on matrix instructions. That rounds
/// no operand, so it needs no permission. If the instruction adds inexactly, long sums go in
/// blocks.
std::vector<Form> pack_byte_operands(const Form& form, const Derivation& derivation) {
  const Instruction* found = nullptr;
  Form blocked = form;
  blocked.stages[0] = rewrite(form.stages[0], [&](const Term& t, Rewriter& self) {
    const auto sum = as_plain(t, fresh_id(t));
    const std::vector<Term> parts = sum ? factors(sum->body) : std::vector<Term>();
    for (const Instruction& row : derivation.target.instructions) {
      const auto is_exact = [&](const Term& x) { return uncast(x)->type == row.operand; };
      const bool suits = size_of(row.operand) == 1 && t->type == row.sum && parts.size() == 2;
      if (!suits || !std::ranges::all_of(parts, is_exact)) continue;
      found = &row;
      const Expr& depth = extent_of(sum->axis);
      const int64_t size = std::gcd(known_divisor(depth), row.longest_sum);
      const bool is_long = row.longest_sum > 0 && depth.max() > row.longest_sum;
      return is_long && size >= 64 ? in_blocks(*sum, size) : t;
    }
    return t->height > 0 ? self.descend(t) : t;
  });
  if (!found) return {};
  return packed_forms(apply_replacing_rules(blocked, derivation), found, derivation.target);
}

}  // namespace snell
