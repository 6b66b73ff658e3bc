// The files that models come in: where to find them, and how to read them.
//
// fetch_model() turns a Hugging Face id into a folder or a GGUF file (see gguf.hpp), and a
// Checkpoint gives the weights by name. Every failure is a snell::Error that names the file and the
// cause.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "snell/dtype.hpp"
#include "snell/error.hpp"
#include "snell/quantization.hpp"

namespace snell {

/// A text file as UTF-8. A byte order mark is dropped, and UTF-16 that has one is converted.
/// The limit is 256 MiB; JSON may also nest at most 64 deep, and have at most 2^23 values.
std::string read_text_file(const std::filesystem::path& path);

/// A tensor as it lies in a file.
struct StoredTensor {
  DType dtype = DType::F32;
  std::vector<int64_t> shape;
  /// Row-major and little-endian. The format does not promise any alignment.
  std::span<const std::byte> bytes;
  /// Keeps `bytes` alive, even after the Checkpoint is gone.
  std::shared_ptr<const void> owner;
  std::filesystem::path file;
  /// For ggml's quantised types. `shape` then counts weights, `dtype` is U8, and `bytes` holds the
  /// type's blocks.
  Quantization blocks = Quantization::None;
};

/// A model's weights, in safetensors files or from a Gguf. The files are memory-mapped, and nothing
/// is copied. A tensor of a type that Snell lacks is refused, by the type's name, in `get`.
///
/// safetensors' F8_E8M0 is given as U8, and so is F4, with two to a byte along the last axis. A
/// header may have 100 MB, and a tensor 64 axes.
class Checkpoint {
 public:
  /// Opens a safetensors file, an index of shards, or a folder. In a folder,
  /// model.safetensors is loaded, as in transformers; without one, model.safetensors.index.json is.
  explicit Checkpoint(const std::filesystem::path& folder_or_file);

  bool contains(std::string_view name) const;
  StoredTensor get(std::string_view name) const;
  StoredTensor get(std::string_view name, const std::vector<int64_t>& expected_shape) const;
  /// In sorted order.
  std::vector<std::string> names() const;

 private:
  friend class Gguf;
  struct Contents;
  explicit Checkpoint(std::shared_ptr<const Contents> contents) : contents_(std::move(contents)) {}

  std::shared_ptr<const Contents> contents_;
};

/// Writes a safetensors file. A reader sees the old file or the whole new one, never a part.
void write_safetensors(const std::filesystem::path& path,
                       const std::map<std::string, StoredTensor>& tensors);

/// How much of a model is needed.
enum class ModelFiles {
  Tokenizer,  ///< tokenizer.json and its settings, or else adapter_config.json.
  Config,     ///< config.json, and whichever tokenizer, chat and generation files the model has.
  All,        ///< Those, and the weights: only an adapter's, if there is one.
};

/// In a file's first report, done_bytes is what an earlier run had downloaded. In its last,
/// done_bytes == total_bytes.
struct DownloadProgress {
  std::string file;
  uint64_t done_bytes = 0;
  uint64_t total_bytes = 0;  ///< 0 while the server has not said.
};

/// The folder that holds a model's files, or its GGUF file. `model` is such a path, or an id,
/// `owner/name` or `owner/name@revision`, which is downloaded into the Hugging Face cache and
/// checked against the Hub's checksums. Each call asks whether the revision has a new commit, and
/// uses the cache if the Hub does not answer. To cancel, throw from `on_progress`: the next call
/// resumes.
///
/// `:TAG` after an id or a folder chooses the GGUF file with TAG in its name, such as Q4_K_M. Where
/// there are only GGUF files, no tag means Q4_K_M, else Q8_0, else the only one. A GGUF file is
/// downloaded whole, with all its parts, whatever `files` is.
///
/// Reads HF_HOME, HF_HUB_CACHE, XDG_CACHE_HOME, HF_TOKEN, HF_TOKEN_PATH, HF_ENDPOINT,
/// HF_HUB_OFFLINE, HF_HUB_DISABLE_IMPLICIT_TOKEN, HF_HUB_DOWNLOAD_TIMEOUT, HF_HUB_ETAG_TIMEOUT, and
/// the usual proxy and certificate variables.
std::filesystem::path fetch_model(
    std::string_view model, ModelFiles files,
    const std::function<void(const DownloadProgress&)>& on_progress = {});

/// One file of a model, such as "preprocessor_config.json", from its folder or else as fetch_model
/// would download it.
std::filesystem::path fetch_file(
    std::string_view id_or_folder, const std::string& name,
    const std::function<void(const DownloadProgress&)>& on_progress = {});

}  // namespace snell
