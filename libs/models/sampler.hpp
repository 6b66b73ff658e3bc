// Choosing a token for each row of a batch's logits, each by its own settings, on the device.
//
// Penalties, masks, filters and log-probabilities are programs of their own, so a step pays only
// for what one of its rows asks for. Each is compiled on first use, if not before.
#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <span>

#include "engine.hpp"
#include "sampling.hpp"
#include "snell/batched_model.hpp"

namespace snell::models {

inline constexpr int64_t largest_batch = 1024;

struct Draw {
  Sampling sampling;
  uint64_t seed = 0;
  int64_t position = 0;  ///< With the seed, it decides the noise: the batch plays no part.
  float presence_penalty = 0;
  float frequency_penalty = 0;
  /// The sequence's row in the tables of biases and counts. Row 0 has only zeros.
  int32_t table_row = 0;
  /// A token of the answer that the counts do not have yet. The draw adds it, for good.
  std::optional<int32_t> uncounted;
  std::optional<int> logprobs;
  /// The drafted tokens before this row's place. They are counted for this draw alone.
  std::span<const int32_t> drafts;
};

class Sampler {
 public:
  /// `engine` must outlive it.
  Sampler(const Engine& engine, int64_t max_batch);

  /// What any draw can use, but for masks.
  void compile();
  /// The least that such draws need.
  void compile(const Filters& filters, bool has_tables);
  /// These two are for masks, and for `score`. They may run while another thread samples.
  void compile_masking();
  void compile_ranking(int alternatives);
  /// These two write a row, from 1 to `max_batch`, of a table of `TokenHistory`.
  void set_biases(int32_t row, const std::vector<float>& values) {
    write_row(biases_, row, values);
  }
  void set_counts(int32_t row, const std::vector<float>& values) {
    write_row(counts_, row, values);
  }
  /// Starts to choose tokens, which go into `Engine::chosen` too. The function that is returned
  /// waits for their ids and log-probabilities. `logits` is on the device, with a row for each
  /// draw. `masks` is on the host, with a row of bits for each: the tokens that its constraint
  /// allows.
  std::function<std::vector<NextToken>()> start(const Buffer& logits, std::span<const Draw> draws,
                                                const std::optional<Buffer>& masks);
  /// Of each of `ids`, under its row of `logits`.
  std::vector<TokenLogprob> score(const Buffer& logits, std::span<const int32_t> ids,
                                  int alternatives);

 private:
  /// A program that the first thread to ask for it compiles.
  struct OnFirstUse {
    std::mutex mutex;
    std::atomic<bool> is_ready = false;
    Program program;
  };
  const Program& compiled(OnFirstUse& own, const std::function<Graph()>& make_graph);

  /// The programs that choose. `Filtering` has the filters that need no threshold, and the next two
  /// are bits to add to it.
  enum Variant {
    Greedy,
    Noisy,
    Filtering,
    TopK = 1,
    TopP = 2,
    AllFilters = Filtering + TopK + TopP
  };
  static int variant_for(const Filters& filters);
  /// Whether one variant does all that another does.
  static bool covers(int variant, int other);

  Tensor logits_input(Graph& graph) const;
  const Program& penalising();
  const Program& masking();
  const Program& choosing(int variant);
  const Program& scoring();
  const Program& ranking();  ///< Finds only the likeliest alternative, which is far cheaper.
  Buffer settings_of(std::span<const Draw> draws) const;
  void write_row(const Buffer& table, int32_t row, const std::vector<float>& values);

  const Engine& engine_;
  int64_t max_batch_;
  int64_t vocabulary_ = engine_.model().config.vocabulary;
  Device device_ = engine_.model().options.device.value();
  /// Each is allocated along with the program that uses it.
  Buffer biases_, counts_, penalised_, masked_;
  OnFirstUse penalising_, masking_, scoring_, ranking_;
  std::array<OnFirstUse, AllFilters + 1> choosing_;
};

}  // namespace snell::models
