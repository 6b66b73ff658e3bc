#include "serve/embed/embedding_service.hpp"

#include <fmt/core.h>
#include <openssl/evp.h>

#include <algorithm>
#include <numeric>

namespace snell::serve {
namespace {

void stop_if_abandoned(const Request& http) {
  if (http.is_abandoned()) throw HttpError(499, "the client has gone");
}

/// What both routes take besides their texts.
struct TextOptions {
  TextOptions(Parameters& body, const EmbeddingModel& model)
      : truncates(body.flag("truncate").value_or(true)) {
    body.text("user");
    const std::optional<std::string> name = body.text("prompt_name");
    try {
      if (name) prompt = model.prompt_named(*name);
    } catch (const Error& cause) {
      throw body.error("prompt_name", fmt::format("is not valid: {}", cause.what()));
    }
  }

  bool truncates;
  std::optional<std::string> prompt;
};

std::string item_name(const char* list, size_t place) { return fmt::format("{}[{}]", list, place); }

void check_count(const Parameters& body, const char* list, size_t count) {
  if (count >= 1 && count <= EmbeddingService::max_inputs) return;
  throw body.error(list, fmt::format("must have from 1 to {} items, not {}",
                                     EmbeddingService::max_inputs, count));
}

void check_input(const Parameters& body, const std::string& name, const EmbeddingInput& input,
                 const EmbeddingModel& model, const TextOptions& options) {
  if (input.truncated > 0 && !options.truncates) {
    throw body.error(name, fmt::format("comes to {} tokens, but the model takes at most {}",
                                       input.ids.size() + input.truncated, model.max_tokens()));
  }
  try {
    model.check(input);
  } catch (const Error& cause) {
    throw body.error(name, fmt::format("is not valid: {}", cause.what()));
  }
}

/// Token ids are taken as they are: they get no prompt and no special tokens, and are never cut.
EmbeddingInput read_input(const Parameters& body, const std::string& name, const OrderedJson& item,
                          const EmbeddingModel& model, const TextOptions& options) {
  EmbeddingInput input;
  if (item.is_string()) {
    input = model.encode(item.get_ref<const std::string&>(), options.prompt);
  } else if (!is_id_list(item)) {
    throw body.error(name, "must be a string or a list of token ids");
  } else if (options.prompt) {
    throw body.error("prompt_name", "cannot be applied to token ids");
  } else {
    item.get_to(input.ids);
  }
  check_input(body, name, input, model, options);
  return input;
}

std::vector<std::string> read_documents(Parameters& body) {
  const OrderedJson& list = body.required("documents");
  if (!list.is_array()) throw body.error("documents", "must be a list");
  check_count(body, "documents", list.size());
  std::vector<std::string> texts;
  for (const OrderedJson& item : list) {
    const std::string name = item_name("documents", texts.size());
    if (item.is_string()) {
      texts.push_back(item);
    } else if (item.is_object()) {
      Parameters document(item, "", name);
      texts.push_back(document.required_text("text"));
      document.refuse_the_rest();
    } else {
      throw body.error(name, "must be a string, or an object with a 'text'");
    }
  }
  return texts;
}

/// The floats' bytes, which are little-endian on every machine that Snell runs on.
std::string base64_of(std::span<const float> vector) {
  std::string text((vector.size_bytes() + 2) / 3 * 4, 0);
  EVP_EncodeBlock(reinterpret_cast<uint8_t*>(text.data()),
                  reinterpret_cast<const uint8_t*>(vector.data()), vector.size_bytes());
  return text;
}

/// Adds to an item of the answer how much of its text the model has not read, if anything.
OrderedJson with_truncation(OrderedJson item, const EmbeddingInput& input) {
  if (input.truncated > 0) item["truncated_tokens"] = input.truncated;
  return item;
}

int64_t tokens_in(std::span<const EmbeddingInput> inputs) {
  int64_t tokens = 0;
  for (const EmbeddingInput& input : inputs) tokens += std::ssize(input.ids);
  return tokens;
}

OrderedJson usage_of(std::span<const EmbeddingInput> inputs) {
  return {{"prompt_tokens", tokens_in(inputs)}, {"total_tokens", tokens_in(inputs)}};
}

}  // namespace

Response EmbeddingService::embed(Parameters& body, Request& http) const {
  const OrderedJson& given = body.required("input");
  const std::string format = body.text("encoding_format").value_or("float");
  if (format != "float" && format != "base64")
    throw body.error("encoding_format", R"(must be "float" or "base64")");
  const std::optional<int64_t> dimensions = body.integer("dimensions", 1, model_.dimensions());
  const TextOptions options(body, model_);
  body.refuse_the_rest();

  std::vector<EmbeddingInput> inputs;
  if (given.is_array() && (given.empty() || !given.front().is_number())) {
    check_count(body, "input", given.size());
    for (const OrderedJson& item : given) {
      inputs.push_back(read_input(body, item_name("input", inputs.size()), item, model_, options));
    }
  } else {
    inputs.push_back(read_input(body, "input", given, model_, options));
  }

  http.logged.prompt_tokens = tokens_in(inputs);
  const auto vectors = model_.embed(inputs, dimensions, [&](size_t) { stop_if_abandoned(http); });
  OrderedJson::array_t data;
  for (size_t place = 0; place < inputs.size(); place++) {
    OrderedJson item = {{"object", "embedding"}, {"index", place}};
    if (format == "base64") {
      item["embedding"] = base64_of(vectors[place]);
    } else {
      OrderedJson& elements = item["embedding"];
      for (const float element : vectors[place]) elements.push_back(json_number(element));
    }
    data.push_back(with_truncation(std::move(item), inputs[place]));
  }
  return {.body = json_text({{"object", "list"},
                             {"data", std::move(data)},
                             {"model", name_},
                             {"usage", usage_of(inputs)}})};
}

Response EmbeddingService::rerank(Parameters& body, Request& http) const {
  const std::string query = body.required_text("query");
  const std::vector<std::string> documents = read_documents(body);
  // vLLM's clients send 0 for all.
  const auto top_n = static_cast<size_t>(body.integer("top_n", 0, INT32_MAX).value_or(0));
  const bool returns_documents = body.flag("return_documents").value_or(true);
  const TextOptions options(body, model_);
  body.refuse_the_rest();

  const std::vector<EmbeddingInput> pairs = model_.encode(query, documents, options.prompt);
  for (size_t place = 0; place < pairs.size(); place++)
    check_input(body, item_name("documents", place), pairs[place], model_, options);
  http.logged.prompt_tokens = tokens_in(pairs);
  const std::vector<float> scores = model_.score(pairs, [&](size_t) { stop_if_abandoned(http); });

  std::vector<size_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t place) { return scores[place]; });
  if (top_n > 0 && top_n < order.size()) order.resize(top_n);
  OrderedJson::array_t results;
  for (const size_t place : order) {
    OrderedJson item = {{"index", place}, {"relevance_score", json_number(scores[place])}};
    if (returns_documents) item["document"] = {{"text", documents[place]}};
    results.push_back(with_truncation(std::move(item), pairs[place]));
  }
  return {.body = json_text({{"object", "list"},
                             {"results", std::move(results)},
                             {"model", name_},
                             {"usage", usage_of(pairs)}})};
}

}  // namespace snell::serve
