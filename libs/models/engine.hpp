// A model's programs, and the state on the device that they share.
//
// Prefill takes a run of tokens of any length up to a chunk, and only fills the KV cache. Decode
// has no inputs and no symbols: it reads the pending token from the state, and leaves the next one
// there. A GPU has two of each, since the kernels that suit a short prompt or context are far from
// those that suit a long one. All are compiled at once, so that no length causes a compile.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "answer_rules.hpp"
#include "decoder.hpp"
#include "sampling.hpp"

namespace snell::models {

class Engine {
 public:
  /// `options` are for every program, and must name the device.
  Engine(Config config, Weights weights, DType dtype, int64_t context, CompileOptions options,
         std::shared_ptr<distributed::Shards> shards = {});

  const distributed::Shards* shards() const { return shards_.get(); }
  /// For all the programs, if there are shards and they have no split yet.
  void choose_split(std::chrono::duration<double> search = {});

  const Config& config() const { return config_; }
  const Weights& weights() const { return weights_; }
  const Device& device() const { return device_; }
  int64_t context() const { return context_; }
  /// Whether the KV cache has no room for the pending token.
  bool is_full() const { return std::ssize(cached_) == context_; }

  /// Chooses the variant of decode, and sets the values that it reads.
  void set_sampling(const Sampling& sampling, const AnswerRules& rules, uint64_t seed,
                    bool has_mask = false);
  /// The tokens that the next decode may choose, if it has a mask. It then never runs ahead.
  void set_mask(std::span<const uint32_t> mask) { mask_.write(mask.data(), mask_.bytes()); }
  /// Compiles what is missing of prefill and, if it is wanted, of decode.
  void compile(bool decoding = true);
  /// On the longest prefill, and on the decode for `position`. They must have been compiled.
  ModelReport report(int64_t position);
  /// The same, with every kernel timed. Empties the KV cache.
  ModelReport measure(int64_t position);
  /// Compiles the programs anew, searching. Empties the KV cache.
  ModelReport search(const ModelSearch& search);

  std::vector<ModelGraph> graphs() const;

  /// Puts all of `prompt` but its last token into the KV cache, and makes that one pending. Returns
  /// how many tokens were not there already. The prompt must fit, and must not be empty.
  int64_t prefill(std::span<const int32_t> prompt);
  /// Writes the tables of biases and counts for `prompt`, if the variant of decode reads them.
  void start_answer(AnswerRules& rules, std::span<const int32_t> prompt);
  /// Consumes the pending token, and returns the one that is pending now. If `may_go_on`, the
  /// device need not wait for the host before the step after, and only `decode` or `prefill` may
  /// follow.
  int32_t decode(AnswerRules& rules, bool may_go_on);
  /// The logits that follow the pending token, which stays pending.
  std::vector<float> logits();
  /// Of each of `ids` but the first. They must fit, and replace what the KV cache holds.
  std::vector<float> log_likelihoods(std::span<const int32_t> ids);

 private:
  /// By the most tokens that each can take, or have in the cache.
  using Programs = std::map<int64_t, Program>;

  /// What a variant of decode has compiled in.
  struct Variant {
    Filters filters;
    bool has_tables = false;  ///< Whether it applies biases and the repetition penalty.
    bool has_mask = false;

    auto operator<=>(const Variant&) const = default;
  };

  Programs& decodes();
  /// The inputs of decode. It has some only for a mask, and for the tables of a model that is
  /// split.
  Buffers decode_inputs() const;
  /// Counts `token`, and applies the tables to the logits that follow it.
  Tensor apply_tables(const Tensor& logits, const Tensor& token) const;
  /// Empties the KV cache, where a masked NaN would spoil the answers to later prompts too.
  void wipe_cache();
  Program build(const Graph& graph, const CompileOptions& options);
  /// Adds an input of up to `chunk` tokens and the model to `graph`, and returns the logits.
  Tensor prefill_logits(Graph& graph, int64_t chunk) const;
  Graph prefill_graph(int64_t chunk) const;
  Graph scoring_graph(int64_t chunk) const;
  Graph decode_graph(int64_t reach) const;
  Graph logits_graph() const;
  int64_t typical_tokens(int64_t chunk) const;
  /// Fills the KV cache anew if the pending token makes the sequence long. Returns whether the
  /// cache will suit the step after too.
  bool recompute_if_long();

  Config config_;
  Weights weights_;
  int64_t context_;
  CompileOptions options_;
  Device device_ = options_.device.value();
  std::shared_ptr<distributed::Shards> shards_;

  ContextMemory memory_;
  Buffer token_{DType::I32, {1}, device_};
  Buffer position_{DType::I32, {}, device_};
  Buffer seed_{DType::I64, {}, device_};
  Buffer temperature_{DType::F32, {}, device_};
  Buffer top_k_{DType::F32, {}, device_};
  Buffer top_p_{DType::F32, {}, device_};
  Buffer min_p_{DType::F32, {}, device_};
  Buffer repetition_penalty_{DType::F32, {}, device_};
  Buffer biases_{DType::F32, {config_.vocabulary}, device_};
  Buffer counts_{DType::F32, {config_.vocabulary}, device_};
  Buffer mask_{DType::I32, {mask_words(config_.vocabulary)}};

  std::vector<int32_t> cached_;  // the tokens whose keys and values are in the cache
  bool cached_as_long_ = false;  // whether they were computed for a sequence that is_long
  int32_t pending_ = 0;
  Variant variant_;
  std::function<Buffers()> next_step_;

  bool on_gpu_ = !device_.is_cpu();
  Programs prefills_;
  std::map<Variant, Programs> decodes_;
  Program logits_;
  Program scoring_;
};

}  // namespace snell::models
