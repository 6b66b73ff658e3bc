// The scheduler's steps of decode.
//
// A step has three phases: the model is launched, its logits are sampled, and the tokens land on
// the host. On a GPU the next step's model is launched before they land, and takes its tokens from
// where the sampler leaves them. The device then has work while the host delivers tokens and makes
// masks. A sequence that turns out to have ended has one row too many, which nothing reads.
#include <algorithm>
#include <utility>

#include "scheduler.hpp"
#include "snell/distributed.hpp"

namespace snell::models {
namespace {

/// Ranks that each sample for themselves could part ways at a near tie.
void take_first_ranks_ids(std::vector<NextToken>& tokens) {
  for (NextToken& token : tokens)
    token.id = std::stoi(distributed::World().gather(std::to_string(token.id))[0]);
}

}  // namespace

std::vector<Sequence*> Scheduler::decoders() {
  std::vector<Sequence*> batch;
  for (Sequence& sequence : running_) {
    const bool awaits_its_last = sequence.awaited_row && sequence.tokens_left(model_.context) == 1;
    if (sequence.unread() == 0 && !awaits_its_last) batch.push_back(&sequence);
  }
  std::ranges::stable_sort(batch, std::greater(), &Sequence::last_sat_out);
  return batch;
}

void Scheduler::launch_step() {
  const std::vector<Sequence*> batch = decoders();
  const Riders riding = riders();
  Flight flight;
  std::vector<std::vector<int32_t>> drafts(batch.size());
  if (riding.empty() && !batch.empty()) {
    const StepPlanner::Plan plan = planner_.plan(batch);
    drafts = planner_.draft(plan, batch);
    flight.asks_model = plan.asks_model;
  }
  for (size_t i = 0; i < drafts.size(); i++) {
    std::vector<int32_t>& own = drafts[i];
    const auto is_unknown = [&](int32_t id) { return id >= model_.config.vocabulary; };
    own.erase(std::ranges::find_if(own, is_unknown), own.end());
    if (!pool_.grow(batch[i]->table, std::ssize(batch[i]->tokens) + std::ssize(own))) own.clear();
    flight.parts.push_back({batch[i], std::move(own)});
  }
  for (Sequence* rider : riding.in_rows) flight.parts.push_back({rider, {}, rider->unread()});
  flight.has_run = riding.in_run != nullptr;
  if (flight.has_run) flight.parts.push_back({riding.in_run, {}, riding.in_run->unread()});
  if (!flight.parts.empty()) launch(std::move(flight), std::span(batch).subspan(drafts.size()));
}

void Scheduler::launch_ahead() {
  const bool may_admit =
      !waiting_.empty() && std::ssize(running_) < setup_.max_batch && !lacks_room_;
  const auto has_drafts = [](const Flight::Part& part) { return !part.drafts.empty(); };
  if (!engine_.can_run_ahead() || may_admit || !readers().empty() ||
      std::ranges::any_of(flights_.front().parts, has_drafts))
    return;
  const std::vector<Sequence*> batch = decoders();
  if (batch.empty()) return;
  // Drafts need the token that has not landed.
  const StepPlanner::Plan plan = planner_.plan(batch);
  if (plan.has_drafts()) return;
  Flight flight;
  for (Sequence* sequence : std::span(batch).first(plan.drafts.size())) {
    const int64_t length = sequence->next_position() + 1;
    if (engine_.is_long(length) != sequence->table.is_long || !pool_.grow(sequence->table, length))
      return;
    flight.parts.push_back({sequence});
  }
  launch(std::move(flight), std::span(batch).subspan(plan.drafts.size()));
}

void Scheduler::launch(Flight flight, std::span<Sequence* const> left_out) {
  std::vector<Cursor> cursors;
  const auto add = [&](Sequence& sequence, const int32_t& token, int64_t position) {
    cursors.push_back({{&token, 1},
                       position,
                       sequence.table.pages,
                       sequence.table.is_long,
                       sequence.awaited_row,
                       states_.step(sequence.states)});
  };
  launches_++;
  for (Sequence* sequence : left_out) sequence->last_sat_out = launches_;
  for (const auto& [sequence, drafts, prompt_rows] : flight.parts) {
    int64_t position = sequence->next_position();
    add(*sequence, sequence->tokens.back(), position);
    for (const int32_t& draft : drafts) add(*sequence, draft, ++position);
  }
  for (const auto& [sequence, drafts, prompt_rows] :
       std::span(flight.parts).first(flight.parts.size() - flight.has_run)) {
    for (int64_t at = sequence->computed; at < sequence->computed + prompt_rows; at++)
      add(*sequence, sequence->tokens[at], at);
  }
  std::optional<Cursor> run;
  if (flight.has_run) {
    const Sequence& last = *flight.parts.back().sequence;
    run = {std::span(last.tokens).subspan(last.computed, last.unread()), last.computed,
           last.table.pages, last.table.is_long};
  }
  flight.output = engine_.decode(cursors, run);
  flights_.push_back(std::move(flight));
}

std::function<std::vector<NextToken>()> Scheduler::start_sampling(Flight& flight) {
  std::vector<Draw> draws;
  std::vector<Sequence*> owners;
  for (const auto& [sequence, drafts, prompt_rows] : flight.parts) {
    if (sequence) sequence->awaited_row = static_cast<int32_t>(draws.size());
    for (size_t i = 0; i <= drafts.size(); i++) {
      Draw& draw = draws.emplace_back(sequence ? sequence->draw : Draw());
      draw.position = sequence ? static_cast<int64_t>(sequence->tokens.size() - 1 + i) : 0;
      draw.drafts = std::span(drafts).first(i);
      if (i > 0) draw.uncounted.reset();
      owners.push_back(sequence);
    }
  }
  flight.mask_failures.resize(draws.size());
  std::optional<Buffer> masks;
  if (std::ranges::any_of(owners, [](const Sequence* each) { return each && each->matcher; }))
    masks = mask_maker_->make(owners, flight.mask_failures);
  const Buffer logits = first_rows(flight.output.logits, std::ssize(draws), *model_.options.device);
  return sampler_.start(logits, draws, masks);
}

void Scheduler::append(Sequence& sequence, NextToken& token) {
  const SequenceOptions& options = sequence.options;
  advance(sequence, sequence.unread() + 1);
  sequence.tokens.push_back(token.id);
  if (sequence.tokens_left(model_.context) == 0) token.finish_reason = FinishReason::Length;
  token.is_eos =
      std::ranges::binary_search(options.stop_token_ids, token.id) ||
      (!options.ignore_eos && std::ranges::count(model_.config.generation.eos_ids, token.id) > 0);
  if (sequence.text) sequence.text->push(token.id);
  if (token.is_eos || (sequence.text && sequence.text->stopped())) {
    token.finish_reason = FinishReason::Stop;
  }
}

void Scheduler::land(const Flight& flight, std::vector<NextToken> drawn,
                     std::vector<NextToken>& tokens) {
  if (setup_.shards && setup_.is_private) take_first_ranks_ids(drawn);
  const std::vector<int32_t> clamped = flight.output.clamped();
  size_t first_row = 0;
  auto prompt_flags = clamped.begin() + std::ssize(drawn);
  for (const auto& [sequence, drafts, prompt_rows] : flight.parts) {
    size_t row = std::exchange(first_row, first_row + 1 + drafts.size());
    const bool has_bad_prompt = std::count(prompt_flags, prompt_flags + prompt_rows, 1) > 0;
    prompt_flags += prompt_rows;
    if (!sequence) continue;
    sequence->awaited_row.reset();
    drafted_ += std::ssize(drafts);
    if (!flight.asks_model) sequence->draft_odds.fade();
    for (size_t accepted = 0;; accepted++, accepted_++, row++) {
      NextToken& token = drawn[row];
      token.failure = flight.mask_failures[row];
      token.is_constraint_at_fault = token.failure.has_value();
      if (clamped[row] || has_bad_prompt) token.failure = cache_failure();
      if (token.id < 0) token.failure = not_finite;
      if (!token.failure) append(*sequence, token);
      const bool has_ended = token.failure || token.finish_reason;
      const bool has_draft = accepted < drafts.size();
      const bool was_drafted = has_draft && drafts[accepted] == token.id;
      if (has_draft && flight.asks_model) sequence->draft_odds.record(was_drafted);
      if (!has_ended && !was_drafted) update_tables(*sequence, accepted);
      deliver(*sequence, std::move(token), tokens);
      if (has_ended || !was_drafted) break;
    }
  }
}

void Scheduler::update_tables(Sequence& sequence, size_t accepted) {
  const int32_t row = sequence.draw.table_row;
  if (row == 0) return;
  // A draw adds only one token to the counts, so after accepted drafts they are written anew.
  sequence.draw.uncounted = accepted == 0 ? std::optional(sequence.tokens.back()) : std::nullopt;
  if (accepted > 0) sampler_.set_counts(row, sequence.rules.counts(sequence.tokens));
  if (const auto biases = sequence.rules.changed_biases(sequence.tokens))
    sampler_.set_biases(row, *biases);
}

void Scheduler::decode(std::vector<NextToken>& tokens) {
  if (flights_.empty()) launch_step();
  if (flights_.empty()) return;
  const std::function<std::vector<NextToken>()> drawn = start_sampling(flights_.front());
  launch_ahead();
  const Flight flight = std::move(flights_.front());
  flights_.pop_front();
  land(flight, drawn(), tokens);
}

}  // namespace snell::models
