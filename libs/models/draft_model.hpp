// A small model that guesses a larger one's next tokens, on an engine of its own.
//
// It samples with the sequence's own settings and seed. The two models then add the same noise to
// their logits, so they agree nearly as often as their distributions allow.
#pragma once

#include "scheduler.hpp"

namespace snell::models {

class DraftModel {
 public:
  /// `model` must outlive it. `main` is the larger model's.
  DraftModel(const LoadedModel& model, const EngineSetup& main);

  /// As `Scheduler::compile`, for sequences of the larger model.
  void compile(const std::optional<Sampling>& only);
  int64_t most_sequences() const { return most_sequences_; }
  bool can_read(const Sequence& sequence) const;
  /// For one token of each.
  double step_seconds(std::span<Sequence* const> batch) const;
  /// `counts` has an entry for each sequence. Tokens that the larger model lacks may be among them.
  std::vector<std::vector<int32_t>> draft(std::span<Sequence* const> batch,
                                          std::span<const int> counts);

 private:
  const LoadedModel& model_;
  int64_t most_sequences_;
  Scheduler scheduler_;
};

}  // namespace snell::models
