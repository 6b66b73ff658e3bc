// The transpose of a view, for gradients. The view's index map is solved for its own axes. That
// gives another view, and a sum over what the equations leave free: a broadcast's axes, a window's
// taps.
#include <algorithm>

#include "ops/primitives.hpp"
#include "snell/origin.hpp"

namespace snell {
using namespace ops;
namespace {

/// Axes with lower ids are the unknowns. Those from this id on index the view's operand.
constexpr int first_place = 1000;

class Inversion {
 public:
  Inversion(const primitive::View& view, const Shape& shape, const Shape& source)
      : solution(make_axes(shape)), guards(view.guards), next_id_(static_cast<int>(shape.size())) {
    std::ranges::copy_if(solution, std::back_inserter(unknowns),
                         [](const Expr& axis) { return !axis.constant(); });
    for (int axis = 0; axis < std::ssize(source); axis++)
      equations_.push_back({view.index[axis], make_axis(first_place + axis, source[axis])});
    while (!equations_.empty()) {
      const auto [left, right] = equations_.back();
      equations_.pop_back();
      const Expr known = substitute(left, [](const Atom& atom) -> std::optional<Expr> {
        return is_unknown(atom) ? std::optional<Expr>(0) : std::nullopt;
      });
      if (!solve_linear(left - known, right - known) && !undo_division(left, right))
        guards.insert(guards.end(), {left - right, right - left});
    }
  }

  /// `solution` gives the view's axes in terms of the operand's index and the `unknowns` that
  /// remain. It holds wherever no guard is negative.
  std::vector<Expr> solution, guards, unknowns;

 private:
  struct Equation {
    Expr left, right;
  };

  static bool is_unknown(const Atom& atom) {
    return atom.kind == Atom::Kind::Axis && atom.id < first_place;
  }
  static bool has_axes(const Expr& e) {
    bool found = false;
    for_each_atom(e, [&](const AtomPtr& atom) { found |= atom->kind == Atom::Kind::Axis; });
    return found;
  }
  static const Expr& extent(const Expr& axis) { return as_atom(axis)->a; }
  static Expr with(const Expr& e, const Expr& unknown, const Expr& value) {
    return substitute(e, [&](const Atom& atom) {
      return atom.hash == as_atom(unknown)->hash ? std::optional(value) : std::nullopt;
    });
  }

  void fix(Expr unknown, const Expr& value) {
    std::erase(unknowns, unknown);
    for (Expr& e : solution) e = with(e, unknown, value);
    for (Expr& e : guards) e = with(e, unknown, value);
    for (auto& [left, right] : equations_)
      std::tie(left, right) = std::pair(with(left, unknown, value), with(right, unknown, value));
    guards.insert(guards.end(), {value, extent(unknown) - 1 - value});
  }

  /// Solves step * unknown + rest = right. Prefers an unknown with 0 <= rest < step, and else the
  /// one with the largest extent.
  bool solve_linear(const Expr& left, const Expr& right) {
    struct {
      Expr unknown, step, rest;
      int64_t merit = -1;
    } best;
    for (const Expr& unknown : unknowns) {
      const Expr rest = with(left, unknown, 0), step = with(left, unknown, 1) - rest;
      if (step == 0 || has_axes(step) || left != rest + step * unknown || mentions(right, unknown))
        continue;
      if (step.max() > 0 && step.min() < 0) continue;
      const bool leads = rest.min() >= 0 && provably_less(rest, step);
      const int64_t merit = leads ? unbounded : typical(extent(unknown));
      if (merit > best.merit) best = {unknown, step, rest, merit};
    }
    if (best.merit < 0) return false;
    if (best.merit == unbounded) {
      equations_.push_back({best.rest, right % best.step});
      fix(best.unknown, right / best.step);
      return true;
    }
    const int sign = best.step.min() < 0 ? -1 : 1;
    const Expr product = sign * (right - best.rest), step = sign * best.step;
    if (step.min() < 1) return false;
    guards.push_back(-(product % step));
    fix(best.unknown, product / step);
    return true;
  }

  /// Inverts a division or a remainder. The part that it discarded becomes a new unknown.
  bool undo_division(const Expr& left, const Expr& right) {
    const Expr bare = left - offset_of(left), value = right - offset_of(left);
    const Atom* atom = as_atom(bare);
    const auto is_open = [&](const Expr& unknown) { return mentions(bare, unknown); };
    if (!atom || atom->is_variable() || has_axes(atom->b) ||
        std::ranges::none_of(unknowns, is_open))
      return false;
    const auto fresh = [&](const Expr& count) {
      const Expr axis = make_axis(next_id_++, count);
      if (!axis.constant()) unknowns.push_back(axis);
      return axis;
    };
    if (atom->kind == Atom::Kind::Div) {
      equations_.push_back({atom->a, value * atom->b + fresh(atom->b)});
      return true;
    }
    const auto period = atom->b.constant();
    if (atom->kind != Atom::Kind::Mod || !period || atom->a.min() == -unbounded ||
        atom->a.max() == unbounded)
      return false;
    const Expr first = Expr(atom->a.min()) / *period, last = Expr(atom->a.max()) / *period;
    guards.insert(guards.end(), {value, *period - 1 - value});
    equations_.push_back({atom->a, value + (first + fresh(last - first + 1)) * *period});
    return true;
  }

  std::vector<Equation> equations_;
  int next_id_;
};

/// The fallback: correct for any index map and linear in work, but serial.
Tensor sum_by_scatter(const primitive::View& map, const Shape& source, const Tensor& values) {
  const Shape shape = values.shape();
  const Expr place = max(min(flatten(map.index, source), numel(source) - 1), 0);
  const Tensor places = iota(values.graph(), shape, place, ops::index_type(numel(source)));
  const Tensor read = guarded_view(values, shape, make_axes(shape), {}, map.guards);
  const Tensor none = zeros(values.graph(), {numel(source)}, values.dtype());
  return reshape(scatter_add(none, 0, flatten(places), flatten(read)), source);
}

}  // namespace

Tensor sum_to_source(const Tensor& view, const Tensor& values) {
  const Graph graph = view.graph();
  const Node node = GraphAccess::data(graph).nodes[GraphAccess::node(graph, view)];
  if (!node.as<primitive::View>()) fail("sum_to_source: {} is not a view", describe(view));
  require_shape("sum_to_source", "values", values, node.shape);
  return sum_into(GraphAccess::tensor(graph, node.operands[0]).shape(), *node.as<primitive::View>(),
                  values);
}

Tensor ops::sum_into(const Shape& source, const primitive::View& map, const Tensor& values) {
  const Graph graph = values.graph();
  const Shape viewed = values.shape();
  if (numel(source) == 0 || numel(viewed) == 0) return zeros(graph, source, values.dtype());
  if (map.guards.empty() && numel(source) == numel(viewed) &&
      flatten(map.index, source) == flatten(make_axes(viewed), viewed))
    return reshape(values, source);

  Inversion inverse(map, viewed, source);
  Shape lost;
  for (const Expr& unknown : inverse.unknowns) lost.push_back(as_atom(unknown)->a);
  constexpr double most_waste = 32;
  const auto size = [](const Shape& shape) { return static_cast<double>(typical(numel(shape))); };
  if (size(source) * size(lost) > most_waste * std::max(size(source), size(viewed)) ||
      source.size() == max_rank)
    return as_type(sum_by_scatter(map, source, widen(values)), values.dtype());

  Shape shape = source;
  if (!lost.empty()) shape.push_back(numel(lost));
  const std::vector<Expr> axes = make_axes(shape);
  const std::vector<Expr> digits = lost.empty() ? Shape() : unflatten(axes.back(), lost);
  for (std::vector<Expr>* list : {&inverse.solution, &inverse.guards}) {
    for (Expr& e : *list) {
      e = substitute(e, [&](const Atom& atom) -> std::optional<Expr> {
        if (atom.kind != Atom::Kind::Axis) return std::nullopt;
        if (atom.id >= first_place) return axes[atom.id - first_place];
        const auto own = std::ranges::find(inverse.unknowns, atom.id,
                                           [](const Expr& x) { return as_atom(x)->id; });
        return digits[own - inverse.unknowns.begin()];
      });
    }
  }
  const Tensor terms = guarded_view(values, shape, inverse.solution, {}, inverse.guards);
  return lost.empty() ? terms : sum(terms, -1);
}

}  // namespace snell
