// A matrix product, written as what it is: a sum of products. The search finds the tiles, and on a
// GPU the matrix instructions and the pipeline.
//
//   example_matmul [DEVICE [SECONDS]]
#include "demonstration.hpp"

int main(int argc, char** argv) try {
  Demonstration demo(argc, argv);
  const int64_t n = demo.on_gpu() ? 2048 : 512;

  snell::Graph graph;
  const auto rows = graph.symbol("rows", 1, 8192, /*typical=*/1500);
  const auto a = to(graph.input("a", {rows, n}, demo.type()), snell::DType::F32);
  const auto b = to(graph.input("b", {n, n}, demo.type()), snell::DType::F32);
  graph.output("y", to(sum(unsqueeze(a, 1) * b, -1), demo.type()));

  const snell::Program program = demo.search(graph, 2.0 * 1500 * static_cast<double>(n * n));
  return demo.check(graph, program, {{"a", demo.random({2, n})}, {"b", demo.random({n, n})}});
} catch (const snell::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return EXIT_FAILURE;
}
