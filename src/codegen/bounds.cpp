// Values that are the same for a whole job, such as a loop's bounds. Each warp finds them for
// itself, so that no barrier is needed.
#include <algorithm>

#include "codegen/emitter.hpp"

namespace snell {

Expr Emitter::clamp(const Value& index, const Expr& extent) {
  const Value last = code_.convert(DType::I64, code_.index(extent - 1));
  const Value below = code_.call("op_min", DType::I64, {index, last}, Phase::Fetch);
  return code_.variable(
      code_.call("op_max", DType::I64, {below, code_.integer(DType::I64, 0)}, Phase::Fetch),
      extent);
}

Expr Emitter::uniform(const Expr& e, const Positions& at) {
  return substitute(e, [&](const Atom& atom) -> std::optional<Expr> {
    if (atom.kind == Atom::Kind::Symbol) return std::nullopt;
    return atom.kind == Atom::Kind::Axis ? at(atom.id) : clamp(uniform(term_of(atom), at), atom.a);
  });
}

Value Emitter::uniform(const Term& term, const Positions& at) {
  if (term->kind == Kind::Literal) return code_.literal(term->type, term->value);
  if (term->kind == Kind::Index)
    return code_.convert(DType::I64, code_.index(uniform(term->index[0], at)));
  if (term->kind == Kind::Load) {
    const Value address =
        code_.address(term->type, fmt::format("p{}", term->id), uniform(term->index[0], at));
    return code_.define(term->type, false, code_.syntax().load(name_of(term->type), address.text),
                        {address}, Phase::Fetch);
  }
  ensure(term->kind == Kind::Map, "a bound holds a fold");
  Values operands;
  for (const Term& operand : term->operands) operands.push_back(uniform(operand, at));
  return code_.apply(term->op, term->type, operands);
}

Expr Emitter::extreme(const Term& bound, bool greatest, const Expr& extent) {
  if (bound->kind == Kind::Literal ||
      (bound->kind == Kind::Index && bound->axes.empty() && bound->loaded.empty())) {
    return max(min(bound->kind == Kind::Index ? bound->index[0] : bound->value.bits, extent), 0);
  }
  Shape tile;
  for (const Expr& axis : bound->axes) tile.emplace_back(tiling_[id_of(axis)].tile());
  const int64_t count = offset_of(numel(tile));
  const auto lanes = static_cast<int>(std::min<uint64_t>(
      std::bit_ceil<uint64_t>(count), target_.lanes_are_threads ? target_.lanes : 1));
  const Expr lane = thread_ % lanes;
  const auto better = [&](const Value& a, const Value& b) {
    return code_.call(greatest ? "op_max" : "op_min", DType::I64, {a, b});
  };
  Value result;
  for (int64_t first = 0; first < count; first += lanes) {
    const std::vector<Expr> within = unflatten(min(lane + first, count - 1), tile);
    const Value one = uniform(bound, [&](int axis) {
      const auto place = std::ranges::find(bound->axes, axis, id_of) - bound->axes.begin();
      return min(axes_[axis].tile_start + within[place], nest_.axes[axis].extent - 1);
    });
    result = first == 0 ? one : better(result, one);
  }
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    result = better(result, code_.swap_lanes(result, distance));
  return clamp(result, extent + 1);
}

}  // namespace snell
