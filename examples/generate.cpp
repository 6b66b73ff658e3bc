// Streams a language model's answer. MODEL is a folder, or a Hugging Face id to download.
//
//   example_generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
#include <cstdlib>
#include <iostream>
#include <snell/error.hpp>
#include <snell/language_model.hpp>

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: example_generate MODEL PROMPT\n";
    return 2;
  }
  snell::LanguageModel model(argv[1]);
  const std::vector<int32_t> prompt =
      model.has_chat_template() ? model.encode_chat({{"user", argv[2]}}) : model.encode(argv[2]);
  model.generate(prompt, {.max_tokens = 100}, [](std::string_view text) {
    std::cout << text << std::flush;
    return true;
  });
  std::cout << '\n';
  return EXIT_SUCCESS;
} catch (const snell::Error& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
