// What a model's folder may hold. tests/reference checks the logits themselves.
#include <cmath>
#include <fstream>

#include "interpreted_model.hpp"
#include "support.hpp"

namespace snell {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Truly;

class ModelFolder : public ModelTest {
 protected:
  std::vector<float> logits(const ModelOptions& options = {}) const {
    return models::interpreted_logits(tiny_.folder, ids_of("Hi"), options);
  }

  std::vector<std::string> warnings(ModelOptions options = {}) const {
    std::vector<std::string> all;
    options.on_warning = [&](std::string_view warning) { all.emplace_back(warning); };
    load(options);
    return all;
  }

  void expect_refusal(std::initializer_list<std::string> phrases) {
    expect_error([&] { load(); }, phrases);
  }
};

TEST_F(ModelFolder, TiedEmbeddingsServeAsTheHeadUnderEitherName) {
  tiny_.tensors["lm_head.weight"] = tiny_.tensors.at("model.embed_tokens.weight");
  tiny_.save_weights();
  const std::vector<float> untied = logits();

  tiny_.configure("tie_word_embeddings", "true");
  for (const char* dropped : {"lm_head.weight", "model.embed_tokens.weight"}) {
    auto tensors = tiny_.tensors;
    tensors.erase(dropped);
    write_safetensors(tiny_.folder / "model.safetensors", tensors);
    EXPECT_THAT(logits(), testing::Pointwise(testing::FloatNear(1e-4), untied)) << dropped;
  }
}

TEST_F(ModelFolder, AHeadOfItsOwnIsUsedEvenIfTheSettingsTieIt) {
  const std::vector<float> untied = load().logits(ids_of("Hi"));
  tiny_.configure("tie_word_embeddings", "true");
  EXPECT_EQ(load().logits(ids_of("Hi")), untied);
}

TEST_F(ModelFolder, ASingleFileComesBeforeAnIndexOfShardsUnlessTheConfigNamesOne) {
  const std::vector<float> expected = logits();
  std::map<std::string, std::map<std::string, StoredTensor>> shards;
  std::string entries;
  for (const auto& [name, tensor] : tiny_.tensors) {
    const std::string shard = name < "model.layers.1" ? "a.safetensors" : "b.safetensors";
    shards[shard][name] = random_tensor(tensor.shape, 1, 99);
    entries += (entries.empty() ? "\"" : ", \"") + name + "\": \"" + shard + "\"";
  }
  for (const auto& [file, tensors] : shards) write_safetensors(tiny_.folder / file, tensors);
  tiny_.write("model.safetensors.index.json", "{\"weight_map\": {" + entries + "}}");
  tiny_.write("consolidated.safetensors", "not weights");
  EXPECT_EQ(logits(), expected);
  EXPECT_THAT(warnings(), ElementsAre(HasSubstr("not the shards")));

  tiny_.configure("transformers_weights", R"("model.safetensors.index.json")");
  const std::vector<float> of_shards = logits();
  EXPECT_NE(of_shards, expected);
  tiny_.configure("transformers_weights", "null");
  fs::remove(tiny_.folder / "model.safetensors");
  EXPECT_EQ(logits(), of_shards);
}

TEST_F(ModelFolder, TensorsThatTheModelNeverReadsAreNamed) {
  tiny_.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = random_tensor({16}, 1, 1);
  tiny_.save_weights();
  EXPECT_THAT(warnings(), IsEmpty());

  tiny_.tensors["model.layers.0.self_attn.q_proj.bias"] = random_tensor({128}, 1, 1);
  tiny_.save_weights();
  tiny_.configure("num_hidden_layers", "1");
  EXPECT_THAT(warnings(), ElementsAre(AllOf(HasSubstr("10 tensors"), HasSubstr("q_proj.bias"),
                                            HasSubstr("model.layers.1.mlp.up_proj.weight"))));
}

TEST_F(ModelFolder, AContextBeyondTheTrainedOneIsPointedOut) {
  EXPECT_THAT(warnings({.context = 96}), IsEmpty());
  EXPECT_THAT(warnings({.context = 97}),
              ElementsAre(HasSubstr("97 tokens is longer than the 96 that the model was trained")));
  tiny_.configure("rope_scaling", R"({"type": "yarn", "factor": 2})");
  EXPECT_THAT(warnings({.context = 192}), IsEmpty());
  EXPECT_THAT(warnings({.context = 193}), ElementsAre(HasSubstr("192")));
}

TEST_F(ModelFolder, FilesWithABomAndCrlfGiveTheSameAsCleanOnes) {
  const std::vector<int32_t> prompt = load().encode_chat({{"user", "é"}});
  const std::vector<float> expected = logits();
  for (const char* name : {"config.json", "tokenizer.json", "tokenizer_config.json"}) {
    std::string text = "\xEF\xBB\xBF";
    for (const char c : read_text_file(tiny_.folder / name)) {
      text += c == '\n' ? "\r\n" : std::string(1, c);
    }
    tiny_.write(name, text);
  }
  EXPECT_EQ(load().encode_chat({{"user", "é"}}), prompt);
  EXPECT_EQ(logits(), expected);
}

TEST_F(ModelFolder, RopeScalingAndRopeParametersAreHonouredAlike) {
  const std::string llama3 = R"("rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
      "high_freq_factor": 4, "original_max_position_embeddings": 16)";
  tiny_.configure("rope_theta", "500");
  const std::vector<float> unscaled = logits();
  tiny_.configure("rope_scaling", "{" + llama3 + "}");
  const std::vector<float> scaled = logits();
  EXPECT_NE(scaled, unscaled);

  tiny_.configure("rope_theta", "null");
  tiny_.configure("rope_scaling", "null");
  tiny_.configure("rope_parameters", "{" + llama3 + R"(, "rope_theta": 500})");
  EXPECT_EQ(logits(), scaled);
}

TEST_F(ModelFolder, ASettingThatIsNotHonouredIsRefusedByName) {
  const char* const cases[][3] = {
      {"rope_scaling", R"({"type": "mrope"})", "mrope"},
      {"rope_scaling", R"({"type": "linear"})", "factor is missing"},
      {"rope_scaling", R"({"type": "longrope", "short_factor": [1, 2]})", "16 pairs"},
      {"rope_scaling", R"("linear")", "wrong type"},
      {"rope_parameters", R"({"rope_type": "axial"})", "axial"},
      {"rope_parameters", R"({"full_attention": {"rope_theta": 5}})", "layer type"},
      {"sliding_window", "32", "32, but llama has no such setting"},
      {"layer_types", R"(["full_attention", "linear_attention"])", "linear_attention"},
      {"layer_types", R"(["full_attention"])", "2 layers"},
      {"final_logit_softcapping", "30", "no such setting"},
      {"residual_multiplier", "0.5", "no such setting"},
      {"no_rope_layer_interval", "2", "no such setting"},
      {"rope_parameters", R"({"llama_4_scaling_beta": 0.1})", "no such setting"},
      {"use_bidirectional_attention", "true", "not supported"},
      {"partial_rotary_factor", "0.5", "0.5"},
      {"hidden_act", R"("mish")", "mish"},
      {"model_type", R"("mamba")", "mamba"},
      {"architectures", R"(["LlamaForSequenceClassification"])", "Classification"},
      {"quantization_config", R"({"quant_method": "bitsandbytes"})", "bitsandbytes"},
      {"transformers_weights", R"("../other.safetensors")", "folder"},
      {"num_key_value_heads", "3", "divide"},
      {"head_dim", "31", "even"},
      {"hidden_size", R"("wide")", "wrong type"},
      {"vocab_size", "-1", "above 0"},
      {"num_hidden_layers", "1000000000", "at most 1024"},
      {"num_hidden_layers", "null", "missing"}};
  for (const auto& [key, value, cause] : cases) {
    TinyModel changed;
    changed.configure(key, value);
    expect_error([&] { LanguageModel(changed.folder.string(), {.device = Device("cpu")}); },
                 {"config.json", key, cause});
  }
}

TEST_F(ModelFolder, ASlidingWindowThatIsSwitchedOffIsAcceptedUnlessTransformersWouldUseIt) {
  tiny_.configure("sliding_window", "32");
  tiny_.configure("use_sliding_window", "false");
  EXPECT_NO_THROW(load());
  tiny_.configure("model_type", R"("mistral")");
  expect_refusal({"use_sliding_window", "mistral has no such setting"});
}

TEST_F(ModelFolder, ModelOptsOwnFileOfSettingsIsHeeded) {
  std::ofstream(tiny_.folder / "hf_quant_config.json")
      << R"({"quantization": {"quant_algo": "W4A8_AWQ"}})";
  expect_refusal({"hf_quant_config.json", "W4A8_AWQ"});
}

TEST_F(ModelFolder, AMissingTensorIsNamedWithItsFile) {
  tiny_.tensors.erase("model.layers.1.mlp.up_proj.weight");
  tiny_.save_weights();
  expect_refusal({"model.safetensors", "model.layers.1.mlp.up_proj.weight"});
}

TEST_F(ModelFolder, AWrongShapeIsGivenBesideTheRightOne) {
  tiny_.configure("head_dim", "null");  // and so hidden_size / num_attention_heads
  expect_refusal({"model.safetensors", "q_proj", "[128, 64]", "[64, 64]"});
}

TEST_F(ModelFolder, IntegerWeightsAreRefused) {
  tiny_.tensors.at("lm_head.weight").dtype = DType::I32;
  tiny_.save_weights();
  expect_refusal({"model.safetensors", "lm_head.weight", "i32"});
}

TEST_F(ModelFolder, ACutOffFileAndAnLfsPointerAreNamed) {
  fs::resize_file(tiny_.folder / "model.safetensors", 50000);
  expect_refusal({"model.safetensors", "cut off"});
  tiny_.write("model.safetensors",
              "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n");
  expect_refusal({"model.safetensors", "LFS"});
}

TEST_F(ModelFolder, APromptHasOneBosWithOrWithoutATemplate) {
  const LanguageModel model = load();
  EXPECT_THAT(model.encode("a"), ElementsAre(TinyModel::bos, 'a'));
  EXPECT_THAT(model.encode_chat({{"user", "a"}}),
              ElementsAre(TinyModel::bos, 'u', ':', 'a', TinyModel::end_of_turn, '>'));
}

TEST_F(ModelFolder, ATemplateInItsOwnFileIsUsed) {
  tiny_.write("chat_template.jinja", "{{ bos_token }}[{{ messages[0].content }}]");
  EXPECT_THAT(load().encode_chat({{"user", "a"}}), ElementsAre(TinyModel::bos, '[', 'a', ']'));
}

TEST_F(ModelFolder, RandomWeightsNeedOnlyTheConfigAndGiveFiniteVariedLogits) {
  for (const char* name : {"model.safetensors", "tokenizer.json", "tokenizer_config.json"}) {
    fs::remove(tiny_.folder / name);
  }
  for (const Quantization quantize : {Quantization::None, Quantization::Q8_0}) {
    const std::vector<float> values = logits({.quantize = quantize, .random_weights = true});
    EXPECT_THAT(values, Each(Truly([](float value) { return std::abs(value) < 10; })));
    EXPECT_GT(std::ranges::max(values) - std::ranges::min(values), 2);
  }
}

TEST_F(ModelFolder, TheDefaultContextIsTheModelsButAtMost8192) {
  EXPECT_EQ(load().context(), TinyModel::context);
  tiny_.configure("max_position_embeddings", "131072");
  EXPECT_EQ(load().context(), 8192);
}

TEST_F(ModelFolder, LongRopeKeepsToItsOriginalContextUnlessAsked) {
  const std::string ones = "[1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]";
  tiny_.configure("original_max_position_embeddings", "24");
  tiny_.configure("rope_scaling", R"({"type": "su", "short_factor": )" + ones +
                                      R"(, "long_factor": )" + ones + "}");
  EXPECT_EQ(load().context(), 24);
  EXPECT_EQ(load({.context = 50}).context(), 50);
}

TEST_F(ModelFolder, AContextThatCannotFitGivesTheNeededAndTheFreeBytes) {
  EXPECT_THROW(load({.context = INT32_MAX}), OutOfMemory);
  expect_error([&] { load({.context = INT32_MAX}); }, {"2199023", "needed", "free"});
}

TEST_F(ModelFolder, BytesPerTokenCountOneEmbeddingRowAndTheCacheSoFar) {
  constexpr double layers = 2 * 64 * (128 + 64 + 64 + 128 + 3 * 96);
  constexpr double matrices = layers + 272 * 64 + 64;
  constexpr double norms = 5 * 64;
  constexpr double cache = 10 * 2 * 2 * 64;
  EXPECT_EQ(load().bytes_per_token(10), 4 * (matrices + norms + cache));
  EXPECT_EQ(load({.quantize = Quantization::Q8_0}).bytes_per_token(10),
            matrices * 34 / 32 + 4 * (norms + cache));
}

TEST_F(ModelFolder, BytesPerTokenCountOnlyTheChosenExpertsAndTheWindow) {
  const double dense = load().bytes_per_token(4);
  tiny_.configure("model_type", R"("mixtral")");
  tiny_.configure("num_local_experts", "8");
  tiny_.configure("num_experts_per_tok", "3");
  tiny_.configure("sliding_window", "4");
  constexpr double more = 2 * (2 * 3 * 96 * 64 + 8 * 64);
  EXPECT_EQ(load({.random_weights = true}).bytes_per_token(10), dense + 4 * more);
}

}  // namespace
}  // namespace snell
