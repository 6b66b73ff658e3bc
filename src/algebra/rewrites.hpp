// The rewrites that the table of rules names, by file. Each is explained where it is defined.
#pragma once

#include "algebra/rules.hpp"

namespace snell {

// axes.cpp
Term split_free_axes(const Term& root);
Term merge_free_axes(const Term& root);
Term merge_folded_axes(const Term& root);
std::vector<Expr> adjacent_in_store(const Term& root, std::vector<Expr> axes);
Term join_free_axes(const Term& root, std::vector<Expr> axes);

// finite.cpp
/// Whether a second run of the kernel's own terms replaces all that a first one wrote.
bool can_run_again(const Kernel& kernel);
/// Adds a flag to the form, and returns the store that sets it where the value is not zero.
Term flag_unless_zero(Form& form, const Term& value);
std::vector<Form> mask_operands(const Form& form, const Derivation& derivation);
std::vector<Form> add_finite_tests(const Form& fast, const Derivation& derivation);

// narrow.cpp
std::vector<Form> narrow_operands(const Form& form, const Derivation& derivation);

// pack.cpp
/// Whether matrix instructions could run in the stage at all.
bool suits_products(const Term& stage);
/// Appends the stage to a form that has an instruction. Returns whether all its products can run.
bool add_product_stage(Form& form, const Term& stage, const Expr& rows, const Target& target);
std::vector<Form> packed_forms(const Form& form, const Instruction* instruction,
                               const Target& target);
std::vector<Form> pack_operands(const Form& form, const Derivation& derivation);
std::vector<Form> pack_byte_operands(const Form& form, const Derivation& derivation);

// padding.cpp
std::vector<Form> store_with_borders(const Form& form, const Derivation& derivation);

// parts.cpp
std::vector<Form> split_f32_operands(const Form& form, const Derivation& derivation);

// pieces.cpp
std::vector<Form> cut_into_pieces(const Form& form, const Derivation& derivation);
std::vector<Form> cut_into_aligned_pieces(const Form& form, const Derivation& derivation);

// overlap.cpp
std::vector<Form> pack_overlapping_operands(const Form& form, const Derivation& derivation);

// repair.cpp
std::vector<Term> repair_scale(const Term& member, const MembersOf& members_of);
std::vector<Term> repair_moments(const Term& member, const MembersOf& members_of);
std::vector<Term> repair_choice(const Term& member, const MembersOf& members_of);

// residue.cpp
std::vector<Form> split_into_residues(const Form& form, const Derivation& derivation);

// scales.cpp
std::vector<Term> factor_scales(const Term& member, const MembersOf& members_of);
std::vector<Term> exchange_sums(const Term& member, const MembersOf& members_of);

// scans.cpp
std::vector<Form> split_scans(const Form& whole, const Derivation& derivation);

// scatter.cpp
Term drop_needless_order(const Term& root);
Term keep_last_writes(const Term& root);
std::vector<Form> raise_atomically(const Form& form, const Derivation& derivation);
std::vector<Form> group_additions(const Form& form, const Derivation& derivation);

// shrink.cpp
std::vector<Term> hoist_select(const Term& member, const MembersOf& members_of);
Term shrink_folds(const Term& root);

// split.cpp
std::vector<Term> split_blocks(const Term& member, const MembersOf& members_of);
Term split_fold(const Term& fold, const Expr& parts, const Expr& length, int fresh);
Term split_fold(const Term& fold, int64_t parts, int fresh);
std::vector<Form> split_into_stages(Form form, const Term& fold, int64_t parts, bool is_product);
std::vector<Form> split_longest_fold(const Form& form, const Derivation& derivation);

// stage.cpp
std::vector<Form> store_fold(Form form, const std::function<bool(const Term& fold)>& wanted,
                             bool last_axis_first = false);
std::vector<Form> store_outer_terms(const Form& form, const Derivation& derivation);
std::vector<Form> store_repeated_sum(const Form& form, const Derivation& derivation);

// tuple.cpp
Term merge_folds(const Term& root);

// unpack.cpp
std::vector<Form> unpack_operands(const Form& form, const Derivation& derivation);

}  // namespace snell
