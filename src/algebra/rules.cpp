// The table of rules, and the conditions under which its rows apply.
#include <algorithm>

#include "algebra/rewrites.hpp"

namespace snell {
namespace {

bool always(const Form&, const Derivation&) { return true; }
bool on_gpu(const Form&, const Derivation& d) { return d.target.lanes_are_threads; }
bool has_one_stage(const Form& form, const Derivation&) { return form.stages.size() == 1; }
bool has_several_stages(const Form& form, const Derivation&) { return form.stages.size() > 1; }

bool target_has_f64(const Form&, const Derivation& d) {
  return std::ranges::count(d.target.missing_types, DType::F64) == 0;
}

bool has_exchanged_sums(const Form& form, const Derivation&) {
  return has_property(form, FormProperty::ExchangedSums);
}

/// A sum in blocks suits scalar arithmetic, but is too short for a matrix instruction's K axis.
bool suits_matrix_unit(const Form& form, const Derivation& d) {
  return permitted_instruction(d.kernel, d.target) &&
         !has_property(form, FormProperty::SumInBlocks);
}

/// Whether this form suits the matrix unit, while no form so far does, even after the stage rule.
bool alone_suits_matrix_unit(const Form& form, const Derivation& d) {
  return suits_matrix_unit(form, d) && std::ranges::none_of(d.forms, [&](const Form& other) {
           return suits_matrix_unit(other, d) || !store_outer_terms(other, d).empty();
         });
}

bool still_suits_matrix_unit(const Form& form, const Derivation& d) {
  return !form.instruction && suits_matrix_unit(form, d);
}

/// The target has bf16 instructions, but the kernel's f32 operands may not be rounded for them.
bool must_keep_f32(const Form& form, const Derivation& d) {
  return d.kernel.operands && d.kernel.operands->type == DType::F32 &&
         d.target.instruction_for(DType::BF16) && !permitted_instruction(d.kernel, d.target) &&
         !form.instruction && !has_property(form, FormProperty::SumInBlocks);
}

bool has_products(const Form&, const Derivation& d) { return d.kernel.operands.has_value(); }
bool has_no_products(const Form&, const Derivation& d) { return !d.kernel.operands; }

bool on_simd_cores(const Form&, const Derivation& d) {
  return !d.target.lanes_are_threads && d.target.lanes > 1;
}

bool suits_simd(const Form& form, const Derivation& d) {
  return has_products(form, d) && on_simd_cores(form, d);
}

/// It holds only in the driver's last pass: `apply_replacing_rules` has no prepared form.
bool assumes_finite(const Form& form, const Derivation& d) {
  return has_property(d.prepared, FormProperty::AssumesFinite) || !form.flags.empty();
}

bool has_instructions(const Form&, const Derivation& d) { return !d.target.instructions.empty(); }

/// The target must have dot instructions, and `activation_bits` must allow the rounding.
bool may_narrow(const Form&, const Derivation& d) {
  return d.target.dots.exist && d.target.dots.digits > 0;
}

bool takes_halves_in_registers(const Form&, const Derivation& d) {
  const Instruction* instruction = permitted_instruction(d.kernel, d.target);
  return instruction && instruction->takes_registers && size_of(instruction->operand) == 2 &&
         instruction->columns.vector == 2 && d.target.rings.shared_bytes > 0;
}

Term unchanged(const Term& stage) { return stage; }

std::vector<Form> with_flat_indices(const Form& form, const Derivation&) {
  return {{form.params, {flatten_indices(form.params, form.stages[0])}, form.rules}};
}

}  // namespace

/// Stored search results and pins name a form by its number, which the order of the rows decides.
std::span<const Rule> rule_table() {
  using enum RuleInput;
  using enum RulePlacement;
  using enum FormProperty;
  static constexpr Rule table[] = {
      // Put the kernel's store and free axes in their simplest form.
      {"", Initial, always, drop_needless_order, Replace},
      {"last-write", Initial, on_gpu, keep_last_writes, Replace},
      {"", Initial, always, with_flat_indices, Replace},
      {"finite", Initial, has_products, mask_operands, Replace, AssumesFinite},
      {"residue", Initial, always, split_into_residues, Replace},
      {"split-axes", Initial, always, split_free_axes, Replace},
      {"merge-axes", Initial, always, merge_free_axes, Replace},
      {"merge-axes", Initial, has_no_products, merge_folded_axes, Replace},

      // The algebra of one fold. The e-graph applies these rows together, until nothing is new.
      {"factor", Folds, always, factor_scales, Beside, MovedScale},
      {"factor-exchange", Folds, target_has_f64, exchange_sums, Beside, ExchangedSums},
      {"shrink-select", Folds, always, hoist_select, Beside},
      {"split-blocks", Folds, always, split_blocks, Beside, SumInBlocks},
      {"repair-scale", Folds, always, repair_scale, Beside},
      {"repair-moments", Folds, always, repair_moments, Beside},
      {"repair-choice", Folds, always, repair_choice, Beside},

      // Fuse loops, and skip what is masked. The search also gets one form whose loops are not
      // fused, and one whose sums are not in blocks if the matrix unit needs that.
      {"tuple", EachForm, always, merge_folds, Replace},
      {"", Cheapest, always, unchanged, Last},
      {"tuple", Prepared, alone_suits_matrix_unit, merge_folds, Last},
      {"shrink", EachForm, always, shrink_folds, Replace},

      // Move a fold into a launch of its own.
      {"factor-exchange", EachForm, has_exchanged_sums, store_repeated_sum, Beside},
      {"stage", EachForm, has_one_stage, store_outer_terms, Beside},
      {"split", FirstForm, always, split_longest_fold, Beside},

      // Use what the target has.
      {"matrix", EachForm, suits_matrix_unit, pack_operands, Last},
      {"pack", EachForm, suits_simd, pack_operands, Last},
      {"rank", Prepared, on_gpu, group_additions, Last},
      {"matrix-8", Cheapest, has_instructions, pack_byte_operands, Last},
      {"narrow", Prepared, may_narrow, narrow_operands, Last},
      {"window", EachForm, still_suits_matrix_unit, pack_overlapping_operands, Last},
      {"split-f32", EachForm, must_keep_f32, split_f32_operands, Last, SplitOperands},
      {"pad", Prepared, on_simd_cores, store_with_borders, Last},

      // Spread a serial axis over jobs.
      {"split-scan", FirstForm, has_one_stage, split_scans, Last},
      {"atomic", FirstForm, has_one_stage, raise_atomically, Last},

      // Multiply by packed weights with no copy of them.
      {"unpack", Prepared, takes_halves_in_registers, unpack_operands, Last, Unpacked},

      // Test at run time what was assumed.
      {"finite", EachForm, assumes_finite, add_finite_tests, Replace},

      // Load only the tensor that a concatenation chooses.
      {"pieces", EachForm, has_several_stages, cut_into_aligned_pieces, Replace},
      {"pieces", FirstForm, has_one_stage, cut_into_pieces, Last},
  };
  return table;
}

std::vector<std::string_view> rule_names() {
  std::vector<std::string_view> names;
  for (const Rule& rule : rule_table()) {
    if (!rule.name.empty() && std::ranges::count(names, rule.name) == 0) names.push_back(rule.name);
  }
  return names;
}

FormProperty property_from(std::string_view rule) {
  const auto row = std::ranges::find(rule_table(), rule, &Rule::name);
  return row == rule_table().end() ? FormProperty::None : row->gives;
}

bool has_property(const Form& form, FormProperty property) {
  return std::ranges::count(form.rules, property, property_from) > 0;
}

bool uses_dot_instructions(const Form& form) {
  return any_part(form.stages.back(), [](const Term& t) { return is_map(t, Op::Dot); });
}

}  // namespace snell
