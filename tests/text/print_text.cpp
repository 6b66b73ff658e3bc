// For tests/reference: answers a JSON list of cases on stdin with a JSON list on stdout.
//
//   print_text TOKENIZER   a case is a text to encode, or a list of ids to decode
//   print_text             a case is a chat template and its variables
#include <iostream>
#include <nlohmann/json.hpp>

#include "snell/chat_template.hpp"
#include "snell/gguf.hpp"
#include "snell/tokenizer.hpp"

using Json = nlohmann::json;

namespace {

Json tokenize(const snell::Tokenizer& tokenizer, const Json& input) {
  if (input.is_string()) return tokenizer.encode_fitted(input.get<std::string>());
  const std::vector<int32_t> ids = input;
  snell::TextStream stream(tokenizer);
  std::string streamed;
  for (const int32_t id : ids) streamed += stream.push(id);
  return {streamed + stream.finish(), tokenizer.decode(ids, /*skip_special_tokens=*/false)};
}

Json render(const std::string& source, const std::string& variables) {
  try {
    return {{"text", snell::ChatTemplate(source).render_json(variables)}};
  } catch (const snell::Error& error) {
    return {{"error", error.what()}};
  }
}

}  // namespace

int main(int count, char** arguments) try {
  Json cases = Json::parse(std::cin);
  if (count == 1) {
    for (Json& item : cases) item = render(item.at(0), item.at(1));
  } else {
    const std::filesystem::path file = arguments[1];
    const auto tokenizer =
        file.extension() == ".gguf" ? snell::Tokenizer(snell::Gguf(file)) : snell::Tokenizer(file);
    for (Json& item : cases) item = tokenize(tokenizer, item);
  }
  std::cout << cases;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
