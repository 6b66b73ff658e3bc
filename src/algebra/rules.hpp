// The rules. Those that rewrite one fold live in the e-graph. Those that are about what a whole
// kernel shares or skips (tuple, shrink, split) work on the terms that come out of it.
#pragma once

#include "algebra/egraph.hpp"
#include "algebra/kernel.hpp"
#include "target/target.hpp"

namespace snell {

std::span<const Rule> fold_rules();
/// Of these, and of the rules for whole kernels.
std::vector<std::string_view> rule_names();

/// tuple: independent folds over equal ranges become one fold of a tuple.
Term merge_folds(const Term& root);
/// shrink: records where every body of a fold is its identity, so that those parts can be skipped.
Term shrink_folds(const Term& root);
/// The comparisons that a loop's end was made from, with the value that each has before the end.
std::map<Hash, bool> end_masks(const Loop& loop);
/// split: a fold becomes a fold of `parts` partial folds.
Term split_fold(const Term& fold, int64_t parts, int fresh);
/// split, for free axes: one that is divided by a constant becomes two.
Term split_free_axes(const Term& root);
/// merge-axes: two free axes become one, if every index has them as its digits.
Term merge_free_axes(const Term& root);
/// These free axes become one, the last, whatever divisions that takes.
Term join_free_axes(const Term& root, std::vector<Expr> axes);

/// One way to compute a kernel, as stages that run in order. Parameters past the kernel's own hold
/// what one stage leaves for the next. Indices are flat.
struct Form {
  std::vector<Param> params;
  std::vector<Term> stages;
  std::set<std::string_view> rules;
  /// For the first stages: the free axis that matrix instructions take as their rows, or -1.
  std::vector<int> matrix_rows;
  DType operands = DType::F32;  ///< Of those instructions, which take an f32 as TF32.
  int64_t bounded_length = 0;   ///< How much of a fold with bounds usually runs, if that is known.
  /// If it is streamed: the first parameter that lives in shared memory. All the stages are then
  /// one launch, and each job of the last one first runs the others by itself.
  std::optional<size_t> first_local;
};

/// For a form of one stage. Nothing unless it adds at loaded places, in order.
std::optional<Form> ranked_form(Form form);

/// Equal ways to compute a kernel. There is always at least one.
std::vector<Form> derive_forms(const Kernel& kernel, const Target& target = {});

// ---- What the rules share ----

/// A fold of one member with no repair and no bounds, opened.
struct Plain {
  Op op;
  Expr axis;
  Term body;
};
std::optional<Plain> as_plain(const Term& term, int axis_id);
/// The operands of nested products.
std::vector<Term> factors(const Term& term);
Term product(DType type, std::span<const Term> factors);
/// The least constant that an index in the term divides `axis` by, and that divides its extent.
std::optional<int64_t> block_size(const Term& term, const Expr& axis);
Term in_blocks(const Plain& plain, int64_t size);
/// The folds in a term that no other fold in it encloses.
std::vector<Term> outer_folds(const Term& term);

std::vector<Term> factor_scales(const Term& member, const Look& look);
std::vector<Term> exchange_sums(const Term& member, const Look& look);
std::vector<Term> repair_scale(const Term& member, const Look& look);
std::vector<Term> repair_moments(const Term& member, const Look& look);
std::vector<Term> repair_choice(const Term& member, const Look& look);

}  // namespace snell
