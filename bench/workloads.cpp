#include "workloads.hpp"

#include <cmath>

namespace {

using namespace snell;
using enum DType;

Tensor scores_of(const Tensor& q, const Tensor& k) {
  const auto size = static_cast<double>(q.size(-1).max());
  return to(matmul(q, transpose(k, -1, -2)), F32) * (1 / std::sqrt(size));
}

/// How far each key lies behind each query.
Tensor distances(const Tensor& scores) {
  const Tensor i = arange(scores.graph(), scores.size(-1));
  return unsqueeze(i, 1) - i;
}

Tensor attention(const std::vector<Tensor>& in, bool causal, double cap = 0) {
  Tensor s = scores_of(in[0], in[1]);
  if (cap > 0) s = tanh(s / cap) * cap;
  const Tensor i = arange(s.graph(), s.size(-1));
  if (causal) s = masked_fill(s, unsqueeze(i, 0) > unsqueeze(i, 1), -INFINITY);
  return matmul(to(softmax(s, -1), BF16), in[2]);
}

Tensor norm(const Tensor& x, const Tensor& gain) {
  const Tensor f = to(x, F32);
  return to(f * rsqrt(mean(pow(f, 2), -1, true) + 1e-5), x.dtype()) * gain;
}

Tensor mlp(const std::vector<Tensor>& in) {
  const Tensor h = norm(in[0], in[1]);
  return in[0] + linear(silu(linear(h, in[2])) * linear(h, in[3]), in[4]);
}

Tensor window_attention(const std::vector<Tensor>& in) {
  const Dim group = in[0].size(1) / in[1].size(1);
  const Tensor s = scores_of(in[0], repeat_interleave(in[1], group, 1));
  const Tensor back = distances(s);
  const Tensor biased = s - reshape(to(in[3], F32), {-1, 1, 1}) * to(back, F32);
  const Tensor shares = softmax(where((back >= 0) & (back < 1024), biased, -INFINITY), -1);
  return matmul(to(shares, BF16), repeat_interleave(in[2], group, 1));
}

Tensor sigmoid_attention(const std::vector<Tensor>& in) {
  const Tensor s = scores_of(in[0], in[1]);
  return matmul(to(tril(sigmoid(s - 8)), BF16), in[2]);
}

Tensor nearest(const std::vector<Tensor>& in) {
  const auto squares = [](const Tensor& x) { return sum(to(x, F32) * to(x, F32), -1); };
  const Tensor products = to(matmul(in[0], transpose(in[1], 0, 1)), F32);
  return amin(unsqueeze(squares(in[0]), 1) - 2 * products + squares(in[1]), -1);
}

}  // namespace

Tensor workload(const std::string& name, const std::vector<Tensor>& in) {
  if (name == "linear") return linear(in[0], in[1]);
  if (name == "softmax") return softmax(in[0], -1);
  if (name == "rms_norm") return norm(in[0], in[1]);
  if (name == "mlp") return mlp(in);
  if (name == "causal_attention") return attention(in, true);
  if (name == "full_attention") return attention(in, false);
  if (name == "capped_attention") return attention(in, true, 50);
  if (name == "window_attention") return window_attention(in);
  if (name == "sigmoid_attention") return sigmoid_attention(in);
  if (name == "nearest") return nearest(in);
  if (name == "log_partition") return logsumexp(to(linear(in[0], in[1]), F32), -1);
  if (name == "thin_mlp") return matmul(gelu(matmul(in[0], in[1]) + in[2], "tanh"), in[3]);
  throw Error("there is no workload '" + name + "'");
}
