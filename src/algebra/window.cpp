#include "algebra/window.hpp"

#include <algorithm>

namespace snell {
namespace {

/// The x for which the term is `truncated_to_tf32(x)`, or null.
Term before_truncation(const Term& term) {
  Term x = term;
  for (const Op op : {Op::Bitcast, Op::And, Op::Bitcast}) {
    if (!is_map(x, op)) return nullptr;
    x = x->operands[0];
  }
  return x->type == DType::F32 && same(truncated_to_tf32(x), term) ? x : nullptr;
}

Term high_bits_as_f32(const Term& bits) {
  return cast(DType::F32, map(Op::And, {bits, number(DType::I32, -8192)}), Op::Bitcast);
}

}  // namespace

bool moves_in_runs(const Expr& index, const Term& condition, const Expr& along, int width) {
  const Term both = group({index_term(index), condition});
  if (known_divisor(extent_of(along)) % width != 0 || both->height > 0 || both->stateful)
    return false;
  const Expr within = make_axis(fresh_id(group({both, index_term(along)})), width);
  const Expr start = make_axis(id_of(along), extent_of(along) / width) * width;
  const Term parts = substitute(both, {{id_of(along), start + within}});
  if (parts->operands[0]->kind != Kind::Index) return false;
  const Expr first = flatten(parts->operands[0]->index, {1}) - within;
  return known_divisor(first) % width == 0 &&
         !depends_on(group({index_term(first), parts->operands[1]}), within);
}

Term truncated_to_tf32(const Term& x) { return high_bits_as_f32(cast(DType::I32, x, Op::Bitcast)); }

Term rounded_to_tf32(const Term& x) {
  const Term raised = map(Op::Add, {cast(DType::I32, x, Op::Bitcast), number(DType::I32, 4096)});
  return map(Op::Select, {map(Op::Equal, {x, x}), high_bits_as_f32(raised), x});
}

Masked as_masked(const Term& operand) {
  Masked parts{nullptr, operand};
  auto& [condition, value] = parts;
  for (; is_map(value, Op::Select) && is_number(value->operands[2], 0); value = value->operands[1])
    condition = condition ? map(Op::And, {condition, value->operands[0]}) : value->operands[0];
  return parts;
}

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
  auto [condition, load] = as_masked(operand);
  if (is_map(load, Op::Cast)) load = load->operands[0];
  if (load->kind != Kind::Load) return std::nullopt;
  const auto suits = [&](const Expr& along) { return along == depth || transposes; };
  auto window = condition ? std::nullopt : as_window(load, load->type, own, depth);
  if (window && suits(window->along)) return window;
  for (const auto& [along, across] : {std::pair(depth, own), std::pair(own, depth)}) {
    if (suits(along) && moves_in_runs(load->index[0], condition ? condition : index_term(across),
                                      along, unit_of(load->type)))
      return Window{load, along, across, 0, 0, true, condition};
  }
  return std::nullopt;
}

std::optional<Window> operand_window(const Term& operand, const Expr& own, const Expr& depth,
                                     const Instruction& instruction) {
  const auto [condition, value] = as_masked(operand);
  const Term raw = before_truncation(value);
  auto window =
      operand_window(raw ? with_mask(condition, raw) : operand, own, depth, instruction.transposes);
  if (window && raw && instruction.operand != DType::F32) return std::nullopt;
  if (window) window->is_truncated = raw != nullptr;
  return window && window->access->type == instruction.operand ? window : std::nullopt;
}

}  // namespace snell
