#include "draft_model.hpp"

#include <algorithm>

namespace snell::models {
namespace {

/// A larger batch keeps the device busy without drafts.
constexpr int64_t most_drafting = 8;

SamplingOptions options_for(const Sampling& sampling) {
  const auto& [filters, temperature, top_k, top_p, min_p, repetition_penalty] = sampling;
  return {filters.temperature ? temperature : 0, static_cast<int64_t>(filters.top_k ? top_k : 0),
          top_p, min_p, repetition_penalty};
}

}  // namespace

// A sequence whose drafts were all accepted has two tokens that this model has not read.
DraftModel::DraftModel(const LoadedModel& model, const EngineSetup& main)
    : model_(model),
      most_sequences_(std::min(main.max_batch, most_drafting)),
      scheduler_(model,
                 {.max_batch = 2 * most_sequences_, .pages = main.pages, .is_private = true}) {}

void DraftModel::compile(const std::optional<Sampling>& only) {
  scheduler_.compile(only ? std::optional(SequenceOptions{.sampling = options_for(*only)})
                          : std::nullopt);
}

bool DraftModel::can_read(const Sequence& sequence) const {
  return std::ssize(sequence.tokens) <= model_.context &&
         std::ranges::max(sequence.tokens) < model_.config.vocabulary;
}

double DraftModel::step_seconds(std::span<Sequence* const> batch) const {
  double cached = 0;
  for (const Sequence* sequence : batch) cached += static_cast<double>(sequence->computed);
  return scheduler_.step_times().seconds(std::ssize(batch), cached);
}

std::vector<std::vector<int32_t>> DraftModel::draft(std::span<Sequence* const> batch,
                                                    std::span<const int> counts) {
  std::map<uint64_t, size_t> places;
  for (size_t i = 0; i < counts.size(); i++) {
    if (counts[i] == 0) continue;
    const Sequence& sequence = *batch[i];
    places[scheduler_.add(sequence.tokens, {.max_tokens = counts[i],
                                            .sampling = options_for(sequence.draw.sampling),
                                            .seed = sequence.draw.seed,
                                            .tenant = sequence.options.tenant})] = i;
  }
  std::vector<std::vector<int32_t>> drafts(counts.size());
  while (!scheduler_.is_idle()) {
    for (const NextToken& token : scheduler_.step()) {
      const size_t place = places.at(token.sequence);
      token.failure ? batch[place]->draft_odds.record(false) : drafts[place].push_back(token.id);
    }
  }
  return drafts;
}

}  // namespace snell::models
