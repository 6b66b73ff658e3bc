// A language model that continues many sequences at once. docs/engine.md says how.
//
//   snell::BatchedModel model("HuggingFaceTB/SmolLM2-135M-Instruct");
//   for (const char* text : {"Light is", "Water is"}) {
//     model.add(model.tokenizer()->encode(text), {.max_tokens = 20});
//   }
//   while (!model.is_idle()) {
//     for (const snell::NextToken& next : model.step()) use(next.sequence, next.id);
//   }
#pragma once

#include <map>

#include "snell/language_model.hpp"
#include "snell/tokenizer.hpp"

namespace snell {

struct BatchOptions {
  /// The most sequences in one step; others wait. By default 64 on a GPU and 16 on a CPU.
  std::optional<int64_t> max_batch;
  /// What the KV cache holds for all sequences together, and so no less than the context. By
  /// default a whole context for each, halved until it fits.
  std::optional<int64_t> cache_tokens;
  /// How much of the device's free memory that default may count on, if other models will follow.
  double memory_share = 1;
};

struct SequenceOptions {
  static constexpr int max_alternatives = 20;

  /// By default the model's own limit, or else until the context is full. With 0 the prompt is only
  /// read, and the sequence's one NextToken has no token.
  std::optional<int64_t> max_tokens;
  SamplingOptions sampling;
  std::optional<uint64_t> seed;
  bool ignore_eos = false;  ///< Also ignores the model's stop strings.
  /// Subtracted from the logit of a token that has been generated: the presence penalty once, and
  /// the frequency penalty once for each occurrence.
  std::optional<double> presence_penalty;  ///< Both default to the model's own, or 0.
  std::optional<double> frequency_penalty;
  std::map<int32_t, double> logit_bias;
  /// Asks for each token's log-probability, and for this many of the likeliest tokens.
  std::optional<int> logprobs;
  /// A sequence reuses only what those of its own tenant have left in the KV cache.
  uint32_t tenant = 0;
  /// The answer is one of its texts, unless a limit, a stop string or a stop token cuts it short.
  std::optional<Constraint> constraint;
  /// Asks for the log-probability of each token of the prompt, and for this many of the likeliest
  /// tokens in its place. Such a prompt is computed in full, even if it is in the KV cache.
  std::optional<int> prompt_logprobs;
  /// No EOS or stop token is among this many first tokens, unless a constraint leaves no other.
  int64_t min_tokens = 0;
  /// Each ends the sequence as an EOS does, even with `ignore_eos`.
  std::vector<int32_t> stop_token_ids;
};

struct TokenLogprob {
  float logprob = 0;
  int64_t rank = 0;  ///< One more than the number of likelier tokens.
  std::vector<std::pair<int32_t, float>> alternatives;  ///< The likeliest first.
};

struct NextToken {
  uint64_t sequence = 0;
  int32_t id = 0;
  /// Set on a sequence's last token. Stop means an EOS, a stop token, or one of the model's stop
  /// strings.
  std::optional<FinishReason> finish_reason;
  int64_t reused_tokens = 0;  ///< Prompt tokens that were already in the KV cache.
  /// Set if `logprobs` was given. These are the model's own values, before penalties and sampling.
  float logprob = 0;
  std::vector<std::pair<int32_t, float>> alternatives;
  /// If it is set there is no token, and the sequence has ended for this reason.
  std::optional<std::string> failure;
  bool is_constraint_at_fault = false;  ///< For the failure, and not the model.
  /// Whether it is an EOS or a stop token that ends the sequence, and so no part of the text.
  bool is_eos = false;
  bool has_token = true;  ///< False if `max_tokens` is 0. Then `id` and `logprob` mean nothing.
  /// On a sequence's first NextToken, if asked for: one for each prompt token after the first.
  std::vector<TokenLogprob> prompt_logprobs;
};

struct BatchStatus {
  int64_t running = 0;  ///< Sequences that have room in the KV cache.
  int64_t waiting = 0;
  int64_t used_tokens = 0;      ///< KV cache that running sequences use, in whole pages.
  int64_t cache_tokens = 0;     ///< The KV cache's capacity.
  int64_t preemptions = 0;      ///< How often a sequence was evicted, to be recomputed later.
  int64_t drafted_tokens = 0;   ///< Guessed ahead, and checked by the model.
  int64_t accepted_tokens = 0;  ///< Of those, the ones that were right.
};

/// Use it from one thread at a time. Const methods other than `is_idle` and `status` may also be
/// called from other threads meanwhile.
class BatchedModel {
 public:
  /// `options.context` is the most tokens in one sequence.
  explicit BatchedModel(std::string_view model, const ModelOptions& options = {},
                        const BatchOptions& batch = {});
  BatchedModel(BatchedModel&&) noexcept;
  BatchedModel& operator=(BatchedModel&&) noexcept;
  ~BatchedModel();

  /// Compiles now what `step` would compile on first use, and searches if given a budget. No
  /// sequence may have been added. It reports on the largest batch.
  ModelReport compile(const ModelSearch& search = {});

  /// With `ModelOptions::shards`, every rank constructs the model with the same options. Rank 0
  /// then uses it, and each other rank calls only this, which returns when rank 0's model is
  /// destroyed. After an error in a program the ranks are out of step: every step throws, and a
  /// rank must exit with a status other than 0, so that mpirun ends the others.
  void follow();

  /// Throws the Error that `add` would. The first call with a constraint, and the first with
  /// `prompt_logprobs`, compile programs, so a server calls it off the thread that steps.
  void check(std::span<const int32_t> prompt, const SequenceOptions& options) const;
  /// Queues a sequence, and returns its number.
  uint64_t add(std::vector<int32_t> prompt, const SequenceOptions& options = {});
  /// Ends a sequence and frees its part of the KV cache. A sequence that has already ended is
  /// ignored.
  void cancel(uint64_t sequence);
  /// Reads a chunk of the waiting prompts, then gives the next tokens of the sequences whose
  /// prompts have been read. Each gets one, or several in order if drafts were right. A few may get
  /// none, if a smaller batch is faster, and then go first in the next step. If it throws, every
  /// sequence has been cancelled.
  std::vector<NextToken> step();
  bool is_idle() const;
  BatchStatus status() const;

  const std::optional<Tokenizer>& tokenizer() const;
  std::optional<ChatTemplate> chat_template() const;
  /// The model's own stop strings, which end a sequence. Give them to a TextStream to cut them from
  /// its text.
  const std::vector<std::string>& stop_strings() const;
  Device device() const;
  int64_t context() const;
  int64_t vocabulary_size() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace snell
