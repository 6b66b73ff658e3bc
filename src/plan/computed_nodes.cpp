// Which of the graph's nodes each region computes, so that a report can name a kernel's ops.
#include <algorithm>

#include "plan/region.hpp"

namespace snell {

void note_computed_nodes(const GraphData& graph, Regions& regions) {
  // Literals and ramps are shared by all the ops that use them, and so tell nothing.
  std::vector<bool> is_passed_over;
  for (const Node& node : graph.nodes) {
    const auto has_no_data = [&](int id) { return is_passed_over[id]; };
    is_passed_over.push_back(
        node.as<primitive::Literal>() || node.as<primitive::Iota>() ||
        (!node.operands.empty() && std::ranges::all_of(node.operands, has_no_data)));
  }
  for (size_t id = 0; id < graph.nodes.size(); id++) {
    if (graph.nodes[id].operands.empty()) is_passed_over[id] = true;
  }
  for (const auto& [id, region] : regions.list) {
    for (const int stored : region.writes()) is_passed_over[stored] = true;
  }
  for (auto& [id, region] : regions.list) {
    std::vector<int> pending = region.writes();
    std::set<int> found(pending.begin(), pending.end());
    while (!pending.empty()) {
      const Node& node = graph.nodes[pending.back()];
      pending.pop_back();
      for (const int operand : node.operands) {
        if (!is_passed_over[operand] && found.insert(operand).second) pending.push_back(operand);
      }
    }
    region.nodes.assign(found.begin(), found.end());
  }
}

}  // namespace snell
