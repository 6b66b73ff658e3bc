// Causal attention, written the naive way. Snell derives the streaming algorithm, and the report
// shows the kernel and the rules that led to it.
//
//   example_attention [DEVICE]
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <random>
#include <snell/snell.hpp>

namespace {

constexpr int heads = 2;
constexpr int head_size = 32;

snell::Graph attention() {
  snell::Graph graph;
  const auto tokens = graph.symbol("tokens", 1, 8192, /*typical=*/2048);
  const auto q = graph.input("q", {heads, tokens, head_size});
  const auto k = graph.input("k", {heads, tokens, head_size});
  const auto v = graph.input("v", {heads, tokens, head_size});

  const auto scores = matmul(q, transpose(k, -1, -2)) / std::sqrt(head_size);
  const auto position = arange(graph, tokens);
  const auto visible = position <= unsqueeze(position, 1);
  graph.output("y", matmul(softmax(where(visible, scores, -INFINITY), -1), v));
  return graph;
}

snell::Buffers random_inputs(int tokens) {
  std::mt19937 generator(1);
  std::normal_distribution<float> normal;
  snell::Buffers inputs;
  for (const char* name : {"q", "k", "v"}) {
    std::vector<float> values(static_cast<size_t>(tokens) * heads * head_size);
    for (float& value : values) value = normal(generator);
    inputs[name] = snell::Buffer(values, {heads, tokens, head_size});
  }
  return inputs;
}

}  // namespace

int main(int argc, char** argv) try {
  const snell::Graph graph = attention();
  const snell::Program program =
      snell::compile(graph, {.device = snell::Device(argc > 1 ? argv[1] : "auto")});
  std::cout << program.report().str();

  const snell::Buffers inputs = random_inputs(50);
  const std::vector<float> compiled = program.run(inputs).at("y").values<float>();
  const std::vector<float> reference = snell::interpret(graph, inputs).at("y").values<float>();
  const bool agrees = std::ranges::equal(compiled, reference,
                                         [](float a, float b) { return std::abs(a - b) < 1e-4; });
  std::cout << "The result " << (agrees ? "agrees with" : "differs from")
            << " the interpreter's.\n";
  return agrees ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const snell::Error& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
