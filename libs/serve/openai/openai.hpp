// The OpenAI API for one language model: /v1/models, /v1/completions and /v1/chat/completions.
#pragma once

#include "serve/http/http.hpp"
#include "snell/batched_model.hpp"

namespace snell::serve {

/// Adds the routes and their metrics. The server keeps the model, on a thread of its own.
/// `defaults` come before the model's own, for what a request leaves open.
void add_openai_routes(HttpServer& server, BatchedModel model, const std::string& name,
                       const SamplingOptions& defaults);

}  // namespace snell::serve
