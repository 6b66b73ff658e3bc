// From a graph to a rank's program: choose a split, place the nodes, cut the buffers.
#include <fmt/core.h>

#include <algorithm>
#include <fstream>
#include <iterator>

#include "links.hpp"
#include "search.hpp"
#include "snell/cache.hpp"
#include "snell/error.hpp"
#include "snell/estimate.hpp"
#include "store.hpp"

namespace snell::distributed {
namespace {

/// Ranks with different graphs would wait for each other for ever.
void require_same_graph(const Graph& graph) {
  const std::vector<std::string> hashes =
      World().gather(std::to_string(std::hash<std::string>()(graph.str())));
  for (size_t rank = 0; rank < hashes.size(); rank++) {
    if (hashes[rank] != hashes[0])
      throw Error(fmt::format("rank {} has another graph than rank 0", rank));
  }
}

/// The first rank's cache keeps the description of a split that won a timing. It lies with the
/// kernels, and is pruned with them.
void put_last_winner_first(std::vector<Plan>& plans, const Graph& graph, const Cluster& cluster) {
  const std::string subject = fmt::format("{} {} {}\n{}", cluster.devices, cluster.per_host,
                                          cluster.device.description(), graph.str());
  const std::filesystem::path file =
      cache::directory() / "kernels" /
      fmt::format("split-{:016x}", std::hash<std::string>()(subject));
  if (plans[0].runs[0].measured_seconds) {
    if (World().rank() == 0) std::ofstream(file) << plans[0].description;
    return;
  }
  std::ifstream kept(file);
  const std::string winner = World().gather({std::istreambuf_iterator<char>(kept), {}})[0];
  std::ranges::stable_partition(plans,
                                [&](const Plan& plan) { return plan.description == winner; });
}

Report limits_of(const Device& device) { return compile(Graph(), {.device = device}).report(); }

Buffers inputs_for(const Analysis& analysis, const Buffers& examples, const Device& device) {
  Buffers inputs;
  for (const Node& node : analysis.nodes) {
    if (node.kind != Node::Kind::Input) continue;
    const auto given = examples.find(node.origin.name);
    std::vector<int64_t> shape;
    for (const Dim& size : node.tensor.shape()) shape.push_back(typical_size(size));
    // A copy, since a run may update it.
    const Buffer own(node.tensor.dtype(), given == examples.end() ? shape : given->second.shape(),
                     device);
    if (given != examples.end()) own.write(given->second.to_host().data(), given->second.bytes());
    inputs[node.origin.name] = own;
  }
  return inputs;
}

}  // namespace

struct Shards::Data {
  Workload workload_for(const std::vector<Job>& jobs) const {
    if (jobs.empty()) throw Error("there is no graph to split");
    Workload made;
    for (const Job& job : jobs) {
      if (!(job.runs > 0)) throw Error(fmt::format("a graph cannot run {} times", job.runs));
      if (is_present) require_same_graph(job.graph);
      made.emplace_back(job, made.empty() ? nullptr : &made[0], cluster, limits);
    }
    return made;
  }

  static std::vector<Place> places_in(const Store& store, Subject& subject, const Choice& choice) {
    return subject.places(choice, store.homes_in(subject.analysis));
  }

  Store store_for(const Choice& choice, Store::Use use, int absent_rank = 0) const {
    if (use == Store::Use::Estimate)
      return {cluster.device, {choice.mesh, absent_rank, {}}, loaders, use};
    Channels channels = {{0, &open_channel(cluster.device, std::vector<int>(cluster.devices))}};
    for (const auto& [colour, across] : choice.colours) {
      if (const Dimensions space = across & ~in_time; space != 0 && !channels.contains(space))
        channels[space] = &open_channel(cluster.device, choice.mesh.groups(space));
    }
    return {cluster.device, {choice.mesh, World().rank(), channels}, loaders, use};
  }

  Cost timed(Workload& all, const Choice& choice, CompileOptions options) const {
    if (!is_present) throw Error("this cluster is only described, so nothing can be timed on it");
    Store trial = store_for(choice, Store::Use::Trial);
    options.search = {};
    options.device = cluster.device;
    Cost cost = total_cost(all, choice);
    cost.seconds = 0;
    auto run = cost.runs.begin();
    for (Subject& subject : all) {
      const Buffers inputs = inputs_for(subject.analysis, options.examples, cluster.device);
      const Program program =
          snell::compile(trial.part(subject.analysis, places_in(trial, subject, choice)), options);
      const double seconds =
          time_together([&] { program.run(inputs); }, [&] { trial.reset_state(); });
      run++->measured_seconds = seconds;
      cost.seconds += subject.runs * seconds;
    }
    return cost;
  }

  /// With the compiler's own estimate of the kernels of the busiest stage's first rank.
  Cost refined(const Workload& all, const Choice& choice, CompileOptions options) const {
    options.device = cluster.device;
    return total_cost(all, [&](const Subject& subject) {
      const std::vector<Place> places = subject.places(choice);
      const std::vector<double> rough = subject.model.of(choice.mesh, places).kernel_seconds;
      const auto stage = static_cast<int>(std::ranges::max_element(rough) - rough.begin());
      const Graph part = store_for(choice, Store::Use::Estimate, stage * choice.mesh.stage_size())
                             .part(subject.analysis, places);
      return subject.model.of(
          choice.mesh, places,
          rough[stage] > 0 ? estimate_seconds(part, options) / rough[stage] : 1);
    });
  }

  void require_open() const {
    if (store) throw Error("these shards have a split already");
  }

  void settle(Workload all, std::vector<Plan> ranked) {
    choice = choice_of(all[0].analysis, ranked[0].split, cluster.devices);
    store = std::make_shared<Store>(
        store_for(choice, is_present ? Store::Use::Runs : Store::Use::Estimate));
    store->give_homes(all[0].analysis, all[0].places(choice));
    all.swap(workload);
    plans = std::move(ranked);
  }

  Cluster cluster;
  bool is_present;
  Report limits;
  Loaders loaders;
  std::vector<Plan> plans;
  Workload workload;  ///< What the choice was made for.
  Choice choice;
  std::shared_ptr<Store> store;
};

Shards::Shards(const Device& device, std::optional<double> memory) {
  constexpr double usable_share = 0.9;
  if (memory && !(*memory > 0))
    throw Error(fmt::format("the memory for a rank cannot be {} bytes", *memory));
  const std::vector<int>& hosts = hosts_of_ranks();
  const auto here = static_cast<double>(std::ranges::count(hosts, hosts[World().rank()]));
  const double free =
      usable_share * static_cast<double>(device.free_bytes()) / (device.is_cpu() ? here : 1);
  const auto per_host =
      std::ranges::find_if(hosts, [](int host) { return host != 0; }) - hosts.begin();
  data_ = std::make_unique<Data>(Data{{device, World().size(), static_cast<int>(per_host),
                                       std::ranges::min(gather_numbers(memory.value_or(free)))},
                                      true});
  // They must all come to the same choice, so they all go by the first one's limits.
  Report& limits = data_->limits = limits_of(device);
  for (double* rate : {&limits.bandwidth, &limits.plain_rate, &limits.product_rate})
    *rate = gather_numbers(*rate)[0];
  const std::vector<double> on_host = gather_numbers(device.is_cpu());
  if (std::ranges::min(on_host) != std::ranges::max(on_host))
    throw Error("some ranks have a GPU, and others do not");
}

Shards::Shards(Cluster described)
    : data_(std::make_unique<Data>(Data{std::move(described), false})) {
  constexpr int most_devices = 4096;
  const auto& [device, devices, per_host, memory, near, far] = data_->cluster;
  if (devices < 1 || devices > most_devices || per_host < 1 || !(memory > 0))
    throw Error(fmt::format("a cluster needs 1 to {} devices, at least one on a host, and memory",
                            most_devices));
  const auto is_known = [](const Link& link) { return link.latency >= 0 && link.bandwidth > 0; };
  if (!is_known(near) || (devices > per_host && !is_known(far)))
    throw Error(
        "a cluster's links need a bandwidth, and a latency that is not negative: 'near', and with "
        "several hosts 'far'");
  data_->limits = limits_of(device);
}

Shards::~Shards() = default;

const Device& Shards::device() const { return data_->cluster.device; }
int Shards::devices() const { return data_->cluster.devices; }
double Shards::memory() const { return data_->cluster.memory; }
const std::vector<Plan>& Shards::plans() const { return data_->plans; }

const Cluster& Shards::cluster() {
  Cluster& own = data_->cluster;
  if (own.near.bandwidth > 0) return own;
  own.far = measure_link(own.device, std::vector<int>(own.devices));
  const bool is_flat = own.per_host == own.devices || own.per_host == 1;
  own.near = is_flat ? own.far : measure_link(own.device, hosts_of_ranks());
  return own;
}

Buffer Shards::defer(DType type, const std::vector<int64_t>& shape, Loader load) {
  if (shape.empty()) throw Error("defer: a scalar has no rows");
  const Buffer buffer = stand_in(type, shape);
  data_->loaders[buffer.data()] = {buffer, std::move(load)};
  return buffer;
}

void Shards::choose(const Graph& graph, const CompileOptions& options) {
  choose(std::vector<Job>{{graph}}, options);
}

void Shards::choose(const std::vector<Job>& jobs, const CompileOptions& options) {
  data_->require_open();
  cluster();
  Workload workload = data_->workload_for(jobs);
  std::vector<Candidate> finalists = search_splits(workload, data_->cluster);
  for (auto& [choice, cost] : finalists) {
    if (!data_->is_present) {
      cost = data_->refined(workload, choice, options);
    } else if (options.search.count() > 0) {
      cost = data_->timed(workload, choice, options);
    }
  }
  std::ranges::stable_sort(finalists, {}, [](const Candidate& x) { return x.cost.seconds; });
  std::vector<Plan> plans;
  for (const Candidate& finalist : finalists)
    plans.push_back(plan_of(workload[0].analysis, finalist));
  if (data_->is_present) put_last_winner_first(plans, jobs[0].graph, data_->cluster);
  data_->settle(std::move(workload), std::move(plans));
}

void Shards::choose(const Graph& graph, const Split& split) {
  data_->require_open();
  cluster();
  Workload workload = data_->workload_for({{graph}});
  const Choice choice = choice_of(workload[0].analysis, split, devices());
  const Plan plan = plan_of(workload[0].analysis, {choice, total_cost(workload, choice)});
  if (plan.bytes > memory()) {
    throw OutOfMemory(fmt::format(
        "out of memory: this split needs {:.0f} bytes on one device, and each may use {:.0f}",
        plan.bytes, memory()));
  }
  data_->settle(std::move(workload), {plan});
}

Plan Shards::measure(const Graph& graph, const Split& split, const CompileOptions& options) {
  cluster();
  Workload workload = data_->workload_for({{graph}});
  const Choice choice = choice_of(workload[0].analysis, split, devices());
  return plan_of(workload[0].analysis, {choice, data_->timed(workload, choice, options)});
}

Graph Shards::part(const Graph& graph) {
  if (!data_->store) throw Error("part: no split has been chosen");
  if (data_->is_present) require_same_graph(graph);
  Subject& first = data_->workload[0];
  Subject own({graph}, &first, data_->cluster, data_->limits);
  // The first may have grown since.
  const bool is_first =
      graph == first.analysis.graph && own.analysis.nodes.size() == first.analysis.nodes.size();
  Subject& subject = is_first ? first : own;
  return data_->store->part(subject.analysis,
                            Data::places_in(*data_->store, subject, data_->choice));
}

Program Shards::compile(const Graph& graph, CompileOptions options) {
  if (!data_->store) choose(graph, options);
  options.device = device();
  const Graph own = part(graph);
  // The choice went by an estimate of the intermediates. The compiler holds them to what is left.
  const auto left = static_cast<size_t>(std::clamp(memory() - data_->store->bytes(), 0.0, 1e18));
  options.memory_limit = std::min(options.memory_limit.value_or(left), left);
  try {
    return snell::compile(own, options);
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(
        fmt::format("beside {:.0f} bytes of shards: {}", data_->store->bytes(), error.what()));
  }
}

void Shards::clear(const Buffer& state) {
  if (data_->is_present && data_->store) data_->store->clear(state);
}

void Shards::collect() {
  if (!data_->is_present) throw Error("this cluster is only described, so it has no state");
  if (data_->store) data_->store->collect_state();
}

}  // namespace snell::distributed
