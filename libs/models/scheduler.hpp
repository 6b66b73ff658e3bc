// Which sequences run in each step.
//
// They start in the order of their arrival, when the KV cache has room for their prompts, and take
// pages as they grow. When there is none left, the youngest gives up its own and waits to be
// computed again. The cache holds a whole context, so the oldest always goes on.
//
// One prompt is read at a time, so that the next can reuse its pages. The exception is a short
// prompt, which overtakes a long one for up to two steps in three.
#pragma once

#include <list>

#include "batch_engine.hpp"
#include "mask_maker.hpp"
#include "sequence.hpp"
#include "token_index.hpp"

namespace snell::models {

class Scheduler {
 public:
  /// `model` must outlive it.
  Scheduler(const LoadedModel& model, int64_t max_batch, int64_t pages,
            std::shared_ptr<distributed::Shards> shards);

  /// Makes what only some sequences need, if this one does. It may run beside any other method.
  void prepare(const SequenceOptions& options);

  // As in BatchedModel, which checks the arguments.
  ModelReport compile(const ModelSearch& search);
  uint64_t add(std::vector<int32_t> prompt, const SequenceOptions& options);
  void cancel(uint64_t number);
  std::vector<NextToken> step();
  void follow() { engine_.follow(); }
  BatchStatus status() const;

 private:
  using Sequences = std::list<Sequence>;

  /// Starts a waiting sequence, if there is room.
  bool admit(Sequences::iterator place);
  void give_tables(Sequence& sequence);
  void vacate(Sequence& sequence);
  void rest_if_idle();
  void advance(Sequence& sequence, int64_t tokens);
  void make_room();
  /// The running sequences with some of their prompt unread, the oldest first. There are at most
  /// two.
  std::vector<Sequence*> readers();
  /// The reader, if any, whose prompt ends in decode's spare rows, which saves a pass over the
  /// weights.
  Sequence* rider();
  /// The sequence whose prompt is read next in this step, which it may admit.
  Sequence* next_reader(bool may_overtake);
  /// Reads up to `budget` tokens, and returns how many it has paid for.
  int64_t read_prompt(Sequence& sequence, int64_t budget, std::vector<NextToken>& tokens);
  /// These two add to `tokens`, and end each sequence that has had its last.
  void prefill(std::vector<NextToken>& tokens);
  void decode(std::vector<NextToken>& tokens);
  void append(Sequence& sequence, NextToken& token);
  void deliver(Sequence& sequence, NextToken token, std::vector<NextToken>& tokens);

  const LoadedModel& model_;
  int64_t max_batch_;
  int64_t pages_;
  BatchEngine engine_;
  BatchSampler sampler_{max_batch_, model_.config, model_.options};
  PagePool pool_{pages_, engine_.page_size()};
  bool is_compiled_ = false;
  TokenIndex token_index_;
  std::optional<MaskMaker> mask_maker_;
  std::once_flag has_masking_;
  std::once_flag has_scoring_;
  Sequences running_;  ///< The oldest first.
  Sequences waiting_;
  uint64_t last_number_ = 0;
  int64_t preemptions_ = 0;
  int steps_overtaken_ = 0;  ///< In a row.
};

}  // namespace snell::models
