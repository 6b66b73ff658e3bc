// Reads carts, each as four numbers and a push of 0 or 1. Prints each one's next four numbers, and
// whether it has then failed.
#include <cstdio>
#include <iostream>
#include <iterator>

#include "cartpole.hpp"

int main() try {
  using namespace snell;
  const std::vector<float> numbers(std::istream_iterator<float>(std::cin), {});
  Graph graph;
  const Tensor given = graph.constant(Buffer(numbers, {std::ssize(numbers) / 5, 5}));
  const Tensor next = cartpole::advance(narrow(given, 1, 0, 4), select(given, 1, 4) > 0);
  graph.output("next", cat({next, unsqueeze(cartpole::has_failed(next), 1)}, 1));
  for (const double number : compile(graph).run({}).at("next").to_doubles())
    std::printf("%.9g\n", number);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
