// A model with recurrent layers gives the same answers however its sequences are scheduled.
#include <random>

#include "models/scheduler.hpp"
#include "support.hpp"

namespace snell::models {
namespace {

using Ids = std::vector<int32_t>;

class Recurrent : public ModelTest {
 protected:
  static constexpr int64_t context = 256, answer_length = 24;

  Recurrent() {
    for (const auto& [key, value] : {std::pair("model_type", R"("qwen3_5_text")"),
                                     {"layer_types", R"(["linear_attention", "full_attention"])"},
                                     {"max_position_embeddings", "256"},
                                     {"linear_num_key_heads", "1"},
                                     {"linear_num_value_heads", "2"},
                                     {"linear_key_head_dim", "16"},
                                     {"linear_value_head_dim", "16"}})
      tiny_.configure(key, value);
  }

  ModelOptions options() const { return {.device = Device(test_device()), .random_weights = true}; }

  static SequenceOptions answering(uint32_t tenant) {
    return {.max_tokens = answer_length, .ignore_eos = true, .tenant = tenant};
  }

  static std::map<uint64_t, Ids> finish(Scheduler& scheduler, int64_t& reused) {
    std::map<uint64_t, Ids> answers;
    while (!scheduler.is_idle()) {
      for (const NextToken& token : scheduler.step()) {
        if (answers[token.sequence].empty()) reused += token.reused_tokens;
        answers[token.sequence].push_back(token.id);
      }
    }
    return answers;
  }
};

TEST_F(Recurrent, AnswersSurviveBatchingSnapshotsAndPreemption) {
  const LoadedModel model = models::load(tiny_.folder.string(), options());
  const int64_t page = Engine::page_size_on(*model.options.device);
  Scheduler scheduler(model, {.max_batch = 2, .pages = context / page + 1, .steps_as_gpu = true});
  std::mt19937 random(1);
  Ids text(200);
  for (int32_t& id : text) id = static_cast<int32_t>(random() % 256);
  std::vector<Ids> prompts;
  for (const int length : {129, 140, 65, 70, 200, 1, 110, 2, 193})
    prompts.emplace_back(text.begin(), text.begin() + length);
  prompts[6][0]++;

  // Tenants share nothing, so each of these is computed from its start.
  int64_t reused = 0;
  std::vector<Ids> alone;
  uint32_t tenant = 0;
  const auto answer = [&](const Ids& prompt) {
    const uint64_t number = scheduler.add(prompt, answering(++tenant));
    return finish(scheduler, reused).at(number);
  };
  for (const Ids& prompt : prompts) alone.push_back(answer(prompt));
  EXPECT_EQ(std::set(alone.begin(), alone.end()).size(), alone.size());

  // Prefill's chunks lead to the state that decode's steps did.
  Ids longer = prompts[2];
  longer.insert(longer.end(), alone[2].begin(), alone[2].begin() + answer_length / 2);
  const Ids rest = answer(longer);
  EXPECT_TRUE(std::equal(alone[2].begin() + answer_length / 2, alone[2].end(), rest.begin()));
  EXPECT_EQ(reused, 0);

  std::vector<uint64_t> numbers;
  for (const Ids& prompt : prompts) numbers.push_back(scheduler.add(prompt, answering(0)));
  // These two fit side by side at first, and outgrow the cache.
  for (int i = 0; i < 2; i++) numbers.push_back(scheduler.add(prompts[6], answering(++tenant)));
  alone.insert(alone.end(), 2, Ids(alone[6]));
  const std::map<uint64_t, Ids> together = finish(scheduler, reused);
  for (size_t i = 0; i < numbers.size(); i++) EXPECT_EQ(together.at(numbers[i]), alone[i]) << i;
  EXPECT_GE(reused, 128);
  EXPECT_GT(scheduler.status().preemptions, 0);

  // The second of these keeps the state where it parts from the first, for the third.
  tenant++;
  for (const int64_t expected : {0, 0, 64}) {
    Ids prompt = prompts[1];
    prompt[70] = static_cast<int32_t>(random() % 256);
    scheduler.add(prompt, answering(tenant));
    reused = 0;
    finish(scheduler, reused);
    EXPECT_EQ(reused, expected);
  }
}

TEST_F(Recurrent, ADraftModelIsRefused) {
  ModelOptions with_draft = options();
  with_draft.draft = tiny_.folder.string();
  expect_error([&] { models::load(tiny_.folder.string(), with_draft); }, {"draft", "recurrent"});
}

TEST(StatePool, ASnapshotLastsWhileItIsHeldAndTheOldestGoesFirst) {
  StatePool pool(2);
  StateHolding writer, reader;
  pool.admit(writer, std::nullopt);
  const auto write = [&](uint64_t serial) {
    const StateSlots slots = pool.step(writer, /*keeps_snapshot=*/true);
    pool.name(writer, serial);
    return slots.to;
  };
  const int32_t first = write(1);
  pool.admit(reader, 1);
  for (const uint64_t serial : {2, 3, 4}) EXPECT_NE(write(serial), first);
  EXPECT_TRUE(pool.has_snapshot(1));
  EXPECT_FALSE(pool.has_snapshot(2));

  const StateSlots slots = pool.step(reader);
  EXPECT_EQ(slots.from, first);
  EXPECT_EQ(slots.to, reader.own);
  EXPECT_NE(reader.own, writer.own);
  write(5);
  EXPECT_FALSE(pool.has_snapshot(3));
  EXPECT_EQ(write(6), first);
}

}  // namespace
}  // namespace snell::models
