#include "embed/sentence_settings.hpp"

#include <fmt/format.h>

#include <ranges>

#include "formats/json.hpp"

namespace snell::embed {
namespace {

constexpr const char* model_settings_file = "config_sentence_transformers.json";

/// The class of a module of sentence-transformers, whose packages have moved over the years.
std::string class_of(const nn::Config& module) {
  const std::string type = module["type"].text();
  if (!type.starts_with("sentence_transformers.")) module["type"].refuse();
  return type.substr(type.rfind('.') + 1);
}

/// With "message", texts would go through a chat template.
void check_modalities(const nn::Config& config, ModelKind kind) {
  const bool scores = kind == ModelKind::Reranker;
  config.expect(fmt::format(R"({{"transformer_task": "{}", "module_output_name": "{}"}})",
                            scores ? "sequence-classification" : "feature-extraction",
                            scores ? "scores" : "token_embeddings"));
  const nn::Config modalities = config["modality_config"];
  if (modalities["message"].exists()) modalities["message"].refuse();
  modalities["text"].expect(fmt::format(R"({{"method": "forward", "method_output_name": "{}"}})",
                                        scores ? "logits" : "last_hidden_state"));
}

}  // namespace

SentenceSettings::SentenceSettings(const ModelFolder& folder, bool random_weights)
    : kind(folder.kind()), transformer(folder.path()) {
  // Without modules.json, sentence-transformers reads none of its files.
  if (folder.settings("modules.json")) {
    read_modules(folder, random_weights);
    read_text_settings(folder);
    read_prompts(folder);
  }
  read_last_step(folder);
  if (const auto tokenizer = folder.settings(transformer / "tokenizer_config.json");
      tokenizer && !max_tokens) {
    // transformers writes 1e30 for no limit.
    const nn::Config length = (*tokenizer)["model_max_length"];
    if (length.number(INT32_MAX) < INT32_MAX) max_tokens = length.size();
  }
}

void SentenceSettings::read_modules(const ModelFolder& folder, bool random_weights) {
  constexpr size_t most_modules = 64;
  const nn::Config list = *folder.settings("modules.json");
  const std::vector<nn::Config> modules = list.items();
  const size_t least_modules = kind == ModelKind::Embedder ? 2 : 1;
  if (modules.size() > most_modules) list.refuse();
  for (size_t place = 0; place < modules.size(); place++) {
    const std::string type = class_of(modules[place]);
    const std::filesystem::path subfolder = modules[place]["path"].text();
    const bool follows_pooling = kind == ModelKind::Embedder && place > 1;
    if (type == "Transformer" && place == 0) {
      transformer = folder.file(subfolder / "config.json").parent_path();
    } else if (type == "Pooling" && place == 1 && kind == ModelKind::Embedder) {
      pooling = Pooling::read(nn::Config(folder.file(subfolder / "config.json")));
    } else if (type == "Dense" && follows_pooling) {
      later_modules.push_back(dense_module(folder, subfolder, random_weights));
      normalizes = false;
    } else if (type == "Normalize" && follows_pooling) {
      later_modules.emplace_back([](const Tensor& x) { return normalize(x); });
      normalizes = true;
    } else {
      modules[place]["type"].refuse();
    }
  }
  if (modules.size() < least_modules) {
    throw Error(fmt::format("{}: lists no {} module", (folder.path() / "modules.json").string(),
                            modules.empty() ? "Transformer" : "Pooling"));
  }
}

void SentenceSettings::read_text_settings(const ModelFolder& folder) {
  std::optional<nn::Config> config;
  // Older versions named the file after the model's family.
  for (const char* family :
       {"bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"}) {
    if (!config)
      config = folder.settings(transformer / fmt::format("sentence_{}_config.json", family));
  }
  if (!config) return;
  check_modalities(*config, kind);
  for (const char* name :
       {"processing_kwargs", "model_args", "model_kwargs", "tokenizer_args", "processor_kwargs",
        "config_args", "config_kwargs", "tokenizer_name_or_path", "query_length", "document_length",
        "query_expansion"}) {
    const nn::Config setting = (*config)[name];
    if (!setting.items().empty()) setting.refuse();
  }
  lowercase = (*config)["do_lower_case"].flag(false);
  if (const nn::Config length = (*config)["max_seq_length"]; length.exists())
    max_tokens = length.size();
}

void SentenceSettings::read_prompts(const ModelFolder& folder) {
  if (kind == ModelKind::Embedder) prompts = {{"query", ""}, {"document", ""}};
  const auto config = folder.settings(model_settings_file);
  if (!config) return;
  if (kind == ModelKind::Embedder) config->expect(R"({"model_type": "SentenceTransformer"})");
  const nlohmann::json names =
      read_json_file(folder.path() / model_settings_file).value("prompts", nlohmann::json());
  for (const auto& item : names.items())
    prompts[item.key()] = (*config)["prompts"][item.key()].text("");
  if (const nn::Config name = (*config)["default_prompt_name"]; name.exists()) {
    if (!prompts.contains(name.text())) name.refuse();
    default_prompt = prompts.at(name.text());
  }
}

/// A reranker's activation, or the number of an embedder's dimensions that are kept.
void SentenceSettings::read_last_step(const ModelFolder& folder) {
  const auto saved =
      folder.settings("modules.json") ? folder.settings(model_settings_file) : std::nullopt;
  if (kind == ModelKind::Reranker) {
    const nn::Config config(transformer / "config.json");
    nn::Config name = config["sentence_transformers"]["activation_fn"];
    if (!name.exists()) name = config["sbert_ce_default_activation_function"];
    if (saved && (*saved)["activation_fn"].exists()) name = (*saved)["activation_fn"];
    later_modules.push_back(torch_activation(name, "Sigmoid"));
  } else if (saved && (*saved)["truncate_dim"].exists()) {
    later_modules.emplace_back([kept = (*saved)["truncate_dim"].size()](const Tensor& x) {
      return narrow(x, 1, 0, min(x.size(1), kept));
    });
  }
}

const std::string& SentenceSettings::prompt_named(const std::string& name) const {
  if (const auto found = prompts.find(name); found != prompts.end()) return found->second;
  throw Error(fmt::format("the model has no prompt named '{:.100}'{}{}", name,
                          prompts.empty() ? "" : ", only ",
                          fmt::join(prompts | std::views::keys, ", ")));
}

}  // namespace snell::embed
