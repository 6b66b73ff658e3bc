// A model's programs over a paged KV cache.
//
// Prefill takes whole pages of one sequence. Decode takes one token of each of several, padded to
// one of a few sizes of batch, so that a GPU replays a recording. What changes from step to step
// goes in as one input, and the logits stay on the device.
#pragma once

#include <map>
#include <span>

#include "decoder.hpp"
#include "loaded_model.hpp"
#include "orders.hpp"

namespace snell::models {

/// Where a sequence stands.
struct Cursor {
  std::span<const int32_t> tokens;  ///< Those to be computed.
  int64_t position = 0;             ///< Of the first.
  std::span<const int32_t> pages;   ///< Of the whole sequence.
  bool is_long = false;             ///< As in ContextMemory.
};

struct ModelOutput {
  Buffer logits;  ///< On the device, until the next step.
  /// For each row, 1 if a key or a value of its token was not finite, which spoils its sequence.
  std::vector<int32_t> clamped;
};

class BatchEngine {
 public:
  static int64_t page_size_on(const Device& device);

  /// `model` must outlive it. Page 0 comes on top of `pages`.
  BatchEngine(const LoadedModel& model, int64_t max_batch, int64_t pages,
              std::shared_ptr<distributed::Shards> shards);

  int64_t page_size() const { return page_size_; }
  bool is_long(int64_t tokens) const { return memory_.is_long(tokens); }
  /// The most tokens in a prefill, in whole pages.
  int64_t chunk() const { return longest_prefill_.tokens; }
  /// Shorter on a GPU, since the logits of each token are kept.
  int64_t scoring_chunk() const { return scoring_.tokens; }
  /// A search spoils nothing in the KV cache.
  ModelReport compile(const ModelSearch& search);
  /// For a prefill with logits. It may run while another thread uses the other programs.
  void compile_scoring();

  /// The position is at the start of a page. The rest of the last page is overwritten too.
  /// `with_logits` takes at most `scoring_chunk` tokens.
  ModelOutput prefill(const Cursor& cursor, bool with_logits);
  /// Takes one token of each, and returns a row for each. Several may be of one sequence, and each
  /// then sees the earlier ones.
  ModelOutput decode(std::span<const Cursor> cursors);

  /// On rank 0, when no step is about to come.
  void rest() { followers_.rest(); }
  /// On the other ranks: does as rank 0's engine does, until that is destroyed.
  void follow();

 private:
  int64_t pages_for(int64_t tokens) const { return (tokens + page_size_ - 1) / page_size_; }
  /// Prefill's table grows by this many pages. Each new length makes a GPU record again.
  int64_t table_step() const { return on_gpu_ ? 32 : 16; }
  Graph prefill_graph(const ProgramKey& key) const;
  Graph decode_graph(const ProgramKey& key) const;
  Graph graph_of(const ProgramKey& key) const;
  Buffers prefill_inputs(const Cursor& cursor) const;
  Buffers decode_inputs(std::span<const Cursor> cursors, const ProgramKey& key) const;
  void search(const ModelSearch& search);
  void require_scoring() const;

  using OnProgress = std::function<bool(const SearchProgress&)>;
  /// These two are what every rank does for an order.
  void build(const Order& order, const OnProgress& on_progress = {});
  ModelOutput run(const Order& order) const;
  void build_on_all_ranks(const Order& order, const OnProgress& on_progress = {});
  /// Of the padded rows, the result has the first `rows`.
  ModelOutput run_on_all_ranks(const Order& order, int64_t rows);

  const LoadedModel& model_;
  std::shared_ptr<distributed::Shards> shards_;
  Device device_ = model_.options.device.value();
  bool on_gpu_ = !device_.is_cpu();
  int64_t page_size_ = page_size_on(device_);
  ContextMemory memory_;
  Buffer logits_;
  Buffer prompt_logits_;
  std::map<ProgramKey, Program> programs_;  ///< Its keys never change.
  ProgramKey fullest_decode_;
  ProgramKey longest_prefill_;
  ProgramKey scoring_;
  std::string why_no_scoring_;  ///< Set if some rank had no memory for it.
  Followers followers_;
};

/// The first `count` rows of a matrix on `device`, in the same memory.
Buffer first_rows(const Buffer& matrix, int64_t count, const Device& device);

}  // namespace snell::models
