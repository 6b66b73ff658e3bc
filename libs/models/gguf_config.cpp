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

const PartNames part_names = {{Embedding, "token_embd"},
                              {Positions, "position_embd"},
                              {AttentionNorm, "blk.{0}.attn_norm"},
                              {QueryKeyValue, "blk.{0}.attn_qkv"},
                              {Query, "blk.{0}.attn_q"},
                              {Key, "blk.{0}.attn_k"},
                              {Value, "blk.{0}.attn_v"},
                              {QueryNorm, "blk.{0}.attn_q_norm"},
                              {KeyNorm, "blk.{0}.attn_k_norm"},
                              {AttentionOutput, "blk.{0}.attn_output"},
                              {AfterAttentionNorm, "blk.{0}.post_attention_norm"},
                              {MlpNorm, "blk.{0}.ffn_norm"},
                              {GateUp, "blk.{0}.ffn_up"},
                              {Gate, "blk.{0}.ffn_gate"},
                              {Up, "blk.{0}.ffn_up"},
                              {Down, "blk.{0}.ffn_down"},
                              {Router, "blk.{0}.ffn_gate_inp"},
                              {ExpertGateUp, "blk.{0}.ffn_gate_up_exps"},
                              {ExpertGate, "blk.{0}.ffn_gate_exps"},
                              {ExpertUp, "blk.{0}.ffn_up_exps"},
                              {ExpertDown, "blk.{0}.ffn_down_exps"},
                              {AfterMlpNorm, "blk.{0}.post_ffw_norm"},
                              {FinalNorm, "output_norm"},
                              {Head, "output"}};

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
constexpr std::string_view ending_tokens[] = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>",
                                              "<|eot_id|>",    "<|eom_id|>",      "<|end|>",
                                              "<end_of_turn>"};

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
    return has(suffix) ? std::optional(file_.real(key(suffix))) : std::nullopt;
  }

  void set(const std::string& name, const std::string& suffix, std::optional<double> value) {
    settings_.set(name, key(suffix), value ? *value : Settings::Value(Settings::Other::Null));
  }

  const Family& find_family() {
    const bool has_experts = take("expert_count").value_or(0) != 0;
    std::set<std::string> supported;
    for (const Family& family : families()) {
      if (family.gguf_architecture == architecture_ &&
          family.parts.contains(Router) == has_experts) {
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
    const auto copy = [&](const char* name, const char* suffix) {
      const std::string key = fmt::format("general.sampling.{}", suffix);
      if (file_.contains(key)) settings_.set(name, key, file_.real(key));
      return file_.contains(key);
    };
    for (const auto& [name, suffix] : {Names{"temperature", "temp"}, Names{"top_k", "top_k"},
                                       Names{"top_p", "top_p"}, Names{"min_p", "min_p"}}) {
      if (copy(name, suffix)) settings_.set("do_sample", "", true);
    }
    copy("repetition_penalty", "penalty_repeat");
    for (const char* name : {"penalty_last_n", "xtc_probability", "mirostat"}) copy(name, name);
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
    for (const auto& [part, name] : family.parts) config.storage.names[part] = part_names.at(part);
    config.storage.stacked_experts = {{ExpertGateUp, part_names.at(ExpertGateUp)}};
    fit_expert_names(file_.tensors(), config);
    config.tied_embeddings = !file_.tensors().contains("output.weight");
    for (const Module& module : modules_of(config)) {
      const std::string name = module.name(config.storage);
      known_.insert(name + ".weight");
      const bool may_have_bias = module.part > Positions && module.shape.size() < 3;
      if (!may_have_bias || !file_.tensors().contains(name + ".bias")) continue;
      known_.insert(name + ".bias");
      config.biased.insert(module.part);
    }
    for (const std::string& name : file_.tensors().names()) {
      if (known_.contains(name)) continue;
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
