#include "algebra/window.hpp"

#include <algorithm>

namespace snell {
namespace {

/// Whether each aligned 16 bytes along the axis are contiguous, and are all masked or all unmasked.
bool moves_in_units(const Term& load, const Term& condition, const Expr& along) {
  const int unit = unit_of(load->type);
  const Term both = group({load, condition});
  if (known_divisor(extent_of(along)) % unit != 0 || both->height > 0 || both->stateful)
    return false;
  const Expr within = make_axis(fresh_id(both), unit);
  const Expr start = make_axis(id_of(along), extent_of(along) / unit) * unit;
  const Term parts = substitute(both, {{id_of(along), start + within}});
  const Expr first = flatten(parts->operands[0]->index, {1}) - within;
  return known_divisor(first) % unit == 0 &&
         !depends_on(group({index_term(first), parts->operands[1]}), within);
}

}  // namespace

std::optional<Window> as_window(const Term& access, DType type, const Expr& a, const Expr& b) {
  if (std::ranges::any_of(access->loaded, [&](const Term& t) {
        return depends_on(t, a) || depends_on(t, b) || t->height > 0;
      }))
    return std::nullopt;
  const Expr& index = access->index[0];
  const auto at = [&](int64_t x, int64_t y) {
    return substitute(index, [&](const Atom& atom) -> std::optional<Expr> {
      const bool is_axis = atom.kind == Atom::Kind::Axis;
      return is_axis && atom.id == id_of(a)   ? std::optional<Expr>(x)
             : is_axis && atom.id == id_of(b) ? std::optional<Expr>(y)
                                              : std::nullopt;
    });
  };
  const Expr rest = at(0, 0);
  const Expr by_a = at(1, 0) - rest;
  const Expr by_b = at(0, 1) - rest;
  if (index != rest + by_a * a + by_b * b || (by_a != 1 && by_b != 1)) return std::nullopt;
  const Window window =
      by_a == 1 ? Window{access, a, b, by_b, rest} : Window{access, b, a, by_a, rest};
  const Term stride = index_term(window.stride);
  const int unit = unit_of(type);
  const bool aligned = known_divisor(window.stride) % unit == 0 && known_divisor(rest) % unit == 0;
  // A stride may be 0 only when there is nothing to copy.
  const Expr width = ceil_div(extent_of(window.along), unit) * unit;
  const bool advances = window.stride.min() > 0 || (window.stride - width).min() >= 0;
  return aligned && advances && stride->axes.empty() && stride->loaded.empty()
             ? std::optional(window)
             : std::nullopt;
}

std::optional<Window> operand_window(const Term& operand, const Expr& own, const Expr& depth,
                                     bool transposes) {
  Term load = operand;
  Term condition;
  for (; is_map(load, Op::Select) && is_number(load->operands[2], 0); load = load->operands[1])
    condition = condition ? map(Op::And, {condition, load->operands[0]}) : load->operands[0];
  if (is_map(load, Op::Cast)) load = load->operands[0];
  if (load->kind != Kind::Load) return std::nullopt;
  const auto suits = [&](const Expr& along) { return along == depth || transposes; };
  auto window = condition ? std::nullopt : as_window(load, load->type, own, depth);
  if (window && suits(window->along)) return window;
  for (const auto& [along, across] : {std::pair(depth, own), std::pair(own, depth)}) {
    if (suits(along) && moves_in_units(load, condition ? condition : index_term(across), along))
      return Window{load, along, across, 0, 0, true, condition};
  }
  return std::nullopt;
}

std::optional<Window> operand_window(const Term& operand, const Expr& own, const Expr& depth,
                                     const Instruction& instruction) {
  const auto window = operand_window(operand, own, depth, instruction.transposes);
  return window && window->access->type == instruction.operand ? window : std::nullopt;
}

}  // namespace snell
