// Indices are 32-bit only where their bounds prove it enough. The tensors here have far more than
// 2^32 elements, and are never stored.
#include "devices.hpp"
#include "random_schedules.hpp"
#include "snell/ops.hpp"

namespace snell {
namespace {

constexpr int64_t width = 3'000'000'019;

TEST(LargeIndex, AColumnOfAHugeMatrixDoesNotWrap) {
  for (const bool is_symbolic : {false, true}) {
    Graph graph;
    const Dim rows = is_symbolic ? graph.symbol("rows", 1, unbounded, 37) : Dim(37);
    const Tensor ids = graph.input("ids", {rows}, DType::I64);
    const Tensor matrix = reshape(arange(graph, rows * width), {rows, width});
    graph.output("sliced", slice(matrix, 1, 5, {}, width / 2));
    graph.output("summed", sum(select(matrix, 1, width - 1)));
    graph.output("gathered", gather(matrix, 1, unsqueeze(ids, 1)));

    std::vector<int64_t> columns, sliced, gathered;
    int64_t summed = 0;
    for (int64_t row = 0; row < 37; row++) {
      columns.push_back(width - 1 - row);
      sliced.insert(sliced.end(), {row * width + 5, row * width + 5 + width / 2});
      gathered.push_back(row * width + columns.back());
      summed += row * width + width - 1;
    }
    for (const Device& device : test_devices()) {
      for (const uint64_t seed : {0, 2}) {
        RandomSchedules schedules(graph, device.backend()->target(), seed);
        SCOPED_TRACE(schedules.str());
        const Buffers outputs = schedules.runner(device, true)({{"ids", Buffer(columns, {37})}});
        EXPECT_EQ(outputs.at("sliced").values<int64_t>(), sliced);
        EXPECT_EQ(outputs.at("summed").values<int64_t>(), std::vector{summed});
        EXPECT_EQ(outputs.at("gathered").values<int64_t>(), gathered);
      }
    }
  }
}

}  // namespace
}  // namespace snell
