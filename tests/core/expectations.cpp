#include "expectations.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <sstream>

#include "graph/node.hpp"

using namespace snell;

void expect_value(const char* file, int line, const Tensor& tensor, std::string_view expected) {
  // In a copy, so that the caller's graph gains no output.
  Graph graph;
  GraphData& copy = GraphAccess::data(graph) = GraphAccess::data(tensor.graph());
  copy.outputs = {{"y", GraphAccess::node(tensor.graph(), tensor)}};
  const Buffer result = interpret(graph, {}).at("y");
  const DType type = result.dtype();
  const std::string head = fmt::format("{}[{}]", name_of(type), join(result.shape(), ", "));
  const double tolerance = !is_float(type)       ? 0
                           : type == DType::BF16 ? 8e-3
                           : type == DType::F16  ? 1e-3
                                                 : 1e-5;
  const std::vector<double> values = result.to_doubles();
  bool right = expected.starts_with(head);
  std::istringstream words{std::string(expected.substr(expected.find(']') + 1))};
  std::string word;
  for (const double value : values) {
    right = right && words >> word;
    if (!right) break;
    const double wanted = std::stod(word);
    right = std::isfinite(wanted)
                ? std::abs(value - wanted) <= tolerance * std::max(std::abs(wanted), 0.05)
                : value == wanted || (std::isnan(value) && std::isnan(wanted));
  }
  if (!right || words >> word)
    ADD_FAILURE_AT(file, line) << head << " " << join(values, " ") << "\nis not\n" << expected;
}

void expect_error(const char* file, int line, const std::function<void()>& build,
                  std::string_view message) {
  std::string outcome = "no error";
  try {
    build();
  } catch (const InternalError&) {
    throw;
  } catch (const Error& error) {
    outcome = error.what();
  }
  if (outcome != message) ADD_FAILURE_AT(file, line) << outcome << "\nis not\n" << message;
}

Tensor tensor(Graph& graph, DType type, const std::vector<int64_t>& shape,
              const std::vector<double>& values) {
  return graph.constant(Buffer::from_doubles(type, shape, values));
}

Tensor wave(Graph& graph, const std::vector<int64_t>& shape, int phase) {
  std::vector<double> values(Buffer(DType::F32, shape).numel());
  for (int i = 0; i < std::ssize(values); i++)
    values[i] = std::round(100 * std::sin(i * i + phase)) / 100;
  return tensor(graph, DType::F32, shape, values);
}
