// A model's programs over a paged KV cache.
//
// Prefill takes whole pages of one sequence. Decode takes rows of one token each, padded to one of
// a few sizes, so that a GPU replays a recording. What changes from step to step goes in as one
// input, and the logits stay on the device. A mixed step is decode's rows and then a run of a
// prompt, in one pass over the weights.
#pragma once

#include <map>
#include <span>

#include "decoder.hpp"
#include "loaded_model.hpp"
#include "orders.hpp"
#include "state_pool.hpp"

namespace snell::models {

/// The most tokens that one step checks for a sequence, beside the one that is certain.
inline constexpr int64_t most_drafts = 7;

struct EngineSetup {
  int64_t max_batch = 1;
  int64_t pages = 0;  ///< Page 0 comes on top of these.
  std::shared_ptr<distributed::Shards> shards;
  /// Whether it has one caller, who waits for each answer. Every rank then makes the same calls.
  /// Otherwise rank 0 leads, and the others follow.
  bool is_private = false;
  bool steps_as_gpu = false;  ///< On a CPU that gains nothing, and is for tests.
};

/// Where a sequence stands.
struct Cursor {
  std::span<const int32_t> tokens;  ///< Those to be computed.
  int64_t position = 0;             ///< Of the first.
  std::span<const int32_t> pages;   ///< Of the whole sequence.
  bool is_long = false;             ///< As in ContextMemory.
  /// For decode, in place of `tokens`: the row of `Engine::chosen` that will hold the token.
  std::optional<int32_t> chosen_row;
  StateSlots slots;  ///< In a recurrent model.
};

struct ModelOutput {
  Buffer logits;  ///< On the device, until the next step.
  /// Waits for the run. For each row, gives 1 if a key or a value of its token was not finite,
  /// which spoils its sequence.
  std::function<std::vector<int32_t>()> clamped;
};

class Engine {
 public:
  static int64_t page_size_on(const Device& device);

  /// `model` must outlive it.
  Engine(const LoadedModel& model, EngineSetup setup);

  const LoadedModel& model() const { return model_; }
  int64_t page_size() const { return page_size_; }
  bool is_long(int64_t tokens) const { return memory_.is_long(tokens); }
  /// The most tokens in a prefill, in whole pages.
  int64_t chunk() const { return longest_prefill_.tokens; }
  /// Shorter, since the logits of each token are kept.
  int64_t scoring_chunk() const { return scoring_.tokens; }
  /// The most tokens of a prompt that decode can take beside its rows; 0 if it takes none.
  int64_t mixed_chunk() const { return mixed_.tokens; }
  /// The numbers of rows that decode is padded to, in rising order.
  const std::vector<int64_t>& sizes() const { return sizes_; }
  /// Where the sampler leaves its tokens on the device: i32, one for each row.
  const Buffer& chosen() const { return chosen_; }
  /// Whether decode returns before the device has run it, and so can take a `chosen_row`.
  bool can_run_ahead() const { return (on_gpu_ || setup_.steps_as_gpu) && !setup_.shards; }

  /// For all the programs, if there are shards and they have no split yet. With a budget it times
  /// the best few.
  void choose_split(std::chrono::duration<double> search = {});
  /// Compiles side by side what would else be compiled on first use.
  void compile();
  /// For a prefill with logits. It may run while another thread uses the other programs.
  void compile_scoring();
  /// Compiles the programs anew, the most used first. It leaves the KV cache as it was. Returns
  /// false if the caller ended it.
  bool search(const ModelSearch& search);
  /// On the longest prefill, and on the decode of a full batch at `position`.
  ModelReport report(int64_t position, bool measure) const;
  /// Names the device, and the kernels and schedules of decode.
  std::string decode_fingerprint() const;

  /// The position is at the start of a page. The rest of the last page is overwritten too.
  /// `with_logits` takes at most `scoring_chunk` tokens.
  ModelOutput prefill(const Cursor& cursor, bool with_logits);
  /// Takes one token of each, and returns a row for each. Several may be of one sequence, and each
  /// then sees the earlier ones, but not in a recurrent model. So do they see a `run`, of up to
  /// `mixed_chunk` tokens from any position, which has no logits and comes last in `clamped`.
  ModelOutput decode(std::span<const Cursor> cursors, const std::optional<Cursor>& run = {});

  /// On rank 0, when no step is about to come.
  void rest() { followers_.rest(); }
  /// On the other ranks: does as rank 0's engine does, until that is destroyed.
  void follow();

 private:
  int64_t pages_for(int64_t tokens) const { return (tokens + page_size_ - 1) / page_size_; }
  /// Prefill's table grows by this many pages. Each new length makes a GPU record again.
  int64_t table_step() const { return on_gpu_ ? 32 : 16; }
  int64_t typical_tokens(const ProgramKey& prefill) const;
  bool is_led() const { return setup_.shards && !setup_.is_private; }
  const ProgramKey& decode_key(int64_t rows, int64_t position) const;
  Graph prefill_graph(const ProgramKey& key) const;
  Graph decode_graph(const ProgramKey& key) const;
  Graph graph_of(const ProgramKey& key) const;
  /// The length of the table for so many pages.
  int64_t table_for(int64_t pages) const;
  Buffers run_inputs(const Cursor& run) const;
  Buffers prefill_inputs(const Cursor& cursor) const;
  Buffers decode_inputs(std::span<const Cursor> cursors, const ProgramKey& key) const;
  /// Inputs that fill the program. Decode's rows are at `position`, if it reaches that far.
  Buffers example_inputs(const ProgramKey& key, int64_t position) const;
  void require_scoring() const;

  using OnProgress = std::function<bool(const SearchProgress&)>;
  /// These two are what every rank does for an order.
  void build(const Order& order, const OnProgress& on_progress = {});
  std::function<Buffers()> start(const Order& order) const;
  void build_on_all_ranks(const Order& order, const OnProgress& on_progress = {});
  /// Of the padded rows, the result has the first `rows`, and of a run after them its `run_tokens`.
  ModelOutput start_on_all_ranks(const Order& order, int64_t rows, int64_t run_tokens = 0);

  const LoadedModel& model_;
  EngineSetup setup_;
  Device device_ = model_.options.device.value();
  bool on_gpu_ = !device_.is_cpu();
  int64_t page_size_ = page_size_on(device_);
  std::vector<int64_t> sizes_;
  ContextMemory memory_;
  Buffer logits_{DType::F32, {sizes_.back(), model_.config.vocabulary}, device_};
  Buffer chosen_{DType::I32, {sizes_.back()}, device_};
  Buffer prompt_logits_;
  std::map<ProgramKey, Program> programs_;  ///< Its keys never change.
  ProgramKey longest_prefill_;
  ProgramKey scoring_;
  ProgramKey mixed_{ProgramKey::Mixed};
  std::string why_no_scoring_;  ///< Set if some rank had no memory for it.
  Followers followers_;
};

/// The first `count` rows of a buffer on `device`, in the same memory.
Buffer first_rows(const Buffer& buffer, int64_t count, const Device& device);

}  // namespace snell::models
