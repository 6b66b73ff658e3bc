// finite: a sum of masked products becomes a sum of products of masked operands, which is a matrix
// product. That multiplies zeros, and 0 · ∞ is NaN. So a stage tests whether the operands are all
// finite, and if they are not, a last stage computes the kernel again from its own terms.
// So it does if a sum of split-f32 is not finite.
#include <algorithm>
#include <ranges>

#include "algebra/contraction.hpp"
#include "algebra/rewrites.hpp"
#include "algebra/window.hpp"

namespace snell {
namespace {

/// The parts of a conjunction. None for null.
std::vector<Term> conjuncts(const Term& condition) {
  if (!condition) return {};
  if (!is_map(condition, Op::And)) return {condition};
  std::vector<Term> all = conjuncts(condition->operands[0]);
  std::ranges::move(conjuncts(condition->operands[1]), std::back_inserter(all));
  return all;
}

class OperandMasker {
 public:
  explicit OperandMasker(const Kernel& kernel) : params_(kernel.params) {
    root = rewrite(flatten_indices(kernel.params, kernel.root), [&](const Term& t, Rewriter& self) {
      const auto sum = t->height == 1 ? as_plain(t, first_id) : std::nullopt;
      const Term body = sum && sum->op == Op::Add ? with_masked_operands(sum->body) : nullptr;
      return body ? fold(Op::Add, sum->axis, body) : t->height > 0 ? self.descend(t) : t;
    });
  }

  Term root;
  std::vector<Term> assumed;  ///< Values that have to be finite, for all of their axes.

 private:
  static constexpr int first_id = 500;  // Above the axis ids that a Rewriter uses.

  Term with_masked_operands(const Term& body) {
    const auto [condition, value] = as_masked(body);
    if (!condition || !is_map(value, Op::Mul) || !is_float(value->type) ||
        !parts_of(condition, Kind::Load).empty())
      return nullptr;
    std::vector<Term> factors = value->operands;
    if (has_all_axes_of(factors[0], factors[1]) || has_all_axes_of(factors[1], factors[0]))
      return nullptr;
    std::array<bool, 2> has_zeros{};
    for (const Term& test : conjuncts(condition)) {
      const auto has_test = [&](const Term& factor) {
        return contains(group(conjuncts(as_masked(factor).condition)), test);
      };
      auto owner = std::ranges::find_if(factors, has_test);
      if (owner == factors.end())
        owner =
            std::ranges::find_if(factors, [&](const Term& x) { return has_all_axes_of(x, test); });
      if (owner == factors.end()) return nullptr;
      if (!has_test(*owner)) *owner = with_mask(test, *owner);
      has_zeros[owner - factors.begin()] = true;
    }
    std::vector<Term> others;
    for (const int side : {0, 1}) {
      if (has_zeros[side] && !others.emplace_back(all_values(as_masked(factors[1 - side]).value)))
        return nullptr;
    }
    for (const Term& other : others) {
      if (!contains(group(assumed), other)) assumed.push_back(other);
    }
    return map(Op::Mul, factors);
  }

  /// A term that takes every value that the operand does, and not many more times than its tensors
  /// have elements. Null if there is none.
  Term all_values(const Term& operand) const {
    constexpr int64_t long_row = 256;
    if (const Term& x = uncast(operand); x->kind == Kind::Load && x->type == params_[x->id].type) {
      Shape shape = {1, 1};
      for (const Expr& size : params_[x->id].shape | std::views::reverse) {
        Expr& part = typical(shape[1]) < long_row ? shape[1] : shape[0];
        part = part * size;
      }
      return cast(operand->type, load(x->id, x->type, {flatten(make_axes(shape), shape)}));
    }
    double elements = 0;
    for (const Term& x : parts_of(operand, Kind::Load)) elements += typical_bytes(params_[x->id]);
    return volume(operand) <= 4 * elements && operand->height == 0 ? renumber(operand) : nullptr;
  }

  const std::vector<Param>& params_;
};

/// Zero if every element of the value along its last axis is finite, and otherwise NaN.
Term zero_if_finite(const Term& value) {
  const Term each = map(Op::Mul, {value, number(value->type, 0)});
  return value->axes.empty() ? each : fold(Op::Add, value->axes.back(), each);
}

}  // namespace

bool can_run_again(const Kernel& kernel) {
  return std::ranges::all_of(kernel.root->operands, [](const Term& store) {
    return store->write == Write::Set && store->index.back().constant();
  });
}

Term flag_unless_zero(Form& form, const Term& value) {
  form.flags.push_back(static_cast<int>(form.params.size()));
  form.params.push_back({DType::I32, {1}});
  const Term is_zero = map(Op::Equal, {value, number(value->type, 0)});
  return store(form.flags.back(), {0}, number(DType::I32, 1),
               map(Op::Xor, {is_zero, number(DType::Bool, 1)}));
}

std::vector<Form> mask_operands(const Form& form, const Derivation& derivation) {
  if (!can_run_again(derivation.kernel)) return {};
  const OperandMasker masker(derivation.kernel);
  if (masker.assumed.empty()) return {};
  return {{form.params, {masker.root}, form.rules}};
}

std::vector<Form> add_finite_tests(const Form& fast, const Derivation& derivation) {
  const Kernel& kernel = derivation.kernel;
  Form form = fast;
  if (has_property(derivation.prepared, FormProperty::AssumesFinite)) {
    const OperandMasker masker(kernel);
    for (const Term& value : masker.assumed)
      form.stages.push_back(group({flag_unless_zero(form, zero_if_finite(value))}));
  }
  std::vector<Term> resets;
  Term failed;
  for (const int flag : form.flags) {
    resets.push_back(store(flag, {0}, number(DType::I32, 0)));
    const Term is_set = map(Op::Equal, {load(flag, DType::I32, {0}), number(DType::I32, 1)});
    failed = failed ? map(Op::Or, {failed, is_set}) : is_set;
  }
  std::vector<Term> stores = flatten_indices(kernel.params, kernel.root)->operands;
  for (Term& each : stores) {
    TermNode node = *each;
    const Term& guard = node.operands[1];
    node.operands[1] = is_number(guard, 1) ? failed : map(Op::And, {failed, guard});
    each = make(std::move(node));
  }
  form.stages.push_back(group(stores));
  form.stages.insert(form.stages.begin(), group(resets));
  form.matrix_rows.insert(form.matrix_rows.begin(), form.matrix_rows.empty() ? 0 : 1, -1);
  return {form};
}

}  // namespace snell
