#include "cost.hpp"

#include <algorithm>
#include <numeric>
#include <span>

namespace snell::distributed {
namespace {

constexpr double launch_seconds = 1.5e-6;

/// Of the largest part.
double share_of(const Mesh& mesh, const Layout& layout) {
  double share = 1;
  for (const Cut& cut : layout.cuts) {
    if (!cut || cut.units->typical == 0) continue;
    const int64_t units = cut.units->typical, parts = mesh.parts(cut.across);
    const int64_t each = (units + parts - 1) / parts;
    share *= static_cast<double>(each) / static_cast<double>(units);
  }
  return share;
}

}  // namespace

int hops(int members) { return static_cast<int>(std::bit_width(members - 1U)); }
double sum_traffic(int members) { return 2.0 * (members - 1) / members; }

CostModel::CostModel(const Analysis& analysis, const Cluster& cluster, Report limits)
    : analysis_(analysis),
      cluster_(cluster),
      limits_(std::move(limits)),
      stored_(analysis.nodes.size()),
      weights_(analysis.nodes.size()) {
  const std::vector<Node>& nodes = analysis.nodes;
  std::vector<int> readers(nodes.size());
  for (const int id : analysis.heavy) {
    for (const Read& read : nodes[id].reads) readers[read.source]++;
  }
  // The planner streams a tensor that is a few times larger than all that it comes from.
  std::vector<double> origins(nodes.size());
  double seconds = 0, buffers = 0;
  for (const int id : analysis.heavy) {
    const Node& node = nodes[id];
    double origin = node.reads.empty() ? node.elements : 0;
    for (const Read& read : node.reads) origin += origins[read.source];
    origins[id] = std::min(origin, node.elements);
    const bool fused = node.kind == Node::Kind::Map || node.kind == Node::Kind::Gather;
    if (node.elements <= 4 * origin && !(fused && readers[id] == 1)) stored_[id] = node.bytes;
    seconds += weights_[id] = seconds_of(id, {}, {});
    if (node.is_buffer()) buffers += node.bytes;
  }
  for (const int id : analysis.heavy) {
    const double own = nodes[id].is_buffer() ? nodes[id].bytes : 0;
    weights_[id] = (weights_[id] / std::max(seconds, 1e-12) + own / std::max(buffers, 1.0)) / 2;
  }
}

double CostModel::seconds_of(int id, const Mesh& mesh, const Place& place) const {
  const Node& node = analysis_.nodes[id];
  if (node.operands.empty() || node.kind == Node::Kind::Result) return 0;
  const double points = node.volume * share_of(mesh, place.loops);
  double bytes = std::min(stored_[id] * share_of(mesh, place.layout), 8 * points);
  bool narrow = false;
  for (const Read& read : node.reads) {
    const Node& source = analysis_.nodes[read.source];
    const double element = source.bytes / std::max(source.elements, 1.0);
    bytes +=
        std::min(stored_[read.source] * share_of(mesh, place.layout_for(read)), element * points);
    narrow |= element <= 2;
  }
  const bool multiplies = node.kind == Node::Kind::Reduce && node.reads.size() > 1;
  const double rate = multiplies && narrow ? std::max(limits_.product_rate, limits_.plain_rate)
                                           : limits_.plain_rate;
  return std::max(2 * points / rate, bytes / limits_.bandwidth) +
         (stored_[id] > 0 && node.kind != Node::Kind::Map ? launch_seconds : 0);
}

/// Goes through the nodes as a rank's graph is built. In each tick the slowest stage counts.
class CostModel::Tally {
 public:
  Tally(const CostModel& model, const Mesh& mesh, const std::vector<Place>& places)
      : model_(model),
        nodes_(model.analysis_.nodes),
        mesh_(mesh),
        places_(places),
        latest_(nodes_.size(), -1),
        kept_(mesh.stages),
        constants_(mesh.stages) {
    cost_.kernel_seconds.resize(mesh.stages);
    copies_.reserve(2 * model.analysis_.heavy.size());
  }

  void add(int id, double scale) {
    const Node& node = nodes_[id];
    const Place& own = places_[id];
    now_ = id;
    const double bytes = node.bytes * share_of(mesh_, own.layout);
    if (node.kind == Node::Kind::Input) {
      for (double& kept : kept_) kept += node.bytes;
    } else if (node.is_buffer()) {
      kept_[own.stage] += bytes;
    }
    if (node.kind == Node::Kind::Constant) constants_[own.stage] += bytes;
    for (const Read& read : node.reads) {
      if (nodes_[read.source].kind != Node::Kind::Input) fetch(read.source, own.layout_for(read));
    }
    const double seconds = model_.seconds_of(id, mesh_, own);
    cost_.kernel_seconds[own.stage] += own.turns * seconds;
    spend(scale * seconds, own.turns, &Tick::kernels);
    if (const Cut folded = own.loops.on(node.rank))
      collect(folded.across, sum_traffic(mesh_.members(folded.across)) * bytes, own.layout);
    if (own.is_shared)
      send(link(mesh_.stages * mesh_.stage_size()), hops(model_.cluster_.devices), bytes, 1);
    // A scatter into a state, and an update, take no room of their own.
    const bool in_place =
        node.target >= 0 || (node.kind == Node::Kind::Scatter && !node.reads.empty() &&
                             nodes_[node.reads[0].source].is_buffer());
    const bool is_stored = !node.operands.empty() && !in_place && model_.stored_[id] > 0;
    remember(id, own.layout, is_stored);
  }

  Cost finish() {
    for (size_t first = 0; first < ticks_.size(); first += mesh_.stages) {
      const Tick slowest =
          *std::ranges::max_element(std::span(ticks_).subspan(first, mesh_.stages), {},
                                    [](const Tick& tick) { return tick.kernels + tick.links; });
      cost_.seconds += slowest.kernels + slowest.links;
      run_.link_seconds += slowest.links;
    }
    run_.seconds = cost_.seconds;
    cost_.runs = {run_};
    std::vector<double> changes(nodes_.size() + 1);
    for (int stage = 0; stage < mesh_.stages; stage++) {
      std::ranges::fill(changes, 0);
      for (const Copy& copy : copies_) {
        if (copy.stage != stage) continue;
        changes[copy.first] += copy.bytes;
        changes[copy.last + 1] -= copy.bytes;
      }
      std::partial_sum(changes.begin(), changes.end(), changes.begin());
      cost_.bytes = std::max(cost_.bytes, kept_[stage] + std::ranges::max(changes));
    }
    cost_.kept_bytes = std::ranges::max(kept_);
    cost_.constant_bytes = std::ranges::max(constants_);
    return cost_;
  }

 private:
  struct Tick {
    double kernels = 0, links = 0;
  };
  /// A node's value in one layout on one stage, and the nodes between which it is needed.
  struct Copy {
    Layout layout;
    int stage;
    double bytes;
    int first, last;
    int previous;  ///< Of the same node.
  };

  int turns_of(const Layout& layout) const { return mesh_.parts(layout.across() & in_time); }

  void spend(double seconds, int turns, double Tick::*on) {
    const Place& own = places_[now_];
    const size_t stages = mesh_.stages;
    ticks_.resize(std::max(ticks_.size(), (own.tick + turns) * stages));
    for (int turn = 0; turn < turns; turn++)
      ticks_[(own.tick + turn) * stages + own.stage].*on += seconds;
  }

  /// For ranks that lie within so many of each other.
  const Link& link(int reach) const {
    const Cluster& cluster = model_.cluster_;
    return cluster.per_host % reach == 0 || cluster.devices <= cluster.per_host ? cluster.near
                                                                                : cluster.far;
  }

  void send(const Link& link, int hops, double bytes, int turns) {
    // What it cuts in two might have been one kernel.
    spend(hops * link.latency + bytes / link.bandwidth + launch_seconds, turns, &Tick::links);
    run_.collectives += turns;
  }

  void collect(Dimensions across, double bytes, const Layout& layout) {
    across &= ~in_time;
    if (across == 0) return;
    send(link(mesh_.members(std::bit_ceil(across + 1) - 1)), hops(mesh_.members(across)), bytes,
         turns_of(layout));
  }

  void remember(int id, const Layout& layout, bool is_stored) {
    const double bytes =
        is_stored ? nodes_[id].bytes * share_of(mesh_, layout) * turns_of(layout) : 0;
    copies_.push_back({layout, places_[now_].stage, bytes, now_, now_, latest_[id]});
    latest_[id] = static_cast<int>(copies_.size()) - 1;
  }

  void fetch(int id, const Layout& layout) {
    for (int at = latest_[id]; at >= 0; at = copies_[at].previous) {
      Copy& copy = copies_[at];
      if (copy.layout == layout && copy.stage == places_[now_].stage) return void(copy.last = now_);
    }
    const double bytes = nodes_[id].bytes * share_of(mesh_, layout);
    const auto [from, undone, made] = last_move(places_[id].layout, layout);
    if (!undone && !made) {
      send(link(mesh_.stages * mesh_.stage_size()), 1, bytes, turns_of(layout));
      return remember(id, layout, true);
    }
    fetch(id, from);
    if (!undone) return;  // A slice is only a view.
    collect(undone.across, sum_traffic(mesh_.members(undone.across)) / 2 * bytes, layout);
    // Into the slots, and out again.
    spend(launch_seconds + 2 * bytes / model_.limits_.bandwidth, turns_of(layout), &Tick::links);
    remember(id, layout, true);
  }

  const CostModel& model_;
  const std::vector<Node>& nodes_;
  const Mesh& mesh_;
  const std::vector<Place>& places_;
  int now_ = 0;
  std::vector<Tick> ticks_;  ///< By tick and stage.
  std::vector<Copy> copies_;
  std::vector<int> latest_;               ///< By node: its last copy.
  std::vector<double> kept_, constants_;  ///< By stage.
  Cost cost_;
  Plan::Run run_;
};

Cost CostModel::of(const Mesh& mesh, const std::vector<Place>& places, double scale) const {
  Tally tally(*this, mesh, places);
  for (const int id : analysis_.heavy) tally.add(id, scale);
  return tally.finish();
}

}  // namespace snell::distributed
