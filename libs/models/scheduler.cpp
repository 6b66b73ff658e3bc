#include "scheduler.hpp"

#include <algorithm>
#include <future>

namespace snell::models {
namespace {

constexpr const char* cache_not_finite =
    "the model's keys or values are not finite: its weights are damaged, or it overflows in this "
    "dtype";

}  // namespace

Scheduler::Scheduler(const LoadedModel& model, int64_t max_batch, int64_t pages)
    : model_(model), max_batch_(max_batch), pages_(pages) {}

ModelReport Scheduler::compile(const ModelSearch& search) {
  if (!is_compiled_) {
    std::future<void> sampler = std::async(std::launch::async, [this] { sampler_.compile(); });
    engine_.compile({});
    sampler.get();
    is_compiled_ = true;
  }
  return engine_.compile(search);
}

uint64_t Scheduler::add(std::vector<int32_t> prompt, const SequenceOptions& options) {
  const int64_t length = std::ssize(prompt);
  const GenerationConfig& own = model_.config.generation;
  const double presence = options.presence_penalty.value_or(own.presence_penalty);
  const double frequency = options.frequency_penalty.value_or(own.frequency_penalty);
  waiting_.push_back({.number = ++last_number_,
                      .options = options,
                      .rules = {model_.config, length, options.max_tokens, options.logit_bias},
                      .draw = {.sampling = resolve_sampling(options.sampling, model_.config),
                               .seed = options.seed ? *options.seed : fresh_seed(),
                               .presence_penalty = static_cast<float>(presence),
                               .frequency_penalty = static_cast<float>(frequency),
                               .logprobs = options.logprobs},
                      .tokens = std::move(prompt),
                      .prompt_tokens = length,
                      .table = {options.tenant}});
  const std::vector<std::string>& stops = own.stop_strings;
  if (!stops.empty() && !options.ignore_eos) {
    waiting_.back().text.emplace(model_.tokenizer.value(), stops, waiting_.back().tokens);
  }
  return last_number_;
}

void Scheduler::cancel(uint64_t number) {
  for (Sequences* list : {&running_, &waiting_}) {
    const auto found = std::ranges::find(*list, number, &Sequence::number);
    if (found == list->end()) continue;
    vacate(*found);
    list->erase(found);
  }
}

void Scheduler::vacate(Sequence& sequence) {
  pool_.release(sequence.table);
  sequence.draw.table_row = 0;
  sequence.draw.uncounted.reset();
}

bool Scheduler::admit() {
  if (waiting_.empty() || std::ssize(running_) == max_batch_) return false;
  Sequence& sequence = waiting_.front();
  sequence.table.is_long = engine_.is_long(std::ssize(sequence.tokens));
  pool_.reuse(sequence.table, std::span(sequence.tokens).first(sequence.tokens.size() - 1));
  // With a spare page for each that runs, it is not put out again at once.
  if (!pool_.grow(sequence.table, std::ssize(sequence.tokens), std::ssize(running_))) {
    vacate(sequence);
    return false;
  }
  sequence.computed = static_cast<int64_t>(sequence.table.known) * engine_.page_size();
  if (!sequence.reused) sequence.reused = sequence.computed;
  if (sequence.needs_tables()) give_tables(sequence);
  running_.splice(running_.end(), waiting_, waiting_.begin());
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

bool Scheduler::fits_in_decode(const Sequence& sequence) const {
  return std::ssize(running_) + sequence.unread() <= max_batch_;
}

void Scheduler::prefill(std::vector<NextToken>& tokens) {
  const int64_t page = engine_.page_size();
  for (int64_t budget = engine_.chunk(); budget > 0;) {
    if (running_.empty() || running_.back().unread() == 0) {
      if (!admit()) return;
      continue;
    }
    Sequence& sequence = running_.back();
    if (fits_in_decode(sequence)) return;
    const int64_t count = std::min(sequence.unread(), budget);
    const bool is_finite =
        engine_.prefill({std::span(sequence.tokens).subspan(sequence.computed, count),
                         sequence.computed, sequence.table.pages, sequence.table.is_long});
    if (is_finite) {
      advance(sequence, count);
    } else {
      tokens.push_back({.sequence = sequence.number, .failure = cache_not_finite});
      cancel(sequence.number);
    }
    budget -= (count + page - 1) / page * page;
  }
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
  token.reused_tokens = *sequence.reused;
  if (sequence.computed == model_.context ||
      std::ssize(sequence.tokens) - sequence.prompt_tokens == sequence.rules.max_tokens()) {
    token.finish_reason = FinishReason::Length;
  }
  token.is_eos =
      !options.ignore_eos && std::ranges::count(model_.config.generation.eos_ids, token.id) > 0;
  if (sequence.text) sequence.text->push(token.id);
  if (token.is_eos || (sequence.text && sequence.text->stopped())) {
    token.finish_reason = FinishReason::Stop;
  }
}

std::vector<NextToken> Scheduler::decode() {
  std::vector<Cursor> cursors;
  std::vector<Draw> draws;
  for (const Sequence& sequence : running_) {
    if (!fits_in_decode(sequence)) break;
    const int64_t last = sequence.computed + sequence.unread();
    draws.emplace_back(sequence.draw).position = last;
    // Only the last sequence has more than one row, so those that are sampled come first.
    for (int64_t at = last; at >= sequence.computed; at--) {
      cursors.push_back({std::span(sequence.tokens).subspan(at, 1), at, sequence.table.pages,
                         sequence.table.is_long});
    }
  }
  if (cursors.empty()) return {};
  const auto [logits, clamped] = engine_.decode(cursors);
  std::vector<NextToken> tokens =
      sampler_.sample(first_rows(logits, std::ssize(draws), *model_.options.device), draws);
  for (size_t row = 0; row < clamped.size(); row++) {
    if (clamped[row]) tokens[std::min(row, tokens.size() - 1)].failure = cache_not_finite;
  }
  auto sequence = running_.begin();
  for (NextToken& token : tokens) {
    token.sequence = sequence->number;
    if (token.id < 0) token.failure = not_finite;
    if (!token.failure) append(*sequence, token);
    const bool ends = token.finish_reason || token.failure;
    if (ends) vacate(*sequence);
    sequence = ends ? running_.erase(sequence) : std::next(sequence);
  }
  return tokens;
}

std::vector<NextToken> Scheduler::step() try {
  if (!is_compiled_) compile({});
  make_room();
  std::vector<NextToken> tokens;
  prefill(tokens);
  std::ranges::move(decode(), std::back_inserter(tokens));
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
