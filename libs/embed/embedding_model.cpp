#include "snell/embedding_model.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "embed/batcher.hpp"
#include "embed/sentence_settings.hpp"

namespace snell::embed {
namespace {

void warn_of(const ModelOptions& options, const std::string& warning) {
  if (options.on_warning) return options.on_warning(warning);
  fmt::print(stderr, "snell: {}\n", warning);
}

ModelFolder open_folder(std::string_view model, const ModelOptions& options) {
  if (options.shards) throw Error("an embedder or a reranker cannot be split among ranks");
  ModelFolder folder(model, options.on_download);
  const auto refusal = [&](std::string_view cause) {
    return Error(fmt::format("{}: {}", folder.path().string(), cause));
  };
  if (!is_directory(folder.path()))
    throw refusal("embedders and rerankers in GGUF are not supported");
  if (folder.settings("adapter_config.json"))
    throw refusal("an embedder or a reranker cannot have an adapter; merge it into the weights");
  if (folder.kind() == ModelKind::LanguageModel) {
    throw refusal(fmt::format(
        "is neither an embedder nor a reranker: it has no modules.json, and its model_type, '{}', "
        "is none of {}",
        nn::Config(folder.file("config.json"))["model_type"].text(), encoder_types()));
  }
  if (folder.kind() == ModelKind::Embedder && !folder.settings("modules.json")) {
    warn_of(options, refusal("has no modules.json, so the vectors of a text's tokens are averaged, "
                             "as in sentence-transformers")
                         .what());
  }
  return folder;
}

Network network_of(const SentenceSettings& settings) {
  const std::filesystem::path file = settings.transformer / "config.json";
  const nn::Config config(file);
  if (config["quantization_config"].exists()) config["quantization_config"].refuse();
  // A repository's own code may compute anything under a known type's name.
  for (const char* loader : {"AutoModel", "AutoModelForSequenceClassification"}) {
    if (config["auto_map"][loader].exists()) config["auto_map"][loader].refuse();
  }
  Wanted wanted = settings.pooling.needs_only_first() ? Wanted::FirstToken : Wanted::EveryToken;
  if (settings.kind == ModelKind::Reranker) {
    wanted = Wanted::Score;
    const nn::Config names = config["id2label"];
    const int64_t labels =
        config["num_labels"].size(names.exists() ? std::ssize(names.items()) : 2);
    if (labels != 1) {
      throw Error(fmt::format("{}: the model has {} labels, but a reranker must give one score",
                              file.string(), labels));
    }
  }
  return is_encoder(config) ? encoder_network(config, wanted) : decoder_network(file, wanted);
}

DType type_to_run_in(const SentenceSettings& settings, const ModelOptions& options) {
  const nn::Config config(settings.transformer / "config.json");
  const std::string name = config["dtype"].text(config["torch_dtype"].text(""));
  const DType saved = name == "bfloat16"  ? DType::BF16
                      : name == "float16" ? DType::F16
                                          : DType::F32;
  const DType type = options.dtype.value_or(saved);
  if (type == DType::F32 || type == DType::F16 || type == DType::BF16) return type;
  throw Error(fmt::format("a model runs in f32, f16 or bf16, not in {}", name_of(type)));
}

void normalize_in_place(std::vector<float>& vector) {
  double squares = 0;
  for (const double element : vector) squares += element * element;
  const double norm = std::max(std::sqrt(squares), 1e-12);
  for (float& element : vector) element = static_cast<float>(element / norm);
}

}  // namespace
}  // namespace snell::embed

namespace snell {

struct EmbeddingModel::Parts {
  Parts(const embed::ModelFolder& folder, const ModelOptions& options)
      : device(options.device ? *options.device : Device()),
        settings(folder, options.random_weights),
        network(embed::network_of(settings)),
        tokenizer(settings.transformer, {.lowercase = settings.lowercase}),
        max_tokens(std::min(network.max_tokens, settings.max_tokens.value_or(INT32_MAX))),
        batcher(std::bind_front(&Parts::run_batch, this), embed::BatchLimits::of(device)) {
    if (options.context && (*options.context < 1 || *options.context > network.max_tokens)) {
      throw Error(fmt::format("the context is {}, but must be from 1 to the model's {} positions",
                              *options.context, network.max_tokens));
    }
    max_tokens = options.context.value_or(max_tokens);
    const DType dtype = embed::type_to_run_in(settings, options);
    embed::WeightPlan plan{{}, {dtype, options.quantize, device.is_cpu()}, device};
    if (!options.random_weights) {
      folder.fetch_weights();
      plan.checkpoint.emplace(settings.transformer);
    }
    model.options = {.device = device,
                     .libraries = options.libraries,
                     .activation_bits = options.int8_activations ? 8
                                        : dtype == DType::F32    ? 0
                                                                 : 16,
                     .steering = options.steering};

    const embed::Batch batch =
        embed::Batch::add_to(model, embed::BatchLimits::of(device), max_tokens);
    Tensor x = network.build(batch, plan);
    if (settings.kind == ModelKind::Embedder) x = settings.pooling(x, batch);
    for (const nn::Module& module : settings.later_modules) x = module(x);
    model.graph.output("results", x);
    dimensions = x.size(1).max();
  }

  const Program& program() {
    const std::scoped_lock lock(compiling);
    if (!compiled) compiled = snell::compile(model.graph, model.options);
    return compiled;
  }

  embed::Vectors run_batch(std::span<const EmbeddingInput* const> inputs) {
    const auto values = program().run(embed::Batch::values(inputs)).at("results").values<float>();
    embed::Vectors rows;
    for (auto row = values.begin(); row != values.end(); row += dimensions)
      rows.emplace_back(row, row + dimensions);
    return rows;
  }

  void require(ModelKind kind) const {
    if (settings.kind == kind) return;
    throw Error(kind == ModelKind::Embedder ? "the model is a reranker, and makes no embeddings"
                                            : "the model is an embedder, and does not rerank");
  }

  embed::Vectors run(std::span<const EmbeddingInput> inputs, const EmbeddingProgress& on_progress) {
    embed::Vectors results = batcher.run(inputs, on_progress);
    for (size_t place = 0; place < results.size(); place++) {
      if (std::ranges::all_of(results[place], [](float x) { return std::isfinite(x); })) continue;
      throw Error(fmt::format(
          "the result for input {} is not finite: the weights are damaged, or overflow their type",
          place));
    }
    return results;
  }

  Device device;
  embed::SentenceSettings settings;
  embed::Network network;
  Tokenizer tokenizer;
  int64_t max_tokens;
  int64_t dimensions = 0;
  ModelGraph model{.name = "embed"};
  std::mutex compiling;
  Program compiled;
  embed::Batcher batcher;
};

EmbeddingModel::EmbeddingModel(std::string_view model, const ModelOptions& options)
    : parts_(std::make_shared<Parts>(embed::open_folder(model, options), options)) {}

const std::string& EmbeddingModel::prompt_named(const std::string& name) const {
  return parts_->settings.prompt_named(name);
}

EmbeddingInput EmbeddingModel::encode(std::string_view text,
                                      const std::optional<std::string>& prompt) const {
  parts_->require(ModelKind::Embedder);
  const Tokenizer& tokenizer = parts_->tokenizer;
  const auto prepared = [&](std::string_view whole) {
    return tokenizer.prepare(tokenizer.encode(whole, /*add_special_tokens=*/false), max_tokens());
  };
  const std::string& start = prompt ? *prompt : parts_->settings.default_prompt;
  EmbeddingInput input{prepared(start + std::string(text))};
  if (!start.empty() && !parts_->settings.pooling.includes_prompt) {
    // As sentence-transformers counts: the prompt by itself, less a special token at its end.
    const std::vector<int32_t> ids = prepared(start).ids;
    input.unpooled = ids.size() - (!ids.empty() && tokenizer.is_special(ids.back()) ? 1 : 0);
  }
  return input;
}

std::vector<EmbeddingInput> EmbeddingModel::encode(std::string_view query,
                                                   std::span<const std::string> documents,
                                                   const std::optional<std::string>& prompt) const {
  parts_->require(ModelKind::Reranker);
  const Tokenizer& tokenizer = parts_->tokenizer;
  const std::vector<int32_t> first = tokenizer.encode(
      prompt.value_or(parts_->settings.default_prompt) + std::string(query), false);
  std::vector<EmbeddingInput> pairs;
  for (const std::string& document : documents)
    pairs.push_back({tokenizer.prepare(first, tokenizer.encode(document, false), max_tokens())});
  return pairs;
}

void EmbeddingModel::check(const EmbeddingInput& input) const {
  const auto check_range = [](std::span<const int32_t> values, int64_t count, const char* what) {
    for (const int32_t value : values) {
      if (value < 0 || value >= count)
        throw Error(
            fmt::format("the input has the {} {}, but the model has only {}", what, value, count));
    }
  };
  if (input.ids.empty()) throw Error("the input has no tokens");
  if (input.unpooled >= input.ids.size()) throw Error("the input has no tokens after its prompt");
  if (std::ssize(input.ids) > max_tokens()) {
    throw Error(fmt::format("the input has {} tokens, but the model takes at most {}",
                            input.ids.size(), max_tokens()));
  }
  if (!input.types.empty() && input.types.size() != input.ids.size())
    throw Error("the input does not have one type for each token");
  const embed::Network& network = parts_->network;
  check_range(input.ids, network.vocabulary, "token");
  if (network.token_types > 0) check_range(input.types, network.token_types, "token type");
}

std::vector<std::vector<float>> EmbeddingModel::embed(std::span<const EmbeddingInput> inputs,
                                                      std::optional<int64_t> dimensions,
                                                      const EmbeddingProgress& on_progress) const {
  parts_->require(ModelKind::Embedder);
  if (dimensions && (*dimensions < 1 || *dimensions > parts_->dimensions)) {
    throw Error(fmt::format("a vector cannot have {} dimensions, only from 1 to the model's {}",
                            *dimensions, parts_->dimensions));
  }
  for (const EmbeddingInput& input : inputs) check(input);
  embed::Vectors vectors = parts_->run(inputs, on_progress);
  if (!dimensions) return vectors;
  for (std::vector<float>& vector : vectors) {
    vector.resize(*dimensions);
    if (parts_->settings.normalizes) embed::normalize_in_place(vector);
  }
  return vectors;
}

std::vector<float> EmbeddingModel::score(std::span<const EmbeddingInput> pairs,
                                         const EmbeddingProgress& on_progress) const {
  parts_->require(ModelKind::Reranker);
  for (const EmbeddingInput& pair : pairs) check(pair);
  std::vector<float> scores;
  for (const std::vector<float>& row : parts_->run(pairs, on_progress)) scores.push_back(row[0]);
  return scores;
}

Report EmbeddingModel::compile() const { return parts_->program().report(); }

const ModelGraph& EmbeddingModel::graph() const { return parts_->model; }

ModelKind EmbeddingModel::kind() const { return parts_->settings.kind; }

int64_t EmbeddingModel::dimensions() const { return parts_->dimensions; }

int64_t EmbeddingModel::max_tokens() const { return parts_->max_tokens; }

Device EmbeddingModel::device() const { return parts_->device; }

}  // namespace snell
