// The driver: it applies the table of rules to a kernel, and knows no rule by name.
#include <algorithm>

#include "algebra/rules.hpp"

namespace snell {
namespace {

bool is_off(std::string_view rule, const Target& target) {
  return std::ranges::find(target.rules_off, rule) != target.rules_off.end();
}

/// The forms that a rule makes of one form, with the rule's name added to them.
std::vector<Form> results_of(const Rule& rule, const Form& form, const Derivation& derivation) {
  if (!rule.applies(form, derivation)) return {};
  const auto off = [&](std::string_view name) { return is_off(name, derivation.target); };
  std::vector<Form> results;
  if (const auto* rewrite_stage = std::get_if<StageRewrite>(&rule.rewrite)) {
    const Term stage = off(rule.name) ? form.stages.back() : (*rewrite_stage)(form.stages.back());
    if (same(stage, form.stages.back())) return {form};
    results = {form};
    results[0].stages.back() = stage;
  } else if (!off(rule.name)) {
    results = std::get<FormRewrite>(rule.rewrite)(form, derivation);
  }
  for (Form& result : results) {
    if (!rule.name.empty()) result.rules.insert(rule.name);
  }
  // A rewrite may build on other rules, as matrix does on pack, and one of those may be off.
  std::erase_if(results, [&](const Form& each) { return std::ranges::any_of(each.rules, off); });
  return results;
}

void drop_duplicates(std::vector<Form>& forms) {
  std::set<std::pair<Hash, std::vector<int>>> seen;
  std::erase_if(forms, [&](const Form& form) {
    return !seen.emplace(group(form.stages)->hash, form.matrix_rows).second;
  });
}

/// Applies one row. It is not applied again to its own results.
void apply_rule(const Rule& rule, Derivation& derivation) {
  std::vector<Form>& forms = derivation.forms;
  size_t inputs = rule.input == RuleInput::EachForm ? forms.size() : 1;
  for (ptrdiff_t i = 0; inputs > 0; inputs--, i++) {
    const Form& input = rule.input == RuleInput::Prepared   ? derivation.prepared
                        : rule.input == RuleInput::Cheapest ? derivation.cheapest
                                                            : forms[i];
    std::vector<Form> results = results_of(rule, input, derivation);
    if (rule.placement == RulePlacement::Last) {
      forms.insert(forms.end(), results.begin(), results.end());
    } else if (rule.placement == RulePlacement::Beside) {
      forms.insert(forms.begin() + i + 1, results.begin(), results.end());
      i += std::ssize(results);
    } else if (!results.empty()) {
      forms[i] = std::move(results[0]);
    }
  }
  if (std::holds_alternative<StageRewrite>(rule.rewrite)) drop_duplicates(forms);
}

}  // namespace

std::vector<Form> apply_fold_rules(const Form& form, size_t count, const Derivation& derivation) {
  if (form.stages.back()->height == 0) return {form};
  std::vector<FoldRule> rules;
  for (const Rule& rule : rule_table()) {
    if (rule.input != RuleInput::Folds || is_off(rule.name, derivation.target)) continue;
    if (rule.applies(form, derivation))
      rules.push_back({rule.name, std::get<FoldRewrite>(rule.rewrite)});
  }
  EGraph egraph;
  const Term root = egraph.add(form.stages.back());
  const std::string_view stop = egraph.saturate(rules);
  if (debug_level() >= 3) fmt::print(stderr, "rewriting ended with {}\n", stop);
  std::vector<Form> forms;
  for (Derived& derived : egraph.extract(root, count)) {
    forms.push_back(form);
    forms.back().stages.back() = derived.term;
    forms.back().rules.merge(derived.rules);
  }
  return forms.empty() ? std::vector{form} : forms;
}

Form apply_replacing_rules(Form form, const Derivation& derivation) {
  Derivation alone{derivation.kernel, derivation.target, {std::move(form)}};
  for (const Rule& rule : rule_table()) {
    if (rule.input == RuleInput::EachForm && rule.placement == RulePlacement::Replace)
      apply_rule(rule, alone);
  }
  return alone.forms[0];
}

std::vector<Form> derive_forms(const Kernel& kernel, const Target& target) {
  constexpr size_t terms_kept = 3;
  Derivation derivation{kernel, target, {{kernel.params, {kernel.root}}}};
  for (const Rule& rule : rule_table()) {
    if (rule.input == RuleInput::Initial) apply_rule(rule, derivation);
  }
  derivation.prepared = derivation.forms[0];
  derivation.forms = apply_fold_rules(derivation.prepared, terms_kept, derivation);
  derivation.cheapest = derivation.forms[0];
  for (const Rule& rule : rule_table()) {
    if (rule.input != RuleInput::Initial && rule.input != RuleInput::Folds)
      apply_rule(rule, derivation);
  }
  for (Form& form : derivation.forms) form.first_temporary = kernel.params.size();
  return std::move(derivation.forms);
}

}  // namespace snell
