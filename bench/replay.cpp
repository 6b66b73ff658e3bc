// snell-replay FILE [DEVICE] compares ways to search, on the timings that FILE records. It measures
// and appends what the file lacks. It prints, as JSON, each way's best time over the best known.
#include <algorithm>
#include <cmath>
#include <fstream>

#include "formats/json.hpp"
#include "runtime/system.hpp"
#include "search/explorer.hpp"
#include "snell/ops.hpp"

namespace snell {
namespace {

constexpr size_t budget = 32, seeds = 6, random_draws = 64;

struct Problem {
  std::string name;
  Graph graph;
  Buffers inputs;

  Tensor input(const std::vector<int64_t>& sizes, DType type, const Device& device) {
    Buffer data(DType::F32, sizes);
    Random random(inputs.size());
    std::generate_n(static_cast<float*>(data.data()), data.numel(),
                    [&] { return static_cast<float>(draw(random, 200)) / 100 - 1; });
    Graph cast;
    cast.output("y", to(cast.constant(data), type));
    const std::string port = fmt::format("x{}", inputs.size());
    inputs[port] = compile(cast, {.device = "cpu"}).run({}).at("y").to(device);
    return graph.input(port, {sizes.begin(), sizes.end()}, type);
  }
};

/// A GPU gets halves, and larger sizes.
std::vector<Problem> problems(const Device& device) {
  const bool is_cpu = device.name() == "cpu";
  const int64_t n = is_cpu ? 256 : 2048;
  std::vector<Problem> all = {{"linear"}, {"attention"}, {"convolution"}};
  const auto input = [&](size_t problem, const std::vector<int64_t>& sizes) {
    return all[problem].input(sizes, is_cpu ? DType::F32 : DType::BF16, device);
  };
  const Tensor x = input(0, {n, 2 * n});
  all[0].graph.output("y", relu(linear(x, input(0, {2 * n, 2 * n}))));
  const Tensor q = input(1, {4, n, 64}), k = input(1, {4, 64, 4 * n}), v = input(1, {4, 4 * n, 64});
  all[1].graph.output("y", matmul(softmax(matmul(q, k), -1), v));
  const Tensor image = permute(input(2, {n / 256, 28, 28, 64}), {0, 3, 1, 2});
  all[2].graph.output("y", conv2d(image, permute(input(2, {3, 3, 64, 64}), {3, 2, 0, 1})));
  return all;
}

/// The candidates of a problem's longest step, and the times of whole runs with them.
class Timings {
 public:
  Timings(const Problem& problem, const Device& device, std::string path)
      : space(device.backend()->target()),
        problem_(problem),
        device_(device),
        path_(std::move(path)),
        plan_(make_plan(problem.graph, [&](const Kernel& kernel) { return space.cost(kernel); })),
        step_(&*std::ranges::max_element(plan_.steps, {}, [&](const Step& each) {
          return space.estimate(each, space.first(each));
        })) {
    std::ifstream file(path_);
    for (std::string line; std::getline(file, line);) {
      const size_t tab = line.rfind('\t');
      known_[line.substr(0, tab)] = std::stod(line.substr(tab + 1));
    }
  }

  const Step& step() const { return *step_; }
  /// In microseconds.
  double of(const Candidate& candidate) {
    const std::string key = problem_.name + '\t' + space.print(step(), candidate);
    const auto [entry, is_new] = known_.try_emplace(key);
    if (is_new) {
      entry->second = std::round(1e7 * measure(candidate)) / 10;
      std::ofstream(path_, std::ios::app) << fmt::format("{}\t{}\n", key, entry->second);
    }
    best = std::min(best, entry->second);
    return entry->second;
  }

  Space space;
  double best = INFINITY;

 private:
  Routine build(const Step& of, const Candidate& candidate) {
    const Draft draft = space.draft(of, candidate);
    std::vector<std::string> binaries;
    for (const Source& launch : draft.launches)
      binaries.push_back(device_.backend()->compile(launch.text));
    return draft.load(*device_.backend(), binaries);
  }

  double measure(const Candidate& candidate) {
    if (!executable_) {
      std::map<Hash, Routine> routines;
      for (const Step& each : plan_.steps) routines[each.hash] = build(each, space.first(each));
      executable_ = std::make_unique<Executable>(plan_, device_, routines);
    }
    executable_->replace(step().hash, build(step(), candidate));
    double least = INFINITY;
    const Stopwatch watch;
    for (int run = 0; run < 2 || watch.seconds() < 0.04; run++)
      least = std::min(least, executable_->time({&problem_.inputs, 1}));
    return least;
  }

  const Problem& problem_;
  Device device_;
  std::string path_;
  Plan plan_;
  const Step* step_;
  std::unique_ptr<Executable> executable_;
  std::map<std::string, double> known_;
};

/// In the order of measuring. Each way starts with the first plan.
using Times = std::vector<double>;

Times by_explorer(Timings& timings, uint64_t seed) {
  Explorer explorer(timings.space, timings.step(), seed);
  Times times;
  const auto measure = [&](const Candidate& candidate) {
    explorer.record(candidate, times.emplace_back(timings.of(candidate)));
  };
  measure(timings.space.first(timings.step()));
  std::ranges::for_each(explorer.open(4), measure);
  for (size_t tries = 0; times.size() < budget && tries < 40 * budget; tries++) {
    if (const auto candidate = explorer.grow()) measure(*candidate);
  }
  return times;
}

/// Monte Carlo tree search over the same moves: PUCT with progressive widening. A node's value is
/// the best time below it, and its prior comes from its estimate.
Times by_puct(Timings& timings, uint64_t seed) {
  struct TreeNode {
    Candidate candidate;
    double prior, best, visits = 1;
    std::vector<size_t> children;
  };
  Space& space = timings.space;
  const Step& step = timings.step();
  Random random(seed);
  std::vector<TreeNode> nodes;
  std::unordered_set<std::string> seen;
  Times times;
  const auto add = [&](const std::vector<size_t>& path, const Candidate& candidate) {
    if (!seen.insert(space.print(step, candidate)).second) return;
    const double time = times.emplace_back(timings.of(candidate));
    if (!path.empty()) nodes[path.back()].children.push_back(nodes.size());
    nodes.push_back({candidate,
                     space.estimate(step, space.first(step)) / space.estimate(step, candidate),
                     time});
    for (const size_t id : path) nodes[id].best = std::min(nodes[id].best, time);
  };
  add({}, space.first(step));
  for (const Candidate& other : Explorer(space, step, seed).open(5)) add({0}, other);
  for (size_t tries = 0; times.size() < budget && tries < 40 * budget; tries++) {
    std::vector<size_t> path = {0};
    for (;;) {
      TreeNode& node = nodes[path.back()];
      if (std::pow(node.children.size(), 1.5) < ++node.visits) break;
      path.push_back(std::ranges::max(node.children, {}, [&](size_t id) {
        return nodes[0].best / nodes[id].best +
               0.1 * nodes[id].prior * std::sqrt(node.visits) / nodes[id].visits;
      }));
    }
    std::multimap<double, Candidate> mutants;
    for (int i = 0; i < 4; i++) {
      Candidate mutant = space.mutate(step, nodes[path.back()].candidate, 1 + i % 2, random);
      if (!seen.contains(space.print(step, mutant)))
        mutants.emplace(space.estimate(step, mutant), std::move(mutant));
    }
    if (!mutants.empty()) add(path, mutants.begin()->second);
  }
  return times;
}

/// The seeds share one set of legal candidates, and take it in different orders.
Times by_chance(Timings& timings, uint64_t seed) {
  Random random(0);
  Times times;
  while (times.size() < random_draws)
    times.push_back(timings.of(timings.space.random(timings.step(), random)));
  random.seed(seed);
  for (size_t i = 1; i < times.size(); i++) std::swap(times[i], times[draw(random, i + 1)]);
  times[0] = timings.of(timings.space.first(timings.step()));
  return times;
}

/// By the number of measurements: the geometric mean over the seeds of the least time so far.
std::vector<double> curve(const std::vector<Times>& runs, double best) {
  std::vector<double> points;
  for (size_t count = 1; count <= budget; count++) {
    double logs = 0;
    for (const Times& times : runs)
      logs += std::log(std::ranges::min(std::span(times).first(std::min(count, times.size()))));
    points.push_back(std::round(1000 * std::exp(logs / seeds) / best) / 1000);
  }
  return points;
}

void replay(const std::string& path, const Device& device) {
  const std::map<std::string, Times (*)(Timings&, uint64_t)> ways = {
      {"Snell", by_explorer}, {"PUCT", by_puct}, {"random", by_chance}};
  OrderedJson curves;
  for (const Problem& problem : problems(device)) {
    Timings timings(problem, device, path);
    std::map<std::string, std::vector<Times>> runs;
    for (uint64_t seed = 0; seed < seeds; seed++) {
      for (const auto& [name, way] : ways) runs[name].push_back(way(timings, seed));
    }
    for (const auto& [name, times] : runs) curves[problem.name][name] = curve(times, timings.best);
  }
  fmt::print("{}\n", json_text(curves));
}

}  // namespace
}  // namespace snell

int main(int count, char** words) try {
  if (count < 2 || count > 3) snell::fail("usage: snell-replay FILE [DEVICE]");
  snell::replay(words[1], count > 2 ? words[2] : "cpu");
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
