// Makes a model's weight matrices on their device, from a checkpoint or from random numbers.
//
// matrix_maker.cpp lays them out and allocates them, matrix_values.cpp writes their values, and
// format_choice.cpp picks their formats.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "device_weight.hpp"
#include "snell/distributed.hpp"
#include "stored_weight.hpp"

namespace snell::models {

/// What a matrix does in a model. Mixed formats such as Q4_K_M give some roles more bits.
enum class Role : uint8_t {
  Head,           ///< It gives the logits, whether or not it is the embedding too.
  Value,          ///< Attention's V.
  QueryKeyValue,  ///< All three in one.
  Down,           ///< The last matrix of an MLP, or of its experts.
  Other,
};

/// The format for one matrix, when `asked` is the choice for the whole model.
Quantization format_for(Quantization asked, Role role, int64_t layer, int64_t layers);
/// `wanted`, or llama.cpp's fallback if a row of `columns` is not a whole number of its blocks.
Quantization fitting_format(Quantization wanted, int64_t columns);

/// A matrix that is stored as floats is quantised to fitting_format(wanted), which may be None. One
/// that is stored quantised keeps its format.
class MatrixMaker {
 public:
  /// `dtype` is for the matrices that are held as floats. With `shards`, a matrix that cannot stay
  /// in its file is deferred, so that only the rows that a rank wants are ever made.
  MatrixMaker(DType dtype, bool for_cpu, Device device, distributed::Shards* shards = nullptr)
      : dtype_(dtype), for_cpu_(for_cpu), device_(std::move(device)), shards_(shards) {}

  /// Concatenates the rows of the matrices. A single matrix is used straight from its file if it
  /// needs no conversion.
  Weight load(std::span<const StoredWeight> stacked, Quantization wanted = Quantization::None);
  Weight load_transposed(const StoredWeight& stored, Quantization wanted);
  /// Uniform values, scaled so that a product keeps the size of its input. Each call has a new
  /// seed. `shape` is as for find_weight().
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
  /// Makes a matrix in which at least the given rows are filled in.
  using Recipe = std::function<Weight(MatrixMaker, Rows)>;
  /// Identifies a conversion program.
  struct Job {
    enum class Source : uint8_t { Random, Floats, Blocks, Pairs, Integers } source;
    Quantization format;
    DType dtype = DType::U8;  ///< Of the stored values.
    int64_t unit_width = 0;   ///< Stored values for each `unit()` weights.

    /// A row is a whole number of these weights.
    int64_t unit() const;
    auto operator<=>(const Job&) const = default;
  };

  /// The name of the part that can take the stored bytes unchanged, if there is one.
  static std::optional<std::string> verbatim_part(const StoredWeight& stored, Quantization format,
                                                  DType dtype);
  /// `count` of the tensor's `rows`, as a matrix on the host.
  static Buffer stored_rows(const StoredTensor& tensor, int64_t rows, int64_t first, int64_t count);
  /// A view of `count` rows of a matrix.
  static Buffer window(const Buffer& matrix, int64_t first, int64_t count, const Device& device);
  /// How many rows one run of a conversion program takes.
  static int64_t rows_at_once(int64_t columns);

  Outline outline(const std::vector<int64_t>& shape, Quantization wanted) const;
  Outline outline(std::span<const StoredWeight> stacked, Quantization wanted) const;
  /// A Weight with no parts yet.
  Weight described(const Outline& outline) const;
  /// Allocates each part as zeros, except for one that is used straight from its file.
  Weight allocate(const Outline& outline) const;
  /// Runs the recipe now or, with `shards`, when a rank asks for its rows.
  Weight make(const Outline& outline, const Recipe& recipe) const;
  Weight load_rows(std::span<const StoredWeight> stacked, Quantization wanted, Rows rows);
  /// Writes each row r of `stored` that is in `wanted` to row `first_row` + r of `weight`.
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
