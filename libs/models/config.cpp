#include "config.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "part_settings.hpp"
#include "settings.hpp"

namespace snell::models {
namespace {

namespace fs = std::filesystem;
using enum Part;

const Family& find_family(const Settings& file) {
  const std::string inner = "text_config.model_type";
  std::vector<std::string> types, text_types;
  for (const Family& family : families()) {
    if (std::ranges::count(types, family.model_type) == 0) types.push_back(family.model_type);
    if (family.model_type != file.text("model_type")) continue;
    const std::string& text_type = family.text_model_type;
    if (text_type.empty() || text_type == file.text(inner, text_type)) return family;
    text_types.push_back(text_type);
  }
  throw file.refusal(text_types.empty() ? "model_type" : inner,
                     fmt::format("and only {} are supported",
                                 fmt::join(text_types.empty() ? types : text_types, ", ")));
}

void refuse_other_tasks(const Settings& file) {
  const auto generates = [](const std::string& name) {
    return name.ends_with("ForCausalLM") || name.ends_with("LMHeadModel") ||
           name.ends_with("ForConditionalGeneration");
  };
  if (file.has("architectures") && std::ranges::none_of(file.texts("architectures"), generates)) {
    throw file.refusal("architectures", "and only models that generate text are supported");
  }
  for (const char* name : {"add_cross_attention", "lm_head_bias"}) {
    if (file.flag(name)) throw file.refusal(name, "which is not supported");
  }
  // Where it names the tokens that see each other, those of images do no harm.
  if (const char* name = "use_bidirectional_attention";
      file.has_default(name) ? file.text(name, "vision") != "vision" : file.flag(name))
    throw file.refusal(name, "which is not supported");
  if (!file.flag("is_causal", true)) throw file.refusal("is_causal", "which is not supported");
  if (file.has("per_layer_config") && !file.has_default("global_head_dim"))
    throw file.refusal("per_layer_config", "and is not supported");
}

/// Reads the settings that only some families have. transformers ignores them in the others, but
/// whoever set one there meant something by it.
class Options {
 public:
  Options(const Settings& file, const Family& family) : file_(file), family_(family) {}

  void require(const std::string& name) const {
    if (file_.has_default(name)) return;
    throw file_.refusal(name, fmt::format("but {} has no such setting", family_.model_type));
  }

  bool flag(const std::string& name, bool usual = false) const {
    if (file_.flag(name, usual) != usual) require(name);
    return file_.flag(name, usual);
  }

  std::optional<double> positive(const std::string& name) const {
    if (!file_.has(name)) return std::nullopt;
    require(name);
    return file_.positive(name);
  }

 private:
  const Settings& file_;
  const Family& family_;
};

void read_sizes(const Settings& file, Config& config) {
  config.vocabulary = file.size("vocab_size");
  config.width = file.size("hidden_size", {}, widest_layer);
  const bool may_follow_width = file.has_default("intermediate_size");
  config.heads = file.size("num_attention_heads", {}, most_heads);
  const LayerConfig layer{
      .kv_heads = file.size("num_key_value_heads", config.heads),
      .head_dim = file.size("head_dim", config.width / config.heads),
      .mlp_width = file.size("intermediate_size",
                             may_follow_width ? std::optional(4 * config.width) : std::nullopt,
                             widest_layer)};
  config.layers.assign(file.size("num_hidden_layers", {}, most_layers), layer);
  config.max_positions = file.size("max_position_embeddings");
  if (config.heads % layer.kv_heads != 0) {
    throw file.refusal("num_key_value_heads",
                       fmt::format("which does not divide the {} heads", config.heads));
  }
  if (layer.head_dim < 1 || layer.head_dim > widest_head) {
    throw file.error(
        fmt::format("head_dim is {}, but must be from 1 to {}", layer.head_dim, widest_head));
  }
}

Activation read_activation(const Settings& file) {
  const std::string name = file.text("hidden_act");
  if (name == "silu" || name == "swish") return Activation::Silu;
  if (name == "gelu") return Activation::Gelu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh") return Activation::TanhGelu;
  if (name == "relu") return Activation::Relu;
  throw file.refusal("hidden_act",
                     "and only silu, gelu, gelu_new, gelu_pytorch_tanh and relu are supported");
}

void choose_rotated_layers(const Settings& file, const Options& options, Config& config) {
  for (const char* name : {"no_rope_layers", "no_rope_layer_interval"}) {
    if (file.has(name)) options.require(name);
  }
  // Despite its name, the list has a 1 for each layer that is rotated.
  const std::vector<int32_t> flags = file.integers("no_rope_layers");
  if (file.has("no_rope_layers") && flags.size() < config.layers.size())
    throw file.refusal("no_rope_layers",
                       fmt::format("but there are {} layers", config.layers.size()));
  const int64_t interval = file.size("no_rope_layer_interval", INT32_MAX);
  for (int64_t index = 0; LayerConfig & layer : config.layers) {
    const bool rotates = flags.empty() ? (index + 1) % interval != 0 : flags[index] != 0;
    if (rotates) layer.rotary = 0;
    index++;
  }
}

std::optional<ScoreGrowth> read_score_growth(const Settings& file) {
  const auto key = [&](const std::string& name) {
    return file.first_of({"rope_parameters." + name, "rope_scaling." + name, name});
  };
  const std::string rate = "llama_4_scaling_beta";
  if (!file.has_default(rate)) {
    if (file.number(key(rate), 0) == 0) return std::nullopt;
    throw file.refusal(key(rate), "but this family has no such setting");
  }
  if (file.number(key(rate)) == 0) return std::nullopt;
  return ScoreGrowth{file.number(key(rate)), file.size(key("original_max_position_embeddings"))};
}

/// Whether the layer is of the kind that has a window, if the model has one.
bool slides(const Settings& file, const std::vector<std::string>& types, int64_t layer,
            bool is_rotated) {
  if (!types.empty()) return types[layer] == "sliding_attention";
  if (file.has_default("no_rope_layers")) return !is_rotated;
  if (file.has_default("max_window_layers")) {
    return static_cast<double>(layer) >= file.number("max_window_layers");
  }
  return !file.has_default("sliding_window_pattern") ||
         (layer + 1) % file.size("sliding_window_pattern") != 0;
}

void read_attention(const Settings& file, const Options& options, Config& config) {
  const bool has_window = file.has("sliding_window") && file.flag("use_sliding_window", true);
  if (has_window) options.require("sliding_window");
  // Only Qwen can switch its window off. In the others, transformers would still use it.
  if (!has_window && file.has("sliding_window") && file.has_default("sliding_window"))
    options.require("use_sliding_window");
  for (const char* name : {"sliding_window_pattern", "rope_local_base_freq"}) {
    if (has_window && file.has(name)) options.require(name);
  }
  const std::vector<std::string> types = file.texts("layer_types");
  if (!types.empty() && types.size() != config.layers.size()) {
    throw file.refusal("layer_types", fmt::format("but there are {} layers", config.layers.size()));
  }
  for (const std::string& type : types) {
    if (type == "linear_attention" && file.has_default("full_attention_interval")) continue;
    if (type != "full_attention" && type != "sliding_attention") {
      throw file.error(fmt::format("layer_types has \"{}\", which is not supported", type));
    }
    if (has_window != (type == "sliding_attention")) options.require("layer_types");
    if (!has_window && type == "sliding_attention") {
      throw file.error("layer_types has \"sliding_attention\", but there is no sliding_window");
    }
  }

  const double divisor =
      options.positive("query_pre_attn_scalar").value_or(config.layers[0].head_dim);
  const double scale =
      options.positive("attention_multiplier")
          .value_or(options.flag("scale_attn_weights", true) ? 1 / std::sqrt(divisor) : 1);
  const bool falls_with_depth = options.flag("scale_attn_by_inverse_layer_idx");
  for (int64_t index = 0; LayerConfig & layer : config.layers) {
    if (has_window && slides(file, types, index, layer.rotary.has_value()))
      layer.window = file.size("sliding_window");
    index++;
    layer.score_scale = falls_with_depth ? scale / static_cast<double>(index) : scale;
  }
  config.score_cap = options.positive("attn_logit_softcapping");
  config.score_growth = read_score_growth(file);
}

void read_experts(const Settings& file, const Options& options, const Family& family,
                  Config& config) {
  if (family.experts_beside_mlp && !file.flag("enable_moe_block")) return;
  ExpertConfig& experts = config.experts;
  experts.count = file.size("num_local_experts", {}, most_experts);
  experts.chosen = file.size("num_experts_per_tok", {}, experts.count);
  experts.width = file.size("moe_intermediate_size", config.layers[0].mlp_width, widest_layer);
  experts.renormalised = options.flag("norm_topk_prob", true);
  const int64_t step = file.size("decoder_sparse_step", 1);
  const std::vector<int32_t> dense = file.integers("mlp_only_layers");
  if (step != 1) options.require("decoder_sparse_step");
  if (!dense.empty()) options.require("mlp_only_layers");
  for (int64_t index = 0; LayerConfig & layer : config.layers) {
    layer.has_experts = std::ranges::count(dense, index) == 0 && (index + 1) % step == 0;
    index++;
  }
  if (file.has_default("swiglu_limit") || options.positive("swiglu_limit"))
    experts.gate_limit = {file.positive("swiglu_limit"), file.number("swiglu_alpha")};
  if (family.parts.contains(SharedShare))
    experts.shared_width = file.size("shared_expert_intermediate_size", {}, widest_layer);
  if (family.parts.contains(ChoiceBias)) read_grouped_experts(file, config);
  for (LayerConfig& layer : config.layers) {
    if (layer.has_experts && !family.experts_beside_mlp) layer.mlp_width = 0;
  }
}

void read_positions(Settings& file, const Family& family, Config& config) {
  const auto limit = [&](const std::string& reason) {
    config.why_no_longer = file.refusal("max_position_embeddings", reason).what();
  };
  config.trained_positions = config.max_positions;
  if (family.parts.contains(Positions)) return limit("and later positions were never learned");
  if (!file.has("rope_parameters") && !file.has("rope_scaling"))
    file.add_defaults(family.rotation_defaults);
  const auto head_dim = [&](bool slides) {
    const auto is_such = [&](const LayerConfig& layer) {
      return layer.window.has_value() == slides;
    };
    const auto found = std::ranges::find_if(config.layers, is_such);
    if (family.parts.contains(Latent)) return config.latent.rotated_features;
    return (found == config.layers.end() ? config.layers[0] : *found).head_dim;
  };
  config.rotaries = read_rotaries(file, head_dim(false), head_dim(true), config.max_positions);
  for (LayerConfig& layer : config.layers) {
    if (layer.window && config.rotaries.size() > 1) layer.rotary = 1;
  }
  for (const Rotary& rotary : config.rotaries) {
    if (rotary.is_dynamic) limit("beyond which dynamic rope scaling is not supported");
    config.max_positions = std::min(config.max_positions, rotary.longest_short_context);
    config.trained_positions = std::max(config.trained_positions, rotary.extended_context);
  }
  for (const std::string object : {"rope_scaling.", "rope_parameters."}) {
    for (const char* key : {"attn_factor", "extrapolation_factor"}) {
      if (file.number(object + key, 1) == 1) continue;
      config.warnings.emplace_back(
          file.refusal(object + key, "which has no effect here, as in transformers").what());
    }
  }
}

std::set<Part> read_biases(const Settings& file, const Options& options, const Family& family) {
  std::set<Part> biased = family.biased;
  if (!biased.empty() && !file.has_default("attention_bias")) return biased;
  if (options.flag("attention_bias")) {
    biased.merge(family.parts.contains(Latent) ? std::set{QueryDown, Latent, AttentionOutput}
                                               : std::set{Query, Key, Value, AttentionOutput});
  }
  if (options.flag("mlp_bias")) biased.insert({Gate, Up, Down});
  return biased;
}

std::string read_weights_file(const Settings& file) {
  const fs::path name = file.text("transformers_weights", "");
  if (name.is_absolute() || name.lexically_normal().string().starts_with("..")) {
    throw file.refusal("transformers_weights", "which is not a file of the model's folder");
  }
  return name;
}

DType read_dtype(const Settings& file) {
  const std::string name = file.text(file.first_of({"dtype", "torch_dtype"}), "");
  if (name == "bfloat16") return DType::BF16;
  return name == "float16" ? DType::F16 : DType::F32;
}

}  // namespace

Config read_config(Settings& file, const Family& family) {
  file.add_defaults(family.defaults);
  for (const auto& [name, key] : family.spellings) file.alias(name, key);
  refuse_other_tasks(file);
  const Options options(file, family);

  Config config;
  read_sizes(file, config);
  if (!family.parts.contains(Positions)) choose_rotated_layers(file, options, config);
  read_attention(file, options, config);
  if (family.parts.contains(Latent)) read_latent_attention(file, config);
  if (family.parts.contains(LayerEmbedding)) read_unequal_layers(file, config);
  if (family.parts.contains(Convolution)) read_recurrence(file, config);
  read_positions(file, family, config);
  if (family.parts.contains(Router)) read_experts(file, options, family, config);
  config.activation = read_activation(file);
  config.norm_epsilon = file.positive("rms_norm_eps");
  config.centres_norms = family.centres_norms;
  config.norms_all_heads = family.norms_all_heads;
  config.residual_scale = options.positive("residual_multiplier");
  config.logit_divisor = options.positive("logits_scaling");
  config.embedding_scale = options.positive("embedding_multiplier");
  if (family.scales_embedding) config.embedding_scale = std::sqrt(config.width);
  config.logit_cap = options.positive("final_logit_softcapping");
  config.tied_embeddings = file.flag("tie_word_embeddings");
  config.gates_attention = family.gates_attention;
  config.norms_values = family.norms_values;
  config.biased = read_biases(file, options, family);
  config.storage = {family.parts, family.prefixes, family.norms_lack_one, family.layers_transposed};
  config.storage.stacked_experts = family.stacked_experts;
  config.storage.experts_interleaved = family.experts_interleaved;
  config.storage.rotates_neighbours = family.parts.contains(Latent) && file.flag("rope_interleave");
  config.weights_file = read_weights_file(file);
  config.dtype = read_dtype(file);
  return config;
}

Config read_config(const fs::path& folder) {
  Settings file = Settings::from_json(folder / "config.json");
  const Family& family = find_family(file);
  file.lift("text_config");
  QuantizationConfig quantization = read_quantization_config(folder);
  Config config = read_config(file, family);
  config.storage.quantization = std::move(quantization);
  if (const fs::path path = folder / "generation_config.json"; fs::exists(path)) {
    const std::vector<int32_t> ids = file.integers("eos_token_id");
    config.generation = read_generation_config(Settings::from_json(path), config.vocabulary);
    config.generation.eos_ids.insert(config.generation.eos_ids.begin(), ids.begin(), ids.end());
  } else {
    config.generation = read_generation_config(file, config.vocabulary);
  }
  return config;
}

}  // namespace snell::models
