// A LoRA adapter as the PEFT library saves it: adapter_config.json and adapter_model.safetensors.
//
// It adds a product of two thin matrices to some of a model's matrices, and may replace whole
// tensors. The thin matrices stay apart from the model's, so that rounding the model's weights to
// halves or to a few bits cannot round the adapter away.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "snell/formats.hpp"

namespace snell::models {

/// Adds scale · B·A to a matrix. For an embedding, it adds the transpose of that.
struct StoredLora {
  StoredTensor a;  ///< [rank, in]
  StoredTensor b;  ///< [out, rank]
  double scale = 1;
};

/// A module is named as in transformers, such as "model.layers.0.self_attn.q_proj".
class Adapter {
 public:
  static bool is_in(const std::filesystem::path& folder);
  /// The folder or the id of the model that the adapter in `folder` was trained on.
  static std::string base_model(const std::filesystem::path& folder);

  /// Refuses, by name, any setting that Snell cannot apply.
  explicit Adapter(const std::filesystem::path& folder);

  const Checkpoint& tensors() const { return tensors_; }
  bool changes(const std::string& module) const { return modules_.contains(module); }
  /// Whether a change to the embedding is meant for a tied output matrix too.
  bool keeps_tying() const;

  /// The name of the tensor that replaces a module's "weight" or "bias", if there is one.
  std::optional<std::string> replacement(const std::string& module, const std::string& kind) const;
  /// For a matrix of this `shape` in this `layer`. The names of its tensors are added to `used`.
  std::optional<StoredLora> lora(const std::string& module, std::optional<int64_t> layer,
                                 const std::vector<int64_t>& shape, bool is_embedding,
                                 std::set<std::string>& used) const;
  /// Throws if the adapter has a tensor that is not among `used`.
  void require_all_used(const std::set<std::string>& used) const;

 private:
  class Options;

  std::shared_ptr<const Options> options_;
  Checkpoint tensors_;
  /// For each module, the names of its tensors by their kind, such as "a" or "weight".
  std::map<std::string, std::map<std::string, std::string>> modules_;
};

}  // namespace snell::models
