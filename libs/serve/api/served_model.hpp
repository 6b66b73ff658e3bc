// A language model as the server has it.
#pragma once

#include "serve/api/generator.hpp"
#include "serve/chat/layout.hpp"
#include "serve/http/parameters.hpp"

namespace snell::serve {

class ServedModel {
 public:
  /// `defaults` come before the model's own, for what a request leaves open.
  ServedModel(std::string name, BatchedModel loaded, const SamplingOptions& defaults,
              Metrics& metrics);

  /// Throws HttpError, naming the parameter that needs it, if the model has none.
  const Tokenizer& tokenizer_for(const Parameters& body, const std::string& parameter) const;
  /// How soon an answer starts shows what the cache held, so API keys do not share prompts.
  uint32_t tenant_of(const std::string& key);

  const std::string name;
  const SamplingOptions defaults;
  Metrics& metrics;
  const std::optional<ChatLayout> layout;
  Generator generator;
  const BatchedModel& model = generator.model();

 private:
  std::mutex mutex_;
  std::map<std::string, uint32_t> tenants_;
};

}  // namespace snell::serve
