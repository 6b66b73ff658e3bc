// A GGUF file's settings, put into transformers' terms; and llama.cpp's ways of holding weights.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "config.hpp"
#include "settings.hpp"
#include "snell/gguf.hpp"
#include "weights.hpp"

namespace snell::models {
namespace {

using enum Part;
using Names = std::pair<const char*, const char*>;

// transformers' name, and the key that follows the architecture's name.
constexpr Names required_numbers[] = {{"hidden_size", "embedding_length"},
                                      {"intermediate_size", "feed_forward_length"},
                                      {"num_hidden_layers", "block_count"},
                                      {"num_attention_heads", "attention.head_count"},
                                      {"max_position_embeddings", "context_length"}};
/// These do not take the family's default when they are absent.
constexpr Names derived_numbers[] = {
    {"num_key_value_heads", "attention.head_count_kv"},
    {"head_dim", "attention.key_length"},
    {"rotary_features", "rope.dimension_count"},
    {"original_max_position_embeddings", "rope.scaling.original_context_length"}};
/// For these, 0 means none.
constexpr Names optional_numbers[] = {
    {"sliding_window", "attention.sliding_window"},
    {"attn_logit_softcapping", "attn_logit_softcapping"},
    {"final_logit_softcapping", "final_logit_softcapping"},
    {"embedding_multiplier", "embedding_scale"},
    {"residual_multiplier", "residual_scale"},
    {"logits_scaling", "logit_scale"},
    {"llama_4_scaling_beta", "attention.temperature_scale"},
    {"num_local_experts", "expert_count"},
    {"num_experts_per_tok", "expert_used_count"},
    {"moe_intermediate_size", "expert_feed_forward_length"},
    {"rope_theta", "rope.freq_base"},
    {"rope_local_base_freq", "rope.freq_base_swa"},
    {"rope_scaling.factor", "rope.scale_linear"},
    {"rope_scaling.factor", "rope.scaling.factor"},
    {"rope_scaling.beta_fast", "rope.scaling.yarn_beta_fast"},
    {"rope_scaling.beta_slow", "rope.scaling.yarn_beta_slow"},
    {"rope_scaling.extrapolation_factor", "rope.scaling.yarn_ext_factor"}};
/// These say nothing, or only what the tensors' names and shapes say too.
constexpr const char* idle_keys[] = {"vocab_size",          "attention.value_length",
                                     "expert_shared_count", "expert_shared_feed_forward_length",
                                     "pooling_type",        "rope.scaling.finetuned",
                                     "tensor_data_layout",  "use_parallel_residual"};
/// A file names one EOS token, and llama.cpp knows the others by their text.
constexpr std::string_view ending_tokens[] = {
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>",       "<|eot_id|>", "<|eom_id|>", "<|end|>",
    "<end_of_turn>", "<turn|>",         "<|tool_response>", "<|return|>", "<|call|>"};

/// The amplitude of the rotation that YaRN has by default, when it extends a context by `factor`.
double usual_yarn_amplitude(double factor) { return 1 + 0.1 * std::log(std::max(factor, 1.0)); }

/// A GGUF file holds its numbers in f32.
bool is_same_in_f32(double a, double b) { return std::abs(a - b) <= 1e-6 * std::abs(b); }

class GgufReader {
 public:
  explicit GgufReader(const Gguf& file)
      : file_(file), architecture_(file.text("general.architecture")), settings_(file.path()) {}

  Config read() {
    if (file_.contains("general.type") && file_.text("general.type") == "adapter") {
      throw settings_.error(
          "is an adapter, which Snell applies only from a folder that PEFT saved");
    }
    const Family& family = find_family();
    read_numbers(family);
    read_windows();
    if (family.parts.contains(Latent)) translate_latent_model();
    if (family.parts.contains(LayerEmbedding)) translate_unequal_layers();
    if (family.parts.contains(Convolution)) translate_recurrence();
    read_rope_scaling();
    read_yarn_rate();
    read_yarn_amplitude();
    read_generation();
    const std::optional<double> scale = take("attention.scale");
    if (take("attention.causal") == 0) settings_.set("is_causal", key("attention.causal"), false);
    if (architecture_ == "granite" && take("rope.scaling.finetuned") == 0) {
      throw settings_.error(
          fmt::format("{} is false, which switches the rotation off and is not supported",
                      key("rope.scaling.finetuned")));
    }
    refuse_other_keys();

    settings_.add_defaults(family.gguf_defaults);
    settings_.add_defaults(R"("dtype": "float16")");
    Config config = read_config(settings_, family);
    config.generation = read_generation_config(settings_, config.vocabulary);
    for (LayerConfig& layer : config.layers) {
      if (std::ssize(config.layers) == family.gguf_layers_scaled_by_width) {
        layer.score_scale = std::sqrt(config.heads) / std::sqrt(config.width);
      }
      if (scale.value_or(0) != 0) layer.score_scale = *scale;
    }
    read_tensors(family, config);
    return config;
  }

 private:
  std::string key(const std::string& suffix) const { return architecture_ + "." + suffix; }

  /// Marks a key as known.
  bool has(const std::string& suffix) {
    known_.insert(key(suffix));
    return file_.contains(key(suffix));
  }

  std::optional<double> take(const std::string& suffix) {
    if (!has(suffix)) return std::nullopt;
    const bool is_by_layer = architecture_ == "gemma4" && (suffix == "feed_forward_length" ||
                                                           suffix == "attention.head_count_kv");
    return is_by_layer ? of_layer(suffix, 0) : file_.real(key(suffix));
  }

  /// The key has one number, or one for each layer.
  double of_layer(const std::string& suffix, size_t layer) const {
    const std::vector<int64_t> all = file_.integers(key(suffix));
    if (all.size() != 1 && layer >= all.size())
      throw settings_.error(fmt::format("{} has no number for layer {}", key(suffix), layer));
    return static_cast<double>(all[all.size() == 1 ? 0 : layer]);
  }

  void copy(std::initializer_list<Names> settings) {
    for (const auto& [name, suffix] : settings) {
      if (const std::optional<double> value = take(suffix)) set(name, suffix, value);
    }
  }

  void set(const std::string& name, const std::string& suffix, std::optional<double> value) {
    settings_.set(name, key(suffix), value ? *value : Settings::Value(Settings::Other::Null));
  }

  const Family& find_family() {
    const bool has_experts = take("expert_count").value_or(0) != 0;
    std::set<std::string> supported;
    for (const Family& family : families()) {
      if (family.gguf_architecture == architecture_ &&
          (family.experts_beside_mlp || family.parts.contains(Router) == has_experts)) {
        return family;
      }
      supported.insert(family.gguf_architecture);
    }
    if (supported.contains(architecture_)) {
      throw settings_.error(fmt::format("{} does not suit the architecture", key("expert_count")));
    }
    throw settings_.error(fmt::format("general.architecture is \"{}\", and only {} are supported",
                                      architecture_, fmt::join(supported, ", ")));
  }

  void read_numbers(const Family& family) {
    for (const auto& [name, suffix] : required_numbers) {
      set(name, suffix, take(suffix));
      if (suffix != std::string_view("feed_forward_length") || !family.parts.contains(SharedShare))
        settings_.number(name);
    }
    for (const auto& [name, suffix] : derived_numbers) set(name, suffix, take(suffix));
    for (const auto& [name, suffix] : optional_numbers) {
      const std::optional<double> value = take(suffix);
      if (value) set(name, suffix, value == 0 ? std::nullopt : value);
    }
    const char* epsilon =
        family.centres_norms ? "attention.layer_norm_epsilon" : "attention.layer_norm_rms_epsilon";
    set("rms_norm_eps", epsilon, take(epsilon));
    const std::string embedding = "token_embd.weight";
    const std::vector<int64_t> shape = file_.tensors().get(embedding).shape;
    settings_.set("vocab_size", "the height of " + embedding,
                  shape.empty() ? 1.0 : static_cast<double>(shape[0]));
  }

  /// The pattern is a period, or a flag for each layer.
  void read_windows() {
    const std::string suffix = "attention.sliding_window_pattern";
    if (!settings_.has("sliding_window")) return;
    // Without this, Qwen's default would switch the window off in silence.
    settings_.set("use_sliding_window", "", true);
    settings_.set("max_window_layers", "", 0.0);
    if (!has(suffix)) return;
    const std::vector<int64_t> pattern = file_.integers(key(suffix));
    std::vector<std::string> types;
    for (const int64_t slides : pattern) {
      types.emplace_back(slides ? "sliding_attention" : "full_attention");
    }
    if (pattern.size() == 1) return set("sliding_window_pattern", suffix, pattern[0]);
    settings_.set("layer_types", key(suffix), types);
  }

  void leave_out_spare_layers() {
    copy({{"num_nextn_predict_layers", "nextn_predict_layers"}});
    set("num_hidden_layers", "block_count",
        settings_.number("num_hidden_layers") - take("nextn_predict_layers").value_or(0));
  }

  void translate_recurrence() {
    copy({{"linear_conv_kernel_dim", "ssm.conv_kernel"},
          {"linear_key_head_dim", "ssm.state_size"},
          {"linear_num_key_heads", "ssm.group_count"},
          {"linear_num_value_heads", "ssm.time_step_rank"},
          {"shared_expert_intermediate_size", "expert_shared_feed_forward_length"}});
    set("linear_value_head_dim", "ssm.inner_size",
        take("ssm.inner_size").value_or(0) / settings_.positive("linear_num_value_heads"));
    leave_out_spare_layers();
    // The tensors show which layers are recurrent, and the sections matter only to images.
    for (const char* suffix :
         {"full_attention_interval", "attention.recurrent_layers", "rope.dimension_sections"})
      has(suffix);
    std::vector<std::string> types(settings_.size("num_hidden_layers", {}, most_layers));
    for (size_t layer = 0; layer < types.size(); layer++) {
      const bool recurs = file_.tensors().contains(fmt::format("blk.{}.ssm_conv1d.weight", layer));
      types[layer] = recurs ? "linear_attention" : "full_attention";
    }
    settings_.set("layer_types", "the layers' tensors", types);
  }

  void translate_latent_model() {
    copy({{"kv_lora_rank", "attention.kv_lora_rank"},
          {"q_lora_rank", "attention.q_lora_rank"},
          {"qk_rope_head_dim", "rope.dimension_count"},
          {"first_k_dense_replace", "leading_dense_block_count"},
          {"n_shared_experts", "expert_shared_count"},
          {"n_group", "expert_group_count"},
          {"topk_group", "expert_group_used_count"},
          {"routed_scaling_factor", "expert_weights_scale"}});
    leave_out_spare_layers();
    // Older files have a head's sizes under the plain keys, and newer ones the cache's.
    const std::string own = has("attention.key_length_mla") ? "_mla" : "";
    const std::string keys = "attention.key_length" + own, values = "attention.value_length" + own;
    set("qk_nope_head_dim", keys,
        take(keys).value_or(0) - take("rope.dimension_count").value_or(0));
    set("v_head_dim", values, take(values));
    settings_.set("norm_topk_prob", key("expert_weights_norm"),
                  take("expert_weights_norm").value_or(0) != 0);
    constexpr double sigmoid = 2;
    settings_.set("scoring_func", key("expert_gating_func"),
                  std::string(take("expert_gating_func") == sigmoid ? "sigmoid" : "softmax"));
    // The file has a tenth of one of YaRN's two rates, and llama.cpp takes the other to be equal.
    const std::string suffix = "rope.scaling.yarn_log_multiplier";
    for (const char* name : {"rope_scaling.mscale", "rope_scaling.mscale_all_dim"})
      set(name, suffix, take(suffix).value_or(0) * 10);
  }

  void translate_unequal_layers() {
    copy({{"num_kv_shared_layers", "attention.shared_kv_layers"},
          {"hidden_size_per_layer_input", "embedding_length_per_layer_input"}});
    settings_.set("enable_moe_block", key("expert_count"), settings_.has("num_local_experts"));
    for (const std::string kind : {"", "_swa"}) {
      const std::optional<double> size = take("attention.key_length" + kind);
      for (const std::string suffix : {"attention.value_length", "rope.dimension_count"}) {
        if (has(suffix + kind) && take(suffix + kind) != size)
          throw settings_.error(key(suffix + kind) + " is not the size of a key");
      }
    }
    settings_.set("rotary_features", "", Settings::Other::Null);
    settings_.set("per_layer_config", "", Settings::Other::Object);
    const int64_t count = settings_.size("num_hidden_layers", {}, most_layers);
    const double owners = static_cast<double>(count) - settings_.number("num_kv_shared_layers", 0);
    for (int64_t layer = 0; layer < count; layer++) {
      const std::string object = fmt::format("per_layer_config.{}", layer);
      settings_.set(object, "", Settings::Other::Object);
      const bool slides = of_layer("attention.sliding_window_pattern", layer) != 0;
      const std::string size = slides ? "attention.key_length_swa" : "attention.key_length";
      set(object + ".head_dim", size, take(size));
      for (const auto& [name, suffix] : {Names{".num_key_value_heads", "attention.head_count_kv"},
                                         Names{".intermediate_size", "feed_forward_length"}})
        set(object + name, suffix, of_layer(suffix, layer));
      const std::string values = fmt::format("blk.{}.attn_v.weight", layer);
      if (static_cast<double>(layer) < owners && !file_.tensors().contains(values))
        settings_.set("attention_k_eq_v", values, true);
    }
  }

  std::vector<double> read_factors(const std::string& name) const {
    const StoredTensor tensor = file_.tensors().get(name);
    if (tensor.bytes.size() > widest_head * sizeof(float)) {
      throw settings_.error(fmt::format("tensor '{}' is longer than any head", name));
    }
    return read_vector(tensor, name);
  }

  /// A Mistral 3 file records one of YaRN's two rates, and llama.cpp takes the other to be 1.
  void read_yarn_rate() {
    const std::string suffix = "rope.scaling.yarn_log_multiplier";
    if (architecture_ != "mistral3" || !has(suffix)) return;
    set("rope_scaling.mscale", suffix, 1);
    set("rope_scaling.mscale_all_dim", suffix, take(suffix));
  }

  /// llama.cpp's converter writes either of two settings of config.json under this one key, and
  /// does not record which. `attention_factor` is the whole amplitude of the rotation, and
  /// transformers ignores `attn_factor`. Where that matters, only config.json can decide.
  void read_yarn_amplitude() {
    const std::string suffix = "rope.scaling.yarn_attn_factor";
    const std::optional<double> value = take(suffix);
    if (!value || settings_.text("rope_scaling.rope_type") != "yarn") return;
    const double usual = usual_yarn_amplitude(settings_.number("rope_scaling.factor", 1));
    if (is_same_in_f32(*value, usual)) return;

    const std::filesystem::path path = file_.path().parent_path() / "config.json";
    Settings folder = std::filesystem::exists(path) ? Settings::from_json(path) : Settings(path);
    folder.lift("text_config");
    const auto name_of = [&](const std::string& name) {
      return folder.first_of({"rope_scaling." + name, "rope_parameters." + name,
                              "rope_parameters.full_attention." + name});
    };
    const std::string source =
        folder.first_of({name_of("attention_factor"), name_of("attn_factor")});
    if (!folder.has(source) || !is_same_in_f32(*value, folder.number(source))) {
      throw settings_.error(fmt::format(
          R"({0} is {1}, and the file does not say whether that was the model's attention_factor, )"
          R"(which scales the rotation, or its attn_factor, which has no effect. Put the model's )"
          R"(config.json at {2}. It needs only {{"rope_scaling": {{"attention_factor": {1}}}}}, )"
          R"(or the same with "attn_factor")",
          key(suffix), static_cast<float>(*value), path.string()));
    }
    for (const std::string name : {"attention_factor", "mscale", "mscale_all_dim"}) {
      if (folder.has(name_of(name)))
        set("rope_scaling." + name, suffix, folder.number(name_of(name)));
    }
  }

  /// The converter works this out from the two context lengths. For a Phi-3 whose config.json calls
  /// LongRoPE "yarn" it uses YaRN's formula, but transformers keeps LongRoPE's default.
  void read_longrope_amplitude() {
    const std::string suffix = "rope.scaling.attn_factor";
    const double value = take(suffix).value_or(1);
    const double context = settings_.number("max_position_embeddings");
    const double factor = context / settings_.number("original_max_position_embeddings", context);
    if (factor > 1 && is_same_in_f32(value, usual_yarn_amplitude(factor))) return;
    set("rope_scaling.attention_factor", suffix, value);
  }

  /// Llama 3's scaling and LongRoPE both come as tensors that divide the frequencies.
  void read_rope_scaling() {
    const std::string suffix = "rope.scaling.type";
    std::string type = has(suffix) ? file_.text(key(suffix)) : "linear";
    const bool scales = settings_.number("rope_scaling.factor", 1) != 1;
    if (type == "none" || (type == "linear" && !scales)) type = "default";

    const bool has_pair = file_.tensors().contains("rope_factors_long.weight");
    if (has_pair || file_.tensors().contains("rope_freqs.weight")) {
      if (type != "default" && type != "longrope") {
        throw settings_.error(fmt::format(
            "{} is \"{}\", which is not supported beside a tensor of factors", key(suffix), type));
      }
      type = "longrope";
      for (const std::string length : {"short", "long"}) {
        const std::string name =
            has_pair ? "rope_factors_" + length + ".weight" : "rope_freqs.weight";
        settings_.set("rope_scaling." + length + "_factor", name, read_factors(name));
        known_.insert(name);
      }
      if (!has_pair) set("original_max_position_embeddings", "context_length", std::nullopt);
      read_longrope_amplitude();
    }
    settings_.set("rope_scaling", "", Settings::Other::Object);
    settings_.set("rope_scaling.rope_type", key(suffix), type);
  }

  void read_generation() {
    const auto copy_sampling = [&](const char* name, const char* suffix) {
      const std::string key = fmt::format("general.sampling.{}", suffix);
      if (file_.contains(key)) settings_.set(name, key, file_.real(key));
      return file_.contains(key);
    };
    for (const auto& [name, suffix] : {Names{"temperature", "temp"}, Names{"top_k", "top_k"},
                                       Names{"top_p", "top_p"}, Names{"min_p", "min_p"}}) {
      if (copy_sampling(name, suffix)) settings_.set("do_sample", "", true);
    }
    copy_sampling("repetition_penalty", "penalty_repeat");
    for (const char* name : {"penalty_last_n", "xtc_probability", "mirostat"})
      copy_sampling(name, name);
    if (const char* key = "general.sampling.sequence"; file_.contains(key)) {
      settings_.set("sampler_sequence", key, file_.text(key));
    }
    std::vector<double> ids;
    for (const char* kind : {"eos", "eot", "eom"}) {
      const std::string key = fmt::format("tokenizer.ggml.{}_token_id", kind);
      if (file_.contains(key)) ids.push_back(file_.real(key));
    }
    if (file_.contains("tokenizer.ggml.tokens")) {
      const std::vector<std::string> tokens = file_.texts("tokenizer.ggml.tokens");
      for (const std::string_view text : ending_tokens) {
        // In gpt-oss this ends only one message of an answer, such as its thinking.
        if (text == "<|end|>" && architecture_ == "gpt-oss") continue;
        const auto found = std::ranges::find(tokens, text);
        if (found != tokens.end()) ids.push_back(static_cast<double>(found - tokens.begin()));
      }
    }
    settings_.set("eos_token_id", "tokenizer.ggml.eos_token_id", ids);
  }

  void refuse_other_keys() {
    for (const char* suffix : idle_keys) has(suffix);
    for (const std::string& name : file_.keys()) {
      if (name.starts_with(key("")) && !known_.contains(name)) {
        throw settings_.error(fmt::format("has the setting {}, which is not supported", name));
      }
    }
  }

  /// What a file has no key for, its tensors show.
  void read_tensors(const Family& family, Config& config) {
    // The converter has added 1 to Gemma's norms, and transposed GPT-2's matrices.
    config.storage = {.rotates_neighbours = family.gguf_permutes, .f32_vectors = true};
    config.storage.tiles_key_heads = family.gguf_tiles_key_heads;
    config.storage.decay_scales_are_logs = false;
    PartNames& names = config.storage.names = family.gguf_names;
    for (const auto& [part, name] : family.parts) names.emplace(part, info(part).gguf_name);
    const auto split = [&](Part both, Part first, Part second) {
      if (names.erase(both) == 0) return;
      for (const Part part : {first, second}) names[part] = info(part).gguf_name;
    };
    split(ExpertGateUp, ExpertGate, ExpertUp);
    if (file_.tensors().contains("blk.0.attn_k_b.weight")) split(KeyValueUp, KeyUp, ValueUp);
    const auto is_gate = [](const std::string& name) {
      return name.ends_with(".attn_gate.weight");
    };
    if (std::ranges::any_of(file_.tensors().names(), is_gate))
      split(RecurrentInputsGate, RecurrentInputs, RecurrentGate);
    config.storage.stacked_experts = {{ExpertGateUp, info(ExpertGateUp).gguf_name}};
    fit_expert_names(file_.tensors(), config);
    config.tied_embeddings = !file_.tensors().contains("output.weight");
    for (const Module& module : modules_of(config)) {
      const std::string name = module.name(config.storage);
      known_.insert(name + ".weight");
      if (module.shape.size() == 1) known_.insert(name);
      const bool may_have_bias = !is_table(module.part) && module.part != KeyValueUp &&
                                 module.part != KeyUp && module.part != ValueUp;
      if (!may_have_bias || !file_.tensors().contains(name + ".bias")) continue;
      known_.insert(name + ".bias");
      config.biased.insert(module.part);
    }
    for (const std::string& name : file_.tensors().names()) {
      if (known_.contains(name) || is_spare(name, config)) continue;
      throw settings_.error(fmt::format("has the tensor '{}', which is no part of this {} model",
                                        name, architecture_));
    }
  }

  const Gguf& file_;
  std::string architecture_;
  Settings settings_;
  std::set<std::string> known_;  // keys and tensors
};

}  // namespace

Config read_config(const Gguf& file) { return GgufReader(file).read(); }

}  // namespace snell::models
