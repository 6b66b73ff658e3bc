// Loads and stores: adjacent elements move together wherever the index and the digits allow.
#include <numeric>

#include "codegen/emitter.hpp"

namespace snell {

Emitter::Run Emitter::find_run(const Term& access, const Point& point) {
  const Expr& index = access->index[0];
  const auto element_bytes = static_cast<int>(size_of(nest_.element_of(access)));
  Axes candidates = nest_.span(access).tile;
  for (const Term& loaded : access->loaded) candidates &= ~nest_.span(loaded).tile;
  for (; candidates != 0; candidates &= candidates - 1) {
    const int axis = std::countr_zero(candidates);
    if (is_simd(only(axis))) {
      const Expr offset = resolve(index, point, false) - simd_lane_;
      if (!code_.is_simd(offset)) return {axis, target_.lanes, offset};
    }
    for (int width = std::gcd(axes_[axis].group, target_.access_bytes / element_bytes);
         width > 1 && target_.lanes_are_threads; width /= 2) {
      Point first = point;
      first[axis] -= point[axis] % width;
      const Expr element = code_.variable({"element"}, width);
      const Expr start = position(axis, first);
      const Expr offset =
          substitute(index,
                     [&](const Atom& atom) -> std::optional<Expr> {
                       if (atom.kind == Atom::Kind::Axis && atom.id == axis) return start + element;
                       return resolve(to_expr(std::make_shared<const Atom>(atom)), first);
                     }) -
          element;
      if (!mentions(offset, element) && known_divisor(offset) % width == 0)
        return {axis, width, offset};
    }
  }
  return {.offset = resolve(index, point)};
}

Value Emitter::lanes_in_range(int axis, const Point& point) {
  const Expr& extent = nest_.axes[axis].extent;
  if (known_divisor(extent) % target_.lanes == 0) return code_.index(target_.lanes);
  return code_.index(min(extent - (position(axis, point) - simd_lane_), target_.lanes));
}

/// A core follows one stream by itself, but not the several rows of a tile. So each line's load
/// asks for the same line of a later tile.
void Emitter::fetch_ahead(const Term& access, const Value& address, int64_t offset) {
  constexpr int64_t line_bytes = 64;
  constexpr int64_t least_bytes = 2048;
  const auto element_bytes = static_cast<int64_t>(size_of(access->type));
  if (nest_.job_order.empty() ||
      offset * element_bytes % line_bytes >= target_.lanes * element_bytes)
    return;
  const int axis = nest_.job_order.back();
  const auto stride = slope(index_term(access->index[0]), make_axis(axis, nest_.axes[axis].extent));
  const int64_t tile_bytes = stride.value_or(0) * tiling_[axis].tile() * element_bytes;
  if (tile_bytes < line_bytes) return;
  const int64_t bytes = (least_bytes + tile_bytes - 1) / tile_bytes * tile_bytes;
  code_.statement(code_.scope_of({address}),
                  fmt::format("fetch_ahead({}, {});", address.text, bytes));
}

/// With `now`, the load happens at that point and is not shared: the kernel changes what it reads.
Value Emitter::load(const Term& access, const Point& point, Scope* now) {
  const Param& param = nest_.params[access->id];
  const DType type = nest_.element_of(access);
  std::string pointer = fmt::format("p{}", access->id);
  if (type != param.type) pointer = code_.syntax().retyped(name_of(type), pointer);
  const Phase phase = param.constant ? Phase::Independent : Phase::Fetch;
  const auto read = [&](bool simd, const std::string& text, const Values& operands) {
    return now ? code_.snapshot(now, type, simd, text)
               : code_.define(type, simd, text, operands, phase);
  };
  // A constant that no other job reads comes straight from memory, and is not worth caching.
  const bool once = param.constant && (nest_.free_axes() & ~nest_.span(access).tile) == 0 &&
                    !layout_.streams() && !program_.schedule.hosted;
  Run run = find_run(access, point);
  if (buffer_for(access)) {
    pointer = code_.syntax().retyped(name_of(type), "shared");
    run.offset = run.offset + into_stream(access, point);
  }
  const Expr end = numel(param.shape) / static_cast<int64_t>(size_of(type) / size_of(param.type));
  if (code_.is_simd(run.offset)) {
    const auto in_lane = [&](int lane) {
      return substitute(run.offset, [&](const Atom& atom) {
        return atom.hash == as_atom(simd_lane_)->hash ? std::optional<Expr>(lane) : std::nullopt;
      });
    };
    const int64_t step = step_of(run.offset, simd_lane_);
    const Expr first = in_lane(0);
    if (step < 1 || step > Nest::Access::most_shuffled_step || code_.is_simd(first)) {
      const Value offsets = code_.index(run.offset);
      return read(true, fmt::format("gather({}, {})", pointer, offsets.text), {offsets});
    }
    const Values places = {code_.address(type, pointer, first), code_.index(end - first),
                           code_.index(in_lane(target_.lanes - 1) - first),
                           code_.index(run.offset - first)};
    return read(true, fmt::format("load_stepped<{}>({})", step, list(places)), places);
  }
  const int element = target_.lanes_are_threads && run.width > 1 ? point[run.axis] % run.width : 0;
  const Value address = code_.address(type, pointer, run.offset + (now ? element : 0));
  if (run.width > 1 && !target_.lanes_are_threads) {
    if (once) fetch_ahead(access, address, offset_of(run.offset));
    // Lanes past the extent may hold anything that is in the tensor.
    const bool is_short = provably_less(
        nest_.axes[run.axis].extent - (position(run.axis, point) - simd_lane_), target_.lanes);
    const Value count = provably_less(run.offset + target_.lanes - 1, end)
                            ? code_.index(target_.lanes)
                        : is_short ? code_.index(min(end - run.offset, target_.lanes))
                                   : lanes_in_range(run.axis, point);
    return read(true, fmt::format("load_lanes({}, {})", address.text, count.text),
                {address, count});
  }
  if (now) return read(false, code_.syntax().load(name_of(type), address.text), {address});
  return load_element(type, address, element, run.width, phase, once);
}

/// One of `width` adjacent elements that a thread loads together.
Value Emitter::load_element(DType type, const Value& address, int element, int width, Phase phase,
                            bool once) {
  const Syntax& syntax = code_.syntax();
  if (width == 1)
    return code_.define(type, false, syntax.load(name_of(type), address.text), {address}, phase);
  const std::string text = syntax.load_pack(width, once, address.text, width * size_of(type));
  Value result = code_.name(syntax.pack_type(), {.type = type, .phase = phase}, text, {address});
  std::tie(result.pack, result.element, result.pack_width) =
      std::tuple(result.text, element, width);
  result.text = syntax.part(name_of(type), result.pack, element);
  return result;
}

/// The statement that stores adjacent elements.
std::string Emitter::store_elements(const Value& address, const Values& values) const {
  const DType type = values[0].type;
  if (values.size() == 1) return code_.syntax().store(name_of(type), address.text, values[0].text);
  return code_.syntax().store_pack(name_of(type), values.size() * size_of(type), address.text,
                                   list(values));
}

Value Emitter::stored_value(const Term& access, const Point& point, Scope* scope) {
  Value result = value(access->operands[0], point);
  if (is_simd(nest_.span(access).tile)) result = code_.broadcast(result);
  if (access->write == Write::Add) {
    result = code_.apply(access->op, result.type,
                         {code_.convert(result.type, load(access, point, scope)), result});
  }
  return code_.convert(nest_.params[access->id].type, result);
}

void Emitter::store_all(const Term& access, Scope* scope) {
  for (const Layout::Buffer& buffer : layout_.buffers) {
    if (same(buffer.operand->term, access))
      return buffer.is_ring() ? send(buffer, scope) : store_from(buffer, scope);
  }
  std::vector<Point> all;
  for_each_point(nest_.span(access).tile, origin(),
                 [&](const Point& point) { all.push_back(point); });
  store_in_batches(access, all, scope, [&](const Point& point) {
    if (nest_.instruction) value(access->operands[0], point);
  });
}

/// A load cannot pass a store, so each value is prepared some way ahead of its store.
void Emitter::store_in_batches(const Term& access, const std::vector<Point>& points, Scope* scope,
                               const std::function<void(const Point&)>& prepare) {
  constexpr size_t batch = 32;
  for (size_t i = 0; i < points.size(); i++) {
    for (size_t k = i; i % batch == 0 && k < std::min(i + batch, points.size()); k++)
      prepare(points[k]);
    store(access, points[i], scope);
  }
}

/// Whether the condition has one value for all of the run that `point` is in.
bool Emitter::is_uniform_in(const Run& run, const Term& condition, Point point) {
  if (!has(nest_.span(condition).tile, run.axis)) return true;
  if (!target_.lanes_are_threads) return false;
  point[run.axis] -= point[run.axis] % run.width;
  const std::string first = value(condition, point).text;
  for (int element = 1; element < run.width; element++) {
    point[run.axis]++;
    if (value(condition, point).text != first) return false;
  }
  return true;
}

void Emitter::store(const Term& access, const Point& point, Scope* scope) {
  const Axes axes = nest_.span(access).tile;
  const Term& condition = access->operands[1];
  Run run = find_run(access, point);
  const bool raises = access->write == Write::Raise;
  if (run.width > 1 && (raises || !is_uniform_in(run, condition, point)))
    run = {.offset = resolve(access->index[0], point)};
  const bool packs = run.width > 1 && target_.lanes_are_threads;
  if (packs && point[run.axis] % run.width != 0) return;

  Values values = {stored_value(access, point, scope)};
  for (Point at = point; packs && std::ssize(values) < run.width;) {
    at[run.axis]++;
    values.push_back(stored_value(access, at, scope));
  }
  std::optional<Value> guard = leads(axes, axes);
  const auto require = [&](const std::optional<Value>& more) { guard = both(guard, more); };
  if (!is_number(condition, 1)) require(value(condition, point));
  // One of several stores may lack an axis that the others have.
  for (const int axis : nest_.job_order) {
    if ((axes & only(axis)) == 0) require(less(axes_[axis].tile_start + axes_[axis].start, 1));
  }
  const bool in_lanes = run.width > 1 && !packs;
  for_each_axis(axes, [&](int axis) {
    require(in_lanes && axis == run.axis ? less(group_start(axis, point), nest_.axes[axis].extent)
                                         : in_range(axis, point));
  });

  const std::string pointer = fmt::format("p{}", access->id);
  if (values[0].simd && !in_lanes) {
    const Value mask = code_.broadcast(guard.value_or(code_.integer(DType::Bool, 1)));
    return code_.statement(
        scope, fmt::format("scatter({}, {}, {}, {});", pointer,
                           code_.broadcast(code_.index(run.offset)).text, list(values), mask.text));
  }
  const Value address = code_.address(values[0].type, pointer, run.offset);
  if (raises) {
    return code_.statement(
        scope, guard,
        fmt::format("raise_{}({}, {});", name_of(values[0].type), address.text, list(values)));
  }
  code_.statement(scope, guard,
                  in_lanes ? fmt::format("store_lanes({}, {}, {});", address.text, list(values),
                                         lanes_in_range(run.axis, point).text)
                           : store_elements(address, values));
}

}  // namespace snell
