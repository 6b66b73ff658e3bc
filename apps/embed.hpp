// `snell embed`, and the loading of an embedder or a reranker for any command.
#pragma once

#include "commands.hpp"
#include "snell/embedding_model.hpp"

namespace snell::cli {

struct EmbedArguments {
  std::vector<std::string> texts;
  std::string file;  ///< A text on each line. With neither this nor `texts`, stdin has them.
  std::optional<std::string> query;
  std::optional<std::string> prompt;
  std::optional<std::string> prompt_name;
  std::optional<int64_t> dimensions;
  bool truncates = true;
};

/// Loads and compiles it, with progress on stderr, and searches if the arguments ask for it.
EmbeddingModel load_embedding_model(const ModelArguments& arguments);

void embed_texts(const ModelArguments& model, const EmbedArguments& arguments);

}  // namespace snell::cli
