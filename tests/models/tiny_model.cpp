#include "tiny_model.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <random>

namespace snell {
namespace {

// Before any test runs, so that none touches the user's cache or the network.
[[maybe_unused]] const bool environment_is_set =
    setenv("SNELL_CACHE_DIR", SNELL_TEST_CACHE, 1) == 0 && setenv("HF_HUB_OFFLINE", "1", 1) == 0;

std::span<float> floats(const StoredTensor& tensor) {
  return {const_cast<float*>(reinterpret_cast<const float*>(tensor.bytes.data())),
          tensor.bytes.size() / sizeof(float)};
}

std::string tokenizer_json() {
  // Byte-level BPE spells a byte that does not print as a character from U+0100 on.
  std::string vocabulary;
  for (int byte = 0, spare = 256; byte < 256; byte++) {
    const bool prints = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    vocabulary +=
        fmt::format(R"({}"\u{:04x}": {})", byte ? ", " : "", prints ? byte : spare++, byte);
  }
  return R"({
    "added_tokens": [
      {"id": 256, "content": "<s>", "special": true, "normalized": false},
      {"id": 257, "content": "</s>", "special": true, "normalized": false},
      {"id": 258, "content": "<|end|>", "special": true, "normalized": false}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true},
    "post_processor": {
      "type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
      "special_tokens": {"<s>": {"id": "<s>", "ids": [256], "tokens": ["<s>"]}}},
    "decoder": {"type": "ByteLevel"},
    "model": {"type": "BPE", "merges": [], "vocab": {)" +
         vocabulary + "}}}";
}

std::map<std::string, StoredTensor> random_weights() {
  constexpr int64_t width = TinyModel::width;
  std::map<std::string, StoredTensor> tensors;
  const auto add = [&](const std::string& name, const std::vector<int64_t>& shape, float limit) {
    tensors[name + ".weight"] = random_tensor(shape, limit, tensors.size());
  };
  const auto add_norm = [&](const std::string& name) {
    add(name, {width}, 0.1f);
    for (float& value : floats(tensors.at(name + ".weight"))) value += 1;
  };
  add("model.embed_tokens", {TinyModel::vocabulary, width}, 1);
  add("lm_head", {TinyModel::vocabulary, width}, 0.2f);
  add_norm("model.norm");
  for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
    add_norm(layer + "input_layernorm");
    add_norm(layer + "post_attention_layernorm");
    add(layer + "self_attn.q_proj", {128, width}, 0.2f);
    add(layer + "self_attn.k_proj", {64, width}, 0.2f);
    add(layer + "self_attn.v_proj", {64, width}, 0.2f);
    add(layer + "self_attn.o_proj", {width, 128}, 0.2f);
    add(layer + "mlp.gate_proj", {96, width}, 0.2f);
    add(layer + "mlp.up_proj", {96, width}, 0.2f);
    add(layer + "mlp.down_proj", {width, 96}, 0.2f);
  }
  return tensors;
}

}  // namespace

const char* const TinyModel::chat_template =
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}>{% endif %}";

TinyModel::TinyModel() : tensors(random_weights()) {
  std::string pattern = fs::temp_directory_path() / "snell modèle XXXXXX";
  folder = ::mkdtemp(pattern.data());
  config_ = {{"vocab_size", "272"},        {"hidden_size", "64"},
             {"intermediate_size", "96"},  {"num_hidden_layers", "2"},
             {"num_attention_heads", "4"}, {"num_key_value_heads", "2"},
             {"head_dim", "32"},           {"max_position_embeddings", "96"},
             {"rms_norm_eps", "1e-5"},     {"eos_token_id", "257"}};
  configure("model_type", R"("llama")");
  write("tokenizer.json", tokenizer_json());
  write("tokenizer_config.json",
        fmt::format(R"({{"bos_token": "<s>", "chat_template": "{}"}})", chat_template));
  save_weights();
}

TinyModel::~TinyModel() { fs::remove_all(folder); }

void TinyModel::script(const std::vector<int32_t>& tokens) {
  // The layers then add nothing, and the head sees the last token's embedding.
  for (const auto& [name, tensor] : tensors) {
    for (const char* part : {"o_proj", "down_proj", "lm_head"}) {
      if (name.find(part) != std::string::npos) std::ranges::fill(floats(tensor), 0.0f);
    }
  }
  const std::span<float> embedding = floats(tensors.at("model.embed_tokens.weight"));
  const std::span<float> head = floats(tensors.at("lm_head.weight"));
  for (size_t at = 1; at < tokens.size(); at++) {
    std::copy_n(&embedding[tokens[at - 1] * width], width, &head[tokens[at] * width]);
  }
  save_weights();
}

void TinyModel::configure(const std::string& key, const std::string& value) {
  config_[key] = value;
  std::string members;
  for (const auto& [name, json] : config_) {
    members += fmt::format("{}\n  \"{}\": {}", members.empty() ? "" : ",", name, json);
  }
  write("config.json", "{" + members + "\n}\n");
}

void TinyModel::write(const std::string& name, const std::string& content) const {
  std::ofstream(folder / name, std::ios::binary) << content;
}

void TinyModel::save_weights() const { write_safetensors(folder / "model.safetensors", tensors); }

StoredTensor random_tensor(const std::vector<int64_t>& shape, float limit, unsigned seed) {
  size_t count = 1;
  for (const int64_t size : shape) count *= size;
  const auto values = std::make_shared<std::vector<float>>(count);
  std::mt19937 random(seed);
  for (float& value : *values) value = limit * (std::ldexp(static_cast<float>(random()), -31) - 1);
  return {DType::F32, shape, std::as_bytes(std::span(*values)), values};
}

std::vector<int32_t> ids_of(std::string_view text, const std::vector<int32_t>& more) {
  std::vector<int32_t> ids;
  for (const unsigned char byte : text) ids.push_back(byte);
  ids.insert(ids.end(), more.begin(), more.end());
  return ids;
}

bool runs_slow_tests() {
  const char* models = std::getenv("SNELL_TEST_MODELS");
  return models != nullptr && std::string_view(models) == "whole";
}

std::string test_device() {
  const char* name = std::getenv("SNELL_TEST_DEVICE");
  return name ? name : "cpu";
}

}  // namespace snell
