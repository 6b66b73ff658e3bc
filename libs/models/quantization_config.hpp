// What a folder says about its quantised matrices: the schemes that they may have.
//
// Which matrix has which scheme shows in its own tensors. So no list of targets or of ignored
// modules is matched against names, which differ from one version of transformers to the next.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "snell/quantize.hpp"

namespace snell::models {

struct IntegerScheme {
  int bits = 0;
  ScaleTile tile;
  bool has_zeros = false;
  bool has_order = false;  ///< Whether a tensor says which group each column is in.
};

struct QuantizationConfig {
  /// How integers are laid out.
  enum class Packing : uint8_t { CompressedTensors, Awq, Gptq, GptqV2 };
  Packing packing = Packing::CompressedTensors;
  std::vector<IntegerScheme> integers;
  /// What a scale of fp8 weights may cover, besides a row or the whole matrix.
  std::vector<ScaleTile> fp8_tiles = {{128, 128}};
  /// Whether those scales may be e8m0 bytes, which stand for powers of two.
  bool has_byte_scales = false;
};

/// `settings` is the value of `key` in `file`. Throws an Error that names any method or setting
/// whose weights find_weight() would not read rightly.
QuantizationConfig read_quantization_config(const nlohmann::json& settings, const std::string& key,
                                            const std::filesystem::path& file);
/// From the folder's config.json, or else from ModelOpt's hf_quant_config.json.
QuantizationConfig read_quantization_config(const std::filesystem::path& folder);

}  // namespace snell::models
