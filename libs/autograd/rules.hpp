// The chain rule for each primitive, and for the ops that leave their name.
#pragma once

#include <functional>

#include "snell/origin.hpp"

namespace snell::autograd {

struct Use {
  const Origin& origin;
  Tensor y, g;   ///< The result, and the gradient that has reached it.
  size_t which;  ///< The operand that is asked about.

  const Tensor& x() const { return origin.operands[which]; }
  const Tensor& operand(size_t i) const { return origin.operands[i]; }
};

/// Gives the operand's share of the gradient.
using Rule = std::function<Tensor(const Use&)>;

/// Null if nothing flows through the op.
const Rule* find_rule(const std::string& op);

}  // namespace snell::autograd
