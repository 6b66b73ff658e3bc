// Matrix products, losses and attention, each written the plain way: finding the fast way is
// the compiler's job.
#include <algorithm>
#include <cmath>

#include "ops/primitives.hpp"

namespace snell {
using namespace ops;
namespace {

/// The sum of products over the last axis, in the working type. The other axes broadcast.
Tensor dot(const Tensor& a, const Tensor& b) {
  const Tensor products = a * b;
  return reduce(Op::Add, products, {products.dim() - 1}, false);
}

/// [..., m, k] and [..., n, k] give [..., m, n].
Tensor dot_rows(const Tensor& a, const Tensor& b) {
  return dot(unsqueeze(a, -2), unsqueeze(b, -3));
}

/// [..., m, k] and [..., k, n] give [..., m, n]. The terms' axes are in the order that `b` has in
/// memory, so that its gradient is laid out as it is.
Tensor dot_matrices(const Tensor& a, const Tensor& b) {
  const Node& node = GraphAccess::data(b.graph()).nodes[GraphAccess::node(b.graph(), b)];
  const auto* view = node.as<primitive::View>();
  const bool transposed =
      view && !view->index.empty() && view->index.back() == make_axis(b.dim() - 2, b.size(-2));
  if (transposed) return dot_rows(widen(a), transpose(widen(b), -1, -2));
  const Tensor products = unsqueeze(widen(a), -1) * unsqueeze(widen(b), -3);
  return reduce(Op::Add, products, {products.dim() - 2}, false);
}

Shape batch_of(const Tensor& x) {
  Shape shape = x.shape();
  shape.resize(std::max(x.dim() - 2, 0));
  return shape;
}

/// Checks that the last axis of `a` can be contracted with `axis` of `b`.
void require_contractible(Name op, const Tensor& a, const Tensor& b, int axis) {
  const auto refuse = [&](const std::string& reason) {
    fail("{}: cannot contract {} with {}: {}", op, to_string(a.shape()), to_string(b.shape()),
         reason);
  };
  if (a.dim() == 0 || b.dim() == 0) refuse("each needs an axis");
  if (a.size(-1) != b.size(axis)) refuse(a.size(-1).str() + " ≠ " + b.size(axis).str());
  if (!common_shape(batch_of(a), batch_of(b))) refuse("the leading axes do not broadcast");
  require_same_type(op, a, b);
  if (a.dtype() == DType::Bool) fail("{}: needs numbers, not {}", op, describe(a));
}

/// Keys or values in the working type, with a head for each of the query's.
Tensor share_heads(Name op, const Tensor& query, const Tensor& x) {
  if (query.dim() < 3 || x.dim() < 3 || query.size(-3) == 1 || x.size(-3) == 1) return widen(x);
  const Dim group = x.size(-3) == 0 ? 1 : query.size(-3) / x.size(-3);
  if (group * x.size(-3) != query.size(-3)) {
    fail("{}: the heads of {} cannot share those of {}", op, to_string(query.shape()),
         to_string(x.shape()));
  }
  return repeat_interleave(widen(x), group, -3);
}

Tensor apply_masks(Name op, Tensor scores, const AttentionOptions& options) {
  if (options.is_causal) {
    const Shape shape = {scores.size(-2), scores.size(-1)};
    const std::vector<Expr> axes = make_axes(shape);
    const DType type = index_type(std::max(shape[0].max(), shape[1].max()));
    const auto at = [&](const Expr& index) { return iota(scores.graph(), shape, index, type); };
    scores = where(at(axes[1]) < at(axes[0] + 1), scores, -infinity);
  }
  const Tensor& mask = options.mask;
  if (!mask.defined()) return scores;
  if (is_integer(mask.dtype()) || !broadcasts_to(mask.shape(), scores.shape())) {
    fail("{}: the mask must be bools or floats that broadcast to {}, not {}", op,
         to_string(scores.shape()), describe(mask));
  }
  return is_float(mask.dtype()) ? scores + as_type(mask, scores.dtype())
                                : where(mask, scores, -infinity);
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  require_contractible("matmul", a, b, b.dim() > 1 ? -2 : -1);
  if (b.dim() == 1) return as_type(dot(widen(a), widen(b)), a.dtype());
  if (a.dim() == 1) return as_type(dot(widen(a), transpose(widen(b), -1, -2)), a.dtype());
  return as_type(dot_matrices(a, b), a.dtype());
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (weight.dim() != 2)
    fail("linear: the weight must have two axes, not {}", to_string(weight.shape()));
  require_contractible("linear", x, weight, -1);
  const Tensor product = dot(unsqueeze(widen(x), -2), widen(weight));
  if (!bias.defined()) return as_type(product, x.dtype());
  require_same_type("linear", x, bias);
  require_shape("linear", "bias", bias, {weight.size(0)});
  return as_type(product + widen(bias), x.dtype());
}

Tensor cross_entropy(const Tensor& logits, const Tensor& target, std::string_view reduction,
                     int64_t ignore_index) {
  constexpr Name op = "cross_entropy";
  if (reduction != "mean" && reduction != "sum" && reduction != "none")
    fail("{}: the reduction is \"mean\", \"sum\" or \"none\", not \"{}\"", op, reduction);
  require_float(op, logits);
  require_integer(op, "target", target);
  const int axis = checked_axis(op, logits, logits.dim() == 1 ? 0 : 1);
  Shape expected = logits.shape();
  expected.erase(expected.begin() + axis);
  if (target.shape() != expected) {
    fail("{}: the target for {} must be {}, not {}", op, to_string(logits.shape()),
         to_string(expected), to_string(target.shape()));
  }
  const Tensor ignored = as_type(target, DType::I64) == ignore_index;
  const Tensor classes = unsqueeze(where(ignored, 0, target), axis);
  // Compute only the target's element of log_softmax, so that the gradient needs no sum over
  // classes.
  const Tensor shifted = widen(logits) - detach(reduce(Op::Max, widen(logits), {axis}, true));
  const Tensor picked = gather(shifted, axis, classes) - log(sum(exp(shifted), axis, true));
  const Tensor losses = where(ignored, 0, -squeeze(picked, axis));
  if (reduction == "none") return as_type(losses, logits.dtype());
  return as_type(reduction == "sum" ? sum(losses) : sum(losses) / sum(~ignored), logits.dtype());
}

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options) {
  constexpr Name op = "scaled_dot_product_attention";
  require_float(op, query);
  require_same_type(op, query, key);
  require_same_type(op, query, value);
  const Tensor keys = share_heads(op, query, key);
  const Tensor values = share_heads(op, query, value);
  const std::optional<Shape> batch = common_shape(batch_of(query), batch_of(keys));
  if (query.dim() < 2 || key.dim() < 2 || value.dim() < 2 || query.size(-1) != key.size(-1) ||
      key.size(-2) != value.size(-2) || !batch || !common_shape(*batch, batch_of(values))) {
    fail("{}: the query {}, key {} and value {} do not match", op, to_string(query.shape()),
         to_string(key.shape()), to_string(value.shape()));
  }
  const Tensor products = dot_rows(widen(query), keys);
  const Dim size = query.size(-1);
  const TensorLike scale = options.scale     ? TensorLike(*options.scale)
                           : size.constant() ? TensorLike(1 / std::sqrt(*size.constant()))
                                             : rsqrt(full(query.graph(), {}, size, keys.dtype()));
  const Tensor scores = apply_masks(op, products * scale, options);
  // Round the weights to the query's type, as a half-precision softmax would, so that matrix
  // instructions can multiply them.
  const auto mix = [&](const Tensor& by) {
    const Tensor weights = widen(as_type(softmax(by, -1), query.dtype()));
    return dot_matrices(weights, values);
  };
  const Tensor mixed = mix(scores);
  if (!options.mask.defined()) return as_type(mixed, query.dtype());
  const Tensor sees_nothing = reduce(Op::Max, scores, {scores.dim() - 1}, true) == -infinity;
  const Tensor result = where(sees_nothing, 0, mixed);
  return as_type(same_as(where(sees_nothing, 0, mix(where(sees_nothing, 0, scores))), result),
                 query.dtype());
}

}  // namespace snell
