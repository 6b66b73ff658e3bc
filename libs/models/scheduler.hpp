// Which sequences run in each step.
//
// They start in the order of their arrival, when the KV cache has room for their prompts, and take
// pages as they grow. When there is none left, the youngest gives up its own and waits to be
// computed again. The cache holds a whole context, so the oldest always goes on.
//
// One prompt is read at a time, so that the next can reuse its pages. The exception is a short
// prompt, which overtakes a long one for up to two steps in three.
//
// scheduler.cpp admits sequences and reads their prompts. decoding.cpp makes their tokens.
#pragma once

#include <deque>
#include <list>

#include "mask_maker.hpp"
#include "step_planner.hpp"
#include "token_index.hpp"

namespace snell::models {

class Scheduler {
 public:
  /// `model` must outlive it.
  Scheduler(const LoadedModel& model, EngineSetup setup);

  Engine& engine() { return engine_; }
  const StepTimes& step_times() const { return planner_.times(); }
  /// In place of the measured ones, once it is compiled.
  void assume_step_times(StepTimes times) { planner_.set_times(std::move(times)); }
  /// Makes what only some sequences need, if this one does. It may run beside any other method.
  void prepare(const SequenceOptions& options);
  /// Compiles what is missing for any sequence, or for those with `only` these options.
  void compile(const std::optional<SequenceOptions>& only);
  /// The same, and then a search if there is a budget.
  ModelReport compile(const std::optional<SequenceOptions>& only, const ModelSearch& search);

  // As in BatchedModel, which checks the arguments.
  uint64_t add(std::vector<int32_t> prompt, const SequenceOptions& options);
  void cancel(uint64_t number);
  std::vector<NextToken> step();
  bool is_idle() const { return running_.empty() && waiting_.empty(); }
  BatchStatus status() const;

  /// The time that all prefills have taken.
  double prefill_seconds() const { return prefill_seconds_; }
  /// It must be idle. They are NaN if a key or a value is not finite.
  std::vector<float> logits_after(std::vector<int32_t> ids);

 private:
  using Sequences = std::list<Sequence>;

  /// A step of decode that has been started.
  struct Flight {
    struct Part {
      Sequence* sequence;           ///< Null once it has ended.
      std::vector<int32_t> drafts;  ///< Each has a row, after the sequence's own.
      int64_t prompt_rows = 0;      ///< These come after all the rows that are sampled.
    };
    std::vector<Part> parts;
    bool has_run = false;     ///< Whether the last part's prompt is a run, and not rows.
    bool asks_model = false;  ///< For the drafts.
    ModelOutput output;
    std::vector<std::optional<std::string>> mask_failures;  ///< By sampled row.
  };

  bool is_recurrent() const { return model_.config.is_recurrent(); }
  /// The tokens that a waiting sequence can take from the cache, in whole pages.
  int64_t reusable_tokens(const Sequence& sequence) const;
  void time_steps();
  Sequence make_sequence(std::vector<int32_t> prompt, const SequenceOptions& options);
  /// Starts a waiting sequence, if there is room.
  bool admit(Sequences::iterator place);
  void give_tables(Sequence& sequence);
  void vacate(Sequence& sequence);
  void cancel_all();
  void advance(Sequence& sequence, int64_t tokens);
  void make_room();
  /// The running sequences with some of their prompt unread, the oldest first.
  std::vector<Sequence*> readers();
  /// The readers whose prompts end in the next step of decode, which saves a pass over the weights.
  struct Riders {
    std::vector<Sequence*> in_rows;  ///< In its spare rows.
    Sequence* in_run = nullptr;      ///< In a mixed step.

    bool empty() const { return in_rows.empty() && !in_run; }
  };
  Riders riders();
  /// The sequence whose prompt is read next in this step, which it may admit.
  Sequence* next_reader(bool may_overtake);
  /// Where a recurrent state is worth keeping: where the prompt parts from an earlier one, and then
  /// after its last whole page, for the next turn of a chat.
  int64_t next_snapshot(const Sequence& sequence) const;
  /// Reads up to `budget` tokens, and returns how many it has paid for.
  int64_t read_prompt(Sequence& sequence, int64_t budget, std::vector<NextToken>& tokens);
  /// These two add to `tokens`, and end each sequence that has had its last.
  void prefill(std::vector<NextToken>& tokens);
  void decode(std::vector<NextToken>& tokens);
  void deliver(Sequence& sequence, NextToken token, std::vector<NextToken>& tokens);
  const char* cache_failure() const;

  /// The sequences that can take their next row now. Those that were left out of a step most
  /// recently come first.
  std::vector<Sequence*> decoders();
  void launch_step();
  /// Queues the step after the one that is being sampled, if that needs nothing from the host.
  void launch_ahead();
  void launch(Flight flight, std::span<Sequence* const> left_out);
  std::function<std::vector<NextToken>()> start_sampling(Flight& flight);
  void land(const Flight& flight, std::vector<NextToken> drawn, std::vector<NextToken>& tokens);
  void append(Sequence& sequence, NextToken& token);
  /// After a step in which the sequence gained a token, and `accepted` drafts.
  void update_tables(Sequence& sequence, size_t accepted);

  const LoadedModel& model_;
  EngineSetup setup_;
  Engine engine_{model_, setup_};
  Sampler sampler_{engine_, setup_.max_batch};
  PagePool pool_{setup_.pages, engine_.page_size(), setup_.is_private && !is_recurrent()};
  StatePool states_{setup_.max_batch};
  StepPlanner planner_{engine_, setup_};
  TokenIndex token_index_;
  std::optional<MaskMaker> mask_maker_;
  std::once_flag has_masking_;
  std::once_flag has_scoring_;
  Sequences running_;  ///< The oldest first.
  Sequences waiting_;
  bool lacks_room_ = false;     ///< For a waiting sequence, with none freed since.
  std::deque<Flight> flights_;  ///< At most two, and between steps at most one.
  uint64_t last_number_ = 0;
  int64_t launches_ = 0;
  int64_t preemptions_ = 0, drafted_ = 0, accepted_ = 0;
  int steps_overtaken_ = 0;  ///< In a row.
  double prefill_seconds_ = 0;
};

}  // namespace snell::models
