// The routes of the server's models, with their metrics, and the page at /.
#pragma once

#include "serve/api/served_model.hpp"
#include "serve/embed/embedding_service.hpp"

namespace snell::serve {

struct Models {
  std::vector<std::unique_ptr<ServedModel>> language;
  std::vector<EmbeddingService> embedding;  ///< Embedders and rerankers.
};

/// The server keeps the models. Their names must differ.
void add_model_routes(HttpServer& server, Models models);

}  // namespace snell::serve
