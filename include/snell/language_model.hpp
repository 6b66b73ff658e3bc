// A language model, loaded on a device and ready to generate. docs/models.md lists the families.
//
//   snell::LanguageModel model("HuggingFaceTB/SmolLM2-135M-Instruct");
//   const auto prompt = model.encode_chat({{"user", "Why is the sky blue?"}});
//   model.generate(prompt, {.max_tokens = 100}, [](std::string_view text) {
//     std::cout << text << std::flush;
//     return true;
//   });
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "snell/chat_template.hpp"
#include "snell/constraint.hpp"
#include "snell/formats.hpp"
#include "snell/program.hpp"
#include "snell/quantize.hpp"
#include "snell/tokenizer.hpp"

namespace snell {

namespace distributed {
class Shards;
}

struct ModelOptions {
  std::optional<Device> device;  ///< "auto" by default.
  /// Of the weights and the KV cache: f32, f16 or bf16. By default, the checkpoint's.
  std::optional<DType> dtype;
  /// Quantises the matrices that are stored as floats. An error if all are quantised already.
  Quantization quantize = Quantization::None;
  /// Uses random weights, so that config.json is the only file needed.
  bool random_weights = false;
  /// Tokens that the KV cache holds. By default the model's own, at most 8,192, reduced to fit.
  std::optional<int64_t> context;
  std::function<void(const DownloadProgress&)> on_download;
  bool libraries = true;  ///< Whether a search may choose a vendor's kernels.
  /// Whether activations that multiply integer-quantised weights may be rounded to 8 bits, as in
  /// llama.cpp.
  bool int8_activations = false;
  Steering steering;
  /// Splits a model among ranks, on the shards' device. Each rank must then make the same calls on
  /// a LanguageModel; for a BatchedModel see `follow`. See snell/distributed.hpp.
  std::shared_ptr<distributed::Shards> shards;
  /// What `graphs()` will be compiled for, if not `device`. The weights are laid out to suit it.
  std::optional<Device> target;
  /// Called with warnings from loading, such as tensors that were never read. By default they go to
  /// stderr.
  std::function<void(std::string_view)> on_warning;
  /// Ignores generation settings that are not supported, such as `num_beams`, instead of refusing
  /// them. It is for timing a model, when nobody reads its tokens.
  bool ignore_unsupported_settings = false;
  /// A Jinja file to use in place of the model's own chat template.
  std::optional<std::filesystem::path> chat_template;
  /// Whether steps may check tokens that are guessed ahead, where that measures faster. The answers
  /// are the same, up to near ties. See docs/engine.md.
  bool speculation = true;
  /// A smaller model with the same tokenizer, to make those guesses. It is named as the model is.
  std::optional<std::string> draft;
  /// Keeps keys and values in 8-bit floats, which takes half the memory and costs some accuracy.
  bool fp8_cache = false;
  /// Rounds what multiplies weights in fp8 to fp8 too, with a scale for each token. Only steps of
  /// several rows do, since it is for tensor cores.
  bool fp8_activations = false;
};

/// The tokenizer that a LanguageModel would use. Only the tokenizer's files are downloaded.
Tokenizer load_tokenizer(std::string_view model,
                         const std::function<void(const DownloadProgress&)>& on_download = {});

/// How the next token is chosen, with transformers' meanings. What is left open comes from
/// generation_config.json, whose other settings apply too (see docs/models.md). A temperature, a
/// top_k, a top_p or a min_p above 0 turns sampling on for a model that is greedy.
struct SamplingOptions {
  std::optional<double> temperature;  ///< 0 takes the likeliest token.
  std::optional<int64_t> top_k;       ///< 0 keeps every token.
  std::optional<double> top_p;        ///< 1 keeps every token.
  /// Keeps the tokens that are at least this many times as likely as the likeliest.
  std::optional<double> min_p;
  /// Above 1, it makes the tokens of the prompt and of the answer so far less likely.
  std::optional<double> repetition_penalty;
};

struct GenerateOptions {
  /// By default the model's own limit, or else until the context is full.
  std::optional<int64_t> max_tokens;
  SamplingOptions sampling;
  std::optional<uint64_t> seed;   ///< By default, a new seed on every call.
  std::vector<std::string> stop;  ///< The text ends just before the first of these.
  bool ignore_eos = false;        ///< Also ignores the model's own stop strings.
  /// The answer is one of its texts, unless a limit or a stop string cuts it short.
  std::optional<Constraint> constraint;
};

enum class FinishReason : uint8_t {
  Stop,       ///< An EOS token or a stop string.
  Length,     ///< `max_tokens`, the model's own limit, or a full context.
  Cancelled,  ///< The callback returned false.
};

struct Generation {
  std::string text;
  std::vector<int32_t> ids;  ///< Including the token that stopped it.
  FinishReason finish_reason = FinishReason::Length;
  /// How many prompt tokens were prefilled. That leaves out the prefix that was already in the KV
  /// cache, and the last token, which the first decode step takes.
  int64_t prefill_tokens = 0;
  double prefill_seconds = 0;  ///< Wall-clock, without compiling.
  double decode_seconds = 0;
  int64_t drafted_tokens = 0;   ///< Guessed ahead, and checked by the model.
  int64_t accepted_tokens = 0;  ///< Of those, the ones that were right.
};

struct ModelSearch {
  std::chrono::duration<double> budget{0};  ///< For all the programs together.
  int64_t position = 256;                   ///< How full the KV cache is while timing.
  /// `program` is "decode" or "prefill". Returning false ends the search of all.
  std::function<bool(std::string_view program, const SearchProgress&)> on_progress;
  /// Whether LanguageModel then times every kernel for the report.
  bool measure = false;
};

struct ModelReport {
  Report decode;   ///< One step, without its sampling.
  Report prefill;  ///< A run of prompt tokens.
};

struct ModelGraph {
  std::string name;
  Graph graph;
  CompileOptions options;
};

/// Owns one KV cache: use it from one thread at a time.
class LanguageModel {
 public:
  /// `model` is a folder, a GGUF file or a Hugging Face id, as for `fetch_model`. A LoRA adapter
  /// in the folder is applied to the base model that it names, or to a local folder's own weights.
  explicit LanguageModel(std::string_view model, const ModelOptions& options = {});
  LanguageModel(LanguageModel&&) noexcept;
  LanguageModel& operator=(LanguageModel&&) noexcept;
  ~LanguageModel();

  /// Plain text, with the special tokens that the tokenizer puts around it.
  std::vector<int32_t> encode(std::string_view text) const;
  /// A conversation in the model's chat template, up to where the assistant answers.
  std::vector<int32_t> encode_chat(const std::vector<Message>& messages) const;
  std::optional<ChatTemplate> chat_template() const;
  bool has_chat_template() const { return chat_template().has_value(); }
  const std::optional<Tokenizer>& tokenizer() const;
  /// Throws the Error that `generate` would for a prompt that is empty, too long or not of this
  /// vocabulary, without compiling anything.
  void check_prompt(std::span<const int32_t> prompt) const;

  /// Continues `prompt`. `on_text` is called after every token with the valid UTF-8 that has become
  /// ready, which may be none; returning false ends the generation. Whatever start the prompt
  /// shares with the previous call's tokens is not computed again, but for part of a page.
  Generation generate(std::span<const int32_t> prompt, const GenerateOptions& options = {},
                      const std::function<bool(std::string_view)>& on_text = {});

  /// The logits of the token that follows `ids`.
  std::vector<float> logits(std::span<const int32_t> ids);

  /// For each of `ids` but the first, the natural logarithm of its probability after those before.
  std::vector<float> log_likelihoods(std::span<const int32_t> ids);

  /// Compiles now what `generate` would compile on first use, and searches if given a budget.
  ModelReport compile(const SamplingOptions& sampling = {}, const ModelSearch& search = {});

  /// Chooses now the split among ranks that compiling would choose. Shards::plans then reports it.
  void choose_split();

  /// For a caller with a loop of its own. "prefill" and "decode" take `tokens`, and the `position`
  /// of the first, and put them into a KV cache of their own. "decode" takes one, and gives
  /// `logits`. With LongRoPE beyond its original context, "prefill" takes `length` too: see
  /// docs/deploying.md.
  std::vector<ModelGraph> graphs() const;

  Device device() const;
  int64_t context() const;
  int64_t vocabulary_size() const;
  /// What a decode step must read with `cached` tokens in the KV cache: the weights at their stored
  /// size, of which an untied embedding counts one row, and those tokens' keys and values.
  double bytes_per_token(double cached) const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace snell
