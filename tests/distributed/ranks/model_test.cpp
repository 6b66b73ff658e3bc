// A language model that is split among the ranks.
#include <cmath>
#include <csignal>

#include "snell/batched_model.hpp"
#include "support.hpp"
#include "tiny_model.hpp"

namespace snell::distributed {
namespace {

TEST(SplitModel, ANanInOnePromptDoesNotSpoilTheNext) {
  if (World().size() != 2) GTEST_SKIP() << "the memory is chosen for two ranks";
  TinyModel tiny;
  const StoredTensor& embedding = tiny.tensors.at("model.embed_tokens.weight");
  const auto* first = reinterpret_cast<const float*>(embedding.bytes.data());
  const_cast<float*>(first)['!' * TinyModel::width] = NAN;
  tiny.save_weights();
  LanguageModel model(tiny.folder.string(),
                      {.shards = std::make_shared<Shards>(rank_device(), 500000)});
  const auto answer = [&](std::string_view prompt) {
    return model.generate(ids_of(prompt), {.max_tokens = 2}).ids;
  };
  const std::vector<int32_t> expected = answer(">");
  expect_error([&] { answer("abc!def"); }, {"not finite"});
  EXPECT_EQ(answer(">"), expected);
}

/// Each sequence's tokens, after the scores of its prompt.
std::map<uint64_t, std::vector<double>> answers_of(BatchedModel& model) {
  const std::string text = "A prompt of several pages, which does not ride in a batch";
  for (const size_t length : {57, 1, 20, 57, 3}) {
    model.add(ids_of(text.substr(0, length)), {.max_tokens = 20, .ignore_eos = true});
  }
  model.add(ids_of(text), {.constraint = Constraint::regex("[0-9]{5}"), .prompt_logprobs = 0});
  std::map<uint64_t, std::vector<double>> answers;
  while (!model.is_idle()) {
    for (const NextToken& token : model.step()) {
      for (const TokenLogprob& score : token.prompt_logprobs)
        answers[token.sequence].push_back(score.logprob);
      answers[token.sequence].push_back(token.id);
    }
  }
  return answers;
}

/// So little memory that no rank can hold the whole model, unless $SNELL_TEST_MEMORY has more.
BatchedModel split_batched_model(const TinyModel& tiny) {
  const char* memory = std::getenv("SNELL_TEST_MEMORY");
  return BatchedModel(
      tiny.folder.string(),
      {.shards = std::make_shared<Shards>(rank_device(), memory ? std::stod(memory) : 800000)},
      {.max_batch = 4, .cache_tokens = 192});
}

TEST(SplitModel, DISABLED_ABatchAnswersAsOnOneRank) {
  const TinyModel tiny;
  BatchedModel split = split_batched_model(tiny);
  if (World().rank() != 0) {
    expect_error([&] { split.step(); }, {"follow()"});
    return split.follow();
  }
  BatchedModel whole(tiny.folder.string(), {.device = rank_device()},
                     {.max_batch = 4, .cache_tokens = 192});
  for (int round = 0; round < 2; round++) {  // The other ranks rest in between.
    auto answers = answers_of(split);
    for (const auto& [number, expected] : answers_of(whole)) {
      EXPECT_THAT(answers[number], testing::Pointwise(testing::DoubleNear(1e-3), expected));
    }
  }
}

TEST(SplitModel, DISABLED_ABatchGoesOnUntilAFollowerDies) {
  const TinyModel tiny;
  BatchedModel split = split_batched_model(tiny);
  const pid_t follower = std::stoi(World().gather(std::to_string(getpid())).back());
  if (World().rank() != 0) return split.follow();
  answers_of(split);
  kill(follower, SIGKILL);
  while (true) answers_of(split);
}

}  // namespace
}  // namespace snell::distributed
