// From fused regions to steps: their order, what is done in place, and what shares a launch.
#include "plan/plan.hpp"

#include <algorithm>
#include <set>

namespace snell {
namespace {

using namespace primitive;

/// Gives every output and every update a computed tensor of its own.
void separate_results(GraphData& graph) {
  std::set<int> taken;
  const auto separate = [&](int& id) {
    const Node node = graph.nodes[id];
    if (node.as<Input>() || node.as<Constant>() || node.as<State>() || node.as<External>() ||
        taken.contains(id)) {
      graph.nodes.push_back({Detach{}, node.type, node.shape, {id}});
      id = static_cast<int>(graph.nodes.size()) - 1;
    }
    taken.insert(id);
  };
  for (auto& [state, id] : graph.updates) separate(id);
  for (auto& [name, id] : graph.outputs) separate(id);
}

Region copy_region(const Param& param, int to, int from) {
  const std::vector<Expr> axes = make_axes(param.shape);
  const Term copy = store(0, axes, load(1, param.type, axes));
  return make_region(group({copy}), {param}, {0, 0}).on({to, from});
}

/// Decides which tensors share storage, and lists the regions that are left to run.
class Placement {
 public:
  Placement(const GraphData& graph, const Regions& regions)
      : graph_(graph),
        regions_(regions),
        home_(graph.nodes.size()),
        last_read_(graph.nodes.size(), -1) {
    for (int t = 0; t < std::ssize(home_); t++) {
      home_[t] = t;
      if (graph.nodes[t].as<Input>()) ports_.emplace(t, ports_.size());
    }
    for (const auto& [state, t] : graph.updates) updated_[t] = state;
    for (const auto& [name, t] : graph.outputs) outputs_.insert(t);
    put_in_order();
    for (int at = 0; at < std::ssize(order); at++) {
      const int first = order[at].tensors[0];
      if (regions.scattered[first] && order[at].kernel != regions.list.at(2 * first).kernel)
        continue;
      if (is_copy(order[at]) && can_drop_copy(at)) {
        share(first, order[at].tensors[1]);
        order[at] = {};
        continue;
      }
      for (const Term& store : order[at].kernel->root->operands) {
        const int t = order[at].tensors[store->id];
        if (can_overwrite_state(at, store)) share(t, updated_.at(t));
        if (const auto dead = operand_to_overwrite(at, store)) share(t, *dead);
      }
    }
    for (const auto& [t, state] : updated_) {
      if (home_[t] != state && numel(regions.tensors[t].shape) != 0)
        order.push_back(copy_region(regions.tensors[t], state, t));
    }
    std::erase_if(order, [](const Region& region) { return !region.kernel; });
    int port = 0;
    for (const auto& [name, t] : graph.outputs)
      slots[slot_of(t, name)].port = is_hidden_output(name) ? -1 : port++;
  }

  int slot_of(int tensor, const std::optional<std::string>& output = std::nullopt) {
    using enum Slot::Kind;
    const auto [entry, is_new] = numbers_.try_emplace(home_[tensor], slots.size());
    if (!is_new) return entry->second;
    const Node& node = graph_.nodes[home_[tensor]];
    const Param& param = regions_.tensors[home_[tensor]];
    Slot& slot = slots.emplace_back(Slot{output           ? Output
                                         : param.constant ? Folded
                                                          : Scratch,
                                         param, output.value_or("")});
    if (const auto* p = node.as<primitive::Input>())
      slot = {Input, param, p->name, {}, ports_.at(home_[tensor])};
    if (const auto* p = node.as<primitive::Constant>()) slot = {Constant, param, "", p->data};
    if (const auto* p = node.as<primitive::State>()) slot = {State, param, p->name, p->data};
    return entry->second;
  }

  std::vector<Region> order;
  std::vector<Slot> slots;

 private:
  /// Orders the regions. A state update whose result nothing reads goes last, where the old value
  /// is most likely dead and can be overwritten in place.
  void put_in_order() {
    std::set<int> read;
    for (const auto& [id, region] : regions_.list) {
      order.push_back(region);
      for (const int t : region.reads()) read.insert(t);
      if (is_copy(region)) copied_.insert(region.tensors[1]);
    }
    std::ranges::stable_partition(order, [&](const Region& region) {
      return std::ranges::any_of(region.writes(), [&](int t) {
        return !updated_.contains(t) || read.contains(t) || regions_.scattered[t];
      });
    });
    for (int at = 0; at < std::ssize(order); at++) {
      for (const int t : order[at].reads()) last_read_[t] = at;
    }
  }

  bool is_result(int t) const { return updated_.contains(t) || outputs_.contains(t); }

  /// Whether the copy at position `at` can be dropped, with its result using its source's storage.
  bool can_drop_copy(int at) const {
    const int to = order[at].tensors[0];
    const int from = order[at].tensors[1];
    const int home = home_[from];
    if (last_read_[home] > at || is_result(from) || regions_.tensors[from].constant ||
        graph_.nodes[to].as<External>())
      return false;
    if (!graph_.nodes[home].as<State>() && !graph_.nodes[home].as<Input>()) return true;
    return graph_.updates.contains(home) && (!is_result(to) || graph_.updates.at(home) == to);
  }

  bool can_overwrite(int home, int at, const Term& store) const {
    const Region& region = order[at];
    return last_read_[home] <= at && std::ranges::all_of(region.reads(), [&](int read) {
             return home_[read] != home || reads_own_element(region, store, region.param_of(read));
           });
  }

  bool can_overwrite_state(int at, const Term& store) const {
    const int t = order[at].tensors[store->id];
    return updated_.contains(t) && can_overwrite(updated_.at(t), at, store);
  }

  /// For a large intermediate: an operand of the same type and size that it can overwrite, because
  /// this kernel is the operand's last reader.
  std::optional<int> operand_to_overwrite(int at, const Term& store) const {
    const auto is_scratch = [&](int t) {
      const Node& node = graph_.nodes[home_[t]];
      return !is_result(t) && !regions_.tensors[t].constant && !node.as<Input>() &&
             !node.as<State>();
    };
    const int t = order[at].tensors[store->id];
    const Param& own = regions_.tensors[t];
    if (!is_scratch(t) || order[at].external || regions_.scattered[t] || copied_.contains(t) ||
        typical_bytes(own) < least_bytes_in_place)
      return std::nullopt;
    for (const int read : order[at].reads()) {
      if (is_scratch(read) && regions_.tensors[read].type == own.type &&
          can_overwrite(home_[read], at, store))
        return read;
    }
    return std::nullopt;
  }

  void share(int tensor, int with) {
    const int home = home_[tensor] = home_[with];
    last_read_[home] = std::max(last_read_[home], last_read_[tensor]);
  }

  const GraphData& graph_;
  const Regions& regions_;
  std::vector<int> home_;       ///< By tensor: its home, the tensor whose storage it uses.
  std::vector<int> last_read_;  ///< By home: the last position at which its storage is read.
  std::map<int, int> updated_;  ///< From a next value to its state.
  std::set<int> outputs_;
  std::set<int> copied_;
  std::map<int, int> ports_;    ///< From an input to its number.
  std::map<int, int> numbers_;  ///< From a home to its slot.
};

bool overlap(const std::vector<int>& a, const std::vector<int>& b) {
  return std::ranges::find_first_of(a, b) != a.end();
}

/// Whether the kernel may share a launch. A compute-bound matrix product does not: it fills the
/// device by itself, and the search improves it faster alone.
bool may_share_launch(const Kernel& kernel) {
  constexpr double most_uses = 100;
  double elements = 0, work = 0;
  for (const Param& param : kernel.params) elements += typical_elements(param);
  walk(kernel.root, [&](const Term& t) {
    if (t->kind == Kind::Member) work = std::max(work, volume(t));
    return kernel.operands.has_value();
  });
  return work <= most_uses * elements;
}

/// Adds a kernel to the earliest of the last `reach` steps that it can join without breaking a
/// dependency, or else to a new step. External calls keep their order.
void add_kernel(std::vector<Step>& steps, const Region& on_slots, size_t reach,
                const std::set<Hash>& sharers) {
  constexpr size_t max_kernels = 4;
  const auto& [kernel, slots, external, nodes] = on_slots;
  const std::vector<int> writes = on_slots.writes();
  const bool at_load = kernel->params[0].constant;
  size_t place = steps.size();
  for (size_t i = steps.size(); i-- > 0 && i + reach >= steps.size();) {
    if (overlap(steps[i].writes, slots) || overlap(steps[i].slots, writes)) break;
    if (steps[i].kernels.size() < max_kernels && steps[i].at_load == at_load &&
        sharers.contains(steps[i].kernels[0]->hash))
      place = i;
    if (external && !steps[i].afterwards.empty()) break;
  }
  if (place == steps.size()) steps.push_back({.at_load = at_load});
  Step& step = steps[place];
  step.kernels.push_back(kernel);
  step.slots.insert(step.slots.end(), slots.begin(), slots.end());
  step.writes.insert(step.writes.end(), writes.begin(), writes.end());
  step.nodes.insert(step.nodes.end(), nodes.begin(), nodes.end());
  if (external) step.afterwards.emplace_back(slots[0], external->call);
  step.hash = mix(step.hash, kernel->hash);
}

}  // namespace

Plan make_plan(const Graph& graph, const CostModel& cost, std::optional<size_t> memory_limit) {
  Decisions decisions;
  return make_plan(graph, cost, memory_limit, decisions);
}

Plan make_plan(const Graph& graph, const CostModel& cost, std::optional<size_t> memory_limit,
               Decisions& decisions) {
  GraphData checked = with_check_outputs(GraphAccess::data(graph));
  separate_results(checked);
  Regions regions = lower_and_fuse(checked, cost, decisions);
  for (auto& [id, region] : regions.list) region.external = checked.nodes[id / 2].as<External>();
  join_regions(regions, cost, decisions);
  note_computed_nodes(checked, regions);
  Placement placement(checked, regions);
  std::set<int> exact;
  for (Region& region : placement.order) {
    for (int& tensor : region.tensors) {
      const bool is_exact = regions.pinned[tensor] || regions.maximised[tensor];
      tensor = placement.slot_of(tensor);
      if (is_exact) exact.insert(tensor);
    }
  }
  Plan plan{Signature(checked), std::move(placement.slots)};
  if (memory_limit)
    keep_within(static_cast<double>(*memory_limit), placement.order, plan.slots, exact, cost);
  const auto is_scratch = [&](int slot) { return plan.slots[slot].kind == Slot::Kind::Scratch; };
  std::set<Hash> sharers;
  for (const Region& region : placement.order) {
    constexpr double launch_seconds = 2e-6;
    const Kernel& kernel = *region.kernel;
    if (decisions.decide(kernel.hash, may_share_launch(kernel), launch_seconds))
      sharers.insert(kernel.hash);
    // Under a memory limit, don't move a kernel to an earlier launch: its intermediates would be
    // live for longer.
    const bool stays = memory_limit && std::ranges::any_of(region.writes(), is_scratch);
    add_kernel(plan.steps, region, stays || !sharers.contains(kernel.hash) ? 0 : 3, sharers);
  }
  return plan;
}

std::string Plan::str() const {
  const auto show = [&](int id) {
    constexpr const char* kinds[] = {"input", "output", "constant", "state", "folded", "scratch"};
    return fmt::format("{}{}", kinds[static_cast<int>(slots[id].kind)], id);
  };
  return join(steps, "", [&](const Step& step) {
    return fmt::format("{}({}){}\n", hex(step.hash), join(step.slots, ", ", show),
                       step.at_load ? " at load" : "");
  });
}

}  // namespace snell
