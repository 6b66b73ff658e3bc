#include "config.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>

#include "formats/json.hpp"

namespace snell::models {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

/// A JSON object whose errors name the file and the key. A null counts as absent.
class Settings {
 public:
  Settings(fs::path file, Json values) : file_(std::move(file)), values_(std::move(values)) {
    if (!values_.is_object()) throw error(fmt::format("{} is not an object", values_.dump()));
  }
  explicit Settings(const fs::path& file) : Settings(file, read_json_file(file)) {}

  Error error(std::string_view cause) const {
    return Error(fmt::format("{}: {}", file_.string(), cause));
  }

  Error refusal(const char* key, std::string_view reason) const {
    return error(fmt::format("{} is {}, {}", key, values_.at(key).dump(), reason));
  }

  bool has(const char* key) const { return values_.contains(key) && !values_.at(key).is_null(); }

  template <class T>
  T get(const char* key, std::optional<T> fallback = std::nullopt) const {
    if (!has(key)) {
      if (!fallback) throw error(fmt::format("{} is missing", key));
      return *fallback;
    }
    try {
      return values_.at(key).get<T>();
    } catch (const Json::exception&) {
      throw refusal(key, "which has the wrong type");
    }
  }

  double positive(const char* key, std::optional<double> fallback = std::nullopt) const {
    const auto value = get<double>(key, fallback);
    if (has(key) && !(value > 0 && std::isfinite(value))) throw refusal(key, "but must be above 0");
    return value;
  }

  /// Token ids and positions are 32-bit, which also keeps products of two sizes in range.
  int64_t size(const char* key, std::optional<int64_t> fallback = std::nullopt) const {
    const double value = positive(key, fallback);
    if (value != std::floor(value) || value > INT32_MAX) throw refusal(key, "which is not a size");
    return static_cast<int64_t>(value);
  }

  /// One id or a list of them.
  std::vector<int32_t> ids(const char* key) const {
    if (has(key) && !values_.at(key).is_array()) return {get<int32_t>(key)};
    return get<std::vector<int32_t>>(key, std::vector<int32_t>{});
  }

  Settings section(const char* key) const {
    return {file_, get<Json>(key, std::optional(empty()))};
  }

 private:
  static Json empty() { return Json::object(); }

  fs::path file_;
  Json values_;
};

void refuse_other_models(const Settings& file) {
  if (file.get<std::string>("model_type") != "llama") {
    throw file.refusal("model_type", "and only the \"llama\" architecture is supported");
  }
  const auto classes = file.get<std::vector<std::string>>("architectures", {{}});
  const auto generates = [](const std::string& name) { return name.ends_with("ForCausalLM"); };
  if (!classes.empty() && std::none_of(classes.begin(), classes.end(), generates)) {
    throw file.refusal("architectures", "and only LlamaForCausalLM is supported");
  }
  const auto activation = file.get<std::string>("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") {
    throw file.refusal("hidden_act", "and only \"silu\" is supported");
  }
  if (file.has("sliding_window") && file.get<bool>("use_sliding_window", true)) {
    throw file.refusal("sliding_window", "and a sliding window is not supported");
  }
  if (file.has("quantization_config")) {
    throw file.error(
        "has a quantization_config, and checkpoints that are already quantised are "
        "not supported");
  }
}

/// Llama 3.1 slows the long wavelengths by `factor`, keeps the short ones, and blends between.
double llama3_scaled(double frequency, const Settings& rope, int64_t max_positions) {
  const double low = rope.positive("low_freq_factor");
  const double high = rope.positive("high_freq_factor");
  const double original = rope.size("original_max_position_embeddings", max_positions);
  const double slowed = frequency / rope.positive("factor");
  const double turns = original * frequency / (2 * std::numbers::pi);
  if (turns <= low) return slowed;
  if (turns >= high) return frequency;
  return std::lerp(slowed, frequency, (turns - low) / (high - low));
}

std::vector<float> read_rotary_frequencies(const Settings& file, const Config& config) {
  const char* key = file.has("rope_scaling") ? "rope_scaling" : "rope_parameters";
  const Settings rope = file.section(key);
  const auto type = rope.get<std::string>("rope_type", rope.get<std::string>("type", "default"));
  if (type != "default" && type != "linear" && type != "llama3") {
    throw file.error(fmt::format(
        "{} has the type \"{}\", and only default, linear and llama3 are supported", key, type));
  }
  for (const Settings& place : {file, rope}) {
    if (place.get<double>("partial_rotary_factor", 1) != 1) {
      throw place.refusal("partial_rotary_factor", "and only 1 is supported");
    }
  }
  const double theta = rope.positive("rope_theta", file.positive("rope_theta", 10000));
  std::vector<float> frequencies;
  for (int64_t channel = 0; channel < config.head_dim; channel += 2) {
    double frequency = std::pow(theta, -static_cast<double>(channel) / config.head_dim);
    if (type == "linear") frequency /= rope.positive("factor");
    if (type == "llama3") frequency = llama3_scaled(frequency, rope, config.max_positions);
    frequencies.push_back(static_cast<float>(frequency));
  }
  return frequencies;
}

DType read_dtype(const Settings& file) {
  const auto name = file.get<std::string>("dtype", file.get<std::string>("torch_dtype", ""));
  if (name == "bfloat16") return DType::BF16;
  return name == "float16" ? DType::F16 : DType::F32;
}

GenerationConfig read_generation(const Settings& model, const fs::path& path) {
  const Settings file = fs::exists(path) ? Settings(path) : model;
  GenerationConfig result;
  result.do_sample = file.get<bool>("do_sample", result.do_sample);
  result.temperature = file.get<double>("temperature", result.temperature);
  result.top_k = file.get<int64_t>("top_k", result.top_k);
  result.top_p = file.get<double>("top_p", result.top_p);
  result.eos_ids = model.ids("eos_token_id");
  for (const int32_t id : file.ids("eos_token_id")) result.eos_ids.push_back(id);
  return result;
}

}  // namespace

Config read_config(const fs::path& folder) {
  const Settings file(folder / "config.json");
  refuse_other_models(file);

  Config config;
  config.vocabulary = file.size("vocab_size");
  config.width = file.size("hidden_size");
  config.mlp_width = file.size("intermediate_size");
  config.layers = file.size("num_hidden_layers");
  config.heads = file.size("num_attention_heads");
  config.kv_heads = file.size("num_key_value_heads", config.heads);
  config.head_dim = file.size("head_dim", config.width / config.heads);
  config.max_positions = file.size("max_position_embeddings", 2048);
  config.norm_epsilon = file.get<double>("rms_norm_eps", 1e-6);
  config.attention_bias = file.get<bool>("attention_bias", false);
  config.mlp_bias = file.get<bool>("mlp_bias", false);
  config.tied_embeddings = file.get<bool>("tie_word_embeddings", false);
  config.dtype = read_dtype(file);
  if (config.heads % config.kv_heads != 0) {
    throw file.refusal("num_key_value_heads", "which does not divide num_attention_heads");
  }
  if (config.head_dim == 0 || config.head_dim % 2 != 0) {
    throw file.error(fmt::format("head_dim is {}, but must be even and above 0", config.head_dim));
  }
  config.rotary_frequencies = read_rotary_frequencies(file, config);
  config.generation = read_generation(file, folder / "generation_config.json");
  return config;
}

}  // namespace snell::models
