#include "scheduler.hpp"

#include <algorithm>
#include <cmath>
#include <future>
#include <utility>

namespace snell::models {
namespace {

constexpr const char* cache_not_finite =
    "the model's keys or values are not finite: its weights are damaged, or it overflows in this "
    "dtype";

/// A long prompt gives way for this many steps in a row. A short one is what they can read.
constexpr int most_steps_overtaken = 2;

}  // namespace

Scheduler::Scheduler(const LoadedModel& model, int64_t max_batch, int64_t pages,
                     std::shared_ptr<distributed::Shards> shards)
    : model_(model),
      max_batch_(max_batch),
      pages_(pages),
      engine_(model, max_batch, pages, std::move(shards)) {}

ModelReport Scheduler::compile(const ModelSearch& search) {
  if (!is_compiled_) {
    std::future<void> sampler = std::async(std::launch::async, [this] { sampler_.compile(); });
    engine_.compile({});
    sampler.get();
    is_compiled_ = true;
  }
  ModelReport report = engine_.compile(search);
  rest_if_idle();
  return report;
}

void Scheduler::prepare(const SequenceOptions& options) {
  if (options.constraint) {
    token_index_.get(model_.tokenizer, model_.config, options.ignore_eos);
    std::call_once(has_masking_, [this] {
      sampler_.compile_masking();
      mask_maker_.emplace(max_batch_, model_.config.vocabulary, *model_.options.device);
    });
  }
  if (options.prompt_logprobs) {
    std::call_once(has_scoring_, [this] {
      engine_.compile_scoring();
      sampler_.compile_ranking();
    });
  }
}

uint64_t Scheduler::add(std::vector<int32_t> prompt, const SequenceOptions& options) {
  const int64_t length = std::ssize(prompt);
  const GenerationConfig& own = model_.config.generation;
  const double presence = options.presence_penalty.value_or(own.presence_penalty);
  const double frequency = options.frequency_penalty.value_or(own.frequency_penalty);
  waiting_.push_back({.number = ++last_number_,
                      .options = options,
                      .rules = {model_.config, length, options},
                      .draw = {.sampling = resolve_sampling(options.sampling, model_.config),
                               .seed = options.seed ? *options.seed : fresh_seed(),
                               .presence_penalty = static_cast<float>(presence),
                               .frequency_penalty = static_cast<float>(frequency),
                               .logprobs = options.logprobs},
                      .tokens = std::move(prompt),
                      .prompt_tokens = length,
                      .table = {options.tenant}});
  Sequence& sequence = waiting_.back();
  const std::vector<std::string>& stops = own.stop_strings;
  if (!stops.empty() && !options.ignore_eos) {
    sequence.text.emplace(model_.tokenizer.value(), stops, sequence.tokens);
  }
  if (options.constraint) {
    sequence.matcher = std::make_unique<constraint::Matcher>(
        *options.constraint, token_index_.get(model_.tokenizer, model_.config, options.ignore_eos),
        sequence.tokens.back());
  }
  std::ranges::sort(sequence.options.stop_token_ids);
  sequence.table.is_long = engine_.is_long(length);
  const int64_t to_read = sequence.unread() - pool_.reusable(sequence.table, sequence.reusable());
  sequence.is_short = to_read <= most_steps_overtaken * engine_.chunk();
  return last_number_;
}

void Scheduler::cancel(uint64_t number) {
  for (Sequences* list : {&running_, &waiting_}) {
    const auto found = std::ranges::find(*list, number, &Sequence::number);
    if (found == list->end()) continue;
    vacate(*found);
    if (found->matcher) mask_maker_->discard(std::move(found->matcher));
    list->erase(found);
  }
  rest_if_idle();
}

void Scheduler::rest_if_idle() {
  if (running_.empty() && waiting_.empty()) engine_.rest();
}

void Scheduler::vacate(Sequence& sequence) {
  pool_.release(sequence.table);
  sequence.draw.table_row = 0;
  sequence.draw.uncounted.reset();
}

bool Scheduler::admit(Sequences::iterator place) {
  if (place == waiting_.end() || std::ssize(running_) == max_batch_) return false;
  Sequence& sequence = *place;
  sequence.table.is_long = engine_.is_long(std::ssize(sequence.tokens));
  pool_.reuse(sequence.table, sequence.reusable());
  // With a spare page for each that runs, it is not put out again at once.
  if (!pool_.grow(sequence.table, std::ssize(sequence.tokens), std::ssize(running_))) {
    vacate(sequence);
    return false;
  }
  sequence.computed = static_cast<int64_t>(sequence.table.known) * engine_.page_size();
  if (sequence.is_being_scored()) sequence.prompt_logprobs.resize(sequence.computed);
  if (!sequence.reused) sequence.reused = sequence.computed;
  if (sequence.needs_tables()) give_tables(sequence);
  running_.splice(running_.end(), waiting_, place);
  return true;
}

void Scheduler::give_tables(Sequence& sequence) {
  std::vector<bool> taken(max_batch_ + 1);
  for (const Sequence& other : running_) taken[other.draw.table_row] = true;
  sequence.draw.table_row = std::find(taken.begin() + 1, taken.end(), false) - taken.begin();
  sampler_.set_biases(sequence.draw.table_row, sequence.rules.biases(sequence.tokens));
  sampler_.set_counts(sequence.draw.table_row, sequence.rules.counts(sequence.tokens));
}

void Scheduler::advance(Sequence& sequence, int64_t tokens) {
  sequence.computed += tokens;
  pool_.publish(sequence.table, std::span(sequence.tokens).first(sequence.computed));
}

void Scheduler::make_room() {
  for (auto next = running_.begin(); next != running_.end();) {
    if (next->table.is_long != engine_.is_long(std::ssize(next->tokens))) {
      vacate(*next);  // All its keys and values must be computed again.
      waiting_.splice(waiting_.begin(), running_, next++);
      continue;
    }
    if (pool_.grow(next->table, std::ssize(next->tokens))) {
      ++next;
      continue;
    }
    const auto youngest = std::prev(running_.end());
    if (next == youngest) next = running_.end();
    vacate(*youngest);
    waiting_.splice(waiting_.begin(), running_, youngest);
    preemptions_++;
  }
}

std::vector<Sequence*> Scheduler::readers() {
  std::vector<Sequence*> found;
  for (Sequence& sequence : running_) {
    if (sequence.unread() > 0) found.push_back(&sequence);
  }
  return found;
}

Sequence* Scheduler::rider() {
  for (Sequence* reader : readers()) {
    const bool fits = std::ssize(running_) + reader->unread() <= max_batch_;
    if (fits && reader->wants_answer() && !reader->is_being_scored()) return reader;
  }
  return nullptr;
}

Sequence* Scheduler::next_reader(bool may_overtake) {
  while (true) {
    std::vector<Sequence*> reading = readers();
    // One more sequence could take the rows that a rider needs.
    const bool may_admit = std::erase(reading, rider()) == 0;
    if (reading.empty()) {
      if (!may_admit || !admit(waiting_.begin())) return nullptr;
      continue;
    }
    const bool is_in_the_way =
        reading.size() == 1 && !reading[0]->is_short && reading[0]->unread() > engine_.chunk();
    if (may_overtake && may_admit && is_in_the_way &&
        admit(std::ranges::find_if(waiting_, &Sequence::is_short))) {
      continue;
    }
    return may_overtake ? reading.back() : reading.front();
  }
}

int64_t Scheduler::read_prompt(Sequence& sequence, int64_t budget, std::vector<NextToken>& tokens) {
  const bool scores = sequence.is_being_scored();
  const int64_t count =
      std::min({sequence.unread(), budget, scores ? engine_.scoring_chunk() : budget});
  const std::span<const int32_t> rest = std::span(sequence.tokens).subspan(sequence.computed);
  const auto [logits, clamped] = engine_.prefill(
      {rest.first(count), sequence.computed, sequence.table.pages, sequence.table.is_long}, scores);
  const char* failure = std::ranges::count(clamped, 1) > 0 ? cache_not_finite : nullptr;
  if (scores && !failure) {
    for (TokenLogprob& score :
         sampler_.score(logits, rest.subspan(1, count), *sequence.options.prompt_logprobs)) {
      if (!std::isfinite(score.logprob)) failure = not_finite;
      sequence.prompt_logprobs.push_back(std::move(score));
    }
  }
  if (failure) {
    deliver(sequence, {.failure = failure}, tokens);
  } else {
    advance(sequence, count);
  }
  const int64_t page = engine_.page_size();
  return (count + page - 1) / page * page;
}

void Scheduler::prefill(std::vector<NextToken>& tokens) {
  const bool may_overtake = steps_overtaken_ < most_steps_overtaken;
  bool has_overtaken = false;
  for (int64_t budget = engine_.chunk(); budget > 0;) {
    Sequence* reader = next_reader(may_overtake);
    if (!reader) break;
    has_overtaken = has_overtaken || reader != readers().front();
    budget -= read_prompt(*reader, budget, tokens);
  }
  steps_overtaken_ = has_overtaken ? steps_overtaken_ + 1 : 0;
  for (auto next = running_.begin(); next != running_.end();) {
    Sequence& sequence = *next++;
    if (sequence.wants_answer() || sequence.unread() > 0) continue;
    deliver(sequence, {.finish_reason = FinishReason::Length, .has_token = false}, tokens);
  }
}

void Scheduler::deliver(Sequence& sequence, NextToken token, std::vector<NextToken>& tokens) {
  token.sequence = sequence.number;
  token.reused_tokens = *sequence.reused;
  if (!token.failure) token.prompt_logprobs = std::exchange(sequence.prompt_logprobs, {});
  if (token.finish_reason || token.failure) cancel(sequence.number);
  tokens.push_back(std::move(token));
}

void Scheduler::append(Sequence& sequence, NextToken& token) {
  const SequenceOptions& options = sequence.options;
  advance(sequence, sequence.unread() + 1);
  sequence.tokens.push_back(token.id);
  if (const int32_t row = sequence.draw.table_row; row != 0) {
    sequence.draw.uncounted = token.id;
    const auto biases = sequence.rules.changed_biases(sequence.tokens);
    if (biases) sampler_.set_biases(row, *biases);
  }
  if (sequence.computed == model_.context ||
      std::ssize(sequence.tokens) - sequence.prompt_tokens == sequence.rules.max_tokens()) {
    token.finish_reason = FinishReason::Length;
  }
  token.is_eos =
      std::ranges::binary_search(options.stop_token_ids, token.id) ||
      (!options.ignore_eos && std::ranges::count(model_.config.generation.eos_ids, token.id) > 0);
  if (sequence.text) sequence.text->push(token.id);
  if (token.is_eos || (sequence.text && sequence.text->stopped())) {
    token.finish_reason = FinishReason::Stop;
  }
}

void Scheduler::decode(std::vector<NextToken>& tokens) {
  std::vector<Sequence*> batch;
  for (Sequence& sequence : running_) {
    if (sequence.unread() == 0) batch.push_back(&sequence);
  }
  if (Sequence* last = rider()) batch.push_back(last);
  if (batch.empty()) return;
  std::vector<Cursor> cursors;
  std::vector<Draw> draws;
  for (const Sequence* sequence : batch) {
    const int64_t last = sequence->computed + sequence->unread();
    draws.emplace_back(sequence->draw).position = last;
    // Only the last sequence has more than one row, so those that are sampled come first.
    for (int64_t at = last; at >= sequence->computed; at--) {
      cursors.push_back({std::span(sequence->tokens).subspan(at, 1), at, sequence->table.pages,
                         sequence->table.is_long});
    }
  }
  ModelOutput output;
  const auto run_model = [&] { output = engine_.decode(cursors); };
  std::vector<std::optional<std::string>> failures(batch.size());
  std::optional<Buffer> masks;
  if (std::ranges::any_of(batch, [](const Sequence* each) { return each->matcher != nullptr; })) {
    masks = mask_maker_->make_during(run_model, batch, failures);
  } else {
    run_model();
  }
  const auto& [logits, clamped] = output;
  std::vector<NextToken> drawn =
      sampler_.sample(first_rows(logits, std::ssize(draws), *model_.options.device), draws, masks);
  for (size_t row = 0; row < batch.size(); row++)
    drawn[row].is_constraint_at_fault = failures[row].has_value();
  for (size_t row = 0; row < clamped.size(); row++) {
    if (clamped[row]) failures[std::min(row, batch.size() - 1)] = cache_not_finite;
  }
  for (size_t row = 0; row < batch.size(); row++) {
    NextToken& token = drawn[row];
    token.failure = token.id < 0 ? not_finite : failures[row];
    if (!token.failure) append(*batch[row], token);
    deliver(*batch[row], std::move(token), tokens);
  }
}

std::vector<NextToken> Scheduler::step() try {
  if (!is_compiled_) compile({});
  make_room();
  std::vector<NextToken> tokens;
  prefill(tokens);
  decode(tokens);
  return tokens;
} catch (...) {
  running_.splice(running_.end(), waiting_);
  for (Sequence& sequence : running_) vacate(sequence);
  running_.clear();
  throw;
}

BatchStatus Scheduler::status() const {
  return {std::ssize(running_), std::ssize(waiting_),
          (pages_ - pool_.available()) * engine_.page_size(), pages_ * engine_.page_size(),
          preemptions_};
}

}  // namespace snell::models
