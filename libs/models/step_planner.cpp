#include "step_planner.hpp"

#include "draft_model.hpp"

namespace snell::models {

StepPlanner::StepPlanner(const Engine& engine, const EngineSetup& setup) : engine_(engine) {
  if (const auto& draft = engine.model().draft)
    draft_model_ = std::make_unique<DraftModel>(*draft, setup);
}

StepPlanner::~StepPlanner() = default;

int64_t StepPlanner::room_for_drafts(const Sequence& sequence) const {
  // A mask depends on the token before it, and a matcher cannot take a token back.
  if (!engine_.model().speculates || sequence.matcher) return 0;
  const int64_t length = std::ssize(sequence.tokens);
  const int64_t most = std::min(most_drafts, sequence.tokens_left(engine_.model().context) - 1);
  int64_t count = 0;
  while (count < most && engine_.is_long(length + count + 1) == sequence.table.is_long &&
         !sequence.rules.may_change_at(length + count + 1))
    count++;
  return count;
}

StepPlanner::Plan StepPlanner::plan(std::span<Sequence* const> batch) {
  if (times_.by_size.empty() || std::ssize(batch) == engine_.sizes().back())
    return {{std::vector<int>(batch.size())}};
  const bool has_model = draft_model_ && std::ssize(batch) <= draft_model_->most_sequences();
  std::vector<Bid> looked_up, modelled;
  for (Sequence* sequence : batch) {
    const int64_t room = room_for_drafts(*sequence);
    looked_up.push_back({sequence->computed});
    if (room > 0) looked_up.back().chances = sequence->lookup.guess(sequence->tokens, room).chances;
    if (!has_model) continue;
    std::vector<double>& chances = modelled.emplace_back(sequence->computed).chances;
    if (!draft_model_->can_read(*sequence)) continue;
    for (double chance = 1; std::ssize(chances) < room;)
      chances.push_back(chance *= sequence->draft_odds.chance());
  }
  Plan best{choose_step(looked_up, times_)};
  if (!has_model) return best;
  Plan other{choose_step(modelled, times_, draft_model_->step_seconds(batch)), true};
  return other.has_drafts() && other.tokens_per_second > best.tokens_per_second ? other : best;
}

std::vector<std::vector<int32_t>> StepPlanner::draft(const Plan& plan,
                                                     std::span<Sequence* const> batch) {
  if (plan.asks_model) return draft_model_->draft(batch, plan.drafts);
  std::vector<std::vector<int32_t>> drafts(plan.drafts.size());
  for (size_t i = 0; i < drafts.size(); i++) {
    if (plan.drafts[i] > 0)
      drafts[i] = batch[i]->lookup.guess(batch[i]->tokens, plan.drafts[i]).tokens;
  }
  return drafts;
}

}  // namespace snell::models
