// LongRoPE's factors follow the length of each sequence, whatever the context is.
#include <algorithm>

#include "interpreted_model.hpp"
#include "snell/batched_model.hpp"
#include "support.hpp"

namespace snell {
namespace {

class LongRope : public ModelTest {
 protected:
  static constexpr int64_t original = 24;
  static constexpr int64_t answer = 2;

  LongRope() { set_factors(tiny_, 1, 8); }

  static void set_factors(TinyModel& model, int short_factor, int long_factor) {
    const auto list = [](int factor) {
      std::string text = "[" + std::to_string(factor);
      for (int pair = 1; pair < 16; pair++) text += ", " + std::to_string(factor);
      return text + "]";
    };
    model.configure("original_max_position_embeddings", std::to_string(original));
    model.configure("rope_scaling", R"({"type": "longrope", "short_factor": )" +
                                        list(short_factor) + R"(, "long_factor": )" +
                                        list(long_factor) + "}");
  }

  /// Greedy tokens, each computed from the start by a model that has only the one factor.
  static std::vector<int32_t> expected_answer(std::vector<int32_t> ids) {
    TinyModel plain;
    for (int64_t step = 0; step < answer; step++) {
      const int factor = std::ssize(ids) > original ? 8 : 1;
      set_factors(plain, factor, factor);
      const std::vector<float> logits = models::interpreted_logits(plain.folder, ids);
      ids.push_back(static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin()));
    }
    return {ids.end() - answer, ids.end()};
  }
};

// The first prompt's answer passes the original context. They share more than a page.
TEST_F(LongRope, ASequenceThatOutgrowsTheOriginalContextIsComputedAgain) {
  const std::vector<std::vector<int32_t>> prompts = {ids_of("The quick brown fox ran "),
                                                     ids_of("The quick brown fox ran far off"),
                                                     ids_of("The quick brown f")};
  const ModelOptions options{
      .device = Device(test_device()), .context = TinyModel::context, .speculation = false};
  BatchedModel batched(tiny_.folder.string(), options, {.max_batch = 1});
  std::map<uint64_t, std::vector<int32_t>> expected, answers;
  for (const std::vector<int32_t>& prompt : prompts) {
    expected[batched.add(prompt, {.max_tokens = answer, .ignore_eos = true})] =
        expected_answer(prompt);
  }
  while (!batched.is_idle()) {
    for (const NextToken& token : batched.step()) answers[token.sequence].push_back(token.id);
  }
  EXPECT_EQ(answers, expected);
}

}  // namespace
}  // namespace snell
