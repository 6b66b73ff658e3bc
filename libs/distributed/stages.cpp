// Cutting a graph into stages. A fold or a gather that is the first to use a matrix opens a
// *level*, and whatever uses that matrix later goes back to it, as a backward pass must. Anything
// else stays with the largest of its sources. The stages are runs of levels.
#include <algorithm>
#include <cmath>

#include "placement.hpp"

namespace snell::distributed {
namespace {

struct Levels {
  explicit Levels(const Analysis& analysis)
      : nodes(analysis.nodes), of(nodes.size(), -1), attracts(nodes.size()) {
    std::vector<bool> from_matrix(nodes.size());
    for (const int id : analysis.heavy) {
      const Node& node = nodes[id];
      from_matrix[id] = node.is_buffer() && node.rank >= 2;
      int fresh = -1, leader = -1;
      const auto pull = [&](int x) { return std::tuple(bool{attracts[x]}, nodes[x].bytes, x); };
      for (const Read& read : node.reads) {
        const int x = read.source;
        if (of[x] >= 0 && (leader < 0 || pull(x) > pull(leader))) leader = x;
        if (of[x] < 0 && from_matrix[x] && (fresh < 0 || pull(x) > pull(fresh))) fresh = x;
      }
      from_matrix[id] = from_matrix[id] || fresh >= 0;
      if (fresh >= 0 && (node.kind == Node::Kind::Reduce || node.kind == Node::Kind::Gather)) {
        attracts[fresh] = true;
        settle(id, count++);
      } else if (leader >= 0) {
        settle(id, of[leader]);
      }
    }
    count = std::max(count, 1);
    for (const int id : analysis.heavy) of[id] = std::max(of[id], 0);
  }

  /// With all that it needs and that has no level yet.
  void settle(int first, int level) {
    for (std::vector<int> open = {first}; !open.empty();) {
      const int id = open.back();
      open.pop_back();
      if (of[id] >= 0 || nodes[id].kind == Node::Kind::Input) continue;
      of[id] = level;
      for (const Read& read : nodes[id].reads) open.push_back(read.source);
    }
  }

  const std::vector<Node>& nodes;
  std::vector<int> of;
  std::vector<bool> attracts;
  int count = 0;
};

/// By level: the bytes that would cross a cut just before it.
std::vector<double> crossing_bytes(const Analysis& analysis, const Levels& levels) {
  std::vector<int> lowest = levels.of, highest = levels.of;
  for (const int id : analysis.heavy) {
    for (const Read& read : analysis.nodes[id].reads) {
      lowest[read.source] = std::min(lowest[read.source], levels.of[id]);
      highest[read.source] = std::max(highest[read.source], levels.of[id]);
    }
  }
  std::vector<double> bytes(levels.count + 1);
  for (const int id : analysis.heavy) {
    if (analysis.nodes[id].kind == Node::Kind::Input) continue;
    for (int level = lowest[id] + 1; level <= highest[id]; level++)
      bytes[level] += analysis.nodes[id].bytes;
  }
  return bytes;
}

/// By level. Each cut is the narrowest of those that are about as even as any.
std::vector<int> even_stages(const Analysis& analysis, const Levels& levels, int count,
                             const std::vector<double>& weights) {
  constexpr double slack = 0.04;
  std::vector<double> before(levels.count + 1);
  for (const int id : analysis.heavy) before[levels.of[id] + 1] += weights[id];
  for (int level = 0; level < levels.count; level++) before[level + 1] += before[level];
  const std::vector<double> crossing = crossing_bytes(analysis, levels);
  const double share = before.back() / count;
  std::vector<int> stages(levels.count);
  for (int stage = 1, start = 0; stage < count && start + 1 < levels.count; stage++) {
    const auto merit = [&](int level) {
      const double miss = std::abs(before[level] - stage * share);
      return std::tuple(std::max(miss, slack * share), crossing[level], miss);
    };
    int best = start + 1;
    for (int level = best; level < levels.count; level++)
      best = merit(level) < merit(best) ? level : best;
    std::fill(stages.begin() + (start = best), stages.end(), stage);
  }
  return stages;
}

/// By level: the stage of its largest buffer that has a home, or else that of the level before.
std::vector<int> given_stages(const Analysis& analysis, const Levels& levels, const Homes& homes) {
  std::vector<std::pair<double, int>> largest(levels.count, {-1, 0});
  for (const auto& [id, home] : homes)
    largest[levels.of[id]] =
        std::max(largest[levels.of[id]], {analysis.nodes[id].bytes, home.stage});
  std::vector<int> stages;
  for (const auto& [bytes, stage] : largest)
    stages.push_back(bytes < 0 && !stages.empty() ? stages.back() : stage);
  return stages;
}

}  // namespace

std::vector<int> assign_stages(const Analysis& analysis, int count,
                               const std::vector<double>& weights, const Homes& homes) {
  std::vector<int> stages(analysis.nodes.size());
  if (count == 1) return stages;
  const Levels levels(analysis);
  const std::vector<int> by_level = homes.empty() ? even_stages(analysis, levels, count, weights)
                                                  : given_stages(analysis, levels, homes);
  for (const int id : analysis.heavy) stages[id] = by_level[levels.of[id]];
  for (const auto& [id, home] : homes) stages[id] = home.stage;
  return stages;
}

}  // namespace snell::distributed
