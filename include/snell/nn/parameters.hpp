// Where modules get their parameters from, by name.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "snell/formats.hpp"
#include "snell/graph.hpp"

namespace snell::nn {

/// A scope of names in one graph: (p / "layer" / 3).get("bias", {64}) is "layer.3.bias". A name
/// that is asked for twice gives the same tensor.
class Parameters {
 public:
  /// Makes the tensor of a full name. It may be anything: a constant, an input, a state.
  using Source = std::function<Tensor(const std::string& name, const std::vector<int64_t>& shape)>;

  explicit Parameters(Source source);
  /// Constants of `graph`, read in place from the checkpoint, and cast to `type` if it is given.
  /// A tensor that is missing, has another shape or is not of floats is an Error that names it and
  /// its file.
  Parameters(const Graph& graph, const Checkpoint& checkpoint, std::optional<DType> type = {});

  Parameters operator/(std::string_view part) const;
  Parameters operator/(int64_t index) const;

  /// The full name of `part` in this scope.
  std::string name(std::string_view part) const;
  Tensor get(std::string_view part, const std::vector<int64_t>& shape) const;

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
  std::string prefix_;
};

}  // namespace snell::nn
