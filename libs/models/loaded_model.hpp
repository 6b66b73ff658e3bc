// A model's files, read and put on a device: what an engine starts from.
#pragma once

#include "snell/gguf.hpp"
#include "snell/language_model.hpp"
#include "snell/tokenizer.hpp"
#include "weights.hpp"

namespace snell::models {

/// What a model is read from: a folder, or a GGUF file; and perhaps the folder of an adapter.
class Origin {
 public:
  /// Downloads what is not here yet. With random weights, that is only the small files.
  Origin(std::string_view model, const ModelOptions& options);

  bool is_folder() const { return !gguf_; }
  Config config() const { return gguf_ ? read_config(*gguf_) : read_config(path_); }
  /// Finds and checks the tensors, and warns of any that go unread.
  WeightSource weights(const ModelOptions& options) const;
  /// An adapter's own tokenizer and template come before those of its base model.
  std::optional<Tokenizer> tokenizer() const;
  std::optional<ChatTemplate> chat_template() const;
  /// From now on, the chat template is this file's, if there is one.
  void replace_chat_template(const std::optional<std::filesystem::path>& file);
  /// The tokenizer's own EOS token, for a folder that has no generation_config.json to name one.
  std::optional<std::string> unlisted_eos() const;
  Error error(std::string_view cause) const;

 private:
  void find_base_model(const ModelOptions& options);
  std::filesystem::path tokenizer_folder() const;

  std::optional<ChatTemplate> replacement_;
  std::filesystem::path path_;
  std::optional<std::filesystem::path> adapter_;
  std::optional<Gguf> gguf_;
};

struct LoadedModel {
  Origin origin;
  std::optional<Tokenizer> tokenizer;
  Config config;
  Weights weights;
  DType dtype;
  int64_t context;         ///< A KV cache of this length fits beside the weights.
  CompileOptions options;  ///< For every program; they name the device.
  DType cache_dtype;
  bool speculates;
  std::shared_ptr<const LoadedModel> draft;  ///< Its generation settings are the neutral ones.

  /// In its own KV cache and its draft's.
  double cache_bytes_per_token() const;
};

LoadedModel load(std::string_view model, const ModelOptions& options);

/// Throws Error for a prompt that is empty, too long or not of this vocabulary.
void check_prompt(std::span<const int32_t> prompt, int64_t context, int64_t vocabulary);

}  // namespace snell::models
