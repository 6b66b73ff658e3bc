// Finds the strips: the parts of packed rows that an unpacked operand loads.
#include <bit>

#include "schedule/nest.hpp"

namespace snell {
namespace {

Expr with_axis(const Expr& e, const Expr& axis, const Expr& value) {
  return substitute(e, [&](const Atom& atom) {
    return atom.hash == as_atom(axis)->hash ? std::optional(value) : std::nullopt;
  });
}

struct Found {
  Window window;
  Nest::Strip strip;
  Expr place;
};

/// Takes the index apart into the row, the matrix among several, and the place in the row.
std::optional<Found> as_strip(const Term& load, const Expr& rows, const Expr& depth) {
  const Expr& index = load->index[0];
  const int64_t stride = slope(index_term(index), rows).value_or(0), unit = unit_of(load->type);
  if (stride <= 0 || stride % unit != 0) return std::nullopt;
  Expr rest = floor_div(offset_of(index), stride) * stride, start = offset_of(index - rest), moving;
  const Expr in_row = index - rows * stride;
  for (const Monomial& monomial : monomials(in_row)) {
    const Term addend = index_term(to_expr(monomial));
    const bool moves = depends_on(addend, depth);
    if (depends_on(addend, rows) || addend->height > 0 ||
        (moves && (addend->axes.size() > 1 || !addend->loaded.empty())))
      return std::nullopt;
    Expr& sum = moves ? moving : monomial.coefficient % stride == 0 ? rest : start;
    sum = sum + to_expr(monomial);
  }
  if (rest.min() < 0 || start.min() < 0 || (start + moving).max() >= stride) return std::nullopt;

  const int64_t extent = length_of(depth);
  for (int64_t span = 2; extent % span == 0; span *= 2) {
    const Expr within = make_axis(id_of(depth), span), number = make_axis(max_axes, extent / span);
    const Expr own = with_axis(moving, depth, within);
    const auto length = static_cast<int64_t>(std::bit_ceil<uint64_t>(own.max() + 1));
    const int64_t skipped = offset_of(start) % length;
    if (own.min() >= 0 && own.max() + skipped < length &&
        known_divisor(start - skipped) % length == 0 &&
        with_axis(moving, depth, number * span + within) == number * length + own)
      return Found{
          {load, depth, rows, stride, rest}, {span, length, start - skipped}, own + skipped};
  }
  return std::nullopt;
}

}  // namespace

void add_strips(Nest& nest, const Nest::Operand& left) {
  const Expr rows = nest.variable(left.own), depth = nest.variable(left.depth);
  for (const Term& load : parts_of(left.term, Kind::Load)) {
    const bool varies = depends_on(load, rows) && depends_on(load, depth);
    const auto found = varies ? as_strip(load, rows, depth) : std::nullopt;
    if (!found || load->type == DType::Bool) continue;
    const auto is_same = [&](const Nest::Operand& x) {
      return x.strip && x.window && x.term->id == load->id && x.term->type == load->type &&
             x.window->along == depth && x.window->stride == found->window.stride &&
             x.window->rest == found->window.rest && *x.strip == found->strip;
    };
    const auto number = std::ranges::find_if(nest.operands, is_same) - nest.operands.begin();
    if (number == std::ssize(nest.operands)) {
      nest.operands.push_back({.term = load,
                               .axes = axes_of(load),
                               .users = left.axes,
                               .order = {left.depth, left.own},
                               .window = found->window,
                               .strip = found->strip});
    }
    nest.scalar_operands[load->hash] = static_cast<int>(number);
    nest.places_in_strips[load->hash] = found->place;
  }
}

}  // namespace snell
