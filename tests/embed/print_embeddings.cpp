// For tests/reference: runs a model's graph in the interpreter, with all the texts in one batch.
//
//   print_embeddings MODEL   reads {"texts": [...]}, perhaps with a "query", a "prompt" or a
//                            "prompt_name", and prints the results' elements as one JSON list
#include <iostream>
#include <nlohmann/json.hpp>

#include "embed/batch.hpp"

int main(int /*count*/, char** arguments) try {
  const nlohmann::json request = nlohmann::json::parse(std::cin);
  const snell::EmbeddingModel model(arguments[1], {.device = snell::Device("cpu", 1)});
  std::optional<std::string> prompt;
  if (request.contains("prompt")) prompt = request["prompt"];
  if (request.contains("prompt_name")) prompt = model.prompt_named(request["prompt_name"]);

  const std::vector<std::string> texts = request.at("texts");
  std::vector<snell::EmbeddingInput> inputs;
  if (request.contains("query")) {
    inputs = model.encode(request["query"].get<std::string>(), texts, prompt);
  } else {
    for (const std::string& text : texts) inputs.push_back(model.encode(text, prompt));
  }
  std::vector<const snell::EmbeddingInput*> batch;
  batch.reserve(inputs.size());
  for (const snell::EmbeddingInput& input : inputs) batch.push_back(&input);
  const snell::Buffers outputs = interpret(model.graph().graph, snell::embed::Batch::values(batch));
  std::cout << nlohmann::json(outputs.at("results").values<float>());
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
