// When generation stops, what it streams, and what it keeps between calls.
#include "support.hpp"

namespace snell {
namespace {

using testing::ElementsAre;
using Generate = ModelTest;

const std::vector<int32_t> start = ids_of(">");

TEST_F(Generate, StopsAtAnEosIdOfEitherFile) {
  tiny_.script({'>', 'a', TinyModel::eos, '?', 'b', TinyModel::end_of_turn, '!', 'c', '.', 'd'});
  tiny_.write("generation_config.json", R"({"eos_token_id": [258, 46]})");
  LanguageModel model = load();
  for (const auto& [prompt, text] : {std::pair{">", "a"}, {"?", "b"}, {"!", "c"}}) {
    const Generation result = model.generate(ids_of(prompt));
    EXPECT_EQ(result.text, text);
    EXPECT_EQ(result.ids.size(), 2u);
    EXPECT_EQ(result.finish_reason, FinishReason::Stop);
  }
  EXPECT_EQ(model.generate(ids_of("!"), {.max_tokens = 3, .ignore_eos = true}).text, "c.d");
}

TEST_F(Generate, AStopStringAcrossTokensIsNeverShownButAFalseStartIs) {
  tiny_.script(ids_of(">abcdef"));
  LanguageModel model = load();
  std::string shown;
  const Generation result =
      model.generate(start, {.stop = {"bx", "de"}}, [&](std::string_view text) {
        shown += text;
        return true;
      });
  EXPECT_EQ(shown, "abc");
  EXPECT_EQ(result.text, "abc");
  EXPECT_EQ(result.ids, ids_of("abcde"));
  EXPECT_EQ(result.finish_reason, FinishReason::Stop);
  EXPECT_EQ(model.generate(start, {.max_tokens = 4, .stop = {"de"}}).text, "abcd");
}

TEST_F(Generate, ACharacterAcrossTokensIsStreamedWhole) {
  tiny_.script(ids_of(">a光", {TinyModel::eos}));
  LanguageModel model = load();
  std::vector<std::string> pieces;
  model.generate(start, {}, [&](std::string_view text) {
    if (!text.empty()) pieces.emplace_back(text);
    return true;
  });
  EXPECT_THAT(pieces, ElementsAre("a", "光"));
  EXPECT_EQ(model.generate(start, {.max_tokens = 2}).text, "a\uFFFD");
}

TEST_F(Generate, EndsAtMaxTokensOrAFullContextOrWhenAsked) {
  tiny_.script(ids_of(">ab>"));
  LanguageModel model = load();
  EXPECT_EQ(model.generate(start, {.max_tokens = 0}).text, "");
  EXPECT_EQ(model.generate(start, {.max_tokens = 4}).text, "ab>a");
  EXPECT_EQ(model.generate(start, {}, [](auto text) { return text != "b"; }).finish_reason,
            FinishReason::Cancelled);

  const Generation full = model.generate(std::vector<int32_t>(TinyModel::context - 1, '>'));
  EXPECT_EQ(full.text, "ab");
  EXPECT_EQ(full.finish_reason, FinishReason::Length);
}

TEST_F(Generate, ABadPromptIsRefusedWithTheReason) {
  LanguageModel model = load();
  expect_error([&] { model.generate(std::vector<int32_t>(97, 'a')); }, {"97", "96"});
  expect_error([&] { model.generate({}); }, {"no tokens"});
  expect_error([&] { model.generate(std::vector<int32_t>{272}); }, {"272", "vocabulary"});
  expect_error([&] { model.generate(start, {.sampling = {.temperature = -1}}); }, {"temperature"});
  expect_error([&] { model.generate(start, {.sampling = {.top_p = 2}}); }, {"top_p"});
  expect_error([&] { model.generate(start, {.sampling = {.min_p = -1}}); }, {"min_p"});
  expect_error([&] { model.generate(start, {.sampling = {.repetition_penalty = 0}}); },
               {"repetition_penalty"});
}

TEST_F(Generate, LogitsThatAreNotFiniteAreReported) {
  const std::vector<float> gains(TinyModel::width, NAN);
  tiny_.tensors["model.norm.weight"] = {
      DType::F32, {TinyModel::width}, std::as_bytes(std::span(gains))};
  tiny_.save_weights();
  LanguageModel model = load();
  expect_error([&] { model.generate(start); }, {"not finite"});
  expect_error([&] { model.log_likelihoods(ids_of("abc")); }, {"not finite"});
}

TEST_F(Generate, ANanInOnePromptDoesNotSpoilTheNext) {
  const StoredTensor& embedding = tiny_.tensors.at("model.embed_tokens.weight");
  const auto* first = reinterpret_cast<const float*>(embedding.bytes.data());
  const_cast<float*>(first)['!' * TinyModel::width] = NAN;
  tiny_.save_weights();
  LanguageModel model = load();
  const std::vector<int32_t> expected = model.generate(start, {.max_tokens = 2}).ids;
  expect_error([&] { model.generate(ids_of("abc!def")); }, {"not finite"});
  EXPECT_EQ(model.generate(start, {.max_tokens = 2}).ids, expected);
}

TEST_F(Generate, TheModelsStopStringsCountBesideTheCallers) {
  tiny_.script(ids_of(">abcdef"));
  tiny_.write("generation_config.json", R"({"stop_strings": "de"})");
  LanguageModel model = load();
  EXPECT_EQ(model.generate(start, {.stop = {"f"}}).text, "abc");
  EXPECT_EQ(model.generate(start, {.stop = {"c"}}).text, "ab");
}

TEST_F(Generate, ALengthThatIsAnOldDefaultOrIsPassedAlreadyLimitsNothing) {
  tiny_.script(ids_of(">ab>"));
  tiny_.configure("max_length", "20");
  EXPECT_EQ(load().generate(start).ids.size(), TinyModel::context);
  tiny_.write("generation_config.json", R"({"max_length": 3})");
  EXPECT_EQ(load().generate(start).text, "ab");
  EXPECT_EQ(load().generate(ids_of(">ab>")).ids.size(), TinyModel::context - 3);
}

TEST_F(Generate, AnEndlessLengthLimitsNothingAndAnEndlessBiasBans) {
  tiny_.script(ids_of(">ab>"));
  tiny_.write("generation_config.json", R"({"max_length": 1e30, "max_new_tokens": Infinity})");
  EXPECT_EQ(load().generate(start).ids.size(), TinyModel::context);
  tiny_.write("generation_config.json", R"({"sequence_bias": [[[97], -Infinity]]})");
  EXPECT_NE(load().generate(start, {.max_tokens = 1}).ids, ids_of("a"));
}

TEST_F(Generate, ASettingThatGenerationConfigSupersedesIsNotRead) {
  tiny_.configure("repetition_penalty", "0");
  tiny_.write("generation_config.json", "{}");
  EXPECT_NO_THROW(load());
}

TEST_F(Generate, ASettingThatIsNotSupportedIsRefusedByNameWhenItWouldMatter) {
  const auto load_with = [&](const std::string& name, const std::string& value) {
    tiny_.write("generation_config.json", "{\"" + name + "\": " + value + "}");
    return load();
  };
  for (const auto& [name, value] : {std::pair{"num_beams", "4"},
                                    {"num_return_sequences", "2"},
                                    {"guidance_scale", "1.5"},
                                    {"encoder_repetition_penalty", "1.2"},
                                    {"encoder_no_repeat_ngram_size", "2"},
                                    {"exponential_decay_length_penalty", "[5, 1.1]"},
                                    {"watermarking_config", R"({"bias": 2})"},
                                    {"max_time", "3"},
                                    {"dola_layers", R"("high")"},
                                    {"force_words_ids", "[[1]]"},
                                    {"forced_eos_token_id", "[1, 2]"},
                                    {"token_healing", "true"},
                                    {"penalty_alpha", "0.6"}}) {
    LanguageModel model = load_with(name, value);
    expect_error([&] { model.generate(start); }, {"generation_config.json", name, "not supported"});
  }
  EXPECT_EQ(load_with("num_beams", "4").log_likelihoods(ids_of("abc")).size(), 2u);
  LanguageModel model = load_with("top_h", "0.5");
  EXPECT_EQ(model.generate(start, {.max_tokens = 1}).ids.size(), 1u);
  expect_error([&] { model.generate(start, {.sampling = {.temperature = 1}}); }, {"top_h"});
}

TEST_F(Generate, AMalformedSettingIsRefusedByName) {
  for (const auto& [name, value] : {std::pair<std::string, std::string>{"min_p", "2"},
                                    {"repetition_penalty", "0"},
                                    {"max_new_tokens", "0"},
                                    {"suppress_tokens", R"(["a"])"},
                                    {"bad_words_ids", "[1, 2]"},
                                    {"bad_words_ids", "[[1], []]"},
                                    {"bad_words_ids", "[[1, 272]]"},
                                    {"sequence_bias", "[[[1]]]"},
                                    {"sequence_bias", R"({"1": 2.0})"},
                                    {"forced_bos_token_id", "-1"}}) {
    tiny_.write("generation_config.json", "{\"" + name + "\": " + value + "}");
    expect_error([&] { load(); }, {"generation_config.json", name});
  }
}

TEST_F(Generate, ASecondAnswerHasPenaltiesOfItsOwn) {
  const GenerateOptions options{
      .max_tokens = 30, .sampling = {.repetition_penalty = 3}, .ignore_eos = true};
  LanguageModel model = load();
  const Generation first = model.generate(start, options);
  EXPECT_NE(first.ids, model.generate(start, {.max_tokens = 30, .ignore_eos = true}).ids);
  int count = 0;
  model.generate(ids_of("other"), options, [&](auto) { return ++count < 3; });
  EXPECT_EQ(model.generate(start, options).ids, first.ids);
}

TEST_F(Generate, AnAnswerThatIsBrokenOffLeavesNoTrace) {
  LanguageModel model = load();
  const GenerateOptions options{.max_tokens = 8, .ignore_eos = true};
  const Generation whole = model.generate(start, options);
  int count = 0;
  const Generation part = model.generate(start, options, [&](auto) { return ++count < 3; });
  const Generation rest =
      model.generate(ids_of(">", part.ids), {.max_tokens = 5, .ignore_eos = true});
  EXPECT_EQ(rest.ids, std::vector(whole.ids.begin() + 3, whole.ids.end()));
}

TEST_F(Generate, ASharedStartIsReusedAndTheRestOfTheCacheIsForgotten) {
  LanguageModel model = load();
  const GenerateOptions options{.max_tokens = 4, .ignore_eos = true};
  EXPECT_EQ(model.generate(ids_of("Light bends"), options).prefill_tokens, 10);
  const Generation reused = model.generate(ids_of("Light up"), options);
  EXPECT_EQ(reused.prefill_tokens, 1);
  EXPECT_EQ(reused.ids, load().generate(ids_of("Light up"), options).ids);
}

TEST_F(Generate, DecodeFillsTheCacheAsPrefillDoes) {
  LanguageModel model = load();
  const Generation result = model.generate(start, {.max_tokens = 8, .ignore_eos = true});
  const std::vector<int32_t> all = ids_of(">", result.ids);
  EXPECT_THAT(model.logits(all), testing::Pointwise(testing::FloatNear(1e-4), load().logits(all)));
}

TEST_F(Generate, WithNoGenerationConfigTheTokenizersEosEndsAnAnswerToo) {
  tiny_.script({'a', 'b', 'c', 'd', TinyModel::eos});
  tiny_.write("tokenizer_config.json", R"({"eos_token": {"content": "c"}})");
  EXPECT_EQ(load().generate(ids_of("a"), {}).text, "b");
  tiny_.write("generation_config.json", "{}");
  EXPECT_EQ(load().generate(ids_of("a"), {}).text, "bd");  // A special token has no text.
}

TEST_F(Generate, ActivationsInFp8ChangeTheScoresALittle) {
  if (!runs_slow_tests()) GTEST_SKIP() << "slow: set SNELL_TEST_MODELS=whole";
  const std::vector<int32_t> ids = ids_of("Light bends around the sun");
  const auto scores = [&](bool rounds) {
    return load({.quantize = Quantization::FP8_E4M3, .fp8_activations = rounds})
        .log_likelihoods(ids);
  };
  const std::vector<float> exact = scores(false), near = scores(true);
  EXPECT_THAT(near, testing::Pointwise(testing::FloatNear(0.3), exact));
  EXPECT_THAT(near, testing::Not(testing::Pointwise(testing::FloatNear(1e-3), exact)));
}

TEST_F(Generate, ACacheInFp8IsCloseToAFullOneAndReportsWhatItCannotHold) {
  const std::vector<int32_t> ids = ids_of("Light bends around the sun");
  const std::vector<float> exact = load().logits(ids), near = load({.fp8_cache = true}).logits(ids);
  EXPECT_THAT(near, testing::Pointwise(testing::FloatNear(0.1 * std::ranges::max(exact)), exact));
  EXPECT_NE(near, exact);
  tiny_.tensors["model.layers.1.self_attn.v_proj.weight"] = random_tensor({64, 64}, 500, 1);
  tiny_.save_weights();
  expect_error([&] { load({.fp8_cache = true}).generate(ids); }, {"too large", "fp8"});
}

TEST_F(Generate, TheSeedDecidesWhatIsSampled) {
  LanguageModel model = load();
  const auto sampled = [&](std::optional<uint64_t> seed) {
    const SamplingOptions sampling{.temperature = 2, .top_k = 0};
    return model.generate(start, {.max_tokens = 8, .sampling = sampling, .seed = seed}).ids;
  };
  EXPECT_EQ(sampled(1), sampled(1));
  EXPECT_NE(sampled(1), sampled(2));
  EXPECT_NE(sampled(1), sampled(1 + (1ull << 63)));
  EXPECT_NE(sampled({}), sampled({}));
}

TEST_F(Generate, SamplingFollowsTheGenerationConfigUnlessOverridden) {
  const std::vector<int32_t> greedy = load().generate(start, {.max_tokens = 6}).ids;
  tiny_.write("generation_config.json", R"({"do_sample": true, "temperature": 5, "top_k": 0})");
  LanguageModel model = load();
  EXPECT_NE(model.generate(start, {.max_tokens = 6, .seed = 1}).ids, greedy);
  for (const double temperature : {0.0, 1e-300}) {
    EXPECT_EQ(model.generate(start, {.max_tokens = 6, .sampling = {temperature}}).ids, greedy);
  }
}

TEST_F(Generate, EveryStepDrawsAnewFromTheTopK) {
  // After "a" or "b", those two lead with the same logit.
  tiny_.script({'a', 'a', 'b'});
  StoredTensor& embedding = tiny_.tensors.at("model.embed_tokens.weight");
  const auto row = [&](int id) { return embedding.bytes.data() + id * TinyModel::width * 4; };
  std::copy(row('a'), row('b'), const_cast<std::byte*>(row('b')));
  tiny_.save_weights();
  const SamplingOptions sampling{.temperature = 100, .top_k = 2, .top_p = 0.9};
  const std::string text =
      load().generate(ids_of("a"), {.max_tokens = 24, .sampling = sampling, .seed = 1}).text;
  EXPECT_THAT(text, testing::MatchesRegex("[ab]{24}"));
  EXPECT_THAT(text, testing::AllOf(testing::HasSubstr("ab"), testing::HasSubstr("ba")));
}

}  // namespace
}  // namespace snell
