// The kinds of argument and result that ops share.
#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "snell/graph.hpp"

namespace snell {

/// An argument that may be a tensor, a C++ number or a size. As in PyTorch, a number changes a
/// result's type only if it is of a higher kind (bool, integer, float) than the tensors beside it.
/// At least one argument of an op must be a tensor.
struct TensorLike {
  TensorLike(Tensor tensor) : value(std::move(tensor)) {}
  TensorLike(Dim size) : value(std::move(size)) {}
  template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>
  TensorLike(T number) {
    using Integer = std::conditional_t<std::is_same_v<T, bool>, bool, int64_t>;
    value = static_cast<std::conditional_t<std::is_floating_point_v<T>, double, Integer>>(number);
  }

  std::variant<bool, int64_t, double, Dim, Tensor> value;
};

/// One axis, several, or (when empty) all of them.
struct AxisList {
  AxisList() = default;
  AxisList(int axis) : axes{axis} {}
  AxisList(std::initializer_list<int> list) : axes(list) {}
  AxisList(std::vector<int> list) : axes(std::move(list)) {}

  std::vector<int> axes;
};

/// What an op that picks elements returns. The indices are i64, and cost nothing if unused.
struct ValuesAndIndices {
  Tensor values, indices;
};

}  // namespace snell
