// Training on several ranks.
#include "snell/training.hpp"

#include <csignal>
#include <iostream>

#include "snell/formats.hpp"
#include "support.hpp"
#include "surroundings.hpp"

namespace snell::distributed {
namespace {

struct Lesson {
  static constexpr int64_t tokens = 3;

  Lesson() {
    const Tensor targets = graph.input("targets", {Transformer::batch, tokens}, DType::I32);
    const Tensor loss = cross_entropy(flatten(model.logits, 0, 1), flatten(targets));
    trainer.adamw(clip_grad_norm(grad(loss, trainer.parameters()), 1), 0.02, {.eps = 1e-5});
    graph.output("loss", loss);
  }

  static double step(const Runner& run) {
    const auto ids = [](unsigned seed) {
      return ids_below(Transformer::vocabulary, {Transformer::batch, tokens}, seed);
    };
    return run({{"ids", ids(1)}, {"targets", ids(2)}}).at("loss").to_doubles()[0];
  }

  Graph graph;
  TrainingState state{Device("cpu", 1)};
  Trainer trainer{graph, state};
  Transformer model{graph, tokens, [&](const std::string& name, const Buffer& data) {
                      return trainer.parameter(name, data);
                    }};
};

TEST(Training, FollowsTheCurveOfOneDeviceAndEndsInItsState) {
  constexpr int steps = 3;
  Lesson alone;
  std::vector<double> curve;
  while (curve.size() < steps)
    curve.push_back(
        Lesson::step([&](const Buffers& inputs) { return interpret(alone.graph, inputs); }));
  EXPECT_LT(curve.back(), 0.85 * curve[0]);

  for (const auto& [name, unused] : alone.model.splits(World().size())) {
    Lesson lesson;
    Shards shards(rank_device());
    shards.choose(lesson.graph, lesson.model.splits(World().size()).at(name));
    const Runner run = runner_of(shards, lesson.graph);
    for (const double loss : curve) EXPECT_NEAR(Lesson::step(run), loss, 1e-4) << name;
    shards.collect();
    for (const auto& [key, expected] : alone.state.buffers()) {
      EXPECT_TRUE(
          matches(lesson.state.buffers().at(key), expected, std::vector(expected.numel(), 1e-3)))
          << name << ": " << key;
    }
  }
}

/// Each step adds 1 to every element of a variable.
struct Counting {
  explicit Counting(bool is_split) {
    graph.update(steps, steps + 1);
    Split split{{World().size()}};
    if (is_split) split.axes.push_back({steps, 0});
    shards->choose(graph, split);
    step = runner_of(*shards, graph, Engine::Compiler);
  }

  std::vector<float> saved() const {
    const StoredTensor stored = Checkpoint(file).get("steps");
    const auto* values = reinterpret_cast<const float*>(stored.bytes.data());
    return {values, values + stored.shape[0]};
  }

  Graph graph;
  TrainingState state{Device("cpu", 1)};
  Tensor steps = Trainer(graph, state).variable("steps", Buffer(DType::F32, {101}));
  std::optional<Shards> shards{std::in_place, rank_device()};
  Runner step;
  EmptyCache scratch;
  std::filesystem::path file = scratch.folder / "checkpoint.safetensors";
};

TEST(Training, SavingOnEveryRankCollectsSplitState) {
  Counting counting(/*is_split=*/true);
  counting.step({});
  counting.state.save(counting.file);
  EXPECT_THAT(counting.saved(), testing::Each(1));
  counting.step({});
  counting.shards.reset();
  counting.step = nullptr;
  counting.state.save(counting.file);
  EXPECT_THAT(counting.saved(), testing::Each(2));
}

TEST(Training, OneRankMaySaveStateThatIsNotSplit) {
  Counting counting(/*is_split=*/false);
  counting.step({});
  if (World().rank() != 0) return;
  counting.state.save(counting.file);
  EXPECT_THAT(counting.saved(), testing::Each(1));
}

TEST(Training, LoadingAfterCompilingReachesTheShards) {
  Counting counting(/*is_split=*/true);
  counting.state.save(counting.file);
  counting.step({});
  counting.step({});
  counting.state.load(counting.file);
  counting.step({});
  counting.shards->collect();
  EXPECT_THAT(counting.state.buffers().at("steps").values<float>(), testing::Each(1));
}

/// It waits for the others in vain, so job_test.cpp runs it only once.
TEST(Training, DISABLED_FirstRankSavesAlone) {
  Counting counting(/*is_split=*/true);
  counting.step({});
  counting.state.save(counting.file);
  counting.step({});
  if (World().rank() == 0) {
    expect_error([&] { counting.state.save(counting.file); }, {"every rank", "collect()"});
    EXPECT_THAT(counting.saved(), testing::Each(1));
  } else {
    std::this_thread::sleep_for(std::chrono::seconds(9));  // MPI would spin meanwhile.
  }
  World().gather("");
  counting.state.save(counting.file);
  EXPECT_THAT(counting.saved(), testing::Each(2));
}

/// Not a test by itself: job_test.cpp runs it with a mock driver, and reads what it prints.
TEST(Training, DISABLED_PrintsEachGpu) {
  std::string line = "GPUs:";
  for (const std::string& name : World().gather(World().device("cuda").name())) line += " " + name;
  std::cout << line + "\n";
}

/// Not a test by itself: job_test.cpp runs it, and looks at what it leaves.
TEST(Training, DISABLED_SavesAfterEachStepUntilTheLastRankDies) {
  Graph graph;
  const TrainingState state(Device("cpu", 1));
  const Tensor steps = Trainer(graph, state).variable("steps", Buffer(DType::F32, {1001}));
  graph.update(steps, steps + 1);
  Shards shards(rank_device());
  shards.choose(graph, {{World().size()}, {{steps, 0}}});
  const Runner run = runner_of(shards, graph);
  for (int step = 1; true; step++) {
    run({});
    if (step == 4 && World().rank() + 1 == World().size()) {
      if (std::getenv("SNELL_TEST_EXITS")) std::exit(3);
      std::raise(SIGKILL);
    }
    shards.collect();
    if (World().rank() == 0) state.save("checkpoint.safetensors");
    World().gather("");
  }
}

}  // namespace
}  // namespace snell::distributed
