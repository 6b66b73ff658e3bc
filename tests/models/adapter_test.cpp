// Where an adapter and its base model are found, and what is refused. tests/reference compares the
// logits with PEFT's.
#include "../core/surroundings.hpp"
#include "../formats/mock_hub.hpp"
#include "interpreted_model.hpp"
#include "support.hpp"

namespace snell {
namespace {

class AdapterFolder : public ModelTest {
 protected:
  AdapterFolder() {
    fs::create_directory(folder_);
    adapter_[module_ + "lora_A.weight"] = random_tensor({2, 96}, 1, 1);
    adapter_[module_ + "lora_B.weight"] = random_tensor({64, 2}, 1, 2);
  }

  /// A later setting replaces an earlier one of the same name.
  void save(const std::string& place, const std::string& settings = "") const {
    write_safetensors(tiny_.folder / place / "adapter_model.safetensors", adapter_);
    tiny_.write(place + "/adapter_config.json",
                R"({"peft_type": "LORA", "r": 2, "target_modules": ["down_proj"],
                    "base_model_name_or_path": ")" +
                    tiny_.folder.string() + '"' + (settings.empty() ? "" : ", ") + settings + "}");
  }

  static std::vector<float> logits(const fs::path& folder) {
    return models::interpreted_logits(folder, ids_of("Hi"));
  }
  LanguageModel load_adapter() const {
    return LanguageModel(folder_.string(), {.device = Device("cpu")});
  }

  const std::string module_ = "base_model.model.model.layers.1.mlp.down_proj.";
  const fs::path folder_ = tiny_.folder / "tuned";
  std::map<std::string, StoredTensor> adapter_;
};

TEST_F(AdapterFolder, ItIsAppliedToTheModelBesideItOrElseToTheOneThatItNames) {
  const std::vector<float> plain = logits(tiny_.folder);
  save("tuned");
  const std::vector<float> tuned = logits(folder_);
  EXPECT_NE(tuned, plain);
  fs::copy(tiny_.folder / "config.json", folder_);  // Some trainers save this, but no weights.
  EXPECT_EQ(logits(folder_), tuned);
  save(".", R"("base_model_name_or_path": "somewhere/else")");
  EXPECT_EQ(logits(tiny_.folder), tuned);
}

TEST_F(AdapterFolder, ItsOwnTemplateComesBeforeTheBaseModels) {
  save("tuned");
  EXPECT_EQ(load_adapter().encode_chat({{"user", "a"}}), load().encode_chat({{"user", "a"}}));
  tiny_.write("tuned/chat_template.jinja", "[{{ messages[0].content }}]");
  EXPECT_EQ(load_adapter().encode_chat({{"user", "a"}}), ids_of("[a]"));
}

TEST_F(AdapterFolder, ItsTemplateHasTheSpecialTokensOfTheBaseModelsTokenizer) {
  save("tuned");
  tiny_.write("tuned/chat_template.jinja", "{{ bos_token }}");
  EXPECT_EQ(load_adapter().encode_chat({{"user", "a"}}), ids_of("", {TinyModel::bos}));
}

TEST_F(AdapterFolder, BesideTheFoldersOwnWeightsItIsAppliedWithAWarning) {
  save(".");
  std::string warnings;
  load({.on_warning = [&](std::string_view warning) { warnings += warning; }});
  EXPECT_THAT(warnings, testing::HasSubstr("the adapter is applied on top"));
}

TEST_F(AdapterFolder, OnTheHubItGoesOnTheModelThatItNamesAndNotOnTheWeightsBesideIt) {
  save("tuned");
  MockHub hub;
  for (const char* name : {"adapter_config.json", "adapter_model.safetensors"})
    hub.files[name] = read_text_file(folder_ / name);
  hub.files["config.json"] = read_text_file(tiny_.folder / "config.json");
  hub.files["model.safetensors"] = "merged weights, which must not be read";
  const ScopedVariable endpoint("HF_ENDPOINT", hub.endpoint()), direct("no_proxy", "*");
  const ScopedVariable cache("HF_HUB_CACHE", folder_ / "hub"), online("HF_HUB_OFFLINE", "0");
  const ScopedVariable no_token("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
  EXPECT_EQ(load_tokenizer("acme/tiny").encode("a"), load().encode("a"));
  EXPECT_EQ(logits("acme/tiny"), logits(folder_));
  for (const auto& request : hub.take_requests())
    EXPECT_FALSE(request.path.ends_with("/model.safetensors"));
}

TEST_F(AdapterFolder, ASettingThatCannotBeAppliedIsRefusedByName) {
  const char* const cases[][2] = {{"peft_type", R"("IA3")"},
                                  {"task_type", R"("SEQ_CLS")"},
                                  {"use_dora", "true"},
                                  {"init_lora_weights", R"("pissa")"},
                                  {"layer_replication", "[[0, 2], [1, 2]]"},
                                  {"a_future_setting", "3"},
                                  {"lora_alpha", R"("large")"},
                                  {"rank_pattern", R"({"(": 2})"},
                                  {"target_modules", R"(["up_proj"])"},
                                  {"exclude_modules", R"(".*mlp.*")"},
                                  {"layers_to_transform", "0"},
                                  {"base_model_name_or_path", "null"},
                                  {"base_model_name_or_path", R"("./nowhere")"}};
  for (const auto& [key, value] : cases) {
    save("tuned", '"' + std::string(key) + "\": " + value);
    expect_error([&] { load_adapter(); }, {"adapter_config.json", key});
  }
}

TEST_F(AdapterFolder, ATensorThatCannotBeAppliedIsRefusedByName) {
  save("tuned", R"("r": 4)");
  expect_error([&] { load_adapter(); }, {"lora_A.weight", "[2, 96]", "[4, 96]"});
  adapter_.erase(module_ + "lora_B.weight");
  save("tuned");
  expect_error([&] { load_adapter(); }, {"adapter_model.safetensors", "lora_A.weight"});
  fs::rename(folder_ / "adapter_model.safetensors", folder_ / "adapter_model.bin");
  expect_error([&] { load_adapter(); }, {"adapter_model.bin", "pickled"});
}

}  // namespace
}  // namespace snell
