// From a kernel to its equal forms: saturate, extract, then apply the rules for whole kernels.
#include <algorithm>
#include <bit>
#include <numeric>
#include <unordered_set>
#include <utility>

#include "algebra/contraction.hpp"

namespace snell {
namespace {

constexpr size_t terms_kept = 3;

bool is_off(std::string_view rule, const Target& target) {
  return std::ranges::find(target.rules_off, rule) != target.rules_off.end();
}

void apply(Derived& derived, std::string_view name, Term (*rule)(const Term&),
           const Target& target) {
  if (is_off(name, target)) return;
  const Term before = std::exchange(derived.term, rule(derived.term));
  if (!same(before, derived.term)) derived.rules.insert(name);
}

/// A scatter whose indices step with its axis has no duplicates, so its order is free.
Term relax_order(const Term& root) {
  TermNode store = *root->operands[0];
  const Expr ordered = store.index.back();
  const auto distinct = [&](const Expr& e) {
    const Atom* atom = as_atom(e);
    const Term value = atom && atom->kind == Atom::Kind::Loaded ? term_of(*atom) : index_term(e);
    return slope(value, ordered).value_or(0) != 0;
  };
  if (store.write == Write::Scan ||
      !std::any_of(store.index.begin(), store.index.end() - 1, distinct))
    return root;
  store.index.back() = 0;
  return group({make(std::move(store))});
}

/// A scatter that overwrites can drop each write whose place a later one has, and then needs no
/// order. For a short list of places, comparing every pair costs less than waiting for each in
/// turn.
Term keep_last_writes(const Term& root) {
  constexpr int64_t longest_list = 1024;
  TermNode store = *root->operands[0];
  const Expr own = std::exchange(store.index.back(), 0);
  if (store.write != Write::Set || own.constant() || extent_of(own).max() > longest_list)
    return root;
  const Expr other = make_axis(fresh_id(root), extent_of(own));
  const auto of_other = [&](const Term& t) { return substitute(t, {{id_of(own), other}}); };
  Term& guard = store.operands[1];
  Term replaces =
      map(Op::And, {map(Op::LessThan, {index_term(own), index_term(other)}), of_other(guard)});
  for (const Expr& e : store.index) {
    const Term place = index_term(e);
    if (depends_on(place, own))
      replaces = map(Op::And, {replaces, map(Op::Equal, {place, of_other(place)})});
  }
  if (replaces->axes.size() > 2 || replaces->height > 0) return root;
  const Term is_last = map(Op::Xor, {fold(Op::Max, other, replaces), number(DType::Bool, 1)});
  guard = map(Op::And, {guard, is_last});
  return group({make(std::move(store))});
}

/// Moves the first nested fold that `wanted` accepts into a stage of its own.
std::optional<Form> staged(Form form, const std::function<bool(const Term& fold)>& wanted) {
  Term chosen;
  std::vector<Term> stores;
  const auto first = static_cast<int>(form.params.size());
  const Term rest = rewrite(form.stages.back(), [&](const Term& t, Rewriter& self) {
    if (t->kind == Kind::Pick && !chosen && wanted(t->operands[0])) {
      chosen = t->operands[0];
      for (int k = 0; k + 2 < std::ssize(chosen->operands); k++) {
        std::vector<Expr> axes = chosen->operands[k + 2]->axes;
        std::erase(axes, chosen->index[0]);
        form.params.push_back({chosen->operands[k + 2]->type, {}});
        for (const Expr& axis : axes) form.params.back().shape.push_back(extent_of(axis));
        stores.push_back(store(first + k, {flatten(axes, form.params.back().shape)},
                               pick(chosen, k), number(DType::Bool, 1)));
      }
    }
    if (t->kind != Kind::Pick || !chosen || !same(t->operands[0], chosen))
      return t->height > 0 ? self.descend(t) : t;
    const std::vector<Expr>& index = stores[t->id]->index;
    return load(first + t->id, t->type, {index.begin(), index.end() - 1});
  });
  if (!chosen) return std::nullopt;
  form.stages = {group(stores), rest};
  return form;
}

/// Forms that spread the longest fold over more jobs, for a kernel that has few.
void add_splits(const Form& whole, std::vector<Form>& forms) {
  const Term& root = whole.stages[0];
  const auto length = [](const Term& fold) { return typical(extent_of(fold->index[0])); };
  const std::vector<Term> folds = outer_folds(root);
  if (folds.empty()) return;
  const Term longest = *std::ranges::max_element(folds, {}, length);
  if (length(longest) < 1024 || volume(longest) > 16.0 * static_cast<double>(length(longest)))
    return;
  const auto most =
      static_cast<int64_t>(std::bit_floor(std::clamp<uint64_t>(length(longest) / 512, 4, 2048)));
  for (const int64_t parts : {most, most / 4}) {
    if (parts < 4) continue;
    Form form = whole;
    const Term outer = split_fold(longest, parts, fresh_id(root));
    form.stages[0] = replace(root, longest, outer);
    form.rules.insert("split");
    const auto is_partial = [&](const Term& fold) {
      const bool inside = !fold->axes.empty() && id_of(fold->axes.back()) >= fresh_id(root);
      return inside && extent_of(fold->axes.back()) == parts;
    };
    if (auto split = staged(std::move(form), is_partial)) forms.push_back(std::move(*split));
  }
}

/// The cheapest terms that the rules for one fold lead to.
std::vector<Derived> saturated(const Derived& start, size_t count, const Target& target) {
  std::vector<Derived> terms;
  if (start.term->height > 0) {
    EGraph egraph;
    const Term root = egraph.add(start.term);
    std::vector<Rule> rules(fold_rules().begin(), fold_rules().end());
    const bool has_f64 = std::ranges::count(target.missing_types, DType::F64) == 0;
    std::erase_if(rules, [&](const Rule& rule) {
      return is_off(rule.name, target) || (rule.needs_f64 && !has_f64);
    });
    const std::string_view stop = egraph.saturate(rules);
    if (debug_level() >= 3) fmt::print(stderr, "rewriting ended with {}\n", stop);
    terms = egraph.extract(root, count);
  }
  if (terms.empty()) terms.push_back(start);
  return terms;
}

/// The form with this as its last stage, once its folds share loops and skip what they can.
Form ending_with(Form form, Derived last, const Target& target) {
  apply(last, "tuple", merge_folds, target);
  apply(last, "shrink", shrink_folds, target);
  form.stages.back() = last.term;
  form.rules.merge(last.rules);
  return form;
}

/// Forms for the matrix instructions on 8-bit floats, which need no leave: they round nothing.
/// Their sums are short of f32, so a long one is cut into blocks.
void add_byte_products(const Form& start, Derived derived, const Target& target,
                       std::vector<Form>& forms) {
  std::optional<DType> type;
  derived.term = rewrite(derived.term, [&](const Term& t, Rewriter& self) {
    const auto sum = as_plain(t, fresh_id(t));
    const std::vector<Term> parts = sum ? factors(sum->body) : std::vector<Term>();
    if (parts.size() != 2 || !std::ranges::all_of(parts, widens_byte_float))
      return t->height > 0 ? self.descend(t) : t;
    type = parts[0]->operands[0]->type;
    const Expr& depth = extent_of(sum->axis);
    const int64_t size = std::gcd(known_divisor(depth), target.matrix.byte_depth);
    return depth.max() > target.matrix.byte_depth && size >= 64 ? in_blocks(*sum, size) : t;
  });
  derived.rules.insert("matrix-8");
  if (type)
    std::ranges::move(packed_forms(ending_with(start, derived, target), *type, target),
                      std::back_inserter(forms));
}

/// Whether the folds read a constant of which no two outputs need the same part.
bool reads_constants_once(const Form& form) {
  const Term& stage = form.stages.back();
  bool found = false;
  walk(group(outer_folds(stage)), [&](const Term& t) {
    found |=
        t->kind == Kind::Load && form.params[t->id].constant && !stage->axes.empty() &&
        std::ranges::all_of(stage->axes, [&](const Expr& axis) { return depends_on(t, axis); });
    return !found;
  });
  return found;
}

/// stream: for the plainest form, and for those on dot instructions.
void add_streams(const Kernel& kernel, std::vector<Form>& forms) {
  for (size_t i = 0, count = forms.size(); i < count; i++) {
    if ((i > 0 && !forms[i].rules.contains("narrow")) || !reads_constants_once(forms[i])) continue;
    Form form = forms[i];
    form.first_local = kernel.params.size();
    form.rules.insert("stream");
    forms.push_back(std::move(form));
  }
}

}  // namespace

std::vector<std::string_view> rule_names() {
  std::vector<std::string_view> names;
  for (const Rule& rule : fold_rules()) names.push_back(rule.name);
  names.insert(names.end(), {"last-write", "split-axes", "merge-axes", "tuple", "shrink", "split",
                             "stage", "rank", "narrow", "matrix", "matrix-8", "pack", "stream"});
  return names;
}

std::vector<Form> derive_forms(const Kernel& kernel, const Target& target) {
  Derived start{relax_order(kernel.root), {}};
  if (target.lanes_are_threads) apply(start, "last-write", keep_last_writes, target);
  start.term = flatten_indices(kernel.params, start.term);
  apply(start, "split-axes", split_free_axes, target);
  apply(start, "merge-axes", merge_free_axes, target);
  const std::vector<Derived> terms = saturated(start, terms_kept, target);

  double elements = 0;
  for (const Param& param : kernel.params)
    elements += typical_bytes(param) / static_cast<double>(size_of(param.type));
  std::vector<Form> forms;
  std::unordered_set<Hash> seen;
  const auto add = [&](Derived derived) {
    apply(derived, "shrink", shrink_folds, target);
    derived.rules.insert(start.rules.begin(), start.rules.end());
    if (!seen.insert(derived.term->hash).second) return;
    const Form form{kernel.params, {derived.term}, derived.rules};
    forms.push_back(form);
    if (seen.size() == 1) add_splits(form, forms);
    // Products want free axes. An outer fold's becomes one if its terms, which are few, are stored.
    const auto holds_products = [&](const Term& fold) {
      return fold->height > 1 && fresh_id(fold) > fresh_id(derived.term) && volume(fold) < elements;
    };
    if (auto apart = kernel.operands && derived.term->height > 2 ? staged(form, holds_products)
                                                                 : std::nullopt) {
      apart->rules.erase("split-blocks");
      apart->rules.insert("stage");
      forms.push_back(std::move(*apart));
    }
    if (!derived.rules.contains("factor-exchange")) return;
    // An exchange pays only if the new inner sum is not computed again for each outer index.
    const auto is_repeated = [&](const Term& fold) {
      return fresh_id(fold) > fresh_id(derived.term) &&
             !std::ranges::all_of(derived.term->axes,
                                  [&](const Expr& axis) { return depends_on(fold, axis); });
    };
    if (auto hoisted = staged(form, is_repeated)) forms.push_back(std::move(*hoisted));
  };
  for (Derived derived : terms) {
    apply(derived, "tuple", merge_folds, target);
    add(derived);
  }
  add(terms[0]);
  const bool in_lanes = !target.lanes_are_threads && target.lanes > 1;
  const bool packs = kernel.operands && (in_lanes || target.matrix.takes(*kernel.operands));
  // Blocks suit scalar arithmetic, but would cut a product's depth short.
  const auto is_whole = [&](const Form& form) {
    return in_lanes || !form.rules.contains("split-blocks");
  };
  if (packs && std::ranges::none_of(forms, is_whole)) {
    Derived whole = start;
    apply(whole, "tuple", merge_folds, target);
    add(whole);
  }
  std::vector<Form> all = forms;
  for (const Form& form : forms) {
    if (packs && is_whole(form))
      std::ranges::move(packed_forms(form, *kernel.operands, target), std::back_inserter(all));
  }
  const Form plain{kernel.params, {start.term}, start.rules};
  if (auto ranked = target.lanes_are_threads ? ranked_form(plain) : std::nullopt)
    all.push_back(std::move(*ranked));
  if (kernel.operands && target.matrix.takes(DType::E4M3))
    add_byte_products(plain, terms[0], target, all);
  if (const auto narrow = narrowed_form(plain, target)) {
    for (const Derived& last : saturated({narrow->stages.back(), {}}, 2, target))
      all.push_back(ending_with(*narrow, last, target));
  }
  if (target.stream.shared_bytes > 0) add_streams(kernel, all);
  std::erase_if(all, [&](const Form& form) {
    return std::ranges::any_of(form.rules, [&](auto rule) { return is_off(rule, target); });
  });
  return all;
}

}  // namespace snell
