// The chain rule for each primitive, and for the ops that leave their name.
#pragma once

#include <functional>

#include "snell/origin.hpp"

namespace snell::autograd {

struct Use {
  const Origin& origin;
  Tensor y, g;   ///< The result, and the gradient that has reached it.
  size_t which;  ///< The operand that is asked about.
  /// sum(g * y, axis, true), by the shortest way.
  std::function<Tensor(int axis)> sum_of_g_times_y;

  const Tensor& x() const { return origin.operands[which]; }
  const Tensor& operand(size_t i) const { return origin.operands[i]; }
};

/// Gives the operand's share of the gradient.
using Rule = std::function<Tensor(const Use&)>;

/// Null if nothing flows through the op.
const Rule* find_rule(const std::string& op);

}  // namespace snell::autograd
