// Prints each sentence's vector on a line, and on stderr how alike each sentence is to the first.
//
//   example_embed sentence-transformers/all-MiniLM-L6-v2 "A dog barks." "The puppy is loud."
#include <cstdio>
#include <numeric>
#include <snell/embedding_model.hpp>

int main(int argc, char** argv) try {
  if (argc < 3) {
    std::fputs("usage: example_embed MODEL SENTENCE...\n", stderr);
    return 2;
  }
  const snell::EmbeddingModel model(argv[1]);
  const std::span sentences(argv + 2, argc - 2);
  std::vector<snell::EmbeddingInput> inputs;
  for (const char* sentence : sentences) inputs.push_back(model.encode(sentence));

  const std::vector<std::vector<float>> vectors = model.embed(inputs);
  for (size_t row = 0; row < vectors.size(); row++) {
    const std::vector<float>& vector = vectors[row];
    for (size_t i = 0; i < vector.size(); i++)
      std::printf("%.6f%c", vector[i], i + 1 < vector.size() ? ' ' : '\n');
    const double product =
        std::inner_product(vector.begin(), vector.end(), vectors[0].begin(), 0.0);
    std::fprintf(stderr, "%6.3f %s\n", product, sentences[row]);
  }
} catch (const snell::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
