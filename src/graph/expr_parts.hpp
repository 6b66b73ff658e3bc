// What expr.cpp and expr_division.cpp share.
#pragma once

#include "graph/expr.hpp"

namespace snell {

Monomial make_monomial(int64_t coefficient, std::vector<AtomPtr> atoms);
/// Completes the atom's hash. An atom whose two bounds are equal becomes that constant.
Expr make_atom(Atom atom);

/// For b > 0.
constexpr int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

}  // namespace snell
