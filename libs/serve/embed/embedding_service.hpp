// The answers to /v1/embeddings and /v1/rerank, for one model.
#pragma once

#include "serve/http/parameters.hpp"
#include "snell/embedding_model.hpp"

namespace snell::serve {

/// Safe to use from several threads. Requests share the model's batches, and take turns.
class EmbeddingService {
 public:
  static constexpr size_t max_inputs = 2048;    ///< Texts or documents in a request.
  static constexpr size_t max_body = 16 << 20;  ///< For the routes.

  /// `name` is what clients call the model.
  EmbeddingService(EmbeddingModel model, std::string name)
      : model_(std::move(model)), name_(std::move(name)) {}

  /// Both expect that the caller has read "model" and found it to be of the right kind. They refuse
  /// whatever else they do not know.
  Response embed(Parameters& body, Request& http) const;
  Response rerank(Parameters& body, Request& http) const;

  const std::string& name() const { return name_; }
  bool reranks() const { return model_.kind() == ModelKind::Reranker; }
  int64_t max_tokens() const { return model_.max_tokens(); }

 private:
  EmbeddingModel model_;
  std::string name_;
};

}  // namespace snell::serve
