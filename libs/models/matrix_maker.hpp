// Casting, quantising, rearranging and making up weight matrices, on the device that will hold
// them.
//
// Each of these is a small program with symbols for its sizes, so that one compilation serves all
// the matrices of every model. It is run on some rows at a time, which bounds its memory.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "snell/distributed.hpp"
#include "snell/quantize.hpp"
#include "stored_weight.hpp"

namespace snell::models {

/// A matrix on its device.
class Weight {
 public:
  /// [rows, columns], dequantised in the graph. A half type for `compute` permits matrix
  /// instructions; nothing needs to round to it.
  Tensor matrix(Graph& graph, DType compute) const;
  /// f32 [ids..., columns]. It reads only those rows.
  Tensor rows(const Tensor& ids) const;
  /// [ids, rows / count, columns]: some of `count` matrices that are stacked. It reads only those.
  Tensor matrices(const Tensor& ids, int64_t count, DType compute) const;
  double bytes() const;
  Quantization format() const { return format_; }

 private:
  friend class MatrixMaker;
  /// From the rows that `pick` takes of each part. The constants of a `stack` of so many matrices
  /// have an axis for it, so that each matrix's own rows can be split among ranks.
  Tensor values(Graph graph, const std::function<Tensor(const Tensor&)>& pick,
                std::optional<int64_t> stack = {}) const;

  Quantization format_ = Quantization::None;
  std::optional<int64_t> block_;
  Buffers parts_;
  bool in_panels_ = false;
};

/// What a matrix does in a model, as far as a mix of formats cares.
enum class Role : uint8_t {
  Head,           ///< It gives the logits, whether or not it is the embedding too.
  Value,          ///< Attention's V.
  QueryKeyValue,  ///< All three in one.
  Down,           ///< The last of an MLP, or of its experts.
  Other,
};

/// The format for one matrix, when `asked` is the choice for the whole model.
Quantization format_for(Quantization asked, Role role, int64_t layer, int64_t layers);

/// Floats take the format that is `wanted`. If their rows are not whole blocks of it they take one
/// with smaller blocks, and failing that stay floats. What is stored quantised stays in its format.
class MatrixMaker {
 public:
  /// `dtype` is for the matrices that are held as floats. With `shards`, a matrix that cannot stay
  /// in its file is deferred, so that only the rows that a rank wants are ever made.
  MatrixMaker(DType dtype, bool for_cpu, Device device, distributed::Shards* shards = nullptr)
      : dtype_(dtype), for_cpu_(for_cpu), device_(std::move(device)), shards_(shards) {}

  /// The rows of several, one after another. A single one is used in place if it can be.
  Weight load(std::span<const StoredWeight> stacked, Quantization wanted = Quantization::None);
  Weight load_transposed(const StoredWeight& stored, Quantization wanted);
  /// Uniform values, scaled so that a product keeps the size of its input. Each call gives others.
  /// `shape` is as for find_weight().
  Weight random(const std::vector<int64_t>& shape, Quantization wanted);

  /// The memory that load() and random() take. What is used straight from a file counts only with
  /// `shards`, whose limit covers it.
  double bytes_needed(std::span<const StoredWeight> stacked, Quantization wanted) const;
  double bytes_needed(const std::vector<int64_t>& shape, Quantization wanted) const;

 private:
  struct Outline;
  struct Rows {
    int64_t first, end;
    bool operator==(const Rows&) const = default;
  };
  /// Makes a matrix, of which at least those rows are right.
  using Recipe = std::function<Weight(MatrixMaker, Rows)>;
  struct Job {
    enum class Source : uint8_t { Random, Floats, Blocks, Pairs } source;
    Quantization format;
    DType dtype = DType::U8;  ///< Of the values that it reads,
    int64_t unit_width = 0;   ///< and how many of them stand for `width_multiple(format)` weights.

    auto operator<=>(const Job&) const = default;
  };

  Outline outline(const std::vector<int64_t>& shape, Quantization wanted) const;
  Outline outline(std::span<const StoredWeight> stacked, Quantization wanted) const;
  /// Zeros, but for the part that can stay in its file.
  Weight allocate(const Outline& outline) const;
  /// Follows the recipe, now or when a rank asks.
  Weight make(const Outline& outline, const Recipe& recipe) const;
  Weight load_rows(std::span<const StoredWeight> stacked, Quantization wanted, Rows rows);
  /// `wanted` counts in the stored rows, which go to `first_row` and on.
  void fill(const StoredWeight& stored, const Weight& weight, int64_t first_row, Rows wanted);
  bool takes_panels(const Outline& outline) const;
  Weight arranged(Weight weight, Rows rows) const;
  Graph build(const Job& job) const;
  void run(const Job& job, const Buffers& inputs, const Weight& weight, int64_t first_row,
           int64_t rows);

  DType dtype_;
  bool for_cpu_;
  Device device_;
  distributed::Shards* shards_;
  std::shared_ptr<std::map<Job, Program>> programs_ = std::make_shared<std::map<Job, Program>>();
  int64_t next_seed_ = 0;
};

}  // namespace snell::models
