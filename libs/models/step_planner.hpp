// Speculation: which sequences draft tokens for the next step, how many, and from which source.
//
// A draft is a row of its own. The model samples after it with the noise of that place, as it would
// have done in a later step, and the draft is kept only if it is what was sampled before it. So
// drafts change how soon the tokens come, and never which.
#pragma once

#include "sequence.hpp"
#include "step_times.hpp"

namespace snell::models {

class DraftModel;

class StepPlanner {
 public:
  struct Plan : StepChoice {
    bool asks_model = false;  ///< For the drafts, which are otherwise looked up.
  };

  /// `engine` must outlive it.
  StepPlanner(const Engine& engine, const EngineSetup& setup);
  ~StepPlanner();

  /// Null if there is none.
  DraftModel* draft_model() const { return draft_model_.get(); }
  /// Without them, every sequence gets one row.
  void set_times(StepTimes times) { times_ = std::move(times); }
  const StepTimes& times() const { return times_; }

  /// For sequences whose prompts have been read. The first are the least likely to be left out.
  Plan plan(std::span<Sequence* const> batch);
  /// The tokens that each sequence of the plan drafts. There may be fewer than it says.
  std::vector<std::vector<int32_t>> draft(const Plan& plan, std::span<Sequence* const> batch);

 private:
  /// How many drafts could be sampled under the same rules as the sequence's next token.
  int64_t room_for_drafts(const Sequence& sequence) const;

  const Engine& engine_;
  StepTimes times_;
  std::unique_ptr<DraftModel> draft_model_;
};

}  // namespace snell::models
