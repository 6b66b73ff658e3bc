#include "search.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "snell/error.hpp"

namespace snell::distributed {
namespace {

/// Equal for colours that have the same loops of the same primitives, as those of two layers do.
size_t likeness(const Analysis& analysis, int colour) {
  size_t total = analysis.colours[colour].units->typical;
  for (const auto& [id, loop] : analysis.colours[colour].loops) {
    const Node& node = analysis.nodes[id];
    total += std::hash<std::string>()(fmt::format("{} {} {}", node.origin.op, node.volume, loop));
  }
  return total;
}

/// The first tensor that has the colour, and its axis. A named one or a constant is preferred.
std::optional<std::pair<int, int>> bearer(const Analysis& analysis, int colour) {
  std::optional<std::pair<int, int>> first;
  for (const auto& [id, loop] : analysis.colours[colour].loops) {
    const Node& node = analysis.nodes[id];
    if (node.operands.empty()) return std::pair(id, loop);
    if (!first && loop < node.rank && node.kind != Node::Kind::Result) first = {id, loop};
  }
  return first;
}

/// Colours that are alike are split alike. These are the families that matter most.
std::vector<std::vector<int>> families_of(const Workload& workload) {
  const Analysis& analysis = workload[0].analysis;
  constexpr size_t most = 10;
  constexpr double least_weight = 0.005;
  std::map<size_t, std::pair<double, std::vector<int>>> all;
  for (int colour = 0; colour < std::ssize(analysis.colours); colour++) {
    const auto own = bearer(analysis, colour);
    if (!own || (workload.size() > 1 && !analysis.nodes[own->first].operands.empty())) continue;
    auto& [weight, members] = all[likeness(analysis, colour)];
    members.push_back(colour);
    for (const auto& [id, loop] : analysis.colours[colour].loops)
      weight += workload[0].model.weights()[id];
  }
  std::vector<std::pair<double, std::vector<int>>> sorted;
  for (const auto& [hash, family] : all) sorted.push_back(family);
  std::ranges::sort(sorted, std::greater());
  std::vector<std::vector<int>> families;
  for (const auto& [weight, members] : sorted) {
    if (families.size() < most && weight >= least_weight) families.push_back(members);
  }
  return families;
}

/// Descent over lists of families, for one mesh.
class Descent {
 public:
  using List = std::vector<std::pair<int, Dimensions>>;

  Descent(const Workload& workload, double memory, const std::vector<std::vector<int>>& families,
          Mesh mesh)
      : workload_(workload), memory_(memory), families_(families), mesh_(std::move(mesh)) {}

  /// For speed, and then as far as it takes to fit. A family that helps everywhere a little can
  /// hide several that together do better, so each descent goes without the last one's first step.
  void run(std::vector<Candidate>& found) {
    constexpr int descents = 3;
    found.push_back(candidate({}, 1));
    for (int round = 0; round < descents; round++) {
      const List start = step({}, INFINITY);
      const List list = descend(descend(start, INFINITY), memory_);
      found.push_back(candidate(list, 1));
      if (mesh_.stages > 1) add_micro_batches(list, found);
      if (list.empty()) return;
      barred_.insert((start.empty() ? list : start)[0].first);
    }
  }

 private:
  Choice choice(const List& list, int micro_batches) const {
    Choice result{mesh_};
    result.mesh.micro_batches = micro_batches;
    for (const auto& [family, across] : list) {
      for (const int colour : families_[family]) result.colours.emplace_back(colour, across);
    }
    return result;
  }

  const Cost& cost(const List& list, int micro_batches) {
    const auto [entry, is_new] = costs_.try_emplace({list, micro_batches});
    if (is_new) entry->second = total_cost(workload_, choice(list, micro_batches));
    return entry->second;
  }

  Candidate candidate(const List& list, int micro_batches) {
    return {choice(list, micro_batches), cost(list, micro_batches)};
  }

  /// With one family less, or with one more at either end.
  std::vector<List> neighbours(const List& list) const {
    std::vector<List> all;
    for (int family = 0; family < std::ssize(families_); family++) {
      if (barred_.contains(family)) continue;
      List rest = list;
      if (std::erase_if(rest, [&](const auto& entry) { return entry.first == family; })) {
        all.push_back(rest);
        continue;
      }
      for (Dimensions across = 1; across < 1U << mesh_.sizes.size(); across++) {
        all.emplace_back(list).emplace_back(family, across);
        if (list.empty()) continue;
        all.emplace_back(list).insert(all.back().begin(), {family, across});
      }
    }
    return all;
  }

  List step(const List& list, double memory) {
    // A family has to earn its place.
    const auto badness = [&](const List& x) {
      const Cost& own = cost(x, 1);
      return std::pair(std::max(own.bytes, memory), own.seconds * (1 + 0.02 * std::ssize(x)));
    };
    List best = list;
    for (const List& other : neighbours(list)) best = badness(other) < badness(best) ? other : best;
    return best;
  }

  List descend(List list, double memory) {
    for (List next; (next = step(list, memory)) != list;) list = next;
    return list;
  }

  void add_micro_batches(const List& list, std::vector<Candidate>& found) {
    const double alone = cost(list, 1).seconds;
    for (int family = 0; family < std::ssize(families_); family++) {
      List timed = {{family, in_time}};
      for (const auto& entry : list) {
        if (entry.first == family) timed[0].second |= entry.second;
        if (entry.first != family) timed.push_back(entry);
      }
      for (const int count : {mesh_.stages, 4 * mesh_.stages}) {
        if (cost(timed, count).seconds >= alone) break;
        found.push_back(candidate(timed, count));
      }
    }
  }

  const Workload& workload_;
  double memory_;
  const std::vector<std::vector<int>>& families_;
  Mesh mesh_;
  std::set<int> barred_;
  std::map<std::pair<List, int>, Cost> costs_;
};

std::string name_of_axis(const Node& node, int axis) {
  const std::string shape = to_string(node.tensor.shape());
  if (node.kind == Node::Kind::Constant)
    return fmt::format("axis {} of a constant {}", axis, shape);
  if (node.operands.empty()) return fmt::format("axis {} of {} {}", axis, node.origin.name, shape);
  return fmt::format("axis {} of %{} {}", axis, number_of(node.tensor), shape);
}

}  // namespace

std::vector<Candidate> search_splits(const Workload& workload, const Cluster& cluster) {
  const std::vector<std::vector<int>> families = families_of(workload);
  std::vector<Candidate> found;
  for (int count = 1; count <= cluster.devices; count++) {
    if (cluster.devices % count != 0) continue;
    if (count > 1 && std::ranges::count(workload[0].stages(count), count - 1) == 0) break;
    const int size = cluster.devices / count;
    for (int outer = 1; outer * outer <= size; outer++) {
      if (size % outer != 0) continue;
      Mesh mesh{{size / outer, outer}, count};
      std::erase(mesh.sizes, 1);
      Descent(workload, cluster.memory, families, mesh).run(found);
    }
  }

  const auto bytes_of = [](const Candidate& x) { return x.cost.bytes; };
  if (const double least = bytes_of(std::ranges::min(found, {}, bytes_of));
      least > cluster.memory) {
    throw OutOfMemory(
        fmt::format("out of memory: the smallest split over {} device(s) needs {:.0f} "
                    "bytes on one, and each may use {:.0f}",
                    cluster.devices, least, cluster.memory));
  }
  std::erase_if(found, [&](const Candidate& x) { return x.cost.bytes > cluster.memory; });
  std::ranges::stable_sort(found, {}, [](const Candidate& x) { return x.cost.seconds; });
  // Two orders of the same families, say.
  const auto same = [](const Candidate& a, const Candidate& b) {
    return a.cost.seconds == b.cost.seconds && a.cost.bytes == b.cost.bytes;
  };
  found.erase(std::unique(found.begin(), found.end(), same), found.end());
  constexpr size_t finalists = 4;
  found.resize(std::min(found.size(), finalists));
  return found;
}

Choice choice_of(const Analysis& analysis, const Split& split, int devices) {
  constexpr int most_micro_batches = 1024;
  double ranks = split.stages;
  for (const int size : split.mesh) ranks *= std::max(size, 0);
  if (ranks != devices || std::ssize(split.mesh) > most_dimensions) {
    throw Error(fmt::format(
        "split: {} stage(s) of the mesh [{}] are not {} device(s) in at most {} dimensions",
        split.stages, fmt::join(split.mesh, ", "), devices, most_dimensions));
  }
  if (split.micro_batches < 1 || split.micro_batches > most_micro_batches) {
    throw Error(fmt::format("split: there can be 1 to {} micro-batches, not {}", most_micro_batches,
                            split.micro_batches));
  }
  Choice choice{{split.mesh, split.stages, split.micro_batches}};
  for (const auto& [tensor, given, dimensions, in_micro_batches] : split.axes) {
    if (tensor.graph() != analysis.graph) throw Error("split: a tensor belongs to another graph");
    tensor.size(given);
    Dimensions across = in_micro_batches ? in_time : 0;
    for (const int dimension : dimensions) {
      if (dimension < 0 || dimension >= std::ssize(split.mesh)) {
        throw Error(fmt::format("split: the mesh [{}] has no dimension {}",
                                fmt::join(split.mesh, ", "), dimension));
      }
      across |= 1U << dimension;
    }
    const std::vector<int> colours = analysis.colours_of(static_cast<int>(number_of(tensor)),
                                                         given < 0 ? given + tensor.dim() : given);
    if (colours.empty() || across == 0) {
      throw Error(fmt::format(
          "split: axis {} of {} cannot be split, since {}", given, to_string(tensor.shape()),
          across == 0 ? "it is across nothing"
                      : "no loop that the results need can be divided along it"));
    }
    for (const int colour : colours) choice.colours.emplace_back(colour, across);
  }
  return choice;
}

Plan plan_of(const Analysis& analysis, const Candidate& candidate) {
  const auto& [mesh, colours] = candidate.choice;
  const Cost& cost = candidate.cost;
  Plan plan{.split = {mesh.sizes, {}, mesh.stages, mesh.micro_batches},
            .runs = cost.runs,
            .bytes = cost.bytes,
            .constant_bytes = cost.constant_bytes};
  for (const int id : analysis.heavy) {
    if (analysis.nodes[id].kind == Node::Kind::Constant)
      plan.whole_constant_bytes += analysis.nodes[id].bytes;
  }
  std::string& text = plan.description;
  if (mesh.stages > 1) text = fmt::format("{} stages, each of ", mesh.stages);
  text +=
      mesh.sizes.empty() ? "one device" : fmt::format("a mesh of {}", fmt::join(mesh.sizes, " × "));
  if (mesh.micro_batches > 1) text += fmt::format(", in {} micro-batches", mesh.micro_batches);
  if (colours.empty()) text += ", with no axis split";

  for (size_t i = 0, alike = 0; i < colours.size(); i++) {
    const auto [colour, across] = colours[i];
    const auto [id, axis] = bearer(analysis, colour).value();
    Split::Axis& own = plan.split.axes.emplace_back(
        Split::Axis{analysis.nodes[id].tensor, axis, {}, (across & in_time) != 0});
    for (int d = 0; d < most_dimensions; d++) {
      if (across >> d & 1) own.across.push_back(d);
    }
    if (alike++ == 0) {
      text += fmt::format(
          "\n  {}: {} units in {} parts{}{}", name_of_axis(analysis.nodes[id], axis),
          analysis.colours[colour].units->count.str(), mesh.parts(across),
          own.across.empty() ? ""
                             : fmt::format(", across dimension {}", fmt::join(own.across, " and ")),
          own.in_micro_batches ? ", in micro-batches" : "");
    }
    if (i + 1 < colours.size() && colours[i + 1].second == across &&
        likeness(analysis, colours[i + 1].first) == likeness(analysis, colour))
      continue;
    if (alike > 1) text += fmt::format("; and {} like it", alike - 1);
    alike = 0;
  }
  return plan;
}

std::string Plan::str() const {
  std::string text = description;
  for (const auto& [name, seconds, link_seconds, collectives, measured] : runs) {
    text +=
        fmt::format("\n  {}: {:.1f} µs predicted, {:.1f} of them in {} collectives",
                    name.empty() ? "time" : name, 1e6 * seconds, 1e6 * link_seconds, collectives);
    if (measured) text += fmt::format("; {:.1f} µs measured", 1e6 * *measured);
  }
  text += fmt::format("\n  memory: {:.0f} bytes on the fullest device", bytes);
  if (whole_constant_bytes > 0)
    text += fmt::format(", and at most {:.1f}% of the constants on one",
                        100 * constant_bytes / whole_constant_bytes);
  return text + "\n";
}

}  // namespace snell::distributed
