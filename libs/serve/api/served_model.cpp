#include "serve/api/served_model.hpp"

namespace snell::serve {

ServedModel::ServedModel(std::string name, BatchedModel loaded, const SamplingOptions& defaults,
                         Metrics& metrics)
    : name(std::move(name)),
      defaults(defaults),
      metrics(metrics),
      layout(loaded.chat_template()),
      generator(std::move(loaded)) {}

const Tokenizer& ServedModel::tokenizer_for(const Parameters& body,
                                            const std::string& parameter) const {
  if (!model.tokenizer()) throw body.error(parameter, "needs a tokenizer, and the model has none");
  return *model.tokenizer();
}

uint32_t ServedModel::tenant_of(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  return tenants_.try_emplace(key, tenants_.size()).first->second;
}

}  // namespace snell::serve
