#include "scheduler.hpp"

#include <algorithm>
#include <future>

namespace snell::models {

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
  waiting_.push_back({.number = ++last_number_,
                      .options = options,
                      .draw = {.sampling = resolve_sampling(options.sampling, model_.config),
                               .seed = options.seed ? *options.seed : fresh_seed(),
                               .logprobs = options.logprobs},
                      .tokens = std::move(prompt),
                      .prompt_tokens = length,
                      .table = {options.tenant}});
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
  sequence.draw.biases = 0;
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
  if (sequence.is_penalised() || !sequence.options.logit_bias.empty()) give_biases(sequence);
  running_.splice(running_.end(), waiting_, waiting_.begin());
  return true;
}

void Scheduler::give_biases(Sequence& sequence) {
  std::vector<bool> taken(max_batch_ + 1);
  for (const Sequence& other : running_) taken[other.draw.biases] = true;
  sequence.draw.biases = std::find(taken.begin() + 1, taken.end(), false) - taken.begin();
  sequence.draw.change = 0;
  std::map<int32_t, double> biases = sequence.options.logit_bias;
  for (const auto& [id, count] : sequence.counts) {
    biases[id] -= sequence.options.presence_penalty + count * sequence.options.frequency_penalty;
  }
  sampler_.set_biases(sequence.draw.biases, biases);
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

void Scheduler::prefill() {
  const int64_t page = engine_.page_size();
  for (int64_t budget = engine_.chunk(); budget > 0;) {
    if (running_.empty() || running_.back().unread() == 0) {
      if (!admit()) return;
      continue;
    }
    Sequence& sequence = running_.back();
    if (fits_in_decode(sequence)) return;
    const int64_t count = std::min(sequence.unread(), budget);
    engine_.prefill({std::span(sequence.tokens).subspan(sequence.computed, count),
                     sequence.computed, sequence.table.pages, sequence.table.is_long});
    advance(sequence, count);
    budget -= (count + page - 1) / page * page;
  }
}

void Scheduler::append(Sequence& sequence, NextToken& token) {
  const SequenceOptions& options = sequence.options;
  advance(sequence, sequence.unread() + 1);
  sequence.tokens.push_back(token.id);
  if (sequence.is_penalised()) {
    const bool is_new = sequence.counts[token.id]++ == 0;
    sequence.draw.changed = token.id;
    sequence.draw.change =
        static_cast<float>(-options.frequency_penalty - (is_new ? options.presence_penalty : 0));
  }
  token.reused_tokens = *sequence.reused;
  if (sequence.computed == model_.context ||
      std::ssize(sequence.tokens) - sequence.prompt_tokens == options.max_tokens) {
    token.finish_reason = FinishReason::Length;
  }
  if (!options.ignore_eos && std::ranges::count(model_.config.generation.eos_ids, token.id) > 0) {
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
  const Buffer logits =
      first_rows(engine_.decode(cursors), std::ssize(draws), *model_.options.device);
  std::vector<NextToken> tokens = sampler_.sample(logits, draws);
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
  prefill();
  return decode();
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
