// From a graph to a program, stage by stage.
#include <algorithm>

#include "compile/checker.hpp"
#include "compile/estimates.hpp"
#include "compile/program.hpp"
#include "compile/report.hpp"
#include "runtime/binaries.hpp"
#include "runtime/system.hpp"
#include "search/chaining.hpp"
#include "search/plans.hpp"
#include "snell/estimate.hpp"

namespace snell {

namespace {

/// The caller's choice, else the GPU that holds the graph's data, else the best one.
Device device_for(const Graph& graph, const CompileOptions& options) {
  if (options.device) return *options.device;
  for (const Node& node : GraphAccess::data(graph).nodes) {
    const auto* constant = node.as<primitive::Constant>();
    const auto* state = node.as<primitive::State>();
    if (const auto held = constant ? constant->data.device()
                          : state  ? state->data.device()
                                   : std::nullopt)
      return *held;
  }
  return {"auto"};
}

/// A private copy of the graph, with its live constants moved to the device and the dead ones
/// dropped.
Graph placed_on(const Device& device, const Graph& graph) {
  Graph copy;
  GraphData& data = GraphAccess::data(copy) = GraphAccess::data(graph);
  const std::vector<bool> live = data.live();
  for (size_t id = 0; id < live.size(); id++) {
    if (auto* constant = std::get_if<primitive::Constant>(&data.nodes[id].primitive))
      constant->data = live[id] ? constant->data.to(device) : Buffer();
  }
  return copy;
}

void check_types(const Graph& graph, const Device& device) {
  const GraphData& data = GraphAccess::data(graph);
  const std::vector<bool> live = data.live();
  for (const DType missing : device.backend()->target().missing_types) {
    for (size_t id = 0; id < live.size(); id++) {
      if (live[id] && data.nodes[id].type == missing)
        fail("compile: {} ({}) has no {}", device.name(), device.description(), name_of(missing));
    }
  }
}

std::vector<std::string> checked_rules(const std::set<std::string>& names) {
  std::vector<std::string_view> known = rule_names();
  known.emplace_back("stream");
  for (const std::string& name : names) {
    if (std::ranges::find(known, name) == known.end())
      fail("'{}' is not one of the rules: {}", name, join(known, ", "));
  }
  return {names.begin(), names.end()};
}

Target target_for(const Device& device, const CompileOptions& options) {
  Target target = device.backend()->target();
  target.allows_tf32 = options.tf32;
  if (options.activation_bits != 0 && options.activation_bits != 8 && options.activation_bits != 16)
    fail("activation_bits must be 0, 8 or 16, not {}", options.activation_bits);
  target.dots.digits = options.activation_bits / 8;
  target.rules_off = checked_rules(options.steering.rules_off);
  if (options.steering.rules_off.contains("stream")) target.streams = {};
  return target;
}

/// The cache key for a graph's cost estimates. It includes the time when Snell was built, since
/// another build may estimate differently.
std::string estimates_key(const Graph& graph, const Target& target) {
  std::error_code ignored;
  const auto built = std::filesystem::last_write_time(own_executable(), ignored);
  return fmt::format("{} {} {} {} {}\n{}", built.time_since_epoch().count(), target.kind,
                     target.allows_tf32, target.dots.digits, join(target.rules_off, " "),
                     graph.str());
}

/// Loads a graph's cached cost estimates into `space`, or else makes most of them. Returns a
/// function that writes them back if they have changed.
auto load_estimates(const Graph& graph, Backend& backend, Space& space) {
  const std::string key = estimates_key(graph, space.target());
  const std::string cached = find_binary(backend, key).value_or("");
  cached.empty() ? estimate_costs_in_parallel(graph, space) : space.recall(cached);
  return [key, cached, &backend, &space] {
    if (space.notes() != cached) keep_binary(backend, key, space.notes());
  };
}

/// Chooses each step's candidate: the pinned one, else the stored winner, else the cost model's.
Selections select(const Plan& plan, Space& space, Results& results, Backend& backend,
                  const Steering& steering) {
  find_first_choices_in_parallel(plan, space);
  Selections selections = stored_winners(plan, space, results, backend, steering.pins);
  for (const Step& step : plan.steps) {
    if (selections.contains(step.hash)) continue;
    const auto pin = steering.pins.find(hex(step.hash));
    const std::optional<Candidate> chosen =
        pin == steering.pins.end() ? space.first(step) : space.parse(step, pin->second);
    if (!chosen) {
      fail("'{}' is not a legal schedule for the kernel {}; one is '{}'", pin->second, pin->first,
           space.print(step, space.first(step)));
    }
    selections[step.hash] = {*chosen, space.draft(step, *chosen)};
  }
  return selections;
}

std::map<Hash, Routine> build(Selections& selections, Backend& backend) {
  std::vector<std::string> sources;
  for (const auto& [hash, selection] : selections) {
    for (const Source& launch : selection.draft.launches) sources.push_back(launch.text);
  }
  if (debug_level() >= 4) fmt::print(stderr, "{}", join(sources, "\n"));
  const std::vector<std::string> binaries = get_binaries(backend, sources);
  std::map<Hash, Routine> routines;
  auto next = binaries.begin();
  for (auto& [hash, selection] : selections) {
    selection.binaries.clear();
    while (selection.binaries.size() < selection.draft.launches.size())
      selection.binaries.push_back(*next++);
    routines[hash] = selection.draft.load(backend, selection.binaries);
  }
  return routines;
}

/// The arena's size at the symbols' typical values.
size_t arena_bytes(const Plan& plan, const Selections& selections) {
  const std::vector<int64_t> symbols = plan.signature.typical_symbols();
  std::vector<Lease> leases(plan.slots.size());
  for (int at = 0; at < std::ssize(plan.steps); at++) {
    for (const int id : plan.steps[at].slots) {
      const Slot& slot = plan.slots[id];
      if (slot.kind == Slot::Kind::Scratch || (slot.kind == Slot::Kind::Output && slot.port < 0))
        leases[id] = {bytes_of(slot.param, symbols), leases[id].bytes ? leases[id].first : at, at};
    }
    for (const Param& param : selections.at(plan.steps[at].hash).draft.temporaries)
      leases.push_back({bytes_of(param, symbols), at, at});
  }
  return place(leases);
}

/// Gives each step that is not pinned its fastest candidate with no temporaries, if it has one.
void drop_temporaries(const Plan& plan, Space& space, const Steering& steering,
                      Selections& selections) {
  for (const Step& step : plan.steps) {
    Selection& selection = selections.at(step.hash);
    if (selection.draft.temporaries.empty() || steering.pins.contains(hex(step.hash))) continue;
    std::vector<Candidate> others = space.alternatives(step);
    std::ranges::stable_sort(others, {},
                             [&](const Candidate& x) { return space.estimate(step, x); });
    for (const Candidate& other : others) {
      Draft draft = space.draft(step, other);
      if (!draft.temporaries.empty()) continue;
      selection = {other, std::move(draft)};
      break;
    }
  }
}

/// The planner counts neither the arena's fragmentation nor a kernel's own temporaries. So this
/// plans again with a lower limit until the whole arena fits. The last resort is to do without
/// those temporaries.
Planned plan_within_limit(const Graph& graph, const CompileOptions& options, Decisions& decisions,
                          Space& space, Results& results, Backend& backend) {
  constexpr int most_tries = 8;
  const CostModel cost = [&](const Kernel& kernel) { return space.cost(kernel); };
  const std::optional<size_t> limit = options.memory_limit;
  std::optional<size_t> goal;
  size_t least = SIZE_MAX;
  for (int tries = 0; tries < most_tries; tries++) {
    decisions.open.clear();
    Plan plan = make_plan(graph, cost, goal, decisions);
    Selections selections = select(plan, space, results, backend, options.steering);
    if (limit && (goal == 0 || tries + 1 == most_tries) && arena_bytes(plan, selections) > *limit)
      drop_temporaries(plan, space, options.steering, selections);
    const size_t bytes = limit || options.search.count() > 0 ? arena_bytes(plan, selections) : 0;
    if (!limit || bytes <= *limit) return {std::move(plan), std::move(selections), bytes};
    least = std::min(least, bytes);
    if (goal == 0) break;
    goal = goal ? *goal - std::min(*goal, bytes - *limit + *limit / 64 * tries) : limit;
  }
  throw OutOfMemory(
      fmt::format("the memory limit is {} bytes, and the smallest plan that was found needs {}",
                  *limit, least));
}

/// What a graph's decisions are stored under.
Hash decisions_key(const Graph& graph, const Target& target, const CompileOptions& options) {
  return hash_text(fmt::format("{} {} {} {} {}\n{}", target.allows_tf32, target.dots.digits,
                               join(target.rules_off, " "), options.steering.stores_all,
                               options.memory_limit.value_or(0), graph.str()));
}

/// Pins name the kernels of one plan, and every rank must make the same external calls.
bool may_change_plan(const Graph& graph, const CompileOptions& options) {
  return !options.steering.keeps_plan && options.steering.pins.empty() &&
         std::ranges::none_of(GraphAccess::data(graph).nodes,
                              [](const Node& node) { return node.as<primitive::External>(); });
}

}  // namespace

Program compile(const Graph& graph, const CompileOptions& options) {
  const Stopwatch watch;
  const auto done = [&](std::string_view stage) {
    if (debug_level() >= 1) fmt::print(stderr, "{:7.3f} s: {}\n", watch.seconds(), stage);
  };
  const Device device = device_for(graph, options);
  Backend& backend = *device.backend();
  const Target target = target_for(device, options);
  const bool checks = environment_asks_for_checks() || options.check;
  check_types(graph, device);
  const std::string obstacle = backend.obstacle(backend.instruction_set());
  if (options.search.count() > 0 && !obstacle.empty()) fail("cannot search, since {}", obstacle);
  if (debug_level() >= 2) fmt::print(stderr, "{}", graph.str());

  Space space(target, options.libraries ? backend.libraries() : Libraries());
  const auto save_estimates = load_estimates(graph, backend, space);
  done("estimated");
  const Graph placed = placed_on(device, graph);
  Results results(target.kind);
  const Planner planner = [&](Decisions& decisions) {
    return plan_within_limit(placed, options, decisions, space, results, backend);
  };
  const Hash key = decisions_key(graph, target, options);
  Decisions decisions =
      stored_decisions(key, results).value_or(Decisions{.stores_all = options.steering.stores_all});
  Planned planned = planner(decisions);
  save_estimates();
  done("planned and scheduled");
  std::map<Hash, Routine> routines = build(planned.selections, backend);
  done("built");
  bool searches = options.search.count() > 0;
  SearchProgress searched;
  if (searches && may_change_plan(graph, options)) {
    const std::string first = decisions.str();
    searched = search_plans(decisions, key, planner, space, results, options, device, searches);
    if (decisions.str() != first) {
      planned = planner(decisions);
      save_estimates();
      routines = build(planned.selections, backend);
    }
    done(fmt::format("timed {} plans", searched.plans));
  }
  auto& [plan, selections, bytes] = planned;
  Program program;
  program.data_.reset(new Program::Data{
      placed, Permissions{options.libraries, options.tf32, options.activation_bits}, device,
      Executable(std::move(plan), device, std::move(routines),
                 checks ? make_checker(device, target) : StepRunner()),
      backend.instruction_set()});
  Executable& executable = program.data_->executable;
  done("loaded");
  if (searches)
    searched = search(executable, space, selections, results, options, device, searched);
  add_chosen_chain(executable, space, selections, results, backend, options.steering.chains);

  program.data_->report = make_report(placed, executable, space, selections, searched);
  done(fmt::format("ready, with {} steps of {} kinds", executable.plan().steps.size(),
                   program.report().kernels.size()));
  if (debug_level() >= 2) {
    fmt::print(stderr, "{}{}{}", executable.plan().str(), program.report().str(),
               join(program.report().kernels, "",
                    [](const KernelReport& x) { return x.name + ": " + x.tiles; }));
  }
  return program;
}

StepRunner checker_for_loaded_plan(Plan& plan, const Graph& graph, const Permissions& permissions,
                                   const Device& device) {
  const Target target = target_for(
      device, {.tf32 = permissions.tf32, .activation_bits = permissions.activation_bits});
  Space space(target);
  const Plan again = make_plan(graph, [&](const Kernel& kernel) { return space.cost(kernel); });
  for (Step& step : plan.steps) {
    const auto found = std::ranges::find(again.steps, step.hash, &Step::hash);
    if (found == again.steps.end()) return {};
    step.kernels = found->kernels;
  }
  return make_checker(device, target);
}

std::vector<bool> stored_nodes(const Graph& graph, const std::set<std::string>& weights,
                               const CompileOptions& options) {
  const Device device = device_for(graph, options);
  const Target target = target_for(device, options);
  Space space(target);
  const auto save_estimates = load_estimates(graph, *device.backend(), space);
  const GraphData& data = GraphAccess::data(graph);
  Regions regions = lower(data);
  for (size_t id = 0; id < data.nodes.size(); id++) {
    const auto* input = data.nodes[id].as<primitive::Input>();
    if (input && weights.contains(input->name)) regions.is_state[id] = true;
  }
  fuse(regions, [&](const Kernel& kernel) { return space.cost(kernel); });
  save_estimates();
  std::vector<bool> stored(data.nodes.size());
  for (const auto& [id, region] : regions.list) stored[id / 2] = true;
  return stored;
}

double estimate_seconds(const Graph& graph, const CompileOptions& options) {
  const Target target = target_for(device_for(graph, options), options);
  Space space(target, {});
  const Plan plan = make_plan(graph, [&](const Kernel& kernel) { return space.cost(kernel); });
  std::map<Hash, double> known;
  double seconds = 0;
  for (const Step& step : plan.steps) {
    if (step.at_load) continue;
    if (!known.contains(step.hash)) known[step.hash] = space.estimate(step, space.first(step));
    seconds += known[step.hash];
  }
  return seconds;
}

}  // namespace snell
