// Positions and maps.
#include "codegen/emitter.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace snell {

/// From here on, this thread's registers along the axis are those of these digits.
void Emitter::set_digits(int id, const Digits& digits, const Expr& lane, const Expr& warp) {
  Axis& axis = axes_[id];
  tiling_[id] = digits;
  axis.lane = code_.named(lane % digits.lanes, digits.lanes);
  axis.warp = code_.named(warp % digits.warps, digits.warps);
  axis.start = axis.warp * (digits.tile() / digits.warps) + axis.lane * digits.vector;
  axis.group = target_.lanes_are_threads
                   ? static_cast<int>(std::gcd(digits.vector, known_divisor(nest_.axes[id].extent)))
                   : digits.lanes;
}

void Emitter::for_each_point(Axes axes, Point point,
                             const std::function<void(const Point&)>& visit) const {
  if (axes == 0) return visit(point);
  const int axis = std::countr_zero(axes);
  for (point[axis] = 0; point[axis] < tiling_[axis].points(); point[axis]++)
    for_each_point(axes & ~only(axis), point, visit);
}

Hash Emitter::key(Hash name, Axes axes, const Point& point) {
  for_each_axis(axes, [&](int axis) { name = mix(name, point[axis]); });
  return name;
}

bool Emitter::is_simd(Axes axes) const {
  return !target_.lanes_are_threads && tiling_.lanes(axes) > 1;
}

Expr Emitter::in_tile(int axis, const Point& point) const {
  const Digits& digits = tiling_[axis];
  return axes_[axis].start +
         (point[axis] / digits.vector * digits.lanes * digits.vector + point[axis] % digits.vector);
}

Expr Emitter::group_start(int axis, const Point& point) const {
  const int within = is_simd(only(axis)) ? 0 : point[axis] % axes_[axis].group;
  return axes_[axis].tile_start + in_tile(axis, point) - within;
}

/// A group past the extent repeats the last one, so that every load stays in range.
Expr Emitter::position(int axis, const Point& point) {
  const int group = axes_[axis].group;
  const Expr start = group_start(axis, point);
  const Expr& extent = nest_.axes[axis].extent;
  const Expr last = ceil_div(extent, group) - 1;
  Expr number = min(start / group, last);
  // In a loop that may not run, the position must depend on the counter, or a load would be
  // hoisted.
  if (nest_.axes[axis].folded && extent.min() < 1 && number == last) {
    const auto wide = [&](const Expr& e) {
      return code_.convert(DType::I64, code_.index(e), Phase::Independent);
    };
    number = code_.variable(
        code_.call("op_min", DType::I64, {wide(start / group), wide(last)}, Phase::Independent),
        last + 1);
  }
  const Expr first = axes_[axis].interior ? start : number * group;
  return first + (is_simd(only(axis)) ? simd_lane_ : point[axis] % group);
}

Expr Emitter::resolve(const Expr& e, const Point& point, bool inside) {
  return substitute(e, [&](const Atom& atom) -> std::optional<Expr> {
    if (atom.kind == Atom::Kind::Symbol) return std::nullopt;
    if (atom.kind == Atom::Kind::Axis) {
      return inside && is_simd(only(atom.id)) ? min(position(atom.id, point), atom.a - 1)
                                              : position(atom.id, point);
    }
    return clamp(value(term_of(atom), point), atom.a);
  });
}

std::optional<Value> Emitter::in_range(int axis, const Point& point) {
  if (axes_[axis].interior) return std::nullopt;
  const Expr& extent = nest_.axes[axis].extent;
  const bool whole_groups = known_divisor(extent) % axes_[axis].group == 0;
  return less(group_start(axis, point) + (whole_groups ? 0 : simd_lane_), extent);
}

std::optional<Value> Emitter::less(const Expr& at, const Expr& extent) {
  if (provably_less(at, extent)) return std::nullopt;
  const DType type = std::max(index_type(at), index_type(extent));
  const auto index = [&](const Expr& e) {
    return code_.convert(type, code_.index(e), Phase::Independent);
  };
  return code_.call("op_less", DType::Bool, {index(at), index(extent)}, Phase::Independent);
}

std::optional<Value> Emitter::both(const std::optional<Value>& a, const std::optional<Value>& b) {
  return a && b ? code_.infix(*a, "&", *b) : a ? a : b;
}

std::optional<Value> Emitter::leads(Axes lanes, Axes warps) {
  if (!target_.lanes_are_threads || owns_result_) return owns_result_;
  const bool any_lane = lanes == ~Axes{0};
  if ((any_lane ? target_.lanes : tiling_.lanes(lanes)) * tiling_.warps(warps) == threads())
    return std::nullopt;
  Expr first = any_lane ? thread_ % target_.lanes : 0;
  for_each_axis(any_lane ? 0 : lanes,
                [&](int id) { first = first + axes_[id].lane * layout_.strides[id].lane; });
  for_each_axis(warps, [&](int id) {
    first = first + axes_[id].warp * layout_.strides[id].warp * target_.lanes;
  });
  return code_.call("op_equal", DType::Bool, {code_.index(thread_), code_.index(first)},
                    Phase::Independent);
}

Value Emitter::value(const Term& term, const Point& point) {
  auto& known = term->stateful ? stateful_ : values_;
  const Hash name = key(term->hash, nest_.span(term).tile, point);
  if (const auto found = known.find(name); found != known.end()) return found->second;
  Value result = compute(term, point);
  return known[name] = std::move(result);
}

Value Emitter::compute(const Term& term, const Point& point) {
  const auto own_key = [&] {
    return key(mix(member_key(term), hash(term->index[0])), nest_.span(term).tile, point);
  };
  const Layout::Buffer* buffer = buffer_for(term);
  if (buffer && buffer->operand->strip) return read_strip(*buffer, term, point);
  if (buffer && buffer->mover != Layout::Mover::Stream)
    return code_.convert(term->type, read_buffer(*buffer, point));
  switch (term->kind) {
    case Kind::Literal:
      return code_.literal(term->type, term->value);
    case Kind::Index:
      return code_.convert(DType::I64, code_.index(resolve(term->index[0], point, false)));
    case Kind::Load:
      return load(term, point);
    case Kind::Running:
      return running_.at(own_key());
    case Kind::Previous:
      return previous_.at(own_key());
    case Kind::Pick:
      return state(nest_.folds.at(term->operands[0]->hash), term->id, point);
    default:
      break;
  }
  if (const auto mask = nest_.masks.find(term->hash);
      mask != nest_.masks.end() && axes_[mask->second.axis].interior) {
    return code_.integer(DType::Bool, mask->second.inside);
  }
  // An index need not pass through i64 on its way to another type.
  const Term& first = term->operands[0];
  if (term->op == Op::Cast && first->kind == Kind::Index)
    return code_.convert(term->type, code_.index(resolve(first->index[0], point, false)));
  if (const std::optional<Value> quick = compute_quickly(term, point)) return *quick;
  Values operands;
  for (const Term& operand : term->operands) operands.push_back(value(operand, point));
  return code_.apply(term->op, term->type, operands);
}

/// A map by fewer instructions, if what they lose cannot matter there.
std::optional<Value> Emitter::compute_quickly(const Term& term, const Point& point) {
  const bool has_exact_products = nest_.instruction && nest_.instruction->sum != DType::F32;
  if (term->type != DType::F32 || has_exact_products) return std::nullopt;
  const auto call = [&](const std::string& function, const std::vector<Term>& operands) {
    Values values;
    for (const Term& operand : operands) values.push_back(value(operand, point));
    return code_.call(function, term->type, values);
  };
  const auto varies_with = [&](const auto& is_such) {
    return std::ranges::any_of(term->axes,
                               [&](const Expr& axis) { return is_such(nest_.axes[id_of(axis)]); });
  };
  const std::vector<Term>& x = term->operands;
  // What follows from a product is not exact anyway, and what goes into the next one is rounded.
  const bool inexact = (nest_.instruction || nest_.has_dots) && term->height > 0;
  const auto is_depth = [](const auto& axis) { return axis.role == Nest::Role::Depth; };
  const bool rounded = nest_.rounds_operands && varies_with(is_depth);
  const bool is_early_stage = program_.schedule.hosted && !nest_.is_last_stage;
  const bool is_quick = (nest_.instruction && (inexact || nest_.hides_last_bits)) || is_early_stage;
  switch (term->op) {
    case Op::Add:
      for (const int side : {0, 1}) {
        const Term &own = x[side], &other = x[1 - side];
        if (inexact && is_map(own, Op::Mul) && !term->stateful && other->height == 0)
          return call("multiply_add", {own->operands[0], own->operands[1], other});
        if (is_map(own, Op::Exp2) && other->kind == Kind::Literal &&
            std::abs(other->value.real()) >= 1)
          return code_.infix(value(other, point), "+", call("quick_exp2", own->operands));
      }
      return std::nullopt;
    case Op::Max:
      if (is_early_stage && same(x[1], map(Op::Mul, {x[0], number(term->type, -1)})))
        return call("fabsf", {x[0]});
      return std::nullopt;
    case Op::Exp2:
      // It gives 0 for a subnormal. Under a running maximum, that would be added to a 1.
      return is_quick || rounded || term->stateful ? std::optional(call("quick_exp2", x))
                                                   : std::nullopt;
    case Op::Div: {
      // An exponential is off by as much as the quicker division is.
      if (!is_quick)
        return target_.lanes_are_threads && is_map(x[0], Op::Exp2) && x[1]->axes != term->axes
                   ? std::optional(call("scaled_div", x))
                   : std::nullopt;
      // Scaling the divisor into range is cheap, unless each element of a fold has its own.
      const bool is_hot =
          x[1]->axes == term->axes && varies_with([](const auto& axis) { return axis.folded; });
      return call(is_hot || is_early_stage ? "quick_div" : "scaled_div", x);
    }
    case Op::Recip:
      return is_quick || (nest_.unpacks && rounded) ? std::optional(call("quick_recip", x))
                                                    : std::nullopt;
    case Op::Tanh:
      return is_quick && rounded ? std::optional(call("quick_tanh", x)) : std::nullopt;
    default:
      return std::nullopt;
  }
}

}  // namespace snell
