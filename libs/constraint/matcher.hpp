// Follows one answer through its constraint, and says which tokens may come next.
//
// Each sequence has its own, with its own budget of work and memory, so one that asks too much
// fails alone.
#pragma once

#include "snell/constraint.hpp"
#include "vocabulary.hpp"

namespace snell::constraint {

class Matcher {
 public:
  /// `vocabulary` must outlive it.
  Matcher(Constraint constraint, const Vocabulary& vocabulary, int32_t last_prompt_token);
  Matcher(const Matcher&) = delete;

  /// The tokens that may follow `answer`, which must continue that of the call before. The result
  /// is never empty, and lasts until the next call. After an Error the matcher is of no more use.
  const Mask& mask_after(std::span<const int32_t> answer);

 private:
  void read(int32_t id);
  void limit_memory();
  Mask find_mask();

  Constraint constraint_;
  const Vocabulary& vocabulary_;
  Budget budget_;
  Recognizer recognizer_{*constraint_.compiled(), budget_};
  std::optional<Recognizer::State> state_;
  size_t tokens_read_ = 0;
  bool is_first_;  ///< Whether the next token starts a text, as TextStream sees it.
  std::map<std::pair<Recognizer::State, bool>, Mask> masks_;  ///< By `state_` and `is_first_`.
};

}  // namespace snell::constraint
