// PPO learns to balance CartPole. The environment is part of the graph, so a rollout of all the
// carts is one run of one program, and nothing comes back to the host within it.
//
//   example_ppo [SEED [CARTS]]
#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>
#include <snell/nn.hpp>
#include <snell/training.hpp>

#include "cartpole.hpp"

using namespace snell;

namespace {

constexpr int64_t horizon = 32, hidden = 64, minibatches = 4, epochs = 4, most_rounds = 300;
constexpr double discount = 0.98, trace_decay = 0.8, clip = 0.2, goal = 475;

/// A graph with the two networks, and with the state that the programs share.
struct Agent {
  Agent(const TrainingState& state, int64_t seed, int64_t count)
      : trainer(graph, state), seed(full(graph, {}, seed)), count(count), random(seed) {}

  Tensor layer(const std::string& name, const Tensor& x, int64_t out, double gain) {
    const int64_t in = x.size(-1).max();
    std::vector<double> values(in * out);
    for (double& value : values)
      value = std::normal_distribution<>(0, gain / std::sqrt(in))(random);
    return linear(
        x, trainer.parameter(name + ".weight", Buffer::from_doubles(DType::F32, {out, in}, values)),
        trainer.parameter(name + ".bias", Buffer(DType::F32, {out})));
  }
  Tensor network(const std::string& name, const Tensor& carts, double gain) {
    const Tensor x =
        tanh(layer(name + ".1", tanh(layer(name + ".0", carts, hidden, 1.4)), hidden, 1.4));
    return squeeze(layer(name + ".2", x, 1, gain), -1);
  }
  /// The log-odds of pushing right.
  Tensor policy(const Tensor& carts) { return network("policy", carts, 0.01); }
  /// The discounted rewards to come. The network gives their share of the most that they can be.
  Tensor value(const Tensor& carts) { return network("value", carts, 0.1) / (1 - discount); }

  Tensor variable(const std::string& name, const std::vector<int64_t>& shape,
                  DType type = DType::F32) {
    return trainer.variable(name, Buffer(type, shape));
  }
  /// What a rollout leaves for the updates.
  Tensor record(const std::string& name) { return variable(name, {horizon, count}); }
  Tensor seen() { return variable("seen", {horizon, count, 4}); }

  Graph graph;
  Trainer trainer;
  Tensor seed;
  int64_t count;
  std::mt19937_64 random;
};

/// Steps every cart `horizon` times. One whose episode ends starts another.
Program compile_rollout(Agent agent) {
  const Tensor first_carts = agent.variable("carts", {agent.count, 4}),
               first_ages = agent.variable("ages", {agent.count});
  const Tensor first_draw = agent.variable("draws", {}, DType::I64),
               first_returns = agent.variable("returns", {agent.count});
  Tensor carts = first_carts, ages = first_ages, draw = first_draw, returns = first_returns;
  std::vector<Tensor> seen, odds, pushes, reached, ages_after;
  for (int64_t t = 0; t < horizon; t++, draw = draw + 2) {
    seen.push_back(
        where(unsqueeze(ages == 0, 1), cartpole::start(agent.count, agent.seed, draw), carts));
    odds.push_back(agent.policy(seen.back()));
    pushes.push_back(bernoulli(sigmoid(odds.back()), agent.seed, draw + 1) * 2 - 1);
    carts = reached.emplace_back(cartpole::advance(seen.back(), pushes.back() > 0));
    const Tensor ends = cartpole::has_failed(carts) | (ages + 1 == cartpole::longest_episode);
    returns = where(ends, ages + 1, returns);
    ages = ages_after.emplace_back(where(ends, 0, ages + 1));
  }
  Graph& graph = agent.graph;
  graph.update(first_carts, carts);
  graph.update(first_ages, ages);
  graph.update(first_draw, draw);
  graph.update(first_returns, returns);
  graph.update(agent.seen(), stack(seen));
  graph.update(agent.variable("reached", {horizon, agent.count, 4}), stack(reached));
  graph.update(agent.record("pushes"), stack(pushes));
  graph.update(agent.record("log_chances"), logsigmoid(stack(odds) * stack(pushes)));
  graph.update(agent.record("ages_after"), stack(ages_after));
  // Of each cart's latest episode. Every step is worth 1.
  graph.output("mean_return", mean(returns));
  return compile(graph);
}

/// Generalised advantage estimation. A step's error reaches back to the start of its episode.
Program compile_advantages(Agent agent) {
  const Tensor reached = flatten(agent.variable("reached", {horizon, agent.count, 4}), 0, 1);
  const Tensor later = where(cartpole::has_failed(reached), 0, agent.value(reached));
  const Tensor values = agent.value(agent.seen());
  const Tensor errors = 1 + discount * reshape(later, values.shape()) - values;
  const Tensor ends = to(agent.record("ages_after") == 0, DType::F32),
               episodes = cumsum(ends, 0) - ends;
  const Tensor times = arange(agent.graph, horizon, DType::F32),
               ahead = unsqueeze(times - unsqueeze(times, 1), 2);
  const Tensor counts = (ahead >= 0) & (unsqueeze(episodes, 1) == episodes);
  const Tensor advantages =
      sum(where(counts, exp(ahead * std::log(discount * trace_decay)) * errors, 0), 1);
  agent.graph.update(agent.record("advantages"),
                     (advantages - mean(advantages)) / (stddev(advantages) + 1e-8));
  agent.graph.update(agent.record("targets"), advantages + values);
  return compile(agent.graph);
}

/// One step of the optimiser, on one share of the carts.
Program compile_update(Agent agent) {
  const Tensor chosen =
      arange(agent.graph, 0, agent.count, minibatches) + agent.trainer.step() % minibatches;
  const auto batch = [&](const Tensor& x) { return flatten(index_select(x, 1, chosen), 0, 1); };
  const Tensor seen = batch(agent.seen()), advantages = batch(agent.record("advantages"));
  const Tensor ratio = exp(logsigmoid(agent.policy(seen) * batch(agent.record("pushes"))) -
                           batch(agent.record("log_chances")));
  const Tensor gain = minimum(ratio * advantages, clamp(ratio, 1 - clip, 1 + clip) * advantages);
  const Tensor miss = (agent.value(seen) - batch(agent.record("targets"))) * (1 - discount);
  const Tensors gradients = grad(mean(miss * miss - gain), agent.trainer.parameters());
  agent.trainer.adamw(clip_grad_norm(gradients, 0.5), 1e-3, {.weight_decay = 0});
  return compile(agent.graph);
}

}  // namespace

int main(int argc, char** argv) try {
  const TrainingState state;
  const int64_t seed = argc > 1 ? std::strtoll(argv[1], nullptr, 10) : 0;
  const int64_t count = argc > 2                         ? std::strtoll(argv[2], nullptr, 10)
                        : state.device().name() == "cpu" ? 256
                                                         : 4096;
  if (argc > 3 || count < minibatches || count > 1 << 20 || count % minibatches != 0) {
    std::fputs("usage: example_ppo [SEED [CARTS]], where CARTS is a multiple of 4 up to 1048576\n",
               stderr);
    return 2;
  }
  const Program rollout = compile_rollout({state, seed, count});
  const Program advantages = compile_advantages({state, seed, count}),
                update = compile_update({state, seed, count});
  for (int round = 1; round <= most_rounds; round++) {
    const auto start = std::chrono::steady_clock::now();
    const double mean_return = rollout.run({}).at("mean_return").to_doubles()[0];
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    if (round % 10 == 0 || mean_return >= goal) {
      std::printf("round %d: mean return %.1f, rollout at %.3g steps/s\n", round, mean_return,
                  static_cast<double>(horizon * count) / seconds.count());
    }
    if (mean_return >= goal) return 0;
    advantages.run({});
    for (int step = 0; step < epochs * minibatches; step++) update.run({});
  }
  throw Error("the mean return did not reach 475");
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
