// Forms, and the rules that derive them. A form is one way to compute a kernel, and the search
// times the forms against each other. Every rule is a row of the table in rules.cpp, and the driver
// in forms.cpp applies the rows in order.
#pragma once

#include <variant>

#include "algebra/egraph.hpp"
#include "algebra/folds.hpp"
#include "algebra/kernel.hpp"
#include "target/target.hpp"

namespace snell {

/// One way to compute a kernel, as stages that run in order. Parameters past the kernel's own are
/// temporary buffers, which one stage writes and a later one reads. Indices are flat offsets.
struct Form {
  std::vector<Param> params;
  std::vector<Term> stages;
  std::set<std::string_view> rules;  ///< The names of the rules that led to it.
  /// By stage: the free axis that matrix instructions take as their rows. A stage that uses none
  /// has -1, or is past the end of this list.
  std::vector<int> matrix_rows;
  const Instruction* instruction = nullptr;  ///< The target's row that those stages use.
  int64_t bounded_length = 0;  ///< How many steps a fold with bounds usually takes; 0 if unknown.
  size_t first_temporary = SIZE_MAX;  ///< Among the parameters.
  /// Temporaries that a stage sets if its result cannot be trusted. `finite` then computes it
  /// again.
  std::vector<int> flags;
  /// The stages that write another piece of what the stage before them writes.
  std::set<size_t> later_pieces;
};

/// The driver's state for one kernel. Conditions and rewrites may read it.
struct Derivation {
  const Kernel& kernel;
  const Target& target;
  std::vector<Form> forms;  ///< Those derived so far.
  Form prepared;            ///< The kernel as it went into the e-graph.
  Form cheapest;            ///< The form with the least arithmetic, as it came out of the e-graph.
};

/// What a rule is applied to.
enum class RuleInput : uint8_t {
  Initial,    ///< the kernel's only form, before the e-graph
  Folds,      ///< each fold in the e-graph
  EachForm,   ///< each form derived so far
  FirstForm,  ///< only the first of those
  Prepared,   ///< `Derivation::prepared`
  Cheapest,   ///< `Derivation::cheapest`
};

/// Where a rule's results go in the list of forms.
enum class RulePlacement : uint8_t {
  Replace,  ///< in place of the form that was rewritten
  Beside,   ///< directly after that form; for a fold, into its class in the e-graph
  Last,     ///< at the end of the list
};

/// A fact about a form that its terms do not show. A row says which one its results have.
enum class FormProperty : uint8_t {
  None,
  MovedScale,     ///< A factor has left a sum, so the sum's operands may have a wider range.
  ExchangedSums,  ///< Two nested sums have changed places.
  SumInBlocks,    ///< What was one fold is now a fold over blocks.
  AssumesFinite,  ///< It multiplies zeros where the kernel's own terms have no product.
  SplitOperands,  ///< Its products are of parts, which matrix instructions take with no rounding.
  Unpacked,       ///< Its left operands are in an order that only the threads' registers suit.
};

/// Rewrites a form's last stage, or returns it unchanged. Equal forms are then listed only once.
using StageRewrite = Term (*)(const Term& stage);
/// Returns forms that compute what `form` does, or none.
using FormRewrite = std::vector<Form> (*)(const Form& form, const Derivation& derivation);

struct Rule {
  /// For `explain` and `--rule-off`. Rows may share a name. A row that has none is always on.
  std::string_view name;
  RuleInput input;
  bool (*applies)(const Form& form, const Derivation& derivation);
  /// A FoldRewrite if the input is Folds, and otherwise either of the others.
  std::variant<FoldRewrite, StageRewrite, FormRewrite> rewrite;
  RulePlacement placement;
  FormProperty gives = FormProperty::None;
};

std::span<const Rule> rule_table();
/// The names in the table, each once.
std::vector<std::string_view> rule_names();
/// The property that the named rule gives to its results.
FormProperty property_from(std::string_view rule);
bool has_property(const Form& form, FormProperty property);
bool uses_dot_instructions(const Form& form);

/// The forms of a kernel. There is always at least one.
std::vector<Form> derive_forms(const Kernel& kernel, const Target& target = {});
/// Puts the form's last stage through the e-graph. Returns up to `count` forms, the cheapest first.
std::vector<Form> apply_fold_rules(const Form& form, size_t count, const Derivation& derivation);
/// Applies the rows that replace each form, for a later row whose result has missed them.
Form apply_replacing_rules(Form form, const Derivation& derivation);

}  // namespace snell
