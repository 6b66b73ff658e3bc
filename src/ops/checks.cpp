#include "ops/checks.hpp"

#include <algorithm>
#include <numeric>

namespace snell::ops {
namespace {

/// Whether e <= 0 always. Interval bounds lose the relation between n and n / 2 or min(n, 8), so
/// such atoms are expanded one at a time.
bool never_positive(const Expr& e) {
  if (provably_less(e, 1)) return true;
  for (const Monomial& term : monomials(e)) {
    if (term.atoms.size() != 1) continue;
    const Atom& atom = *term.atoms[0];
    const Expr rest = e - to_expr(term);
    const int64_t scale = term.coefficient;
    if (atom.kind == Atom::Kind::Div && atom.b.constant()) {
      const Expr dividend = scale > 0 ? atom.a : atom.a - atom.b + 1;
      return never_positive(rest * atom.b + dividend * scale - (atom.b - 1));
    }
    if (atom.kind == Atom::Kind::Min || atom.kind == Atom::Kind::Max) {
      const bool with_a = never_positive(rest + atom.a * scale);
      const bool with_b = never_positive(rest + atom.b * scale);
      const bool either_bounds_it = (atom.kind == Atom::Kind::Min) == (scale > 0);
      return either_bounds_it ? with_a || with_b : with_a && with_b;
    }
  }
  return false;
}

}  // namespace

std::string describe(const Tensor& x) {
  return std::string(name_of(x.dtype())) + to_string(x.shape());
}

bool at_most(const Dim& a, const Dim& b) { return never_positive(a - b); }

int checked_axis(Name op, const Tensor& x, int axis, int extra) {
  const int rank = x.dim() + extra;
  if (axis < -rank || axis >= rank) fail("{}: {} has no axis {}", op, to_string(x.shape()), axis);
  return axis < 0 ? axis + rank : axis;
}

std::vector<int> checked_axes(Name op, const Tensor& x, const AxisList& list) {
  const bool scalar = x.dim() == 0;
  std::vector<int> axes(list.axes.empty() ? x.dim() : 0);
  std::iota(axes.begin(), axes.end(), 0);
  for (const int axis : list.axes) axes.push_back(checked_axis(op, x, axis, scalar ? 1 : 0));
  std::sort(axes.begin(), axes.end());
  if (const auto twice = std::adjacent_find(axes.begin(), axes.end()); twice != axes.end())
    fail("{}: axis {} of {} is given twice", op, *twice, to_string(x.shape()));
  if (scalar) axes.clear();
  return axes;
}

std::vector<int> nonempty_axes(Name op, const Tensor& x, const AxisList& list) {
  const std::vector<int> axes = checked_axes(op, x, list);
  for (const int axis : axes) {
    if (!at_most(1, x.size(axis)))
      fail("{}: axis {} of {} may be empty", op, axis, to_string(x.shape()));
  }
  return axes;
}

void require_float(Name op, const Tensor& x) {
  if (!is_float(x.dtype())) fail("{}: needs floats, not {}", op, describe(x));
}

void require_integer(Name op, Name role, const Tensor& x) {
  if (!is_integer(x.dtype())) fail("{}: the {} must be integers, not {}", op, role, describe(x));
}

void require_bool(Name op, Name role, const Tensor& x) {
  if (x.dtype() != DType::Bool) fail("{}: the {} must be bools, not {}", op, role, describe(x));
}

void require_same_type(Name op, const Tensor& a, const Tensor& b) {
  if (a.dtype() != b.dtype())
    fail("{}: {} and {} must have the same type", op, describe(a), describe(b));
}

void require_shape(Name op, Name role, const Tensor& x, const Shape& shape) {
  if (x.shape() != shape)
    fail("{}: the {} must be {}, not {}", op, role, to_string(shape), to_string(x.shape()));
}

void require_sizes(Name op, const Shape& shape) {
  for (const Dim& extent : shape) {
    if (extent.min() < 0) fail("{}: the shape {} can have a negative size", op, to_string(shape));
  }
}

bool broadcasts_to(const Shape& from, const Shape& to) { return common_shape(from, to) == to; }

std::optional<Shape> common_shape(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return common_shape(b, a);
  Shape shape = a;
  for (size_t axis = 0; axis < b.size(); axis++) {
    Dim& extent = shape[a.size() - b.size() + axis];
    if (extent == 1) extent = b[axis];
    if (extent != b[axis] && b[axis] != 1) return std::nullopt;
  }
  return shape;
}

}  // namespace snell::ops
