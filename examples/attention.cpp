// Causal attention, written the naive way. The search starts from the plan that stores the scores
// and every step of the softmax. The rules derive FlashAttention, which stores none of them, and it
// wins by the clock.
//
//   example_attention [DEVICE [SECONDS]]
#include "demonstration.hpp"

int main(int argc, char** argv) try {
  Demonstration demo(argc, argv);
  const int64_t heads = demo.on_gpu() ? 32 : 2;
  constexpr int64_t head_size = 64;
  constexpr int64_t typical = 2048;

  snell::Graph graph;
  const auto tokens = graph.symbol("tokens", 1, 8192, typical);
  const auto q = graph.input("q", {heads, tokens, head_size}, demo.type());
  const auto k = graph.input("k", {heads, tokens, head_size}, demo.type());
  const auto v = graph.input("v", {heads, tokens, head_size}, demo.type());
  const auto scores = matmul(q, transpose(k, -1, -2)) / std::sqrt(head_size);
  const auto position = arange(graph, tokens);
  const auto visible = position <= unsqueeze(position, 1);
  graph.output("y", matmul(softmax(where(visible, scores, -INFINITY), -1), v));

  // Two products, half of each of which is masked.
  const auto operations = static_cast<double>(2 * heads * typical * typical * head_size);
  const snell::Program program = demo.search(graph, operations, {.stores_all = true});
  snell::Buffers inputs;
  for (const char* name : {"q", "k", "v"}) inputs[name] = demo.random({heads, 30, head_size});
  return demo.check(graph, program, inputs);
} catch (const snell::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return EXIT_FAILURE;
}
