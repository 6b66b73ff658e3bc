// Shows a model's logits to the tests in tests/reference.
//
//   print_logits MODEL DEVICE|interpreter|paged f32|f16|bf16 none|FORMAT CONTEXT
//
// Each line of stdin is a prompt's ids. For each, the next token's logits go to stdout as raw f32.
#include <iostream>
#include <iterator>
#include <map>
#include <sstream>

#include "interpreted_model.hpp"

int main(int argc, char** argv) try {
  using namespace snell;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const std::map<std::string, DType> types = {
      {"f32", DType::F32}, {"f16", DType::F16}, {"bf16", DType::BF16}};
  const Quantization quantize =
      arguments.at(3) == "none" ? Quantization::None : quantization_names().at(arguments.at(3));
  ModelOptions options{.dtype = types.at(arguments.at(2)),
                       .quantize = quantize,
                       .context = std::stol(arguments.at(4))};
  std::optional<LanguageModel> model;
  const bool is_paged = arguments.at(1) == "paged";
  if (arguments.at(1) != "interpreter" && !is_paged) {
    options.device = Device(arguments.at(1));
    model.emplace(arguments.at(0), options);
  }
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    const std::vector<int32_t> ids(std::istream_iterator<int32_t>(words), {});
    const std::vector<float> logits =
        model ? model->logits(ids)
              : models::interpreted_logits(arguments.at(0), ids, options, is_paged);
    std::cout.write(reinterpret_cast<const char*>(logits.data()),
                    std::ssize(logits) * sizeof(float));
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
