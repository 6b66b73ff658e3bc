// For tests/reference: answers a JSON list of cases on stdin with a JSON list on stdout.
//
//   print_text TOKENIZER   a case is a text to encode, a list of ids to decode, or
//                          {"texts": [one or two], "max_tokens": N} to prepare
//   print_text             a case is a chat template and its variables
#include <iostream>
#include <nlohmann/json.hpp>

#include "snell/chat_template.hpp"
#include "snell/gguf.hpp"
#include "snell/tokenizer.hpp"

using Json = nlohmann::json;

namespace {

Json prepare(const snell::Tokenizer& tokenizer, const std::vector<std::string>& texts,
             size_t most) {
  const auto ids_of = [&](size_t text) { return tokenizer.encode(texts.at(text), false); };
  const auto [ids, types, truncated] = texts.size() == 1
                                           ? tokenizer.prepare(ids_of(0), most)
                                           : tokenizer.prepare(ids_of(0), ids_of(1), most);
  return {ids, types, truncated};
}

Json tokenize(const snell::Tokenizer& tokenizer, const Json& input) {
  if (input.is_string()) return tokenizer.encode_fitted(input.get<std::string>());
  if (input.is_object()) return prepare(tokenizer, input.at("texts"), input.at("max_tokens"));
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
