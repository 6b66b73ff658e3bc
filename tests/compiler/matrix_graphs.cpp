#include "matrix_graphs.hpp"

#include "graph_builder.hpp"
#include "snell/convolution.hpp"
#include "snell/ops.hpp"

namespace snell {
namespace {

using enum DType;

struct MatrixBuilder : GraphBuilder {
  MatrixBuilder(const Device& device, DType type) : GraphBuilder(device), type(type) {
    result.tf32 = type == F32;
  }

  Tensor half(const Shape& shape) { return input(shape, type); }
  /// With `transposed`, the last two axes are the other way round in memory.
  Tensor half(Shape shape, bool transposed) {
    if (!transposed) return half(shape);
    std::swap(shape.back(), shape.end()[-2]);
    return transpose(half(shape), -1, -2);
  }
  Tensor rounded(const Tensor& x) const { return to(x, type); }

  DType type;
};

Tensor turned(const Tensor& x) { return transpose(x, -1, -2); }
/// The product as it is before it is rounded.
Tensor wide_product(const Tensor& a, const Tensor& b) { return matmul(to(a, F32), to(b, F32)); }

void product(MatrixBuilder& b, const Dim& rows, const Dim& depth, const Dim& columns,
             bool left_transposed = false, bool right_transposed = true) {
  const Tensor left = b.half({rows, depth}, left_transposed);
  b.output(matmul(left, b.half({depth, columns}, right_transposed)));
}

void symbolic_product(MatrixBuilder& b, int64_t least, int64_t unit) {
  const Dim rows = b.symbol(100, least);
  const Dim depth = b.symbol(80 / unit, least) * unit;
  product(b, rows, depth, b.symbol(72 / unit, least) * unit, false, unit == 1);
}

void batched(MatrixBuilder& b, const Shape& left, const Shape& right) {
  const Tensor x = b.half(left);
  b.output(matmul(x, b.half(right)));
}

void epilogue(MatrixBuilder& b) {
  const Tensor x = b.half({136, 48});
  const Tensor weight = b.constant({72, 48}, b.type);
  const Tensor y = silu(linear(x, weight, b.constant({72}, b.type)));
  b.output(y + b.half({136, 72}));
}

void wide_output(MatrixBuilder& b) {
  const Tensor x = b.half({70, 136});
  b.output(wide_product(x, b.half({136, 42})));
}

void two_outputs(MatrixBuilder& b) {
  const Tensor x = b.half({70, 40});
  const Tensor y = matmul(x, b.half({40, 72}));
  b.output(y);
  b.output(relu(y));
}

void transposed_output(MatrixBuilder& b) {
  const Tensor x = b.half({136, 40});
  b.output(turned(matmul(x, b.half({40, 72}))));
}

void prologue(MatrixBuilder& b, bool on_left, bool on_right) {
  const Tensor x = b.half({72, 88});
  const Tensor y = b.half({88, 56});
  b.output(matmul(on_left ? exp(x) : x, on_right ? y * y + 1 : y));
}

void sliced(MatrixBuilder& b) {
  const Tensor x = slice(narrow(b.half({150, 96}), 1, 16, 44), 0, 3, {}, 2);
  b.output(matmul(x, narrow(flip(b.half({2, 44, 64}), 0), 2, 8, 50)));
}

/// Bytes, with a scale for each 32.
Tensor quantised_matrix(MatrixBuilder& b, int64_t rows, int64_t columns) {
  const Tensor values = to(b.constant({rows, columns / 32, 32}, I8), F32) / 64;
  const Tensor scales = to(b.constant({rows, columns / 32, 1}, F16), F32);
  return b.rounded(reshape(values * scales, {rows, columns}));
}

void quantised_weights(MatrixBuilder& b) {
  const Tensor x = b.half({b.symbol(40), 160});
  b.output(linear(x, quantised_matrix(b, 72, 160)));
}

void gate_and_up(MatrixBuilder& b, bool is_quantised) {
  const auto weight = [&] {
    return is_quantised ? quantised_matrix(b, 72, 96) : b.constant({72, 96}, b.type);
  };
  const Tensor x = b.half({70, 96});
  const Tensor gate = silu(linear(x, weight()));
  b.output(gate * linear(x, weight()));
}

void normed(MatrixBuilder& b, bool centres) {
  const Tensor x = b.half({b.symbol(70), 96});
  const Tensor scale = b.constant({96}, b.type);
  const Tensor unit = centres ? layer_norm(x, {96}, scale) : rms_norm(x, {96}, scale);
  b.output(linear(unit, b.constant({40, 96}, b.type)));
}

struct Attention {
  int64_t heads = 1, key_heads = 1, size = 32;
  Dim queries = 100, keys = 100;
  bool causal = false;
  Tensor mask;
};

void attend(MatrixBuilder& b, const Attention& a) {
  const Tensor queries = b.half({a.heads, a.queries, a.size});
  const Tensor keys = b.half({a.key_heads, a.keys, a.size});
  const Tensor values = b.half({a.key_heads, a.keys, a.size});
  b.output(
      scaled_dot_product_attention(queries, keys, values, {.mask = a.mask, .is_causal = a.causal}));
}

void symbolic_attention(MatrixBuilder& b) {
  const Dim length = b.symbol(140, 0);
  attend(b, {.size = 16, .queries = length, .keys = length, .causal = true});
}

void windowed_attention(MatrixBuilder& b) {
  const Tensor key = arange(b.result.graph, 200, I32);
  const Tensor query = unsqueeze(key, 1);
  attend(b, {.size = 16, .queries = 200, .keys = 200, .mask = (key <= query) & (query - 50 < key)});
}

void capped_attention(MatrixBuilder& b) {
  const Tensor queries = b.half({2, 70, 32});
  const Tensor scores = 5 * tanh(wide_product(queries, turned(b.half({2, 72, 32}))) / 30);
  b.output(matmul(b.rounded(softmax(scores, -1)), b.half({2, 72, 32})));
}

/// The queries are made in registers once, and must outlast several steps over the keys.
void computed_queries(MatrixBuilder& b) {
  const Tensor wide = b.input({6, 64});
  const Tensor scores = wide_product(b.rounded(wide * b.input({64})), turned(b.half({640, 64})));
  b.output(matmul(b.rounded(softmax(scores, -1)), b.half({640, 64})));
}

/// Heads lie between the positions and the elements, as a projection leaves them.
void interleaved_attention(MatrixBuilder& b) {
  const Tensor all = permute(b.half({72, 3, 2, 32}), {1, 2, 0, 3});
  const Tensor mixed = scaled_dot_product_attention(select(all, 0, 0), select(all, 0, 1),
                                                    select(all, 0, 2), {.is_causal = true});
  b.output(transpose(mixed, 0, 1));
}

void cached_attention(MatrixBuilder& b, const Dim& tokens, int64_t context) {
  const Tensor positions = b.indices({tokens}, context);
  const auto remember = [&] {
    const Tensor cache = b.state({2, context, 16}, b.type);
    const Tensor next = index_copy(cache, 1, positions, b.half({2, tokens, 16}));
    b.result.graph.update(cache, next);
    return next;
  };
  const Tensor keys = remember();
  const Tensor values = remember();
  const Tensor mask = arange(b.result.graph, context, I32) < unsqueeze(positions, 1) + 1;
  b.output(scaled_dot_product_attention(b.half({8, tokens, 16}), keys, values, {.mask = mask}));
}

void log_sum_exp(MatrixBuilder& b) {
  const Tensor x = b.half({70, 32});
  b.output(logsumexp(wide_product(x, turned(b.half({150, 32}))), 1));
}

void summed_product(MatrixBuilder& b, int axis) {
  const Tensor x = b.half({70, 32});
  b.output(sum(relu(wide_product(x, b.half({32, 88}))), axis));
}

void chain(MatrixBuilder& b, int products) {
  Tensor x = b.half({72, 32});
  for (int i = 0; i < products; i++) x = tanh(matmul(x, b.half({x.size(1), 40 + 8 * i})) / 8);
  b.output(x);
}

void attention_gradients(MatrixBuilder& b, bool of_keys, bool of_values) {
  const Shape shape = {2, 72, 16};
  const Tensor queries = b.half(shape);
  const Tensor keys = b.half(shape);
  const Tensor gradient = b.half(shape);
  const Tensor scores = wide_product(queries, turned(keys)) / 8;
  const Tensor weights = tril(exp(scores - b.input({2, 72, 1})));
  if (of_values) b.output(matmul(turned(b.rounded(weights)), gradient));
  if (!of_keys) return;
  const Tensor by_weight = wide_product(gradient, turned(b.half(shape)));
  b.output(matmul(turned(b.rounded(weights * (by_weight - b.input({2, 72, 1})))), queries));
}

/// Results that lack the first one's last axis.
void attention_with_statistics(MatrixBuilder& b) {
  const Shape shape = {2, 72, 64};
  const Tensor queries = b.half(shape);
  const Tensor scores = wide_product(queries, turned(b.half(shape))) / 8;
  const Tensor greatest = amax(scores, -1, true), terms = exp(scores - greatest);
  const Tensor total = sum(terms, -1, true);
  b.output(greatest);
  b.output(total);
  b.output(matmul(b.rounded(terms / total), b.half(shape)));
}

void gram_matrix(MatrixBuilder& b) {
  const Tensor x = b.half({72, 72});
  b.output(matmul(x, turned(x)) + matmul(x, x));
}

void of_scores(MatrixBuilder& b, Tensor (*finish)(const Tensor&)) {
  const Tensor x = b.half({40, 16});
  b.output(finish(wide_product(x, turned(b.half({b.symbol(90), 16})))));
}

void triangular_product(MatrixBuilder& b) {
  const Tensor x = b.half({136, 136});
  b.output(matmul(tril(x), b.half({136, 24})));
}

/// The sum runs over the batch as well, as a weight's gradient does.
void weight_gradient(MatrixBuilder& b) {
  const Dim length = b.symbol(40);
  const Tensor x = b.half({3, length, 40});
  b.output(sum(wide_product(turned(x), b.half({3, length, 24})), 0));
}

void short_attention(MatrixBuilder& b) {
  const Dim length = b.symbol(14, 0);
  attend(b, {.size = 16, .queries = b.symbol(9), .keys = length, .causal = true});
}

void patches(MatrixBuilder& b) {
  const Tensor image = pad(b.half({9, 10, 8}), {0, 0, 1, 1, 1, 1});
  const Tensor patches = reshape(unfold(unfold(image, 0, 3, 1), 1, 3, 1), {90, 72});
  b.output(linear(patches, b.constant({24, 72}, b.type)));
}

/// The channels are last in memory.
void convolved(MatrixBuilder& b, const Shape& image, const Shape& weight,
               const ConvolutionOptions& options) {
  const auto first = [&](const Shape& shape) { return permute(b.half(shape), {0, 3, 1, 2}); };
  b.output(permute(relu(conv2d(first(image), first(weight), {}, options)), {0, 2, 3, 1}));
}

void channels_first(MatrixBuilder& b, const Shape& image, const Shape& weight,
                    const ConvolutionOptions& options) {
  const Tensor x = b.half(image);
  b.output(relu(convolution(x, b.half(weight), {}, options)));
}

void window_plain(MatrixBuilder& b) { channels_first(b, {2, 16, 9, 10}, {24, 16, 3, 3}, {}); }

void window_padded(MatrixBuilder& b) {
  channels_first(b, {b.symbol(2), 11, 8, 12}, {24, 11, 3, 2}, {{1, 2}, {1}, {2, 1}});
}

void window_grouped_volume(MatrixBuilder& b) {
  channels_first(b, {1, 10, 3, 4, 8}, {16, 5, 3, 2, 3}, {.padding = {1}, .groups = 2});
}

void window_transposed(MatrixBuilder& b) {
  channels_first(b, {2, 8, 4, 8}, {8, 6, 4, 3}, {{2}, {1}, {1}, true, {0, 1}});
}

/// The image is joined from two, and scaled by a factor for each of its planes.
void window_computed(MatrixBuilder& b) {
  const Tensor first = b.half({2, 5, 8, 9}), second = b.half({2, 7, 8, 9});
  const Tensor x = relu(cat({first, second}, 1) * b.half({2, 12, 1, 1}));
  b.output(conv2d(x, b.half({16, 12, 3, 3}), {}, {{1}, {1}}));
}

/// The image is joined from three, of which one has its channels last.
void window_joined(MatrixBuilder& b) {
  const Tensor first = b.half({2, 16, 6, 7}), second = permute(b.half({2, 6, 7, 32}), {0, 3, 1, 2});
  const Tensor x = relu(cat({first, second, b.half({2, 8, 6, 7})}, 1) + b.half({56, 1, 1}));
  b.output(conv2d(x, b.half({16, 56, 3, 3}), {}, {{1}, {1}}));
}

/// The keys fill more than one block of the sums, and the mask ends within the second.
void attention_in_parts(MatrixBuilder& b) {
  const Tensor query = unsqueeze(arange(b.result.graph, 20, I32), 1);
  const Tensor mask = arange(b.result.graph, 550, I32) <= query + 505;
  attend(b, {.size = 16, .queries = 20, .keys = 550, .mask = mask});
}

/// The rows of the left operand overlap in memory.
void sliding_product(MatrixBuilder& b) {
  const Tensor frames = unfold(b.half({8 * 80}), 0, 48, 8);
  b.output(linear(frames, b.half({24, 48})));
}

void scattered(MatrixBuilder& b, bool repeats, bool adds) {
  const Tensor x = b.half({70, 32});
  const Tensor y = matmul(x, b.half({32, 40}));
  const Tensor cache = b.state({100, 40}, b.type);
  const Tensor rows =
      repeats ? b.indices({70}, 100) : b.indices({1}, 30) + arange(x.graph(), 70, I32);
  b.result.graph.update(cache, adds ? scatter_add(cache, 0, expand(unsqueeze(rows, 1), {70, 40}), y)
                                    : index_copy(cache, 0, rows, y));
}

void experts(MatrixBuilder& b) {
  const Tensor chosen = b.indices({3}, 5);
  const Tensor weights = index_select(b.constant({5, 40, 48}, b.type), 0, chosen);
  b.output(matmul(b.half({3, 50, 48}), turned(weights)));
}

void gathered_rows(MatrixBuilder& b) {
  const Tensor ids = b.indices({70}, 20);
  const Tensor x = embedding(ids, b.constant({20, 48}, b.type));
  b.output(linear(x, b.half({40, 48})));
}

void paged_attention(MatrixBuilder& b) {
  const Tensor pages = b.indices({3}, 5);
  const auto cache = [&] { return reshape(index_select(b.half({5, 32, 16}), 0, pages), {96, 16}); };
  const Tensor keys = cache();
  const Tensor values = cache();
  b.output(scaled_dot_product_attention(b.half({40, 16}), keys, values));
}

const std::map<std::string, void (*)(MatrixBuilder&)>& matrix_builders() {
  static const std::map<std::string, void (*)(MatrixBuilder&)> all = {
      {"product_nn", [](MatrixBuilder& b) { product(b, 136, 72, 136, false, false); }},
      {"product_nt", [](MatrixBuilder& b) { product(b, 200, 40, 136, false, true); }},
      {"product_tn", [](MatrixBuilder& b) { product(b, 136, 136, 72, true, false); }},
      {"product_tt", [](MatrixBuilder& b) { product(b, 264, 40, 72, true, true); }},
      {"whole_tiles", [](MatrixBuilder& b) { product(b, 128, 64, 128); }},
      {"unaligned", [](MatrixBuilder& b) { product(b, 77, 77, 77, false, false); }},
      {"tiny", [](MatrixBuilder& b) { product(b, 3, 8, 2); }},
      {"split_product", [](MatrixBuilder& b) { product(b, 3, 2056, 5); }},
      {"symbolic", [](MatrixBuilder& b) { symbolic_product(b, 1, 1); }},
      {"symbolic_aligned", [](MatrixBuilder& b) { symbolic_product(b, 1, 8); }},
      {"symbolic_empty", [](MatrixBuilder& b) { symbolic_product(b, 0, 8); }},
      {"symbolic_depth",
       [](MatrixBuilder& b) { product(b, 72, b.symbol(100, 0), 40, true, false); }},
      {"batched",
       [](MatrixBuilder& b) {
         batched(b, {5, 70, 24}, {5, 24, 40});
       }},
      {"broadcast_left",
       [](MatrixBuilder& b) {
         batched(b, {70, 24}, {3, 24, 72});
       }},
      {"broadcast_both",
       [](MatrixBuilder& b) {
         batched(b, {2, 1, 50, 24}, {3, 24, 40});
       }},
      {"epilogue", epilogue},
      {"wide_output", wide_output},
      {"two_outputs", two_outputs},
      {"transposed_output", transposed_output},
      {"left_prologue", [](MatrixBuilder& b) { prologue(b, true, false); }},
      {"right_prologue", [](MatrixBuilder& b) { prologue(b, false, true); }},
      {"both_prologues", [](MatrixBuilder& b) { prologue(b, true, true); }},
      {"sliced", sliced},
      {"quantised_weights", quantised_weights},
      {"gate_and_up", [](MatrixBuilder& b) { gate_and_up(b, false); }},
      {"quantised_gate_and_up", [](MatrixBuilder& b) { gate_and_up(b, true); }},
      {"rms_norm", [](MatrixBuilder& b) { normed(b, false); }},
      {"layer_norm", [](MatrixBuilder& b) { normed(b, true); }},
      {"full_attention", [](MatrixBuilder& b) { attend(b, {.queries = 70, .keys = 130}); }},
      {"causal_attention", [](MatrixBuilder& b) { attend(b, {.causal = true}); }},
      {"symbolic_attention", symbolic_attention},
      {"computed_queries", computed_queries},
      {"windowed_attention", windowed_attention},
      {"grouped_attention",
       [](MatrixBuilder& b) {
         attend(b, {4, 2, 16, 70, 70, true});
       }},
      {"capped_attention", capped_attention},
      {"biased_attention",
       [](MatrixBuilder& b) {
         attend(b, {.mask = b.half({100, 100})});
       }},
      {"interleaved_attention", interleaved_attention},
      {"attention_of_80",
       [](MatrixBuilder& b) {
         attend(b, {1, 1, 80, 66, 66, true});
       }},
      {"attention_of_96",
       [](MatrixBuilder& b) {
         attend(b, {1, 1, 96, 40, 70});
       }},
      {"attention_of_256",
       [](MatrixBuilder& b) {
         attend(b, {1, 1, 256, 24, 40});
       }},
      {"cached_attention", [](MatrixBuilder& b) { cached_attention(b, b.symbol(10), 160); }},
      {"one_query", [](MatrixBuilder& b) { cached_attention(b, 1, 160); }},
      {"split_attention", [](MatrixBuilder& b) { cached_attention(b, 1, 2048); }},
      {"split_ragged_attention", [](MatrixBuilder& b) { cached_attention(b, 1, 2055); }},
      {"split_ragged_product", [](MatrixBuilder& b) { product(b, 16, 4099, 24, true, false); }},
      {"broadcast_and_sum",
       [](MatrixBuilder& b) {
         b.output(sum(b.half({70, 1, 24}) * b.half({40, 24}), -1));
       }},
      {"sum_of_maxima",
       [](MatrixBuilder& b) {
         b.output(sum(amax(matmul(b.half({3, 1, 20, 16}), b.half({4, 16, 24})), -1), -1));
       }},
      {"log_sum_exp", log_sum_exp},
      {"summed_rows", [](MatrixBuilder& b) { summed_product(b, 0); }},
      {"summed_columns", [](MatrixBuilder& b) { summed_product(b, 1); }},
      {"two_products", [](MatrixBuilder& b) { chain(b, 2); }},
      {"three_products", [](MatrixBuilder& b) { chain(b, 3); }},
      {"value_gradient", [](MatrixBuilder& b) { attention_gradients(b, false, true); }},
      {"key_gradient", [](MatrixBuilder& b) { attention_gradients(b, true, false); }},
      {"both_gradients", [](MatrixBuilder& b) { attention_gradients(b, true, true); }},
      {"attention_with_statistics", attention_with_statistics},
      {"gram_matrix", gram_matrix},
      {"softmax",
       [](MatrixBuilder& b) { of_scores(b, [](const Tensor& x) { return softmax(x, 1); }); }},
      {"maximum",
       [](MatrixBuilder& b) { of_scores(b, [](const Tensor& x) { return amax(x, 1); }); }},
      {"variance",
       [](MatrixBuilder& b) { of_scores(b, [](const Tensor& x) { return var(x, 0); }); }},
      {"total", [](MatrixBuilder& b) { of_scores(b, [](const Tensor& x) { return sum(x * x); }); }},
      {"triangular_product", triangular_product},
      {"weight_gradient", weight_gradient},
      {"short_attention", short_attention},
      {"patches", patches},
      {"convolution",
       [](MatrixBuilder& b) {
         convolved(b, {2, 7, 9, 16}, {40, 3, 3, 16}, {{1}, {1}});
       }},
      {"strided_convolution",
       [](MatrixBuilder& b) {
         convolved(b, {3, b.symbol(11), 9, 72}, {24, 1, 1, 72}, {{2}});
       }},
      {"thin_convolution",
       [](MatrixBuilder& b) {
         convolved(b, {2, 12, 12, 3}, {16, 5, 5, 3}, {{2}, {2}});
       }},
      {"grouped_convolution",
       [](MatrixBuilder& b) {
         convolved(b, {1, 9, 9, 16}, {32, 2, 3, 8}, {.dilation = {2}, .groups = 2});
       }},
      {"transposed_convolution",
       [](MatrixBuilder& b) {
         convolved(b, {1, 4, 5, 8}, {8, 3, 3, 16}, {{2}, {1}, {1}, true});
       }},
      {"window_plain", window_plain},
      {"window_padded", window_padded},
      {"window_grouped_volume", window_grouped_volume},
      {"window_transposed", window_transposed},
      {"window_computed", window_computed},
      {"window_joined", window_joined},
      {"parts_attention", attention_in_parts},
      {"parts_capped_attention", capped_attention},
      {"parts_short", [](MatrixBuilder& b) { product(b, 70, 52, 40); }},
      {"parts_in_blocks", [](MatrixBuilder& b) { product(b, 70, 256, 24); }},
      {"parts_transposed", [](MatrixBuilder& b) { product(b, 24, 141, 40, true, false); }},
      {"parts_symbolic", [](MatrixBuilder& b) { product(b, 20, 4 * b.symbol(40), 16); }},
      {"sliding_product", sliding_product},
      {"copied_rows", [](MatrixBuilder& b) { scattered(b, false, false); }},
      {"overwritten_rows", [](MatrixBuilder& b) { scattered(b, true, false); }},
      {"added_rows", [](MatrixBuilder& b) { scattered(b, true, true); }},
      {"experts", experts},
      {"gathered_rows", gathered_rows},
      {"paged_attention", paged_attention}};
  return all;
}

}  // namespace
}  // namespace snell

std::vector<std::string> matrix_graph_names() {
  std::vector<std::string> names;
  for (const auto& [name, build] : snell::matrix_builders()) names.push_back(name);
  return names;
}

std::string_view matrix_rule(const std::string& name) {
  return name.starts_with("window_") ? "window"
         : name.starts_with("parts") ? "split-f32"
                                     : "matrix";
}

RandomGraph matrix_graph(const std::string& name, snell::DType type, const snell::Device& device) {
  const bool is_split = matrix_rule(name) == "split-f32";
  snell::MatrixBuilder builder(device, is_split ? snell::DType::F32 : type);
  builder.result.tf32 &= !is_split;
  snell::matrix_builders().at(name)(builder);
  return builder.result;
}
