// Finds the tensors of one matrix, by the names that each library gives them, and checks them.
#include <fmt/core.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "stored_weight.hpp"

namespace snell::models {
namespace {

using Sizes = std::vector<int64_t>;

int64_t tiles_in(int64_t size, int64_t tile) { return (size + tile - 1) / tile; }

/// "a.b.weight" without its ".weight".
std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

/// Finds the tensors of one weight.
class Finder {
 public:
  Finder(const Checkpoint& checkpoint, const std::string& name, Sizes shape,
         const QuantizationConfig& config)
      : checkpoint_(checkpoint),
        config_(config),
        name_(name),
        module_(module_of(name)),
        shape_(std::move(shape)) {
    weight_.name = name;
    weight_.rows = shape_.size() == 3 ? shape_[0] * shape_[1] : shape_[0];
    weight_.columns = shape_.back();
  }

  StoredWeight find() {
    // ModelOpt's AWQ, which divides the weights by a vector that it multiplies the input by.
    if (const std::string extra = module_ + ".pre_quant_scale"; has(extra)) {
      throw refusal(extra, "scales the input, which is not supported");
    }
    if (has(module_ + ".qweight")) {
      read_awq_or_gptq();
    } else if (has_type(name_ + "_packed", DType::I32)) {
      read_compressed_integers(name_ + "_packed", DType::I32);
    } else if (has_type(name_, DType::I8) && !config_.integers.empty()) {
      read_compressed_integers(name_, DType::I8);
    } else if (has(name_ + "_packed")) {  // compressed-tensors
      read_fp4(name_ + "_packed", with_width(weight_.columns / 2), name_ + "_scale");
    } else if (has(module_ + "_blocks")) {  // gpt-oss
      Sizes shape = with_width(weight_.columns / 32);
      shape.push_back(16);
      read_fp4(module_ + "_blocks", shape, module_ + "_scales");
    } else if (has(name_ + "_scale_2")) {  // ModelOpt
      read_fp4(name_, with_width(weight_.columns / 2), name_ + "_scale");
    } else {
      read_whole();
    }
    return weight_;
  }

 private:
  using enum QuantizationConfig::Packing;

  bool has(const std::string& name) const { return checkpoint_.contains(name); }
  bool has_type(const std::string& name, DType type) const {
    return has(name) && checkpoint_.get(name).dtype == type;
  }

  Sizes with_width(int64_t width) const {
    Sizes shape = shape_;
    shape.back() = width;
    return shape;
  }

  Error refusal(const std::string& name, const std::string& cause) const {
    return Error(
        fmt::format("{}: tensor '{}' {}", checkpoint_.get(name).file.string(), name, cause));
  }

  StoredTensor get(const std::string& name, DType type, const Sizes& shape) {
    if (const DType stored = checkpoint_.get(name).dtype; stored != type) {
      throw refusal(name, fmt::format("has dtype {}, but {} needs {}", name_of(stored),
                                      name_of(weight_.format), name_of(type)));
    }
    weight_.tensor_names.push_back(name);
    return checkpoint_.get(name, shape);
  }

  /// A tensor that has the weight's own shape.
  void read_whole() {
    const StoredTensor& values = weight_.values = checkpoint_.get(name_, shape_);
    weight_.tensor_names.push_back(name_);
    weight_.format = values.blocks;
    if (values.blocks != Quantization::None) return;
    if (!is_float(values.dtype)) {
      throw refusal(name_,
                    fmt::format("has dtype {}, but weights must be floats", name_of(values.dtype)));
    }
    // Despite its name, the first multiplies too.
    const std::string scales = name_ + (has(name_ + "_scale_inv") ? "_scale_inv" : "_scale");
    if (size_of(values.dtype) > 1) {
      if (!has(scales)) return;
      throw refusal(
          scales, fmt::format("is for quantised weights, but they are {}", name_of(values.dtype)));
    }
    weight_.format = values.dtype == DType::E4M3 ? Quantization::FP8_E4M3 : Quantization::FP8_E5M2;
    weight_.scales = float_grid(scales, config_.fp8_tiles);
  }

  void require_whole_units(const std::string& codes) const {
    if (const int64_t unit = width_multiple(weight_.format); weight_.columns % unit != 0) {
      throw refusal(codes, fmt::format("has rows of {} weights, but {} needs a multiple of {}",
                                       weight_.columns, name_of(weight_.format), unit));
    }
  }

  void read_fp4(const std::string& pairs, const Sizes& pairs_shape, const std::string& scales) {
    const bool is_mx = checkpoint_.get(scales).dtype == DType::U8;
    weight_.format = is_mx ? Quantization::MXFP4 : Quantization::NVFP4;
    require_whole_units(pairs);
    weight_.values = get(pairs, DType::U8, pairs_shape);
    if (is_mx) {
      weight_.block_scales = get(scales, DType::U8, with_width(weight_.columns / 32));
      return;
    }
    weight_.block_scales = get(scales, DType::E4M3, with_width(weight_.columns / 16));
    const bool divides = !has(name_ + "_scale_2");
    ScaleGrid whole = float_grid(name_ + (divides ? "_global_scale" : "_scale_2"), {});
    whole.divides = divides;
    weight_.scales = whole;
  }

  void read_awq_or_gptq() {
    const std::string codes = module_ + ".qweight";
    if (config_.packing == CompressedTensors)
      throw refusal(codes,
                    "is AWQ's or GPTQ's, but config.json has no quantization_config for either");
    const bool is_awq = config_.packing == Awq;
    StoredIntegers layout{.is_transposed = true, .packs_rows = is_awq, .is_interleaved = is_awq};
    const IntegerScheme scheme = read_integers(codes, DType::I32, layout, module_ + ".scales");
    layout.bits = scheme.bits;
    layout.packs_rows = true;
    if (config_.packing == Gptq) {
      // It stores each zero point less 1. GPTQModel lets a 0 borrow from the next one in its word,
      // except with 3 bits.
      if (scheme.bits == 3)
        layout.added_to_numbers = 1;
      else
        layout.added_to_words = UINT32_MAX / ((1U << scheme.bits) - 1);
    }
    read_zeros(module_ + ".qzeros", layout);
    read_order(module_ + ".g_idx", scheme.has_order);

    // AutoGPTQ saves a bias of zeros for a layer that has none.
    const std::string bias = module_ + ".bias";
    const auto is_zero = [](std::byte byte) { return byte == std::byte(); };
    if (has(bias) && std::ranges::all_of(checkpoint_.get(bias).bytes, is_zero))
      weight_.tensor_names.push_back(bias);
  }

  /// Its packed numbers count up from the lowest, and its i8 are signed.
  void read_compressed_integers(const std::string& codes, DType type) {
    if (config_.packing != CompressedTensors || config_.integers.empty())
      throw refusal(
          codes,
          fmt::format("has dtype {}, but config.json has no compressed-tensors scheme for integers",
                      name_of(type)));
    const IntegerScheme scheme = read_integers(
        codes, type, {.added_to_numbers = type == DType::I8 ? 128 : 0}, name_ + "_scale");
    if (const std::string zeros = name_ + "_zero_point"; has_type(zeros, DType::I8)) {
      StoredTensor words = get(zeros, DType::I8, checkpoint_.get(name_ + "_scale").shape);
      words.shape = grid_shape();
      weight_.zeros = {.words = words, .added_to_numbers = 1 << (scheme.bits - 1)};
    } else if (has(zeros) || scheme.has_zeros) {
      read_zeros(zeros, {.bits = scheme.bits, .packs_rows = true});
    }
    read_order(name_ + "_g_idx", scheme.has_order);

    const std::string sizes = name_ + "_shape";
    if (!has(sizes)) return;
    const Sizes stored = read_indices(sizes, 2);
    if (stored != shape_)
      throw refusal(sizes, fmt::format("is {}, but {} was expected", stored, shape_));
  }

  /// Finds the codes and their scales. Returns what holds for every scheme that their shapes fit.
  IntegerScheme read_integers(const std::string& codes, DType type, StoredIntegers layout,
                              const std::string& scales) {
    if (shape_.size() == 3)
      throw refusal(codes, "holds the integers of several experts, which is not supported");
    layout.words = checkpoint_.get(codes);
    if (layout.words.dtype != type) {
      throw refusal(codes, fmt::format("has dtype {}, but must be {}", name_of(layout.words.dtype),
                                       name_of(type)));
    }
    std::set<Sizes> expected;
    std::vector<IntegerScheme> schemes;
    for (IntegerScheme scheme : config_.integers) {
      layout.bits = scheme.bits = type == DType::I8 ? 8 : scheme.bits;
      const Sizes shape = layout.shape_for(weight_.rows, weight_.columns);
      if (shape == layout.words.shape) schemes.push_back(scheme);
      expected.insert(shape);
    }
    if (schemes.empty()) throw wrong_shape(codes, expected);

    IntegerScheme common{.bits = schemes[0].bits, .has_zeros = true, .has_order = true};
    layout.bits = common.bits;
    using enum Quantization;
    weight_.format = common.bits == 2   ? INT2
                     : common.bits == 3 ? INT3
                     : common.bits == 4 ? INT4
                                        : INT8;
    require_whole_units(codes);
    weight_.values = layout.words;
    weight_.integers = layout;
    weight_.tensor_names.push_back(codes);

    std::vector<ScaleTile> tiles;
    for (const IntegerScheme& scheme : schemes) tiles.push_back(scheme.tile);
    weight_.scales = grid(scales, tiles, layout.is_transposed);
    for (const IntegerScheme& scheme : schemes) {
      if (!scale_shapes(scheme.tile, layout.is_transposed).contains(checkpoint_.get(scales).shape))
        continue;
      common.has_zeros = common.has_zeros && scheme.has_zeros;
      common.has_order = common.has_order && scheme.has_order;
    }
    return common;
  }

  void read_zeros(const std::string& name, StoredIntegers layout) {
    const Sizes tiles = grid_shape();
    layout.words.dtype = DType::I32;
    layout.words = get(name, DType::I32, layout.shape_for(tiles[0], tiles[1]));
    weight_.zeros = layout;
  }

  Sizes read_indices(const std::string& name, int64_t count) {
    const DType type = has_type(name, DType::I64) ? DType::I64 : DType::I32;
    const StoredTensor stored = get(name, type, {count});
    const Buffer aligned(type, {count});
    aligned.write(stored.bytes.data(), stored.bytes.size());
    if (type == DType::I64) return aligned.values<int64_t>();
    const std::vector<int32_t> values = aligned.values<int32_t>();
    return {values.begin(), values.end()};
  }

  /// The tensor gives each column's group. The order lists the columns of one group after another.
  void read_order(const std::string& name, bool is_required) {
    if (!has(name) && !is_required) return;
    const int64_t columns = weight_.columns;
    const Sizes groups = read_indices(name, columns);
    // compressed-tensors leaves this value in a layer whose columns it did not reorder.
    if (config_.packing == CompressedTensors && std::ranges::count(groups, -1) == columns) return;
    const int64_t size = columns_in(weight_.scales.value());
    Sizes filled(tiles_in(columns, size));
    std::vector<int32_t> order(columns);
    for (int32_t column = 0; column < columns; column++) {
      const int64_t group = groups[column];
      if (group < 0 || group >= std::ssize(filled)) {
        throw refusal(name, fmt::format("puts column {} in group {}, but there are {} groups",
                                        column, group, filled.size()));
      }
      const int64_t room = std::min(size, columns - group * size);
      if (filled[group] == room)
        throw refusal(name, fmt::format("puts more than {} columns in group {}", room, group));
      order[group * size + filled[group]++] = column;
    }
    if (!std::ranges::is_sorted(order)) weight_.order = std::move(order);
  }

  int64_t columns_in(const ScaleGrid& tile) const {
    return tile.tile_columns.value_or(weight_.columns);
  }

  /// The tiles of one matrix, down and across.
  Sizes grid_shape(const ScaleGrid& scales) const {
    return {tiles_in(scales.matrix_rows, scales.tile_rows),
            tiles_in(weight_.columns, columns_in(scales))};
  }
  Sizes grid_shape() const { return grid_shape(weight_.scales.value()); }

  /// A grid with no tensor yet. Its tile is no larger than the matrix.
  ScaleGrid tiled_by(const ScaleTile& tile) const {
    const int64_t out = shape_.end()[-2];
    const bool cuts_rows = tile.columns.value_or(weight_.columns) < weight_.columns;
    return {
        {}, out, std::min(tile.rows.value_or(out), out), cuts_rows ? tile.columns : std::nullopt};
  }

  /// The shapes in which the libraries store a scale for each such tile.
  std::set<Sizes> scale_shapes(const ScaleTile& tile, bool is_transposed) const {
    const Sizes tiles = grid_shape(tiled_by(tile));
    const int64_t down = tiles[0], across = tiles[1];
    if (is_transposed) return {Sizes{across, down}};
    std::vector<Sizes> shapes = {{down, across}, {down, 1, across, 1}};
    if (across == 1) shapes.push_back({down});
    if (across == 1 && down == 1) shapes.emplace_back();
    for (Sizes& shape : shapes) {
      if (shape_.size() == 3) shape.insert(shape.begin(), shape_[0]);
    }
    return {shapes.begin(), shapes.end()};
  }

  Error wrong_shape(const std::string& name, const std::set<Sizes>& expected) const {
    return refusal(
        name,
        fmt::format(
            "has shape {}, but weights of shape {} need {} by the model's quantisation settings",
            checkpoint_.get(name).shape, shape_, fmt::join(expected, " or ")));
  }

  StoredTensor get_scales(const std::string& name) {
    StoredTensor stored = checkpoint_.get(name);
    const bool may_be_bytes = config_.has_byte_scales && is_float(weight_.values.dtype);
    if (!is_float(stored.dtype) && !(stored.dtype == DType::U8 && may_be_bytes)) {
      throw refusal(name,
                    fmt::format("has dtype {}, but scales must be floats", name_of(stored.dtype)));
    }
    weight_.tensor_names.push_back(name);
    return stored;
  }

  /// The shape of the scales tells which of `tiles` they have.
  ScaleGrid grid(const std::string& name, const std::vector<ScaleTile>& tiles, bool is_transposed) {
    const StoredTensor stored = get_scales(name);
    std::optional<ScaleGrid> found;
    std::set<Sizes> expected;
    for (const ScaleTile& tile : tiles) {
      const ScaleGrid own = tiled_by(tile);
      const Sizes usual = grid_shape(own);
      expected.insert(is_transposed ? Sizes{usual[1], usual[0]} : usual);
      if (!scale_shapes(tile, is_transposed).contains(stored.shape)) continue;
      if (found && (found->tile_rows != own.tile_rows || found->tile_columns != own.tile_columns)) {
        throw refusal(
            name,
            fmt::format(
                "has a shape that fits both the blocks of {} x {} and those of {} x {} in the "
                "model's quantisation settings, which is not supported",
                found->tile_rows, columns_in(*found), own.tile_rows, columns_in(own)));
      }
      found = own;
    }
    if (!found) throw wrong_shape(name, expected);
    found->stored = stored;
    found->is_transposed = is_transposed;
    return *found;
  }

  /// fp8 and nvfp4 may always have one scale for the tensor, for each matrix in it or for each row.
  ScaleGrid float_grid(const std::string& name, std::vector<ScaleTile> tiles) {
    if (const StoredTensor stored = checkpoint_.get(name);
        stored.bytes.size() == size_of(stored.dtype))
      return {get_scales(name), weight_.rows, weight_.rows};
    tiles.insert(tiles.end(), {ScaleTile{}, ScaleTile{.rows = 1}});
    return grid(name, tiles, false);
  }

  const Checkpoint& checkpoint_;
  const QuantizationConfig& config_;
  std::string name_;
  std::string module_;
  Sizes shape_;
  StoredWeight weight_;
};

}  // namespace

bool contains_weight(const Checkpoint& checkpoint, const std::string& name) {
  return checkpoint.contains(name) || checkpoint.contains(name + "_packed") ||
         checkpoint.contains(module_of(name) + ".qweight") ||
         checkpoint.contains(module_of(name) + "_blocks");
}

StoredWeight find_weight(const Checkpoint& checkpoint, const std::string& name,
                         const std::vector<int64_t>& shape, const QuantizationConfig& config) {
  return Finder(checkpoint, name, shape, config).find();
}

}  // namespace snell::models
