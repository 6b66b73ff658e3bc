// A user's program, which sees only what `cmake --install` leaves.
#include <array>
#include <cstdlib>
#include <fstream>
#include <snell/formats.hpp>
#include <snell/tokenizer.hpp>

int main() {
  const std::array values = {1.0f, 2.0f, 3.0f};
  const snell::StoredTensor weight{snell::DType::F32, {3}, std::as_bytes(std::span(values))};
  snell::write_safetensors("model.safetensors", {{"weight", weight}});

  const snell::Checkpoint checkpoint(snell::fetch_model(".", snell::ModelFiles::All));
  if (checkpoint.get("weight").shape != weight.shape) return EXIT_FAILURE;

  std::ofstream("tokenizer.json") << R"({"model": {"vocab": {"a": 7}, "merges": []}})";
  const snell::Tokenizer tokenizer("tokenizer.json");
  return tokenizer.encode("aa") == std::vector{7, 7} ? EXIT_SUCCESS : EXIT_FAILURE;
}
