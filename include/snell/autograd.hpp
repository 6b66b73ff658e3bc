// Gradients. They are more nodes in the same graph, so they compile like the rest, and can be
// differentiated in turn.
//
//   const Tensor loss = mean(square(matmul(x, w) - y));
//   graph.update(w, w - 0.1 * grad(loss, w));
#pragma once

#include <map>
#include <string>
#include <vector>

#include "snell/graph.hpp"

namespace snell {

using Tensors = std::map<std::string, Tensor>;

/// The gradient of sum(y * weights) with respect to each of `xs`, in its shape and type. Without
/// `weights`, `y` must have one element. An x may be any tensor of floats, and gets zeros if `y`
/// does not depend on it. Nothing flows through detach() or through integers.
std::vector<Tensor> grad(const Tensor& y, const std::vector<Tensor>& xs,
                         const Tensor& weights = {});
Tensor grad(const Tensor& y, const Tensor& x, const Tensor& weights = {});
Tensors grad(const Tensor& y, const Tensors& xs, const Tensor& weights = {});

}  // namespace snell
