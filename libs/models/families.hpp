// The families of models, each as a variation on the one decoder.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "parts.hpp"

namespace snell::models {

struct Family {
  std::string model_type;
  /// Of text_config, for a multimodal model that may hold one of several language models. The first
  /// is its default.
  std::string text_model_type;
  /// The first family that has a GGUF file's architecture, and experts if the file has, is its own.
  std::string gguf_architecture;
  /// The parts that it has, by transformers' names.
  PartNames parts;
  /// The router and the experts, in a folder that holds all of a layer's experts in one tensor.
  PartNames stacked_experts;
  /// The optional settings that it has, with transformers' defaults, as the members of a JSON
  /// object. The last value of a name counts.
  std::string defaults;
  /// More of them, for a config.json that says nothing of the rotation.
  std::string rotation_defaults;
  /// Where llama.cpp assumes otherwise.
  std::string gguf_defaults;
  PartNames gguf_names;  ///< Where they are not the parts' usual ones.
  /// Its own key in config.json for a setting that the others call otherwise.
  std::map<std::string, std::string> spellings;
  /// Other forms of the parts' names: a prefix, and what replaces it.
  std::vector<std::pair<std::string, std::string>> prefixes;
  std::set<Part> biased;         ///< Whatever the settings say.
  bool centres_norms = false;    ///< LayerNorm in place of RMSNorm.
  bool norms_all_heads = false;  ///< QueryNorm and KeyNorm cover all heads together, not each.
  bool gguf_permutes =
      false;  ///< llama.cpp reorders Q and K, so that neighbouring features turn together.
  bool scales_embedding = false;   ///< By the root of the width.
  bool norms_lack_one = false;     ///< A folder holds each norm's weight less 1.
  bool layers_transposed = false;  ///< A folder holds the layers' matrices as [in, out].
  /// A folder holds experts' floats as [experts, in, out], and the rows of Gate and Up in turns.
  bool experts_interleaved = false;
  bool experts_beside_mlp = false;  ///< Then a model may also have none.
  bool gates_attention = false;     ///< Each head of Query is followed by a gate for its result.
  /// llama.cpp reorders a recurrent layer's values, so that the heads of the keys take turns.
  bool gguf_tiles_key_heads = false;
  bool norms_values = false;  ///< Each head's, with no weight.
  /// GGUF does not say how scores are scaled. With this many layers it is by the root of
  /// width / heads, and otherwise by that of head_dim.
  int64_t gguf_layers_scaled_by_width = 0;
};

const std::vector<Family>& families();

}  // namespace snell::models
