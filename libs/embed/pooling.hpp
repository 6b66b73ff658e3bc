// The modules of sentence-transformers that make one vector from those of a text's tokens.
#pragma once

#include "embed/model_folder.hpp"
#include "embed/network.hpp"
#include "snell/nn/layers.hpp"

namespace snell::embed {

struct Pooling {
  enum class Mode : uint8_t { First, Max, Mean, SumOverRoot, WeightedMean, Last };

  /// From a Pooling module's config.json, as it is written today or as it used to be.
  static Pooling read(const nn::Config& config);

  bool needs_only_first() const { return includes_prompt && modes == std::vector{Mode::First}; }
  /// From [texts, tokens, width] to [texts, modes * width].
  Tensor operator()(const Tensor& states, const Batch& batch) const;

  std::vector<Mode> modes = {Mode::Mean};
  bool includes_prompt = true;
};

/// The torch.nn class that `setting` names, or else `fallback`.
nn::Module torch_activation(const nn::Config& setting, const std::string& fallback);

/// The Dense module in `subfolder`. It fetches its weights when it is applied.
nn::Module dense_module(const ModelFolder& folder, const std::filesystem::path& subfolder,
                        bool random_weights);

}  // namespace snell::embed
