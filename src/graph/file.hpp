// A graph as the text of a graph file. One word stands for the data of each constant and state.
#pragma once

#include "graph/node.hpp"

namespace snell {

using StoreData = std::function<std::string(const Buffer&)>;
using FetchData = std::function<Buffer(DType, const std::vector<int64_t>&, std::string_view word)>;

std::string write_graph(const GraphData& graph, const StoreData& store);
/// The text is untrusted: the graph is verified, and its accesses are checked before it runs.
Graph read_graph(std::string_view text, const FetchData& fetch);

}  // namespace snell
