#include "workload.hpp"

#include <algorithm>

namespace snell::distributed {
namespace {

using LeafName = std::tuple<std::string, const void*, int, std::vector<int64_t>>;

std::map<LeafName, int> leaves_of(const Analysis& analysis) {
  std::map<LeafName, int> leaves;
  for (const int id : analysis.heavy) {
    const Node& node = analysis.nodes[id];
    if (node.kind == Node::Kind::Input) leaves[{node.origin.name, nullptr, node.rank, {}}] = id;
    if (const auto& data = node.origin.data)
      leaves[{"", data->data(), node.rank, data->shape()}] = id;
  }
  return leaves;
}

}  // namespace

Subject::Subject(const Job& job, const Subject* first, const Cluster& cluster, const Report& limits)
    : analysis(job.graph),
      model(analysis, cluster, limits),
      runs(job.runs),
      name(job.name),
      first_(first) {
  if (!first) return;
  const std::map<LeafName, int> known = leaves_of(first->analysis);
  for (const auto& [name, id] : leaves_of(analysis)) {
    if (const auto found = known.find(name); found != known.end()) common_[id] = found->second;
  }
  for (const auto& [id, other] : common_) {
    for (int axis = 0; axis < analysis.nodes[id].rank; axis++) {
      const int own = analysis.nodes[id].loops[axis].colour;
      if (own >= 0) colours_.emplace(first->analysis.nodes[other].loops[axis].colour, own);
    }
  }
}

Choice Subject::own_choice(const Choice& choice) const {
  if (!first_) return choice;
  Choice result{choice.mesh};
  for (const auto& [colour, across] : choice.colours) {
    for (auto [own, end] = colours_.equal_range(colour); own != end; ++own)
      result.colours.emplace_back(own->second, across);
  }
  return result;
}

std::vector<Place> Subject::places(const Choice& choice, const Homes& homes) const {
  return place(analysis, own_choice(choice),
               assign_stages(analysis, choice.mesh.stages, model.weights(), homes), homes);
}

std::vector<Place> Subject::places(const Choice& choice) const {
  return place(analysis, own_choice(choice), stages(choice.mesh.stages));
}

const std::vector<int>& Subject::stages(int count) const {
  if (stages_.contains(count)) return stages_[count];
  Homes homes;
  for (const auto& [id, other] : common_) {
    if (analysis.nodes[id].is_buffer()) homes[id].stage = first_->stages(count)[other];
  }
  return stages_[count] = assign_stages(analysis, count, model.weights(), homes);
}

Cost total_cost(const Workload& workload, const std::function<Cost(const Subject&)>& cost_of) {
  Cost total;
  for (const Subject& subject : workload) {
    const Cost own = cost_of(subject);
    total.seconds += subject.runs * own.seconds;
    total.bytes += own.bytes - own.kept_bytes;
    total.kept_bytes = std::max(total.kept_bytes, own.kept_bytes);
    total.constant_bytes = std::max(total.constant_bytes, own.constant_bytes);
    total.runs.emplace_back(own.runs[0]).name = subject.name;
  }
  total.bytes += total.kept_bytes;
  return total;
}

Cost total_cost(const Workload& workload, const Choice& choice) {
  return total_cost(workload,
                    [&](const Subject& x) { return x.model.of(choice.mesh, x.places(choice)); });
}

}  // namespace snell::distributed
