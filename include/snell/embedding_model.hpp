// A model that turns a text into a vector, or scores how well a document answers a query. Its
// results are those of sentence-transformers. docs/embeddings.md lists the families.
//
//   snell::EmbeddingModel model("sentence-transformers/all-MiniLM-L6-v2");
//   const std::vector inputs = {model.encode("A dog barks."), model.encode("The puppy is loud.")};
//   const std::vector<std::vector<float>> vectors = model.embed(inputs);
#pragma once

#include "snell/language_model.hpp"

namespace snell {

enum class ModelKind : uint8_t {
  LanguageModel,
  Embedder,
  Reranker,  ///< A cross-encoder: it reads a query and a document together.
};

/// What the settings of a model say that it is for, not whether Snell can run it. `model` is as for
/// `fetch_model`. Of a model in safetensors, only the small files are downloaded.
ModelKind model_kind(std::string_view model,
                     const std::function<void(const DownloadProgress&)>& on_download = {});

/// A text, or a query with a document, as the model reads it. `types` may be empty for all zeros.
struct EmbeddingInput : Encoding {
  size_t unpooled = 0;  ///< The tokens at the start that the pooling leaves out: a prompt's.
};

/// Is told how many of the inputs are done, whenever a batch ends. It may throw to give up.
using EmbeddingProgress = std::function<void(size_t done)>;

/// A shared handle that is safe to use from several threads, whose inputs then share batches.
class EmbeddingModel {
 public:
  /// `model` is a folder or a Hugging Face id. `options.context` sets `max_tokens`. The model
  /// cannot be split among ranks.
  explicit EmbeddingModel(std::string_view model, const ModelOptions& options = {});

  /// One of the model's own prompts, such as "query". Throws Error if it has no such prompt.
  const std::string& prompt_named(const std::string& name) const;

  /// For an embedder: `prompt`, or else the model's default one, and then `text`. What does not fit
  /// in `max_tokens` is cut, and counted in the result's `truncated`.
  EmbeddingInput encode(std::string_view text, const std::optional<std::string>& prompt = {}) const;
  /// For a reranker: the same for the query with each of the documents.
  std::vector<EmbeddingInput> encode(std::string_view query, std::span<const std::string> documents,
                                     const std::optional<std::string>& prompt = {}) const;
  /// Throws the Error that `embed` or `score` would for an input that is empty, too long or not of
  /// this vocabulary.
  void check(const EmbeddingInput& input) const;

  /// A vector for each input. With `dimensions`, it has only so many first elements, and is
  /// normalised again if the model normalises.
  std::vector<std::vector<float>> embed(std::span<const EmbeddingInput> inputs,
                                        std::optional<int64_t> dimensions = {},
                                        const EmbeddingProgress& on_progress = {}) const;
  /// A score for each pair. The greater it is, the better the document.
  std::vector<float> score(std::span<const EmbeddingInput> pairs,
                           const EmbeddingProgress& on_progress = {}) const;

  /// Compiles now what the first inputs would.
  Report compile() const;
  /// The one graph that serves every batch. Compiling it with a search leaves results in the cache,
  /// which `compile` then finds.
  const ModelGraph& graph() const;

  ModelKind kind() const;
  int64_t dimensions() const;  ///< Of a vector; 1 for a reranker.
  int64_t max_tokens() const;  ///< In one input, with its prompt and special tokens.
  Device device() const;

 private:
  struct Parts;
  std::shared_ptr<Parts> parts_;
};

}  // namespace snell
