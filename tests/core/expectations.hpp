// One-line checks of a tensor's value, and of the error that building it raises.
#pragma once

#include <functional>
#include <string_view>

#include "snell/ops.hpp"

/// `expected` reads "f32[2, 2] 1 0.5 -inf nan". Floats may differ in the sixth digit, and halves in
/// their last place.
void expect_value(const char* file, int line, const snell::Tensor& tensor,
                  std::string_view expected);
/// `build` must throw an Error, not an internal one, with this message.
void expect_error(const char* file, int line, const std::function<void()>& build,
                  std::string_view message);

#define EXPECT_VALUE(...) expect_value(__FILE__, __LINE__, __VA_ARGS__)
#define EXPECT_REFUSED(expression, message) \
  expect_error(                             \
      __FILE__, __LINE__, [&] { expression; }, message)

/// A constant.
snell::Tensor tensor(snell::Graph& graph, snell::DType type, const std::vector<int64_t>& shape,
                     const std::vector<double>& values);
/// An f32 constant whose element i is sin(i² + phase), to two decimals.
snell::Tensor wave(snell::Graph& graph, const std::vector<int64_t>& shape, int phase);
