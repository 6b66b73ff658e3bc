// What a decoder may be made of.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace snell::models {

/// In the order of use. Each has a weight, and perhaps a bias.
enum class Part : uint8_t {
#define PART(name, label, gguf_name) name,
#include "parts.def"
#undef PART
};

/// A checkpoint's names without ".weight". {0} stands for the layer, and {1} for the expert.
using PartNames = std::map<Part, std::string>;

struct PartInfo {
  const char* label;  ///< For reports.
  const char* gguf_name;
};

inline const PartInfo& info(Part part) {
  static constexpr PartInfo all[] = {
#define PART(name, label, gguf_name) {label, gguf_name},
#include "parts.def"
#undef PART
  };
  return all[static_cast<size_t>(part)];
}

/// Whether its rows are looked up, and not multiplied.
inline bool is_table(Part part) { return part <= Part::Positions; }
inline bool is_in_layer(Part part) { return part >= Part::AttentionNorm && part < Part::FinalNorm; }
inline bool is_of_experts(Part part) {
  return part >= Part::ExpertGateUp && part <= Part::ExpertDown;
}

}  // namespace snell::models
