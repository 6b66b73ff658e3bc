#include "stored_weight.hpp"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include "snell/quantize.hpp"

namespace snell::models {
namespace {

using Sizes = std::vector<int64_t>;

int64_t tiles_in(int64_t size, int64_t tile) { return (size + tile - 1) / tile; }

/// "a.b.weight" without its ".weight".
std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

/// Finds the tensors of one weight.
class Finder {
 public:
  Finder(const Checkpoint& checkpoint, const std::string& name, Sizes shape)
      : checkpoint_(checkpoint), name_(name), module_(module_of(name)), shape_(std::move(shape)) {
    weight_.name = name;
    weight_.rows = shape_.size() == 3 ? shape_[0] * shape_[1] : shape_[0];
    weight_.columns = shape_.back();
  }

  StoredWeight find() {
    // ModelOpt's AWQ, which divides the weights by a vector that it multiplies the input by.
    if (const std::string extra = module_ + ".pre_quant_scale"; has(extra)) {
      throw refusal(extra, "scales the input, which is not supported");
    }
    if (has(name_ + "_packed")) {  // compressed-tensors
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
  bool has(const std::string& name) const { return checkpoint_.contains(name); }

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
    if (size_of(values.dtype) > 1) return;
    weight_.format = values.dtype == DType::E4M3 ? Quantization::FP8_E4M3 : Quantization::FP8_E5M2;
    // Despite its name, this one multiplies too.
    weight_.scales = grid(name_ + (has(name_ + "_scale_inv") ? "_scale_inv" : "_scale"), true);
  }

  void read_fp4(const std::string& pairs, const Sizes& pairs_shape, const std::string& scales) {
    const bool is_mx = checkpoint_.get(scales).dtype == DType::U8;
    weight_.format = is_mx ? Quantization::MXFP4 : Quantization::NVFP4;
    if (const int64_t unit = width_multiple(weight_.format); weight_.columns % unit != 0) {
      throw refusal(pairs, fmt::format("has rows of {} weights, but {} needs a multiple of {}",
                                       weight_.columns, name_of(weight_.format), unit));
    }
    weight_.values = get(pairs, DType::U8, pairs_shape);
    if (is_mx) {
      weight_.block_scales = get(scales, DType::U8, with_width(weight_.columns / 32));
      return;
    }
    weight_.block_scales = get(scales, DType::E4M3, with_width(weight_.columns / 16));
    const bool divides = !has(name_ + "_scale_2");
    ScaleGrid whole = grid(name_ + (divides ? "_global_scale" : "_scale_2"), false);
    whole.divides = divides;
    weight_.scales = whole;
  }

  /// The shape of the scales tells the tile. check_quantization_config() refuses other sizes.
  ScaleGrid grid(const std::string& name, bool may_cut_rows) {
    constexpr int64_t block = 128;
    const StoredTensor stored = checkpoint_.get(name);
    weight_.tensor_names.push_back(name);
    if (!is_float(stored.dtype)) {
      throw refusal(name,
                    fmt::format("has dtype {}, but scales must be floats", name_of(stored.dtype)));
    }
    if (stored.bytes.size() == size_of(stored.dtype)) return {stored, weight_.rows, weight_.rows};

    const int64_t out = shape_.end()[-2];
    const int64_t in = weight_.columns;
    const std::pair<int64_t, int64_t> tiles[] = {{out, in}, {1, in}, {block, block}, {1, block}};
    for (const auto& [rows, columns] : tiles) {
      const int64_t down = tiles_in(out, rows);
      const int64_t across = tiles_in(in, columns);
      if (across > 1 && !may_cut_rows) continue;
      std::vector<Sizes> forms = {{down, across}, {down, 1, across, 1}};
      if (across == 1) forms.push_back({down});
      if (across == 1 && down == 1) forms.emplace_back();
      for (Sizes& form : forms) {
        if (shape_.size() == 3) form.insert(form.begin(), shape_[0]);
        if (form != stored.shape) continue;
        return {stored, out, rows, across > 1 ? std::optional(columns) : std::nullopt};
      }
    }
    throw refusal(name,
                  fmt::format("has shape {}, which is not a scale by tensor, by row{} for "
                              "weights of shape {}",
                              stored.shape, may_cut_rows ? " or by blocks of 128" : "", shape_));
  }

  const Checkpoint& checkpoint_;
  std::string name_;
  std::string module_;
  Sizes shape_;
  StoredWeight weight_;
};

}  // namespace

std::optional<DType> StoredWeight::dtype() const {
  return format == Quantization::None ? std::optional(values.dtype) : std::nullopt;
}

std::vector<float> StoredWeight::scales_by_row() const {
  if (!scales) return {};
  const auto& [stored, matrix_rows, tile_rows, tile_columns, divides] = *scales;
  const Buffer aligned(stored.dtype, stored.shape);
  aligned.write(stored.bytes.data(), stored.bytes.size());
  const std::vector<double> grid = aligned.to_doubles();
  const int64_t down = tiles_in(matrix_rows, tile_rows);
  const int64_t across = tiles_in(columns, tile_columns.value_or(columns));
  std::vector<float> result;
  result.reserve(rows * across);
  for (int64_t row = 0; row < rows; row++) {
    const int64_t first = (row / matrix_rows * down + row % matrix_rows / tile_rows) * across;
    for (int64_t at = first; at < first + across; at++) {
      result.push_back(static_cast<float>(divides ? 1 / grid[at] : grid[at]));
    }
  }
  return result;
}

bool contains_weight(const Checkpoint& checkpoint, const std::string& name) {
  return checkpoint.contains(name) || checkpoint.contains(name + "_packed") ||
         checkpoint.contains(module_of(name) + "_blocks");
}

StoredWeight find_weight(const Checkpoint& checkpoint, const std::string& name,
                         const std::vector<int64_t>& shape) {
  return Finder(checkpoint, name, shape).find();
}

}  // namespace snell::models
