#include "scheduler.hpp"

#include <algorithm>
#include <cmath>
#include <future>
#include <utility>

#include "draft_model.hpp"

namespace snell::models {
namespace {

/// A long prompt gives way for this many steps in a row. A short one is what they can read.
constexpr int most_steps_overtaken = 2;

}  // namespace

Scheduler::Scheduler(const LoadedModel& model, EngineSetup setup)
    : model_(model), setup_(std::move(setup)) {}

void Scheduler::time_steps() {
  if (engine_.sizes().size() > 1) planner_.set_times(find_step_times(engine_));
}

void Scheduler::compile(const std::optional<SequenceOptions>& only) {
  const std::optional<Sequence> like =
      only ? std::optional(make_sequence({0}, *only)) : std::nullopt;
  std::future<void> sampler = std::async(std::launch::async, [&] {
    like ? sampler_.compile(like->draw.sampling.filters, like->needs_tables()) : sampler_.compile();
  });
  engine_.compile();
  sampler.get();
  if (DraftModel* draft = planner_.draft_model())
    draft->compile(like ? std::optional(like->draw.sampling) : std::nullopt);
  if (step_times().by_size.empty()) time_steps();
  if (is_idle()) engine_.rest();
}

ModelReport Scheduler::compile(const std::optional<SequenceOptions>& only,
                               const ModelSearch& search) {
  if (setup_.is_private) engine_.choose_split(search.budget);
  compile(only);
  if (search.budget.count() > 0) {
    if (engine_.search(search)) time_steps();
    engine_.rest();
  }
  return engine_.report(search.position, search.measure && setup_.is_private);
}

void Scheduler::prepare(const SequenceOptions& options) {
  if (options.constraint) {
    token_index_.get(model_.tokenizer, model_.config, options.ignore_eos);
    std::call_once(has_masking_, [this] {
      sampler_.compile_masking();
      mask_maker_.emplace(engine_.sizes().back(), model_.config.vocabulary);
    });
  }
  if (options.prompt_logprobs) {
    std::call_once(has_scoring_, [this] { engine_.compile_scoring(); });
    sampler_.compile_ranking(*options.prompt_logprobs);
  }
}

Sequence Scheduler::make_sequence(std::vector<int32_t> prompt, const SequenceOptions& options) {
  const int64_t length = std::ssize(prompt);
  const GenerationConfig& own = model_.config.generation;
  Sequence sequence{.options = options,
                    .rules = {model_.config, length, options},
                    .tokens = std::move(prompt),
                    .prompt_tokens = length,
                    .table = {.tenant = options.tenant, .is_long = engine_.is_long(length)}};
  // A model whose generation settings are refused can still read a prompt.
  if (!sequence.wants_answer()) return sequence;
  sequence.draw = {.sampling = resolve_sampling(options.sampling, model_.config),
                   .seed = options.seed ? *options.seed : fresh_seed(),
                   .presence_penalty =
                       static_cast<float>(options.presence_penalty.value_or(own.presence_penalty)),
                   .frequency_penalty = static_cast<float>(
                       options.frequency_penalty.value_or(own.frequency_penalty)),
                   .logprobs = options.logprobs};
  std::ranges::sort(sequence.options.stop_token_ids);
  return sequence;
}

int64_t Scheduler::reusable_tokens(const Sequence& sequence) const {
  std::vector<uint64_t> serials = pool_.reusable(sequence.table, sequence.reusable());
  while (is_recurrent() && !serials.empty() && !states_.has_snapshot(serials.back()))
    serials.pop_back();
  return std::ssize(serials) * engine_.page_size();
}

uint64_t Scheduler::add(std::vector<int32_t> prompt, const SequenceOptions& options) {
  Sequence sequence = make_sequence(std::move(prompt), options);
  const std::vector<std::string>& stops = model_.config.generation.stop_strings;
  if (!stops.empty() && !options.ignore_eos) {
    sequence.text.emplace(model_.tokenizer.value(), stops, sequence.tokens);
  }
  if (options.constraint) {
    sequence.matcher = std::make_unique<constraint::Matcher>(
        *options.constraint, token_index_.get(model_.tokenizer, model_.config, options.ignore_eos),
        sequence.tokens.back());
  }
  const int64_t to_read = sequence.unread() - reusable_tokens(sequence);
  sequence.is_short = to_read <= most_steps_overtaken * engine_.chunk();
  if (waiting_.empty()) lacks_room_ = false;
  return waiting_.emplace_back(std::move(sequence)).number = ++last_number_;
}

void Scheduler::cancel(uint64_t number) {
  for (Sequences* list : {&running_, &waiting_}) {
    const auto found = std::ranges::find(*list, number, &Sequence::number);
    if (found == list->end()) continue;
    for (Flight& flight : flights_) {
      for (Flight::Part& part : flight.parts) {
        if (part.sequence == &*found) part.sequence = nullptr;
      }
    }
    vacate(*found);
    if (found->matcher) mask_maker_->discard(std::move(found->matcher));
    list->erase(found);
  }
  if (running_.empty()) flights_.clear();
  if (is_idle()) engine_.rest();
}

void Scheduler::cancel_all() {
  flights_.clear();
  running_.splice(running_.end(), waiting_);
  for (Sequence& sequence : running_) vacate(sequence);
  running_.clear();
}

void Scheduler::vacate(Sequence& sequence) {
  pool_.release(sequence.table, std::span(sequence.tokens).first(sequence.computed));
  states_.release(sequence.states);
  sequence.draw.table_row = 0;
  sequence.draw.uncounted.reset();
  lacks_room_ = false;
}

const char* Scheduler::cache_failure() const {
  if (model_.cache_dtype != model_.dtype)
    return "the model's keys or values are not finite, or too large for a KV cache in fp8";
  return "the model's keys or values are not finite: its weights are damaged, or it overflows in "
         "this dtype";
}

bool Scheduler::admit(Sequences::iterator place) {
  if (place == waiting_.end() || std::ssize(running_) == setup_.max_batch) return false;
  Sequence& sequence = *place;
  sequence.table.is_long = engine_.is_long(std::ssize(sequence.tokens));
  const std::span<const int32_t> known = sequence.reusable();
  if (is_recurrent())
    sequence.fork = std::ssize(pool_.reusable(sequence.table, known)) * engine_.page_size();
  sequence.computed =
      pool_.reuse(sequence.table, is_recurrent() ? known.first(reusable_tokens(sequence)) : known);
  const bool resumes = is_recurrent() && sequence.computed > 0;
  states_.admit(sequence.states,
                resumes ? std::optional(pool_.last_serial(sequence.table)) : std::nullopt);
  // With a spare page for each that runs, it is not put out again at once.
  if (!pool_.grow(sequence.table, std::ssize(sequence.tokens), std::ssize(running_))) {
    vacate(sequence);
    lacks_room_ = true;
    return false;
  }
  if (sequence.is_being_scored()) sequence.prompt_logprobs.resize(sequence.computed);
  if (!sequence.reused) sequence.reused = sequence.computed;
  if (sequence.wants_answer() && sequence.needs_tables()) give_tables(sequence);
  sequence.last_sat_out = launches_;
  running_.splice(running_.end(), waiting_, place);
  return true;
}

void Scheduler::give_tables(Sequence& sequence) {
  std::vector<bool> taken(setup_.max_batch + 1);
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

Scheduler::Riders Scheduler::riders() {
  Riders found;
  if (is_recurrent()) return found;  // A step can take only one token into each state.
  int64_t spare_rows = setup_.max_batch - std::ssize(running_);
  for (Sequence* reader : readers()) {
    if (!reader->wants_answer() || reader->is_being_scored()) continue;
    // Each row reads the sequence's keys for itself, which a longer prompt would not repay.
    if (reader->unread() <= std::min(spare_rows, engine_.page_size())) {
      spare_rows -= found.in_rows.emplace_back(reader)->unread();
    } else if (!found.in_run && reader->unread() <= engine_.mixed_chunk()) {
      found.in_run = reader;
    }
  }
  return found;
}

Sequence* Scheduler::next_reader(bool may_overtake) {
  while (true) {
    std::vector<Sequence*> reading = readers();
    int64_t rows = std::ssize(running_);
    const Riders riding = riders();
    std::erase(reading, riding.in_run);
    for (Sequence* rider : riding.in_rows) {
      std::erase(reading, rider);
      rows += rider->unread();
    }
    // One more sequence must not take a row that a rider needs.
    const bool may_admit = rows < setup_.max_batch;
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

int64_t Scheduler::next_snapshot(const Sequence& sequence) const {
  if (sequence.fork > sequence.computed) return sequence.fork;
  return (std::ssize(sequence.tokens) - 1) / engine_.page_size() * engine_.page_size();
}

int64_t Scheduler::read_prompt(Sequence& sequence, int64_t budget, std::vector<NextToken>& tokens) {
  const bool scores = sequence.is_being_scored();
  const int64_t page = engine_.page_size();
  // The start of a page that was taken over is computed again.
  const int64_t again = sequence.computed % page, start = sequence.computed - again;
  int64_t count =
      std::min({again + sequence.unread(), budget, scores ? engine_.scoring_chunk() : budget});
  const int64_t wanted = is_recurrent() ? next_snapshot(sequence) - start : 0;
  const bool keeps_state = wanted > 0 && wanted <= count;
  if (keeps_state) count = wanted;
  const std::span<const int32_t> rest = std::span(sequence.tokens).subspan(start);
  const auto [logits, clamped] = engine_.prefill({rest.first(count),
                                                  start,
                                                  sequence.table.pages,
                                                  sequence.table.is_long,
                                                  {},
                                                  states_.step(sequence.states, keeps_state)},
                                                 scores);
  const char* failure = std::ranges::count(clamped(), 1) > 0 ? cache_failure() : nullptr;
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
    advance(sequence, count - again);
    if (keeps_state) states_.name(sequence.states, pool_.last_serial(sequence.table));
  }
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

std::vector<NextToken> Scheduler::step() try {
  std::vector<NextToken> tokens;
  if (flights_.empty()) {
    const auto start = std::chrono::steady_clock::now();
    make_room();
    prefill(tokens);
    prefill_seconds_ +=
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  decode(tokens);
  return tokens;
} catch (...) {
  cancel_all();
  throw;
}

std::vector<float> Scheduler::logits_after(std::vector<int32_t> ids) try {
  std::vector<float> spoilt(model_.config.vocabulary, NAN);
  const uint64_t number = add(std::move(ids), {.max_tokens = 0, .ignore_eos = true});
  admit(waiting_.begin());
  Sequence& sequence = running_.front();
  for (std::vector<NextToken> failures; sequence.unread() > 0;) {
    read_prompt(sequence, engine_.chunk(), failures);
    if (!failures.empty()) return spoilt;
  }
  const Cursor last{std::span(sequence.tokens).last(1),
                    sequence.computed,
                    sequence.table.pages,
                    sequence.table.is_long,
                    {},
                    states_.step(sequence.states)};
  const auto [logits, clamped] = engine_.decode({&last, 1});
  cancel(number);
  return clamped()[0] ? spoilt : logits.values<float>();
} catch (...) {
  cancel_all();
  throw;
}

BatchStatus Scheduler::status() const {
  return {std::ssize(running_),
          std::ssize(waiting_),
          (setup_.pages - pool_.available()) * engine_.page_size(),
          setup_.pages * engine_.page_size(),
          preemptions_,
          drafted_,
          accepted_};
}

}  // namespace snell::models
