#include "embed.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "cluster.hpp"
#include "formats/json.hpp"
#include "model.hpp"

namespace snell::cli {
namespace {

/// An empty line is an empty text, so that results keep the numbers of their lines.
std::vector<std::string> lines_of(std::string_view text) {
  std::vector<std::string> lines;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(line.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : !text.empty());
    lines.emplace_back(line);
  }
  return lines;
}

std::vector<std::string> texts_to_embed(const EmbedArguments& arguments) {
  if (!arguments.texts.empty()) return arguments.texts;
  if (!arguments.file.empty()) return lines_of(read_text_file(arguments.file));
  if (stdin_is_terminal())
    throw UsageError("give a TEXT or --file, or pipe in a text on each line");
  const std::string piped = read_stdin();
  return lines_of(std::string_view(piped).substr(piped.starts_with("\xEF\xBB\xBF") ? 3 : 0));
}

std::vector<EmbeddingInput> encode_texts(const EmbeddingModel& model,
                                         const std::vector<std::string>& texts,
                                         const EmbedArguments& arguments) {
  const std::optional<std::string> prompt =
      arguments.prompt_name ? model.prompt_named(*arguments.prompt_name) : arguments.prompt;
  std::vector<EmbeddingInput> inputs;
  if (arguments.query) inputs = model.encode(*arguments.query, texts, prompt);
  for (size_t place = 0; place < texts.size(); place++) {
    try {
      if (!arguments.query) inputs.push_back(model.encode(texts[place], prompt));
      const EmbeddingInput& input = inputs[place];
      model.check(input);
      if (input.truncated > 0 && !arguments.truncates) {
        throw Error(fmt::format("it comes to {} tokens, but the model takes at most {}",
                                input.ids.size() + input.truncated, model.max_tokens()));
      }
    } catch (const Error& cause) {
      throw Error(fmt::format("text {} of {}: {}", place + 1, texts.size(), cause.what()));
    }
  }
  return inputs;
}

/// Each vector is kept as text, since a JSON value for every element would take far more memory.
OrderedJson vectors_json(const std::vector<std::vector<float>>& vectors) {
  OrderedJson::array_t all;
  for (const std::vector<float>& vector : vectors)
    all.push_back(verbatim_json(fmt::format("[{}]", fmt::join(vector, ", "))));
  return all;
}

OrderedJson ranking_json(const std::vector<float>& scores, const std::vector<std::string>& texts) {
  std::vector<size_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t place) { return scores[place]; });
  OrderedJson::array_t ranking;
  for (const size_t place : order) {
    ranking.push_back(
        {{"index", place}, {"score", json_number(scores[place])}, {"text", texts[place]}});
  }
  return ranking;
}

}  // namespace

EmbeddingModel load_embedding_model(const ModelArguments& arguments) {
  require_one_rank(arguments, "an embedder or a reranker");
  StatusLine status;
  ModelOptions options = showing_progress(arguments.options, status);
  options.device = Device(arguments.device, arguments.threads);
  status.label("loading");
  EmbeddingModel model(arguments.name, options);
  if (arguments.search_seconds > 0) {
    status.clear();
    auto [name, graph, searching] = model.graph();
    searching.search = std::chrono::duration<double>(arguments.search_seconds);
    compile_showing_progress("the model", graph, searching);
  }
  status.label("compiling");
  model.compile();
  return model;
}

void embed_texts(const ModelArguments& model_arguments, const EmbedArguments& arguments) {
  const std::vector<std::string> texts = texts_to_embed(arguments);
  const EmbeddingModel model = load_embedding_model(model_arguments);
  if ((model.kind() == ModelKind::Reranker) != arguments.query.has_value()) {
    throw UsageError(fmt::format("{} is {}", model_arguments.name,
                                 arguments.query ? "an embedder, and --query needs a reranker"
                                                 : "a reranker, and needs a --query"));
  }

  const auto start = std::chrono::steady_clock::now();
  const std::vector<EmbeddingInput> inputs = encode_texts(model, texts, arguments);
  StatusLine status;
  const auto show = [&](size_t done) {
    if (done < texts.size())
      status.bar("embedding", 1.0 * done / texts.size(),
                 fmt::format("{} of {}", done, texts.size()));
  };
  const auto scores = arguments.query ? model.score(inputs, show) : std::vector<float>();
  const auto vectors = arguments.query ? std::vector<std::vector<float>>()
                                       : model.embed(inputs, arguments.dimensions, show);
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  status.clear();

  OrderedJson result;
  if (arguments.query) {
    result["ranking"] = ranking_json(scores, texts);
  } else {
    result["embeddings"] = vectors_json(vectors);
  }
  size_t tokens = 0;
  std::vector<size_t> truncated;
  for (size_t place = 0; place < inputs.size(); place++) {
    tokens += inputs[place].ids.size();
    if (inputs[place].truncated > 0) truncated.push_back(place);
  }
  if (!truncated.empty()) {
    note(fmt::format("snell: cut {} of {} texts to the {} tokens that the model takes",
                     truncated.size(), texts.size(), model.max_tokens()));
  }
  result["truncated"] = truncated;
  result["tokens"] = tokens;
  result["seconds"] = seconds.count();
  result["device"] = model.device().name();
  print_result(json_text(result, {.item_separator = ", ", .key_separator = ": "}) + "\n");
}

}  // namespace snell::cli
