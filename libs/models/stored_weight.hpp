// A matrix as a checkpoint has it: floats, ggml's blocks, or codes with the tensors that hold their
// scales. Whichever library wrote them, codes of integers or of fp8 mean
//
//   weight[row, order[i]] = scale[tile] * (code[row, order[i]] - zero[tile])
//
// where the tile is the one that holds (row, i).
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "quantization_config.hpp"
#include "stored_integers.hpp"

namespace snell::models {

/// Scales on a grid over a matrix, or over each of several that lie one after another.
struct ScaleGrid {
  StoredTensor stored;  ///< Floats, or e8m0 bytes.
  int64_t matrix_rows = 1;
  int64_t tile_rows = 1;
  std::optional<int64_t> tile_columns;  ///< None is a whole row.
  bool is_transposed = false;
  bool divides = false;  ///< Whether weights are divided by them, not multiplied.
};

struct StoredWeight {
  std::string name;
  int64_t rows = 0;
  int64_t columns = 0;
  Quantization format = Quantization::None;
  /// Row by row: floats, blocks, fp8 codes, or fp4 codes in pairs. Or the words of `integers`.
  StoredTensor values;
  std::optional<StoredTensor> block_scales;  ///< Of the fp4 pairs.
  std::optional<ScaleGrid> scales;           ///< Of fp8, nvfp4 and integers.
  std::optional<StoredIntegers> integers;
  /// One for each of `scales`. Without them, each is 2^(bits - 1).
  std::optional<StoredIntegers> zeros;
  std::vector<int32_t> order;             ///< Empty if the columns' own order is that of the tiles.
  std::vector<std::string> tensor_names;  ///< Of all those.

  /// The type of its floats; none if it is quantised.
  std::optional<DType> dtype() const;
  /// As in QuantizedMatrix, and the type of the scales there.
  std::optional<int64_t> block() const;
  DType scale_type() const;
  /// "scales", and for integers "zeros": each [rows, blocks], on the host. Empty without `scales`.
  Buffers parts_by_block() const;
};

/// `name` ends in ".weight". A quantised weight may be stored under a name derived from it.
bool contains_weight(const Checkpoint& checkpoint, const std::string& name);

/// `shape` is [out, in], or [experts, out, in], which counts as experts * out rows.
StoredWeight find_weight(const Checkpoint& checkpoint, const std::string& name,
                         const std::vector<int64_t>& shape, const QuantizationConfig& config = {});

}  // namespace snell::models
