#include "part_settings.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "settings.hpp"

namespace snell::models {
namespace {

/// A size that may be 0 or absent.
int64_t count_of(const Settings& file, const std::string& name, int64_t most) {
  return file.number(name, 0) == 0 ? 0 : file.size(name, {}, most);
}

/// YaRN sharpens only the features that turn. This does as much for the others.
double yarn_sharpening(const Settings& file) {
  const std::string object = file.has_object("rope_scaling") ? "rope_scaling." : "rope_parameters.";
  if (file.text(file.first_of({object + "rope_type", object + "type"}), "default") == "default" ||
      file.number(object + "mscale_all_dim", 0) == 0)
    return 1;
  const double factor = std::max(file.number(object + "factor"), 1.0);
  return std::pow(1 + 0.1 * file.number(object + "mscale_all_dim", 0) * std::log(factor), 2);
}

int64_t kv_heads_of(const Settings& file, const std::string& name, const Config& config,
                    int64_t fallback) {
  const int64_t count = file.size(name, fallback);
  if (config.heads % count == 0) return count;
  throw file.refusal(name, fmt::format("which does not divide the {} heads", config.heads));
}

void read_listed_sizes(const Settings& file, Config& config) {
  for (const std::string& entry : file.members("per_layer_config")) {
    const std::string object = "per_layer_config." + entry;
    size_t number = 0;
    const auto [end, error] = std::from_chars(entry.data(), entry.data() + entry.size(), number);
    if (error != std::errc() || end != entry.data() + entry.size() ||
        number >= config.layers.size())
      throw file.refusal(object, "but its name is not the number of a layer");
    LayerConfig& layer = config.layers[number];
    for (const std::string& member : file.members(object)) {
      const std::string name = fmt::format("{}.{}", object, member);
      if (member == "head_dim") {
        layer.head_dim = file.size(name, {}, widest_head);
      } else if (member == "num_key_value_heads") {
        layer.kv_heads = kv_heads_of(file, name, config, layer.kv_heads);
      } else if (member == "intermediate_size") {
        layer.mlp_width = file.size(name, {}, widest_layer);
      } else {
        throw file.refusal(name, "which is not supported for a single layer");
      }
    }
  }
}

/// The older spelling, which gives the sizes of all the layers that have no window.
void read_global_sizes(const Settings& file, Config& config) {
  for (LayerConfig& layer : config.layers) {
    if (layer.window) continue;
    layer.head_dim = file.size("global_head_dim", {}, widest_head);
    if (layer.values_are_keys)
      layer.kv_heads = kv_heads_of(file, "num_global_key_value_heads", config, layer.kv_heads);
  }
}

/// Each of the last layers reads the cache of the last one of its kind that has its own.
void share_caches(const Settings& file, Config& config) {
  const std::string name = "num_kv_shared_layers";
  const int64_t count = std::ssize(config.layers), first = count - count_of(file, name, count);
  std::map<bool, int64_t> owners;
  for (int64_t index = 0; index < count; index++) {
    LayerConfig& layer = config.layers[index];
    const bool slides = layer.window.has_value();
    if (owners.contains(slides)) {
      const LayerConfig& other = config.layers[owners[slides]];
      if (other.head_dim != layer.head_dim || other.kv_heads != layer.kv_heads)
        throw file.refusal("per_layer_config", "but layers of one type must have equal heads");
    }
    if (index < first) {
      owners[slides] = index;
      continue;
    }
    if (!owners.contains(slides))
      throw file.refusal(name, fmt::format("which leaves no cache for layer {} to read", index));
    layer.cache_of = owners[slides];
    if (file.flag("use_double_wide_mlp")) layer.mlp_width *= 2;
  }
}

}  // namespace

void read_recurrence(const Settings& file, Config& config) {
  constexpr int64_t most_taps = 16;
  const RecurrenceConfig sizes{
      .key_heads = file.size("linear_num_key_heads", {}, most_heads),
      .value_heads = file.size("linear_num_value_heads", {}, most_heads),
      .key_features = file.size("linear_key_head_dim", {}, widest_head),
      .value_features = file.size("linear_value_head_dim", {}, widest_head),
      .taps = file.size("linear_conv_kernel_dim", {}, most_taps)};
  if (sizes.value_heads % sizes.key_heads != 0) {
    throw file.refusal(
        "linear_num_key_heads",
        fmt::format("which does not divide the {} heads of the values", sizes.value_heads));
  }
  if (!file.flag("attn_output_gate", true))
    throw file.refusal("attn_output_gate", "which is not supported");
  if (const std::string gate = file.text("output_gate_type", "silu");
      gate != "silu" && gate != "swish")
    throw file.refusal("output_gate_type", "and only silu is supported");
  if (sizes.taps == 1) throw file.refusal("linear_conv_kernel_dim", "but must be at least 2");
  const std::vector<std::string> types = file.texts("layer_types");
  const int64_t interval = file.size("full_attention_interval");
  for (int64_t index = 0; LayerConfig & layer : config.layers) {
    layer.is_recurrent =
        types.empty() ? (index + 1) % interval != 0 : types[index] == "linear_attention";
    if (layer.is_recurrent) config.recurrence = sizes;
    index++;
  }
  if (std::ranges::all_of(config.layers, &LayerConfig::is_recurrent))
    throw file.error("has no layer of the type full_attention, which is not supported");
  config.spare_layers = count_of(file, "num_nextn_predict_layers", most_layers);
}

void read_latent_attention(const Settings& file, Config& config) {
  const LatentConfig& latent =
      config.latent = {.features = file.size("kv_lora_rank", {}, widest_head),
                       .query_features = count_of(file, "q_lora_rank", widest_layer),
                       .plain_features = file.size("qk_nope_head_dim", {}, widest_head),
                       .rotated_features = file.size("qk_rope_head_dim", {}, widest_head),
                       .value_features = file.size("v_head_dim", {}, widest_head)};
  for (LayerConfig& layer : config.layers) {
    layer.kv_heads = 1;
    layer.head_dim = latent.features + latent.rotated_features;
    layer.score_scale =
        yarn_sharpening(file) / std::sqrt(latent.plain_features + latent.rotated_features);
  }
  config.spare_layers = count_of(file, "num_nextn_predict_layers", most_layers);
}

void read_unequal_layers(const Settings& file, Config& config) {
  config.layers.back().window.reset();  // As in transformers, whatever layer_types says.
  for (LayerConfig& layer : config.layers)
    layer.values_are_keys = !layer.window && file.flag("attention_k_eq_v");
  file.mentions("per_layer_config") ? read_listed_sizes(file, config)
                                    : read_global_sizes(file, config);
  share_caches(file, config);
  config.layer_input_width = count_of(file, "hidden_size_per_layer_input", widest_head);
  if (config.layer_input_width == 0) return;
  const char* name = "vocab_size_per_layer_input";
  config.layer_input_vocabulary = file.size(name, config.vocabulary);
  if (config.layer_input_vocabulary < config.vocabulary)
    throw file.refusal(name, "which is less than vocab_size");
}

void read_grouped_experts(const Settings& file, Config& config) {
  for (const auto& [name, only] :
       {std::pair{"scoring_func", "sigmoid"}, std::pair{"topk_method", "noaux_tc"}}) {
    if (file.text(name, only) != only)
      throw file.refusal(name, fmt::format("and only {} is supported", only));
  }
  if (file.number("moe_layer_freq", 1) != 1)
    throw file.refusal("moe_layer_freq", "and only 1 is supported");
  ExpertConfig& experts = config.experts;
  experts.groups = file.size("n_group", 1, experts.count);
  experts.chosen_groups = file.size("topk_group", experts.groups, experts.groups);
  const int64_t in_group = experts.count / experts.groups;
  if (experts.count % experts.groups != 0 || in_group < 2) {
    throw file.refusal(
        "n_group",
        fmt::format("which does not cut {} experts into groups of 2 or more", experts.count));
  }
  if (experts.chosen > experts.chosen_groups * in_group)
    throw file.refusal("topk_group", "which leaves fewer experts than a token chooses");
  experts.scale = file.number("routed_scaling_factor");
  experts.shared_width = experts.width * count_of(file, "n_shared_experts", most_experts);
  const int64_t dense = count_of(file, "first_k_dense_replace", INT32_MAX);
  for (int64_t index = 0; LayerConfig & layer : config.layers) layer.has_experts = index++ >= dense;
}

}  // namespace snell::models
