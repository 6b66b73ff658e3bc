// A character model: an LSTM continues a text byte by byte. lstm_train.py writes such a model.
//
//   python examples/lstm_train.py README.md my-model
//   example_lstm my-model "Snell is a"
#include <algorithm>
#include <cstdio>
#include <snell/nn.hpp>

using namespace snell;

namespace {

/// One step. The program keeps the LSTM's state from each run for the next.
Program compile_step(const std::filesystem::path& folder) {
  const nn::Config config(folder / "config.json");
  const int64_t width = config["embedding_size"].size(), hidden = config["hidden_size"].size();
  const int64_t layers = config["num_layers"].size();
  const Device device;

  Graph graph;
  const nn::Parameters p(graph, Checkpoint(folder), DType::F32);
  const nn::Embedding embed(p / "embedding", 256, width);
  const nn::LSTM lstm(p / "lstm", width, hidden, {.layers = layers});
  const nn::Linear head(p / "head", hidden, 256);

  const nn::LSTMState before{graph.state("hidden", Buffer(DType::F32, {layers, hidden}, device)),
                             graph.state("cell", Buffer(DType::F32, {layers, hidden}, device))};
  const auto [output, after] = lstm(embed(graph.input("byte", {1}, DType::U8)), before);
  graph.update(before.hidden, after.hidden);
  graph.update(before.cell, after.cell);
  graph.output("next", log_softmax(head(output), -1));
  return compile(graph, {.device = device});
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3 || !*argv[2]) {
    std::fputs("usage: example_lstm MODEL TEXT\n", stderr);
    return 2;
  }
  const Program step = compile_step(fetch_model(argv[1], ModelFiles::All));
  std::vector<uint8_t> text(argv[2], argv[2] + std::string_view(argv[2]).size());
  const size_t length = text.size() + 200;
  double log_probability = 0;
  for (size_t at = 0; at + 1 < length; at++) {
    const Buffer byte(std::vector{text[at]}, {1});
    const std::vector<float> next = step.run({{"byte", byte}}).at("next").values<float>();
    if (at + 1 == text.size()) text.push_back(std::ranges::max_element(next) - next.begin());
    log_probability += next[text[at + 1]];
  }
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::puts("");
  std::fprintf(stderr, "log-probability %.5f\n", log_probability);
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
