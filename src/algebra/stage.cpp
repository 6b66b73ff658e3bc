// The rules that decide which stages a form has.
#include "algebra/rewrites.hpp"

namespace snell {

/// Moves the first fold that `wanted` accepts into an earlier stage, which stores its results.
/// Takes a form of one stage. Returns one form, or none if no fold is wanted. With
/// `last_axis_first`, the results' last axis is the outermost in memory.
std::vector<Form> store_fold(Form form, const std::function<bool(const Term& fold)>& wanted,
                             bool last_axis_first) {
  Term chosen;
  std::vector<Term> stores;
  const auto first = static_cast<int>(form.params.size());
  const Term rest = rewrite(form.stages.back(), [&](const Term& t, Rewriter& self) {
    if (t->kind == Kind::Pick && !chosen && wanted(t->operands[0])) {
      chosen = t->operands[0];
      for (int k = 0; k + 2 < std::ssize(chosen->operands); k++) {
        std::vector<Expr> axes = chosen->operands[k + 2]->axes;
        std::erase(axes, chosen->index[0]);
        if (last_axis_first && !axes.empty()) std::ranges::rotate(axes, axes.end() - 1);
        form.params.push_back({chosen->operands[k + 2]->type, extents_of(axes)});
        stores.push_back(
            store(first + k, {flatten(axes, form.params.back().shape)}, pick(chosen, k)));
      }
    }
    if (t->kind != Kind::Pick || !chosen || !same(t->operands[0], chosen))
      return t->height > 0 ? self.descend(t) : t;
    const std::vector<Expr>& index = stores[t->id]->index;
    return load(first + t->id, t->type, {index.begin(), index.end() - 1});
  });
  if (!chosen) return {};
  form.stages = {group(stores), rest};
  return {form};
}

/// stage: a matrix product needs free axes for its rows and columns. Inside an outer fold, as in a
/// loss, it lacks one. Storing that fold's terms, if they are few, makes the fold's axis free.
std::vector<Form> store_outer_terms(const Form& form, const Derivation& derivation) {
  const Term& root = form.stages[0];
  if (!derivation.kernel.operands || root->height <= 2) return {};
  double elements = 0;
  for (const Param& param : form.params) elements += typical_elements(param);
  // The matrix rule should try the result even if some fold in it is in blocks.
  Form result = form;
  std::erase_if(result.rules,
                [](auto rule) { return property_from(rule) == FormProperty::SumInBlocks; });
  return store_fold(std::move(result), [&](const Term& fold) {
    return fold->height > 1 && fresh_id(fold) > fresh_id(root) && volume(fold) < elements;
  });
}

/// Exchanging two sums pays only if the new inner sum is not computed again for each output, so
/// this stores it.
std::vector<Form> store_repeated_sum(const Form& form, const Derivation&) {
  const Term& root = form.stages[0];
  return store_fold(form, [&](const Term& fold) {
    return fresh_id(fold) > fresh_id(root) && !has_all_axes_of(fold, root);
  });
}

}  // namespace snell
