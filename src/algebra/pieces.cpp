// pieces: a stage with no fold chooses between tensors by its place along an axis, as a
// concatenation does. Each element would load all of them. So each range of the axis becomes a
// stage of its own, which loads only its own tensor. Those stages share a launch.
#include <algorithm>

#include "algebra/rewrites.hpp"

namespace snell {
namespace {

struct Cut {
  Expr axis;
  int64_t place;
};

/// Where the choice changes from one tensor to another, if that is a fixed place along one axis.
std::optional<Cut> cut_of(const Term& choice) {
  if (!is_map(choice, Op::Select)) return std::nullopt;
  const Term& test = choice->operands[0];
  if (!is_map(test, Op::LessThan) || test->axes.size() != 1) return std::nullopt;
  const Expr& axis = test->axes[0];
  const auto is_read = [&](const Term& x) { return x->kind == Kind::Load && depends_on(x, axis); };
  const auto low = as_index(test->operands[0]), high = as_index(test->operands[1]);
  if (!low || !high || !any_part(choice->operands[1], is_read) ||
      !any_part(choice->operands[2], is_read))
    return std::nullopt;
  const auto ends = (*high - *low + axis).constant(), begins = (*low - *high + axis + 1).constant();
  const int64_t place = ends.value_or(begins.value_or(0));
  return place > 0 && place < extent_of(axis).min() ? std::optional(Cut{axis, place})
                                                    : std::nullopt;
}

/// Cuts the stage wherever it changes tensors at a multiple of `unit`, and appends the pieces.
void add_pieces(const Term& stage, int64_t unit, std::vector<Term>& pieces) {
  std::optional<Cut> cut;
  any_part(stage, [&](const Term& t) {
    const std::optional<Cut> own = cut ? std::nullopt : cut_of(t);
    const auto has_axis = [&](const Term& store) { return depends_on(store, own->axis); };
    if (own && own->place % unit == 0 && std::ranges::all_of(stage->operands, has_axis)) cut = own;
    return cut.has_value();
  });
  if (!cut) return pieces.push_back(stage);
  const auto [axis, place] = *cut;
  const int id = id_of(axis);
  for (const Expr& range : {make_axis(id, place), make_axis(id, extent_of(axis) - place) + place})
    add_pieces(substitute(stage, {{id, range}}), unit, pieces);
}

bool can_be_cut(const Term& stage) {
  return stage->height == 0 && !stage->has_scans &&
         std::ranges::all_of(stage->operands, [](const Term& store) {
           return store->write == Write::Set && store->index.back().constant();
         });
}

std::vector<Form> in_pieces(const Form& form, int64_t unit) {
  constexpr size_t most_pieces = 32;
  Form result = form;
  result.stages.clear();
  result.matrix_rows.clear();
  for (size_t stage = 0; stage < form.stages.size(); stage++) {
    std::vector<Term> pieces;
    if (can_be_cut(form.stages[stage])) add_pieces(form.stages[stage], unit, pieces);
    if (pieces.empty() || pieces.size() > most_pieces) pieces = {form.stages[stage]};
    for (const Term& piece : pieces) {
      if (&piece != pieces.data()) result.later_pieces.insert(result.stages.size());
      result.stages.push_back(piece);
      result.matrix_rows.push_back(stage < form.matrix_rows.size() ? form.matrix_rows[stage] : -1);
    }
  }
  if (result.later_pieces.empty()) return {};
  if (form.matrix_rows.empty()) result.matrix_rows.clear();
  return {result};
}

}  // namespace

std::vector<Form> cut_into_pieces(const Form& form, const Derivation&) {
  return in_pieces(form, 1);
}

/// Pieces of whole sectors of memory waste nothing, so they can replace the stage.
std::vector<Form> cut_into_aligned_pieces(const Form& form, const Derivation&) {
  constexpr int64_t halves_in_sector = 16;
  return in_pieces(form, halves_in_sector);
}

}  // namespace snell
