// A user's program, which sees only what `cmake --install` leaves.
#include <array>
#include <cstdlib>
#include <fstream>
#include <snell/formats.hpp>
#include <snell/snell.hpp>
#include <snell/tokenizer.hpp>

/// Whether a search, which needs the installed worker, ends in a program that is right.
bool searches() {
  const auto until_one = [](const snell::SearchProgress& now) { return now.measured == 0; };
  snell::Graph graph;
  graph.output("y", graph.input("x", {2}) + 1);
  graph.save("add.snell");
  const snell::Program program =
      snell::compile(graph, {.search = std::chrono::seconds(60), .on_progress = until_one});
  const snell::Buffer y = program.run({{"x", {std::vector{1.0f, 2.0f}, {2}}}}).at("y");
  return program.report().search.measured > 0 && y.values<float>() == std::vector{2.0f, 3.0f};
}

int main() {
  if (!searches()) return EXIT_FAILURE;

  const std::array values = {1.0f, 2.0f, 3.0f};
  const snell::StoredTensor weight{snell::DType::F32, {3}, std::as_bytes(std::span(values))};
  snell::write_safetensors("model.safetensors", {{"weight", weight}});

  const snell::Checkpoint checkpoint(snell::fetch_model(".", snell::ModelFiles::All));
  if (checkpoint.get("weight").shape != weight.shape) return EXIT_FAILURE;

  std::ofstream("tokenizer.json") << R"({"model": {"vocab": {"a": 7}, "merges": []}})";
  const snell::Tokenizer tokenizer("tokenizer.json");
  return tokenizer.encode("aa") == std::vector{7, 7} ? EXIT_SUCCESS : EXIT_FAILURE;
}
