// Which sequences run in each step.
//
// They start in the order of their arrival, when the KV cache has room for their prompts, and take
// pages as they grow. When there is none left, the youngest gives up its own and waits to be
// computed again. The cache holds a whole context, so the oldest always goes on.
#pragma once

#include <list>

#include "answer_rules.hpp"
#include "batch_engine.hpp"
#include "batch_sampler.hpp"
#include "page_pool.hpp"

namespace snell::models {

class Scheduler {
 public:
  /// `model` must outlive it.
  Scheduler(const LoadedModel& model, int64_t max_batch, int64_t pages);

  // As in BatchedModel, which checks the arguments.
  ModelReport compile(const ModelSearch& search);
  uint64_t add(std::vector<int32_t> prompt, const SequenceOptions& options);
  void cancel(uint64_t number);
  std::vector<NextToken> step();
  BatchStatus status() const;

 private:
  struct Sequence {
    uint64_t number = 0;
    SequenceOptions options;
    AnswerRules rules;
    Draw draw;
    std::vector<int32_t> tokens;  ///< The prompt, then the answer. Decode takes the last.
    int64_t prompt_tokens = 0;
    int64_t computed = 0;  ///< Tokens whose keys and values are in its pages.
    std::optional<int64_t> reused;
    PageTable table;
    std::optional<TextStream> text;  ///< Watches for the model's stop strings, if it has any.

    int64_t unread() const { return std::ssize(tokens) - 1 - computed; }
    bool needs_tables() const {
      return rules.has_biases() || draw.sampling.repetition_penalty != 1 ||
             draw.presence_penalty != 0 || draw.frequency_penalty != 0;
    }
  };
  using Sequences = std::list<Sequence>;

  bool admit();
  void give_tables(Sequence& sequence);
  void vacate(Sequence& sequence);
  void advance(Sequence& sequence, int64_t tokens);
  void make_room();
  /// Whether decode has spare rows for the rest of its prompt, which saves a pass over the weights.
  bool fits_in_decode(const Sequence& sequence) const;
  /// Adds a failure to `tokens` for each sequence that ends here.
  void prefill(std::vector<NextToken>& tokens);
  std::vector<NextToken> decode();
  void append(Sequence& sequence, NextToken& token);

  const LoadedModel& model_;
  int64_t max_batch_;
  int64_t pages_;
  BatchEngine engine_{model_, max_batch_, pages_};
  BatchSampler sampler_{max_batch_, model_.config, model_.options};
  PagePool pool_{pages_, engine_.page_size()};
  bool is_compiled_ = false;
  /// The oldest first. Only the last that runs can have some of its prompt unread.
  Sequences running_;
  Sequences waiting_;
  uint64_t last_number_ = 0;
  int64_t preemptions_ = 0;
};

}  // namespace snell::models
