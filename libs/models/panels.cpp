#include "panels.hpp"

#include <algorithm>
#include <array>

#include "snell/ops.hpp"

namespace snell::models {
namespace {

template <size_t Bytes>
void interleave(const Buffer& matrix) {
  using Run = std::array<std::byte, Bytes>;
  const int64_t width = static_cast<int64_t>(matrix.bytes() / Bytes) / matrix.shape()[0];
  std::vector<Run> rows(panel_rows * width);
  auto* const first = static_cast<Run*>(matrix.data());
  for (Run* panel = first; panel < first + matrix.bytes() / Bytes; panel += rows.size()) {
    std::copy_n(panel, rows.size(), rows.begin());
    for (int64_t column = 0; column < width; column++) {
      for (int64_t row = 0; row < panel_rows; row++)
        panel[column * panel_rows + row] = rows[row * width + column];
    }
  }
}

}  // namespace

void arrange_in_panels(const Buffer& matrix, int64_t run) {
  const size_t bytes = run * size_of(matrix.dtype());
  (bytes == 4 ? interleave<4> : bytes == 2 ? interleave<2> : interleave<1>)(matrix);
}

Tensor from_panels(Graph& graph, const Buffer& matrix, int64_t run, std::optional<int64_t> stack) {
  const int64_t rows = matrix.shape()[0], columns = matrix.shape()[1];
  std::vector<int64_t> shape = {rows / panel_rows, columns / run, panel_rows, run};
  if (stack && shape[0] % *stack == 0) {
    shape[0] /= *stack;
    shape.insert(shape.begin(), *stack);
  }
  const Buffer panels =
      Buffer::wrap(matrix.dtype(), shape, matrix.data(), std::make_shared<Buffer>(matrix));
  return reshape(transpose(graph.constant(panels), -3, -2),
                 stack ? Shape{*stack, rows / *stack, columns} : Shape{rows, columns});
}

}  // namespace snell::models
