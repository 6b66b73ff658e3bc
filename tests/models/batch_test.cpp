// Constraints, the scores of prompts, and the order in which prompts are read.
#include <cmath>
#include <random>

#include "snell/batched_model.hpp"
#include "support.hpp"

namespace snell {
namespace {

using Answers = std::map<uint64_t, std::vector<NextToken>>;

class BatchTest : public ModelTest {
 protected:
  static constexpr int64_t context = 8192;

  BatchTest() { tiny_.configure("max_position_embeddings", std::to_string(context)); }

  /// Its cache holds one context, and all tests share its kernels.
  BatchedModel load_batched() const {
    return BatchedModel(tiny_.folder.string(),
                        {.device = Device(test_device()), .context = context, .speculation = false},
                        {.max_batch = 4, .cache_tokens = context});
  }

  static Answers finish(BatchedModel& model) {
    Answers answers;
    while (!model.is_idle()) {
      for (const NextToken& token : model.step()) answers[token.sequence].push_back(token);
    }
    return answers;
  }

  static std::vector<NextToken> answer(BatchedModel& model, const std::vector<int32_t>& prompt,
                                       const SequenceOptions& options) {
    const uint64_t number = model.add(prompt, options);
    return finish(model).at(number);
  }

  static std::vector<int32_t> ids_in(const std::vector<NextToken>& tokens) {
    std::vector<int32_t> ids;
    for (const NextToken& token : tokens) ids.push_back(token.id);
    return ids;
  }

  static std::vector<int32_t> random_prompt(size_t length, unsigned seed) {
    std::mt19937 random(seed);
    std::vector<int32_t> ids(length);
    for (int32_t& id : ids) id = static_cast<int32_t>(random() % 256);
    return ids;
  }
};

TEST_F(BatchTest, EachSequenceFollowsItsOwnConstraintOrFailsAlone) {
  BatchedModel model = load_batched();
  const std::vector<int32_t> prompt = ids_of("Hello");
  const SequenceOptions free{.max_tokens = 12, .ignore_eos = true};
  const std::vector<int32_t> alone = ids_in(answer(model, prompt, free));

  const Constraint digits = Constraint::regex("[0-9]{8}é");
  // Each of its empty repetitions must be counted.
  const Constraint costly = Constraint::repeat(Constraint::regex("a?"), 100'000'000, {});
  const uint64_t plain = model.add(prompt, free);
  const uint64_t greedy = model.add(prompt, {.constraint = digits});
  const uint64_t failing = model.add(prompt, {.constraint = costly});
  const uint64_t sampled = model.add(
      prompt, {.sampling = {.top_k = 2}, .seed = 1, .constraint = digits, .min_tokens = 20});
  Answers answers = finish(model);

  EXPECT_EQ(ids_in(answers[plain]), alone);
  EXPECT_THAT(answers[failing].back().failure.value_or(""), testing::HasSubstr("limit"));
  for (const uint64_t number : {greedy, sampled}) {
    EXPECT_TRUE(digits.matches(model.tokenizer()->decode(ids_in(answers[number]))));
    EXPECT_TRUE(answers[number].back().is_eos);
  }
  EXPECT_EQ(load({.context = TinyModel::context}).generate(prompt, {.constraint = digits}).ids,
            ids_in(answers[greedy]));
}

TEST_F(BatchTest, ASeedGivesTheAnswerThatItGivesAlone) {
  BatchedModel model = load_batched();
  const SamplingOptions sampling{.temperature = 1, .top_p = 0.9, .repetition_penalty = 1.2};
  EXPECT_EQ(
      ids_in(answer(model, ids_of("Hello"), {.max_tokens = 30, .sampling = sampling, .seed = 7})),
      load({.context = TinyModel::context})
          .generate(ids_of("Hello"), {.max_tokens = 30, .sampling = sampling, .seed = 7})
          .ids);
}

TEST_F(BatchTest, WhatCannotWorkIsRefused) {
  const Constraint any = Constraint::json_object();
  const auto check = [&](const SequenceOptions& options) {
    load_batched().check(ids_of("a"), options);
  };
  expect_error([&] { check({.ignore_eos = true, .constraint = any}); },
               {"constraint", "ignore_eos"});
  expect_error([&] { check({.max_tokens = -1}); }, {"max_tokens is -1"});
  expect_error([&] { check({.max_tokens = 3, .min_tokens = 4}); }, {"min_tokens is 4", "0 to 3"});
  expect_error([&] { check({.prompt_logprobs = 21}); }, {"prompt_logprobs is 21"});
  expect_error([&] { check({.stop_token_ids = {272}}); }, {"stop_token_ids", "272"});
  tiny_.configure("eos_token_id", "null");
  expect_error([&] { check({.constraint = any}); }, {"EOS"});
  fs::remove(tiny_.folder / "tokenizer.json");
  expect_error([&] { check({.constraint = any}); }, {"tokenizer"});
}

TEST_F(BatchTest, AStopTokenEndsTheAnswerButNotWithinMinTokens) {
  tiny_.script(ids_of("abcd", {TinyModel::eos}));
  BatchedModel model = load_batched();
  const std::vector<NextToken> stopped = answer(
      model, ids_of("a"), {.ignore_eos = true, .min_tokens = 1, .stop_token_ids = {'z', 'c'}});
  EXPECT_EQ(ids_in(stopped), ids_of("bc"));
  EXPECT_TRUE(stopped.back().is_eos);
  EXPECT_EQ(stopped.back().finish_reason, FinishReason::Stop);
  EXPECT_NE(answer(model, ids_of("a"), {.max_tokens = 2, .min_tokens = 2, .stop_token_ids = {'c'}})
                .back()
                .id,
            'c');
  EXPECT_EQ(answer(model, ids_of("a"), {.min_tokens = 3}).size(), 4);
  EXPECT_FALSE(answer(model, ids_of("a"), {.max_tokens = 4, .min_tokens = 4}).back().is_eos);
}

TEST_F(BatchTest, APromptScoresAsItsTokensDidWhenTheyWereGenerated) {
  BatchedModel model = load_batched();
  const std::vector<NextToken> generated = answer(model, {TinyModel::bos},
                                                  {.max_tokens = 300,
                                                   .sampling = {.temperature = 1},
                                                   .seed = 1,
                                                   .ignore_eos = true,
                                                   .logprobs = 20});
  // Its pages are in the cache now, and on a CPU it has three chunks.
  std::vector<int32_t> prompt = ids_in(generated);
  prompt.insert(prompt.begin(), TinyModel::bos);
  for (const int alternatives : {0, 1, 3}) {
    const std::vector<NextToken> tokens =
        answer(model, prompt,
               {.max_tokens = alternatives, .ignore_eos = true, .prompt_logprobs = alternatives});
    ASSERT_EQ(tokens.size(), std::max(alternatives, 1));
    EXPECT_EQ(tokens[0].has_token, alternatives > 0);
    EXPECT_EQ(tokens.back().finish_reason, FinishReason::Length);
    EXPECT_EQ(tokens.back().prompt_logprobs.empty(), tokens.size() > 1);
    ASSERT_EQ(tokens[0].prompt_logprobs.size(), generated.size());
    for (size_t i = 0; i < generated.size(); i++) {
      const auto& [logprob, rank, others] = tokens[0].prompt_logprobs[i];
      const NextToken& expected = generated[i];
      EXPECT_NEAR(logprob, expected.logprob, 1e-3);
      const auto is_own = [&](const auto& other) { return other.first == expected.id; };
      const auto place = std::ranges::find_if(expected.alternatives, is_own);
      EXPECT_EQ(std::min<int64_t>(rank - 1, 20), place - expected.alternatives.begin());
      ASSERT_EQ(others.size(), alternatives);
      for (int k = 0; k < alternatives; k++)
        EXPECT_NEAR(others[k].second, expected.alternatives[k].second, 1e-3);
    }
  }
  EXPECT_THAT(answer(model, {1}, {.max_tokens = 0, .prompt_logprobs = 1})[0].prompt_logprobs,
              testing::IsEmpty());
}

TEST_F(BatchTest, PreemptionChangesNeitherScoresNorAConstrainedAnswer) {
  BatchedModel model = load_batched();
  const int64_t page = model.device().is_cpu() ? 16 : 64;
  const std::vector<int32_t> whole = random_prompt(context, 1);
  const std::vector<int32_t> most(whole.begin(), whole.end() - 2 * page);
  const SequenceOptions growing{.max_tokens = 2 * page, .ignore_eos = true};
  const SequenceOptions scoring{.max_tokens = 0, .prompt_logprobs = 0};
  model.add(random_prompt(page - 1, 2), growing);
  const uint64_t scored = model.add(most, scoring);
  const std::vector<TokenLogprob> scores = finish(model).at(scored)[0].prompt_logprobs;
  if (model.device().is_cpu()) {  // A GPU has read the prompt before the other sequence grows.
    EXPECT_EQ(model.status().preemptions, 1);
  }
  const std::vector<TokenLogprob> expected = answer(model, whole, scoring)[0].prompt_logprobs;
  ASSERT_EQ(expected.size(), context - 1);
  ASSERT_EQ(scores.size(), most.size() - 1);
  for (size_t i = 0; i < scores.size(); i++)
    ASSERT_NEAR(scores[i].logprob, expected[i].logprob, 1e-3);

  const SequenceOptions constrained{.constraint = Constraint::regex("([a-z]{5}[0-9]){40}")};
  const int64_t before = model.status().preemptions;
  model.add(most, growing);
  const uint64_t preempted = model.add(ids_of("a"), constrained);
  const std::vector<int32_t> ids = ids_in(finish(model).at(preempted));
  EXPECT_GT(model.status().preemptions, before);
  EXPECT_EQ(ids, ids_in(answer(model, ids_of("a"), constrained)));
}

TEST_F(BatchTest, ShortPromptsOvertakeALongOneWithoutStarvingIt) {
  BatchedModel model = load_batched();
  const int chunks = model.device().is_cpu() ? 63 : 4;
  const uint64_t long_one = model.add(random_prompt(8000, 0), {.max_tokens = 1});
  // Each short prompt arrives as soon as the one before it has been answered.
  unsigned answered = 0;
  uint64_t short_one = 0;
  for (int step = 1, waited = 0;; step++) {
    ASSERT_LE(step, 3 * chunks);
    if (waited == 0)
      short_one =
          model.add(random_prompt(1 + answered * 37 % 150, answered + 1), {.max_tokens = 1});
    ASSERT_LE(++waited, 3) << "at step " << step;
    const std::vector<NextToken> tokens = model.step();
    if (std::ranges::count(tokens, long_one, &NextToken::sequence) > 0) break;
    if (std::ranges::count(tokens, short_one, &NextToken::sequence) == 0) continue;
    answered++;
    waited = 0;
  }
  EXPECT_GE(answered, chunks / 2);
}

}  // namespace
}  // namespace snell
