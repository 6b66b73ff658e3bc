// Integer expressions, for sizes and for indices alike: a constant plus a sum of products of atoms.
// Every operation simplifies with the atoms' bounds, so equal indices are usually the same value.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <span>
#include <unordered_map>

#include "graph/base.hpp"
#include "snell/dim.hpp"

namespace snell {

using Expr = Dim;

struct Atom {
  enum class Kind : uint8_t {
    Symbol,  ///< A size that is known at run time; `a` is its typical value.
    Axis,    ///< An index that runs over [0, a).
    Loaded,  ///< A computed value, clamped to [0, a).
    Div,
    Mod,
    Min,
    Max,
  };
  Kind kind;
  int id = 0;
  Expr a, b;
  int64_t min = 0, max = 0;
  Hash hash = 0;
  std::string name;                  ///< A symbol's name, used only in messages.
  std::shared_ptr<const void> term;  ///< What a loaded atom holds; only the algebra looks inside.

  bool is_variable() const { return kind <= Kind::Loaded; }
};
using AtomPtr = std::shared_ptr<const Atom>;

struct Monomial {
  int64_t coefficient;
  std::vector<AtomPtr> atoms;
  Hash hash;  ///< Of the atoms.
};

/// For b > 0.
constexpr int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

/// The value of a Div, Mod, Min or Max atom, from operands that are both numbers or both Exprs.
template <class Number>
Number apply_atom(Atom::Kind kind, const Number& a, const Number& b) {
  using std::max, std::min;
  if (kind == Atom::Kind::Min) return min(a, b);
  if (kind == Atom::Kind::Max) return max(a, b);
  if constexpr (std::is_same_v<Number, Expr>) {
    return kind == Atom::Kind::Div ? a / b : a % b;
  } else {
    return kind == Atom::Kind::Div ? floor_div(a, b) : a - floor_div(a, b) * b;
  }
}

Monomial make_monomial(int64_t coefficient, std::vector<AtomPtr> atoms);
/// Completes the atom's hash. An atom whose two bounds are equal becomes that constant.
Expr make_atom(Atom atom);
Expr make_symbol(int id, const std::string& name, int64_t min, int64_t max, int64_t typical);
/// An axis of extent 1 is the constant 0.
Expr make_axis(int id, const Expr& extent);
Expr make_loaded(std::shared_ptr<const void> term, Hash hash, const Expr& extent);
/// Axes 0, 1, ... with the given extents.
std::vector<Expr> make_axes(const Shape& shape);

std::span<const Monomial> monomials(const Expr& e);
int64_t offset_of(const Expr& e);
Expr to_expr(const AtomPtr& atom);
Expr to_expr(const Monomial& monomial);
/// The atom that `e` is, or null.
const Atom* as_atom(const Expr& e);
Hash hash(const Expr& e);
Hash hash(std::span<const Expr> list);

/// Visits every atom, inner ones too, but not those in an axis's extent.
void for_each_atom(const Expr& e, const std::function<void(const AtomPtr&)>& visit);
bool mentions(const Expr& e, const Expr& variable);
/// n if `index` is n times the axis, perhaps shifted and clamped; otherwise 0.
int64_t step_of(const Expr& index, const Expr& axis);

/// Replaces each variable for which `replace` gives a value.
using Replacement = std::function<std::optional<Expr>(const Atom&)>;
Expr substitute(const Expr& e, const Replacement& replace);

/// Replaces axes, by id, with other axes of the same extents that the expressions do not have yet.
/// Nothing can be simplified by that, so it is much quicker than `substitute`.
class AxisRenamer {
 public:
  explicit AxisRenamer(const std::map<int, Expr>& axes) : axes_(axes) {}
  Expr operator()(const Expr& e);

 private:
  AtomPtr renamed(const AtomPtr& atom);

  const std::map<int, Expr>& axes_;
  std::unordered_map<Hash, Expr> sums_;
  std::unordered_map<Hash, AtomPtr> atoms_;
};

int64_t evaluate(const Expr& e, const std::function<int64_t(const Atom&)>& variable);
/// The value of a size, given the symbols' values by id.
int64_t evaluate(const Expr& e, std::span<const int64_t> symbols);
std::vector<int64_t> evaluate(const Shape& shape, std::span<const int64_t> symbols);
/// The value of a size when each symbol has its typical value.
int64_t typical(const Expr& e);

bool provably_less(const Expr& a, const Expr& b);
/// `e` without the minima and maxima that are decided by `value` being at least 0.
Expr assuming_not_negative(const Expr& e, const Expr& value);
/// The greatest constant known to divide `e`; 0 for 0.
int64_t known_divisor(const Expr& e);
Expr ceil_div(const Expr& a, const Expr& b);
/// The row-major offset of `index` in `shape`.
Expr flatten(std::span<const Expr> index, const Shape& shape);
std::vector<Expr> unflatten(const Expr& offset, const Shape& shape);

/// `name` spells the variables.
std::string to_string(const Expr& e, const std::function<std::string(const Atom&)>& name);

}  // namespace snell
