// What a stored graph takes and gives, and how requests for it are joined into a batch.
#pragma once

#include <span>

#include "serve/store/tensors.hpp"
#include "snell/program.hpp"

namespace snell::serve {

struct Interface {
  struct Tensor {
    std::string name, datatype;
    std::vector<int64_t> shape;  ///< -1 where it varies.
    int batch_axis = -1;
  };
  std::vector<Tensor> inputs, outputs;
  std::string batch;  ///< The symbol that requests are joined along. Empty if they are not.
  int64_t least_rows = 1, most_rows = 1;

  /// Throws Error if the program cannot be served, or not in batches along that symbol.
  Interface(const Ports& ports, const std::string& batch);
  explicit Interface(const nlohmann::json& saved);
  Interface() = default;
  nlohmann::json saved() const;

  /// Checks a request as far as it can, and gives its size along the batch, or 1.
  int64_t rows_of(const Buffers& request) const;
  /// Whether two checked requests differ only along the batch.
  bool can_join(const Buffers& a, const Buffers& b) const;
  Buffers join(std::span<const Buffers> requests) const;
  /// One request's part of a batch's results.
  Buffers cut(const Buffers& results, int64_t first_row, int64_t rows) const;
};

}  // namespace snell::serve
