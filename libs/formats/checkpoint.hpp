// What the readers of safetensors and of GGUF put into a Checkpoint.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "snell/formats.hpp"

namespace snell {

struct TensorEntry {
  StoredTensor tensor;
  /// The file's name for a type that Snell lacks. Such a tensor does not stop the others from
  /// loading.
  std::optional<std::string> unsupported_type;
};

using TensorEntries = std::map<std::string, TensorEntry, std::less<>>;

struct Checkpoint::Contents {
  std::filesystem::path file;
  TensorEntries entries;
};

}  // namespace snell
