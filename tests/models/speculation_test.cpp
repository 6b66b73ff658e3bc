// Drafts, steps that run ahead and batches that are cut all leave the answers as they were.
#include <cmath>
#include <fstream>
#include <random>

#include "models/draft_model.hpp"
#include "support.hpp"

namespace snell::models {
namespace {

using testing::ElementsAre;

TEST(Lookup, GoesOnFromTheLongestMatchAndPastTheEnd) {
  const auto guess = [](std::string_view text) {
    const std::vector<int32_t> ids = Lookup(text.size()).guess(ids_of(text), 5).tokens;
    return std::string(ids.begin(), ids.end());
  };
  EXPECT_EQ(guess("a big cat sat; a cat ran; my big cat"), " sat;");
  EXPECT_EQ(guess("xabcab"), "cabca");
  EXPECT_EQ(guess("nothing twice"), "");
  EXPECT_EQ(guess("a"), "");
}

TEST(Lookup, TrustsItsGuessesAsFarAsTheyHaveBeenRight) {
  const auto chance_after = [](const std::string& text) {
    return Lookup(1).guess(ids_of(text + "ab"), 1).chances.at(0);
  };
  std::string same, changing;
  for (char each = 'A'; each <= 'Z'; each++) {
    same += "abc";
    changing += std::string("ab") + each;
  }
  EXPECT_GT(chance_after(same), 0.95);
  EXPECT_LT(chance_after(changing), 0.1);
}

TEST(ChoosingAStep, DraftsWhileThatPaysAndBacksOffAsTheBatchFills) {
  const StepTimes times{{{1, 1.0}, {4, 1.2}, {8, 2.0}}};
  const Bid sure{0, {0.9, 0.8, 0.7, 0.3, 0.2, 0.1}}, unsure{0, {0.1, 0.01}};
  const auto drafts = [&](const std::vector<Bid>& bids, double seconds_per_draft = 0) {
    return choose_step(bids, times, seconds_per_draft).drafts;
  };
  EXPECT_THAT(drafts({sure}), ElementsAre(3));
  EXPECT_THAT(drafts({sure}, 1), ElementsAre(0));
  EXPECT_THAT(drafts({unsure}), ElementsAre(0));
  EXPECT_THAT(drafts({unsure, sure}), ElementsAre(0, 2));
  EXPECT_THAT(drafts(std::vector(8, sure)), testing::Each(0));
  StepTimes attending = times;
  attending.per_cached_token = 1e-3;
  EXPECT_THAT(choose_step(std::vector<Bid>{{9000, sure.chances}}, attending).drafts,
              ElementsAre(0));
}

TEST(ChoosingAStep, OneMoreSequenceNeverCostsOverATwentieth) {
  const StepTimes times{{{1, 7.0}, {2, 9.0}, {4, 12.0}, {8, 21.0}, {16, 34.0}}};
  double before = 0;
  for (size_t count = 1; count <= 16; count++) {
    const StepChoice choice = choose_step(std::vector<Bid>(count), times);
    const auto rows = std::ssize(choice.drafts);
    const double speed = rows / times.seconds(rows, 0);
    EXPECT_GT(speed, before / 1.05) << count;
    before = speed;
  }
}

/// The same cache for all, so that they share their kernels. It is too small for a full batch.
class Speculation : public ModelTest {
 protected:
  struct Request {
    std::vector<int32_t> prompt;
    SequenceOptions options;
  };
  using Answers = std::vector<std::vector<NextToken>>;

  Speculation() {
    tiny_.configure("max_position_embeddings", "128");
    // The draft model is a little different.
    other_.configure("max_position_embeddings", "128");
    other_.tensors["model.layers.1.mlp.up_proj.weight"] = random_tensor({96, 64}, 0.1f, 99);
    other_.save_weights();
  }

  LoadedModel loaded(bool speculates, bool has_draft = false) const {
    return models::load(
        tiny_.folder.string(),
        {.device = Device(test_device()),
         .speculation = speculates,
         .draft = has_draft ? std::optional(other_.folder.string()) : std::nullopt});
  }

  static EngineSetup setup(const LoadedModel& model, int64_t max_batch, bool runs_ahead = false) {
    return {.max_batch = max_batch,
            .pages = 192 / Engine::page_size_on(model.options.device.value()),
            .steps_as_gpu = runs_ahead};
  }

  /// Under these, every draft pays.
  static StepTimes flat_times() { return {{{1, 1e3}, {2, 1e3}, {4, 1e3}, {8, 1e3}}}; }

  static std::vector<Request> requests() {
    std::mt19937 random(1);
    const auto chance = [&](unsigned one_in) { return random() % one_in == 0; };
    std::vector<Request> list(60);
    for (auto& [prompt, options] : list) {
      prompt.resize(1 + random() % (chance(4) ? 120 : 30));
      for (int32_t& id : prompt) id = static_cast<int32_t>('a' + random() % 3);
      options = {.max_tokens = 1 + random() % 70, .seed = random()};
      if (chance(2)) options.sampling = {.temperature = 0.5, .top_k = chance(2) ? 3 : 0};
      // With few tokens to choose from, an answer often repeats itself.
      if (!chance(3)) options.logit_bias = {{'a', 12}, {'b', 12}};
      if (chance(3)) options.frequency_penalty = 0.05;
      if (chance(4)) options.sampling.repetition_penalty = 1.1;
      if (chance(4)) options.logprobs = 2;
      if (chance(5)) options.stop_token_ids = {'b'};
      if (chance(3)) options.min_tokens = options.max_tokens.value() / 2;
      if (chance(8)) options.constraint = Constraint::regex("(ab|c){9}");
    }
    return list;
  }

  /// They arrive at random, among others that are cancelled at random.
  static Answers answers(Scheduler& scheduler, const std::vector<Request>& list) {
    std::mt19937 random(2);
    Answers all(list.size());
    std::map<uint64_t, size_t> places;
    std::optional<uint64_t> doomed;
    while (places.size() < list.size() || !scheduler.is_idle()) {
      if (places.size() < list.size() && random() % 4 == 0) {
        const auto& [prompt, options] = list[places.size()];
        scheduler.prepare(options);
        places.emplace(scheduler.add(prompt, options), places.size());
      }
      if (random() % 30 == 0) {
        if (doomed) scheduler.cancel(*doomed);
        doomed = doomed ? std::nullopt : std::optional(scheduler.add(ids_of("abab"), {}));
      }
      for (NextToken& token : scheduler.step()) {
        if (places.contains(token.sequence))
          all[places[token.sequence]].push_back(std::move(token));
      }
    }
    return all;
  }

  BatchStatus expect_plain_answers(const LoadedModel& model, const EngineSetup& given,
                                   const StepTimes& times) const {
    const LoadedModel plain = loaded(false);
    Scheduler alone(plain, setup(plain, 1)), tried(model, given);
    tried.compile(std::nullopt);
    tried.assume_step_times(times);
    const Answers expected = answers(alone, requests()), got = answers(tried, requests());
    for (size_t i = 0; i < got.size(); i++) {
      EXPECT_EQ(got[i].size(), expected[i].size()) << "request " << i;
      for (size_t at = 0; at < std::min(got[i].size(), expected[i].size()) && !HasFailure(); at++) {
        EXPECT_EQ(got[i][at].id, expected[i][at].id) << "request " << i << ", token " << at;
        EXPECT_EQ(got[i][at].finish_reason, expected[i][at].finish_reason);
        EXPECT_NEAR(got[i][at].logprob, expected[i][at].logprob, 1e-3);
      }
    }
    EXPECT_EQ(tried.status().used_tokens, 0);
    return tried.status();
  }

  TinyModel other_;
};

TEST_F(Speculation, NoWayOfSteppingChangesAnAnswer) {
  const LoadedModel plain = loaded(false), looking = loaded(true), drafting = loaded(true, true);
  // Three sequences are slower than two, so one sits each step out.
  const StepTimes steep{{{1, 1.0}, {2, 1.0}, {4, 9.0}}};
  EXPECT_GT(expect_plain_answers(plain, setup(plain, 4, true), steep).preemptions, 0);
  for (const LoadedModel* model : {&looking, &drafting}) {
    const BatchStatus status = expect_plain_answers(*model, setup(*model, 4, true), flat_times());
    EXPECT_GT(status.accepted_tokens, 200);
    EXPECT_GT(status.drafted_tokens, status.accepted_tokens + 50);
  }
}

TEST_F(Speculation, SequencesTakeEqualTurnsToSitAStepOut) {
  const LoadedModel model = loaded(false);
  Scheduler scheduler(model, {.max_batch = 4, .pages = 12});
  scheduler.assume_step_times({{{1, 1.0}, {2, 1.0}, {4, 9.0}}});
  for (int i = 0; i < 3; i++) scheduler.add({i}, {.ignore_eos = true});
  std::map<uint64_t, int> counts;
  for (int step = 0; step < 12; step++) {
    for (const NextToken& token : scheduler.step()) counts[token.sequence]++;
  }
  EXPECT_THAT(counts,
              testing::AllOf(testing::SizeIs(3), testing::Each(testing::Pair(testing::_, 8))));
}

TEST_F(Speculation, SampledPairsHaveTheModelsOwnProbabilities) {
  constexpr int samples = 3000, kept = 3;
  const LoadedModel model = loaded(true, true);
  Scheduler scheduler(model, setup(model, 4));
  scheduler.compile(std::nullopt);
  scheduler.assume_step_times(flat_times());
  const auto likeliest = [&](const std::vector<int32_t>& ids) {
    const std::vector<float> logits = scheduler.logits_after(ids);
    std::multimap<float, int32_t, std::greater<>> ranked;
    for (int32_t id = 0; id < std::ssize(logits); id++) ranked.emplace(logits[id], id);
    ranked.erase(std::next(ranked.begin(), kept), ranked.end());
    double total = 0;
    for (const auto& [logit, id] : ranked) total += std::exp(logit);
    std::map<int32_t, double> chances;
    for (const auto& [logit, id] : ranked) chances[id] = std::exp(logit) / total;
    return chances;
  };
  std::map<std::vector<int32_t>, int> counts;
  for (int seed = 0; seed < samples; seed++) {
    scheduler.add(ids_of("a"),
                  {.max_tokens = 2, .sampling = {1, kept}, .seed = seed, .ignore_eos = true});
    std::vector<int32_t> pair;
    while (!scheduler.is_idle()) {
      for (const NextToken& token : scheduler.step()) pair.push_back(token.id);
    }
    counts[pair]++;
  }
  double chi_squared = 0;
  for (const auto& [first, chance] : likeliest(ids_of("a"))) {
    for (const auto& [second, next_chance] : likeliest(ids_of("a", {first}))) {
      const double expected = samples * chance * next_chance;
      chi_squared += std::pow(counts[{first, second}] - expected, 2) / expected;
    }
  }
  EXPECT_EQ(counts.size(), kept * kept);
  EXPECT_LT(chi_squared, 26.1);  // One in a thousand exceeds it, with 8 degrees of freedom.
  EXPECT_GT(scheduler.status().accepted_tokens, samples / 10);
  EXPECT_LT(scheduler.status().accepted_tokens, scheduler.status().drafted_tokens);
}

TEST_F(Speculation, ADraftModelMustHaveTheSameTokens) {
  std::ifstream file(other_.folder / "tokenizer.json");
  std::string text{std::istreambuf_iterator<char>(file), {}};
  std::swap(text[text.find("u0061") + 4], text[text.find("u0062") + 4]);
  other_.write("tokenizer.json", text);
  expect_error([&] { loaded(true, true); }, {"another tokenizer", "token 97"});
  expect_error([&] { loaded(false, true); }, {"speculation off"});
}

}  // namespace
}  // namespace snell::models
