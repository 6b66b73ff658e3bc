// A matrix as a checkpoint has it: floats, ggml's blocks, or fp8, mxfp4 or nvfp4 with the tensors
// that hold their scales.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "snell/formats.hpp"

namespace snell::models {

/// Float scales on a grid over a matrix, or over each of several that lie one after another.
struct ScaleGrid {
  StoredTensor stored;
  int64_t matrix_rows = 1;
  int64_t tile_rows = 1;
  std::optional<int64_t> tile_columns;  ///< None is a whole row.
  bool divides = false;                 ///< Whether weights are divided by them, not multiplied.
};

struct StoredWeight {
  std::string name;
  int64_t rows = 0;
  int64_t columns = 0;
  Quantization format = Quantization::None;
  /// Row by row: floats, blocks, fp8 codes, or fp4 codes in pairs.
  StoredTensor values;
  std::optional<StoredTensor> block_scales;  ///< Of the fp4 pairs.
  std::optional<ScaleGrid> scales;           ///< Of fp8 and nvfp4.
  std::vector<std::string> tensor_names;     ///< Of all those.

  /// The type of its floats; none if it is quantised.
  std::optional<DType> dtype() const;
  /// For each row, those of `scales` that multiply its tiles.
  std::vector<float> scales_by_row() const;
};

/// `name` ends in ".weight". A quantised weight may be stored under a name derived from it.
bool contains_weight(const Checkpoint& checkpoint, const std::string& name);

/// `shape` is [out, in], or [experts, out, in], which counts as experts * out rows.
StoredWeight find_weight(const Checkpoint& checkpoint, const std::string& name,
                         const std::vector<int64_t>& shape);

}  // namespace snell::models
