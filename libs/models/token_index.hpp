// A model's vocabulary as constraints need it. It is built on first use, since few callers do.
#pragma once

#include <mutex>

#include "config.hpp"
#include "constraint/matcher.hpp"

namespace snell::models {

class TokenIndex {
 public:
  /// From any thread, always for one model. Throws Error if a constraint cannot work.
  const constraint::Vocabulary& get(const std::optional<Tokenizer>& tokenizer, const Config& config,
                                    bool ignore_eos) {
    if (!tokenizer) throw Error("a constraint needs a tokenizer, and the model has none");
    if (ignore_eos)
      throw Error("a constraint does not go with ignore_eos, since an EOS ends its answer");
    const std::lock_guard lock(mutex_);
    if (!vocabulary_) vocabulary_.emplace(*tokenizer, config.vocabulary, config.generation.eos_ids);
    if (vocabulary_->eos_ids().empty())
      throw Error("a constraint needs an EOS token, and the model has none");
    return *vocabulary_;
  }

 private:
  std::mutex mutex_;
  std::optional<constraint::Vocabulary> vocabulary_;
};

}  // namespace snell::models
