// What sentence-transformers' files say about a model, or what it assumes where there are none.
//
// modules.json lists a transformer and the modules after it, sentence_bert_config.json says how
// texts are prepared, and config_sentence_transformers.json holds the prompts.
#pragma once

#include <map>

#include "embed/pooling.hpp"

namespace snell::embed {

struct SentenceSettings {
  /// Throws Error for a setting that would change the results and is not supported.
  SentenceSettings(const ModelFolder& folder, bool random_weights);

  /// Throws Error if there is no such prompt.
  const std::string& prompt_named(const std::string& name) const;

  ModelKind kind;
  std::filesystem::path transformer;  ///< The folder of its config.json, weights and tokenizer.
  bool lowercase = false;
  std::optional<int64_t> max_tokens;
  std::map<std::string, std::string> prompts;
  std::string default_prompt;

  Pooling pooling;  ///< Of an embedder.
  /// What is applied in turn to an embedder's pooled vectors, or to a reranker's logits.
  std::vector<nn::Module> later_modules;
  bool normalizes = false;  ///< Whether the last of sentence-transformers' modules is Normalize.

 private:
  void read_modules(const ModelFolder& folder, bool random_weights);
  void read_text_settings(const ModelFolder& folder);
  void read_prompts(const ModelFolder& folder);
  void read_last_step(const ModelFolder& folder);
};

}  // namespace snell::embed
