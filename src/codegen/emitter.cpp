// Jobs, positions and maps.
#include "codegen/emitter.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace snell {

Emitter::Emitter(const Nest& nest, Schedule schedule, const Target& target, int units)
    : nest_(nest),
      schedule_(std::move(schedule)),
      target_(target),
      layout_(lay_out(nest, schedule_, target)),
      code_(target.syntax, target.lanes_are_threads && nest.rows < 0),
      axes_(nest.axes.size()),
      shared_bytes_(nest.local_bytes) {
  if (layout_.problem)
    fail("the schedule '{}' is not legal: {}", to_string(nest, schedule_), layout_.problem);
  place_threads();
  nest.pace == Nest::Pace::Streamed ? run_stream(units) : run_jobs();
}

void Emitter::place_threads() {
  const Expr thread = code_.variable({"thread"}, threads());
  simd_lane_ = code_.variable({.text = "simd_lanes", .simd = true}, target_.lanes);
  for (int id = 0; id < std::ssize(axes_); id++) {
    const Digits& digits = schedule_[id];
    Axis& axis = axes_[id];
    axis.group = static_cast<int>(std::gcd(digits.vector, known_divisor(nest_.axes[id].extent)));
    if (!target_.lanes_are_threads) {
      axis.group = digits.lanes;
      continue;
    }
    // As variables of their own, digits keep the indices that they are in simple.
    const auto digit = [&](int stride, int size) {
      return code_.variable(code_.index(thread / stride % size), size);
    };
    axis.lane = digit(layout_.strides[id].lane, digits.lanes);
    axis.warp = digit(layout_.strides[id].warp * target_.lanes, digits.warps);
    axis.start = axis.warp * (digits.tile() / digits.warps) + axis.lane * digits.vector;
  }
}

/// The job's number along each free axis, in their order.
std::vector<Expr> Emitter::locate_job(const Shape& counts) {
  const auto named = [&](const Expr& e, const Expr& extent) {
    return code_.variable(code_.index(e), extent);
  };
  const Expr job = code_.variable({"job", index_type(2 * jobs_)}, jobs_);
  std::vector<Expr> digits = unflatten(job, counts);
  if (nest_.columns >= 0) {
    const Expr rows = max(counts.back(), 1);
    const Expr columns = max(counts.end()[-2], 1);
    const int band = schedule_[nest_.rows].band;
    const Expr top = named(job % (rows * columns) / (band * columns) * band, rows);
    const Expr height = named(max(min(rows - top, band), 1) - 1, band) + 1;
    const Expr within = named(job % (rows * columns) % (band * columns), band * columns);
    digits.back() = top + within % height;
    digits.end()[-2] = within / height;
  }
  for (size_t i = 0; i < digits.size(); i++) {
    // Under a mask the later jobs are mostly the longer ones, and those should start first.
    const Expr axis = make_axis(nest_.job_order[i], nest_.axes[nest_.job_order[i]].extent);
    const bool bounds = std::ranges::any_of(
        nest_.folds, [&](const auto& entry) { return depends_on(entry.second.loop.end, axis); });
    digits[i] = named(bounds ? counts[i] - 1 - digits[i] : digits[i], counts[i]);
  }
  return digits;
}

void Emitter::run_jobs() {
  const auto in_one_job = [&](int id) {
    return nest_.axes[id].ordered || nest_.pace == Nest::Pace::Alone;
  };
  std::vector<Expr> tiles;
  Shape counts;
  for (const int id : nest_.job_order) {
    tiles.push_back(ceil_div(nest_.axes[id].extent, schedule_[id].tile()));
    counts.push_back(in_one_job(id) ? min(tiles.back(), 1)
                                    : ceil_div(tiles.back(), schedule_[id].serial));
  }
  jobs_ = numel(counts);
  const std::vector<Expr> digits = locate_job(counts);
  Scope* scope = code_.root();
  std::vector<std::pair<Value, Value>> loops;
  for (size_t i = 0; i < counts.size(); i++) {
    const int id = nest_.job_order[i];
    const Expr serial = in_one_job(id) ? tiles[i] : schedule_[id].serial;
    Expr tile = in_one_job(id) ? 0 : digits[i] * serial;
    if (serial != 1) {
      const Value end = code_.index(min(serial, tiles[i] - tile));
      const Value& counter =
          loops.emplace_back(code_.open_loop(scope, index_type(serial)), end).first;
      scope = axes_[id].loop = counter.scope;
      tile = tile + code_.variable(counter, serial);
    }
    axes_[id].tile_start = tile * schedule_[id].tile();
  }
  Axes stored = 0;
  for (const Term& access : nest_.root->operands) {
    stored |= nest_.span(access).tile;
    store_all(access, scope);
  }
  end_step(scope, nullptr);
  // Past the last barrier, warps that store nothing have nothing to do.
  if (const auto leader = scope->last_barrier > 0 ? leads(~Axes{0}, stored) : std::nullopt) {
    const std::string exit =
        fmt::format("if (!{}) {};", leader->text, scope->parent ? "continue" : "return");
    scope->statements.insert(
        scope->statements.begin() + static_cast<ptrdiff_t>(scope->last_barrier),
        {exit, Phase::Compute});
  }
  for (; !loops.empty(); loops.pop_back())
    code_.close_loop(loops.back().first, code_.index(0), loops.back().second);
}

void Emitter::for_each_point(Axes axes, Point point,
                             const std::function<void(const Point&)>& visit) const {
  if (axes == 0) return visit(point);
  const int axis = std::countr_zero(axes);
  for (point[axis] = 0; point[axis] < schedule_[axis].points(); point[axis]++)
    for_each_point(axes & ~only(axis), point, visit);
}

Hash Emitter::key(Hash name, Axes axes, const Point& point) {
  for_each_axis(axes, [&](int axis) { name = mix(name, point[axis]); });
  return name;
}

bool Emitter::is_simd(Axes axes) const {
  return !target_.lanes_are_threads && places(schedule_, axes, &Digits::lanes) > 1;
}

int Emitter::register_offset(int axis, const Point& point) const {
  const Digits& digits = schedule_[axis];
  return point[axis] / digits.vector * digits.lanes * digits.vector + point[axis] % digits.vector;
}

Expr Emitter::group_start(int axis, const Point& point) const {
  const int offset = register_offset(axis, point);
  return axes_[axis].tile_start + axes_[axis].start + (offset - offset % axes_[axis].group);
}

/// A group past the extent repeats the last one, so that every load stays in range.
Expr Emitter::position(int axis, const Point& point) const {
  const int group = axes_[axis].group;
  const Expr start = group_start(axis, point);
  const Expr first = axes_[axis].interior
                         ? start
                         : min(start / group, ceil_div(nest_.axes[axis].extent, group) - 1) * group;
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

std::optional<Value> Emitter::leads(Axes lanes, Axes warps) {
  if (!target_.lanes_are_threads || owns_element_) return owns_element_;
  const Expr thread = code_.variable({"thread"}, threads());
  const bool any_lane = lanes == ~Axes{0};
  const int count = (any_lane ? target_.lanes : places(schedule_, lanes, &Digits::lanes)) *
                    places(schedule_, warps, &Digits::warps);
  if (count == threads()) return std::nullopt;
  Expr first = any_lane ? thread % target_.lanes : 0;
  for_each_axis(any_lane ? 0 : lanes,
                [&](int id) { first = first + axes_[id].lane * layout_.strides[id].lane; });
  for_each_axis(warps, [&](int id) {
    first = first + axes_[id].warp * layout_.strides[id].warp * target_.lanes;
  });
  return code_.call("op_equal", DType::Bool, {code_.index(thread), code_.index(first)},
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
  if (const auto staged = staged_.find(term->hash); staged != staged_.end()) {
    const auto& [buffer, slot] = staged->second;
    return read_buffer(*buffer, place_in(*buffer, slot, point));
  }
  switch (term->kind) {
    case Kind::Literal:
      return code_.literal(term->type, term->value);
    case Kind::Index:
      return code_.convert(DType::I64, code_.index(resolve(term->index[0], point, false)));
    case Kind::Load:
      return load(term, point);
    case Kind::Running:
      return running_.at(own_key()).value;
    case Kind::Previous:
      return previous_.at(own_key());
    case Kind::Pick: {
      const Term& closed = term->operands[0];
      // The fold is emitted for all the points of its members at once.
      if (values_.try_emplace(closed->hash).second) fold(closed, point);
      return state(nest_.folds.at(closed->hash), term->id, point).value;
    }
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
  if (term->type != DType::F32) return std::nullopt;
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
  const bool inexact = (nest_.rows >= 0 || nest_.has_dots) && term->height > 0;
  const bool rounded = varies_with([](const auto& axis) { return axis.role == Nest::Role::Depth; });
  const bool is_early_stage = nest_.pace == Nest::Pace::Alone;
  const bool is_quick = (inexact && nest_.rows >= 0) || is_early_stage;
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
      return is_quick ? std::optional(call("quick_recip", x)) : std::nullopt;
    case Op::Tanh:
      return is_quick && rounded ? std::optional(call("quick_tanh", x)) : std::nullopt;
    default:
      return std::nullopt;
  }
}

}  // namespace snell
