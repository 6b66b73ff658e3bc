#include "realistic_graphs.hpp"

#include "graph_builder.hpp"
#include "snell/nn.hpp"

namespace snell {
namespace {

using enum DType;

using Builder = GraphBuilder;

/// Bytes, with a scale for each 32.
Tensor quantised(Builder& b, int64_t rows, int64_t columns) {
  const Tensor values = to(b.constant({rows, columns / 32, 32}, I8), F32);
  return reshape(values * to(b.constant({rows, columns / 32, 1}, F16), F32), {rows, columns});
}

void quantised_mat_vec(Builder& b) {
  b.output(linear(b.input({1, 1088}), quantised(b, 24, 1088)) + b.input({1, 24}));
}

void quantised_gate(Builder& b) {
  const Tensor x = rms_norm(b.input({b.symbol(3), 256}), {256}, b.constant({256}, F32)) / 1024;
  const Tensor gate = silu(linear(x, quantised(b, 20, 256)));
  b.output(gate * linear(x, quantised(b, 20, 256)));
}

void cached_attention(Builder& b, const Dim& tokens, std::optional<int64_t> window) {
  constexpr int64_t context = 96;
  constexpr int64_t size = 32;
  const Tensor positions = b.indices({tokens}, context);
  const nn::RotaryEmbedding rotary{
      b.result.graph.constant({nn::rotary_frequencies(size), {size / 2}})};
  const auto remember = [&](const Tensor& entries) {
    const Tensor cache = b.state({2, context, size}, F16);
    const Tensor next = index_copy(cache, 1, positions, to(entries, F16));
    b.result.graph.update(cache, next);
    return to(next, F32);
  };
  const Tensor keys = remember(rotary(b.input({2, tokens, size}), positions));
  const Tensor values = remember(b.input({2, tokens, size}));
  const Tensor own = unsqueeze(positions, 1);
  const Tensor place = arange(b.result.graph, context, I32);
  const Tensor mask = window ? (place < own + 1) & (own - *window < place) : place < own + 1;
  const Tensor queries = rotary(b.input({4, tokens, size}), positions);
  b.output(scaled_dot_product_attention(queries, keys, values, {.mask = mask}));
}

void causal_attention(Builder& b) {
  const Shape shape = {1, b.symbol(36), 16};
  const Tensor queries = b.input(shape, BF16);
  const Tensor keys = b.input(shape, BF16);
  b.output(scaled_dot_product_attention(queries, keys, b.input(shape, BF16), {.is_causal = true}));
}

void norm_and_product(Builder& b) {
  const Tensor x = layer_norm(b.input({b.symbol(9), 192}), {192}, b.constant({192}, F32));
  b.output(linear(x, to(b.constant({24, 192}, BF16), F32)));
}

void long_rows(Builder& b) {
  const Tensor x = b.input({2, 9000});
  b.output(argmax(x, 1));
  b.output(logsumexp(x, 1));
}

void packed_halves(Builder& b) {
  const Dim rows = b.symbol(12);
  const Tensor x = embedding(b.indices({rows}, 10), b.constant({10, 128}, F16));
  const Tensor y = x + b.input({rows, 128}, F16);
  b.output(to(y, BF16));
  b.output(matmul(y, b.constant({128, 32}, F16)));
}

void fused_scans(Builder& b) {
  const Dim length = b.symbol(300);
  const Tensor x = b.input({3, length}, BF16);
  b.output(flip(cumsum(flip(x * b.input({3, length}, Bool), 1), 1), 1));
  b.output(pad(cumsum(narrow(x, 1, 0, length - 1), 1), {1, 0}));
  b.output(flip(cummax(b.input({70, 12}), 0).values, 0));
}

void long_scans(Builder& b) {
  b.output(cumprod(b.input({2, 1024}) / 4096 + 1, 1));
  b.output(flip(cumsum(flip(b.input({b.symbol(1100)}, I32), 0), 0), 0));
}

void segments(Builder& b) {
  const Dim count = b.symbol(200);
  const Tensor places = b.indices({count}, 30), x = b.input({count});
  b.output(scatter_reduce(b.input({30}), 0, places, x, "amin", false));
  b.output(scatter_reduce(b.input({30}), 0, places, cos(x / 8), "prod"));
}

const std::map<std::string, void (*)(Builder&)>& builders() {
  static const std::map<std::string, void (*)(Builder&)> all = {
      {"quantised_mat_vec", quantised_mat_vec},
      {"quantised_gate", quantised_gate},
      {"decoding_attention", [](Builder& b) { cached_attention(b, 1, std::nullopt); }},
      {"windowed_attention", [](Builder& b) { cached_attention(b, b.symbol(3), 40); }},
      {"causal_attention", causal_attention},
      {"norm_and_product", norm_and_product},
      {"long_rows", long_rows},
      {"segments", segments},
      {"fused_scans", fused_scans},
      {"long_scans", long_scans},
      {"packed_halves", packed_halves}};
  return all;
}

}  // namespace
}  // namespace snell

std::vector<std::string> realistic_graph_names() {
  std::vector<std::string> names;
  for (const auto& [name, build] : snell::builders()) names.push_back(name);
  return names;
}

RandomGraph realistic_graph(const std::string& name, const snell::Device& device) {
  snell::GraphBuilder builder(device);
  snell::builders().at(name)(builder);
  return builder.result;
}
