#include "families.hpp"

#include <utility>

namespace snell::models {
namespace {

using enum Part;

/// What the descendants of Llama share.
Family like_llama(std::string model_type, std::string gguf_architecture,
                  const std::string& defaults) {
  return {
      .model_type = std::move(model_type),
      .gguf_architecture = std::move(gguf_architecture),
      .parts = {{Embedding, "model.embed_tokens"},
                {AttentionNorm, "model.layers.{0}.input_layernorm"},
                {Query, "model.layers.{0}.self_attn.q_proj"},
                {Key, "model.layers.{0}.self_attn.k_proj"},
                {Value, "model.layers.{0}.self_attn.v_proj"},
                {AttentionOutput, "model.layers.{0}.self_attn.o_proj"},
                {MlpNorm, "model.layers.{0}.post_attention_layernorm"},
                {Gate, "model.layers.{0}.mlp.gate_proj"},
                {Up, "model.layers.{0}.mlp.up_proj"},
                {Down, "model.layers.{0}.mlp.down_proj"},
                {FinalNorm, "model.norm"},
                {Head, "lm_head"}},
      .defaults = R"("hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4,)" + defaults};
}

Family with_head_norms(Family family) {
  family.parts[QueryNorm] = "model.layers.{0}.self_attn.q_norm";
  family.parts[KeyNorm] = "model.layers.{0}.self_attn.k_norm";
  return family;
}

Family permuted_in_gguf(Family family) {
  family.gguf_permutes = true;
  return family;
}

Family within_multimodal(Family family) {
  family.prefixes = {
      {"", "language_model."}, {"model.", "language_model."}, {"model.", "model.language_model."}};
  return family;
}

/// The multimodal model of this type, which has `text` inside.
Family holding(std::string model_type, Family text) {
  text.text_model_type = std::exchange(text.model_type, std::move(model_type));
  return within_multimodal(std::move(text));
}

PartNames stacked_experts() {
  return {{Router, "model.layers.{0}.mlp.gate"},
          {ExpertGateUp, "model.layers.{0}.mlp.experts.gate_up_proj"},
          {ExpertDown, "model.layers.{0}.mlp.experts.down_proj"}};
}

Family with_experts(Family family) {
  family.parts[Router] = "model.layers.{0}.mlp.gate";
  family.parts[ExpertGate] = "model.layers.{0}.mlp.experts.{1}.gate_proj";
  family.parts[ExpertUp] = "model.layers.{0}.mlp.experts.{1}.up_proj";
  family.parts[ExpertDown] = "model.layers.{0}.mlp.experts.{1}.down_proj";
  family.stacked_experts = stacked_experts();
  return family;
}

Family llama() {
  return permuted_in_gguf(like_llama("llama", "llama", R"(
      "max_position_embeddings": 2048, "attention_bias": false, "mlp_bias": false)"));
}

Family mistral() {
  return permuted_in_gguf(like_llama("mistral", "llama", R"(
      "max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096,
      "layer_types": null)"));
}

Family ministral3() {
  Family family = permuted_in_gguf(like_llama("ministral3", "mistral3", R"(
      "max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128,
      "rms_norm_eps": 1e-5, "sliding_window": null, "llama_4_scaling_beta": null)"));
  family.gguf_defaults = R"("llama_4_scaling_beta": 0)";
  return family;
}

Family mistral3(Family text) {
  text.defaults += R"(, "tie_word_embeddings": true)";
  return holding("mistral3", std::move(text));
}

Family smollm3() {
  return permuted_in_gguf(like_llama("smollm3", "smollm3", R"(
      "max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6,
      "tie_word_embeddings": true, "attention_bias": false, "mlp_bias": false,
      "use_sliding_window": false, "sliding_window": null, "layer_types": null,
      "no_rope_layers": null, "no_rope_layer_interval": 4)"));
}

Family granite() {
  Family family = permuted_in_gguf(like_llama("granite", "granite", llama().defaults + R"(,
      "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1,
      "logits_scaling": 1)"));
  family.gguf_defaults = R"("attention_multiplier": null)";
  return family;
}

Family olmo2() {
  Family family = with_head_norms(like_llama("olmo2", "olmo2", R"(
      "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "attention_bias": false)"));
  for (const Part part : {AttentionNorm, MlpNorm}) family.parts.erase(part);
  family.parts[AfterAttentionNorm] = "model.layers.{0}.post_attention_layernorm";
  family.parts[AfterMlpNorm] = "model.layers.{0}.post_feedforward_layernorm";
  family.norms_all_heads = true;
  return family;
}

Family mixtral() {
  Family family = permuted_in_gguf(like_llama("mixtral", "llama", R"(
      "max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": null,
      "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2)"));
  for (const Part part : {Gate, Up, Down}) family.parts.erase(part);
  family.parts[Router] = "model.layers.{0}.block_sparse_moe.gate";
  family.parts[ExpertGate] = "model.layers.{0}.block_sparse_moe.experts.{1}.w1";
  family.parts[ExpertUp] = "model.layers.{0}.block_sparse_moe.experts.{1}.w3";
  family.parts[ExpertDown] = "model.layers.{0}.block_sparse_moe.experts.{1}.w2";
  family.stacked_experts = stacked_experts();
  family.spellings = {{"num_local_experts", "num_experts"}};
  return family;
}

Family qwen2() {
  Family family = like_llama("qwen2", "qwen2", R"(
      "max_position_embeddings": 32768, "num_key_value_heads": 32, "use_sliding_window": false,
      "sliding_window": 4096, "max_window_layers": 28, "layer_types": null)");
  family.biased = {Query, Key, Value};
  return family;
}

Family qwen3() {
  return with_head_norms(like_llama(
      "qwen3", "qwen3", qwen2().defaults + R"(, "head_dim": 128, "attention_bias": false)"));
}

Family qwen3_moe() {
  Family family = with_head_norms(like_llama("qwen3_moe", "qwen3moe", R"(
      "max_position_embeddings": 32768, "num_key_value_heads": 4, "attention_bias": false,
      "use_sliding_window": false, "sliding_window": 4096, "num_local_experts": 128,
      "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": false,
      "decoder_sparse_step": 1, "mlp_only_layers": null)"));
  family.gguf_defaults = R"("norm_topk_prob": true)";
  family.spellings = {{"num_local_experts", "num_experts"}};
  return with_experts(std::move(family));
}

/// Most of its layers are recurrent.
Family like_qwen3_next(std::string model_type, std::string gguf_architecture,
                       const std::string& defaults) {
  Family family = with_head_norms(like_llama(std::move(model_type), std::move(gguf_architecture),
                                             R"(
      "max_position_embeddings": 32768, "num_key_value_heads": 2, "head_dim": 256,
      "attention_bias": false, "partial_rotary_factor": 0.25, "layer_types": null,
      "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
      "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,)" +
                                                 defaults));
  family.parts.insert({{RecurrentInputs, "model.layers.{0}.linear_attn.in_proj_qkv"},
                       {RecurrentGate, "model.layers.{0}.linear_attn.in_proj_z"},
                       {Rate, "model.layers.{0}.linear_attn.in_proj_b"},
                       {Decay, "model.layers.{0}.linear_attn.in_proj_a"},
                       {DecayBias, "model.layers.{0}.linear_attn.dt_bias"},
                       {DecayScale, "model.layers.{0}.linear_attn.A_log"},
                       {Convolution, "model.layers.{0}.linear_attn.conv1d"},
                       {RecurrentNorm, "model.layers.{0}.linear_attn.norm"},
                       {RecurrentOutput, "model.layers.{0}.linear_attn.out_proj"}});
  family.gguf_defaults = R"("dtype": "bfloat16")";
  family.gguf_names = {{MlpNorm, "blk.{0}.post_attention_norm"}};
  family.gguf_tiles_key_heads = family.gates_attention = family.norms_lack_one = true;
  return within_multimodal(std::move(family));
}

Family with_shared_expert(Family family) {
  family.defaults += R"(, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512)";
  family.parts.insert({{SharedGate, "model.layers.{0}.mlp.shared_expert.gate_proj"},
                       {SharedUp, "model.layers.{0}.mlp.shared_expert.up_proj"},
                       {SharedDown, "model.layers.{0}.mlp.shared_expert.down_proj"},
                       {SharedShare, "model.layers.{0}.mlp.shared_expert_gate"}});
  family.spellings = {{"num_local_experts", "num_experts"}};
  return with_experts(std::move(family));
}

Family qwen3_next() {
  Family family = with_shared_expert(like_qwen3_next("qwen3_next", "qwen3next", R"(
      "num_local_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": true,
      "decoder_sparse_step": 1, "mlp_only_layers": null)"));
  for (const Part part : {RecurrentInputs, RecurrentGate, Rate, Decay}) family.parts.erase(part);
  family.parts[RecurrentInputsGate] = "model.layers.{0}.linear_attn.in_proj_qkvz";
  family.parts[RateDecay] = "model.layers.{0}.linear_attn.in_proj_ba";
  family.gguf_tiles_key_heads = false;
  return family;
}

Family qwen3_5_text() {
  return like_qwen3_next("qwen3_5_text", "qwen35", R"("num_key_value_heads": 4)");
}

Family qwen3_5_moe_text() {
  return with_shared_expert(like_qwen3_next("qwen3_5_moe_text", "qwen35moe", R"(
      "intermediate_size": null, "num_local_experts": 256, "num_experts_per_tok": 8)"));
}

Family like_gemma(std::string model_type, std::string gguf_architecture,
                  const std::string& defaults) {
  Family family = like_llama(std::move(model_type), std::move(gguf_architecture), R"(
      "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
      "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
      "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
      "attention_bias": false, "query_pre_attn_scalar": 256, "sliding_window": 4096,
      "layer_types": null,)" + defaults);
  family.parts[AfterAttentionNorm] = "model.layers.{0}.post_attention_layernorm";
  family.parts[MlpNorm] = "model.layers.{0}.pre_feedforward_layernorm";
  family.parts[AfterMlpNorm] = "model.layers.{0}.post_feedforward_layernorm";
  // Its activations outgrow f16.
  family.gguf_defaults = R"("dtype": "bfloat16", "query_pre_attn_scalar": null)";
  family.spellings = {{"hidden_act", "hidden_activation"}};
  family.scales_embedding = true;
  family.norms_lack_one = true;
  return family;
}

Family gemma2() {
  Family family = like_gemma("gemma2", "gemma2", R"(
      "vocab_size": 256000, "max_position_embeddings": 8192, "sliding_window_pattern": 2,
      "attn_logit_softcapping": 50, "final_logit_softcapping": 30)");
  family.gguf_layers_scaled_by_width = 46;
  return family;
}

/// The language model inside the multimodal one.
Family gemma3() {
  return within_multimodal(with_head_norms(like_gemma("gemma3", "gemma3", R"(
      "vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window_pattern": 6,
      "rope_theta": 1e6, "rope_local_base_freq": 1e4)")));
}

Family gemma3_text() {
  Family family = gemma3();
  family.model_type = "gemma3_text";
  family.defaults += R"(, "final_logit_softcapping": null)";
  family.gguf_defaults += R"(, "sliding_window": null)";
  family.gguf_layers_scaled_by_width = 62;
  return family;
}

/// Its experts are optional, and stand beside the MLP.
Family gemma4_text() {
  Family family = within_multimodal(with_head_norms(like_gemma("gemma4_text", "gemma4", R"(
      "vocab_size": 262144, "num_hidden_layers": 30, "max_position_embeddings": 131072,
      "sliding_window": 512, "sliding_window_pattern": 6, "attention_multiplier": 1,
      "rope_theta": 1e6, "rope_local_base_freq": 1e4, "final_logit_softcapping": null,
      "global_head_dim": 512, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 256,
      "vocab_size_per_layer_input": 262144, "enable_moe_block": false,
      "use_bidirectional_attention": null)")));
  family.rotation_defaults = R"("rope_parameters": {"full_attention":
      {"rope_type": "proportional", "partial_rotary_factor": 0.25}})";
  family.gguf_defaults +=
      R"(, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": null)";
  family.parts.insert({{LayerEmbedding, "model.embed_tokens_per_layer"},
                       {LayerInputs, "model.per_layer_model_projection"},
                       {LayerInputsNorm, "model.per_layer_projection_norm"},
                       {AfterDenseNorm, "model.layers.{0}.post_feedforward_layernorm_1"},
                       {RouterNorm, "model.layers.{0}.router.scale"},
                       {ExpertsNorm, "model.layers.{0}.pre_feedforward_layernorm_2"},
                       {Router, "model.layers.{0}.router.proj"},
                       {ExpertScales, "model.layers.{0}.router.per_expert_scale"},
                       {ExpertGate, "model.layers.{0}.experts.{1}.gate_proj"},
                       {ExpertUp, "model.layers.{0}.experts.{1}.up_proj"},
                       {ExpertDown, "model.layers.{0}.experts.{1}.down_proj"},
                       {AfterExpertsNorm, "model.layers.{0}.post_feedforward_layernorm_2"},
                       {InputGate, "model.layers.{0}.per_layer_input_gate"},
                       {InputUp, "model.layers.{0}.per_layer_projection"},
                       {AfterInputNorm, "model.layers.{0}.post_per_layer_input_norm"},
                       {LayerScale, "model.layers.{0}.layer_scalar"}});
  family.stacked_experts = {{ExpertGateUp, "model.layers.{0}.experts.gate_up_proj"},
                            {ExpertDown, "model.layers.{0}.experts.down_proj"}};
  family.spellings.insert(
      {{"num_local_experts", "num_experts"}, {"num_experts_per_tok", "top_k_experts"}});
  family.norms_lack_one = false;
  family.norms_values = family.experts_beside_mlp = true;
  return family;
}

Family gemma4_unified_text() {
  Family family = gemma4_text();
  family.model_type = "gemma4_unified_text";
  family.defaults += R"(, "max_position_embeddings": 262144, "sliding_window": 1024,
      "hidden_size_per_layer_input": 0)";
  return family;
}

Family gpt_oss() {
  Family family = like_llama("gpt_oss", "gpt-oss", R"(
      "max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 64,
      "rms_norm_eps": 1e-5, "rope_theta": 150000, "attention_bias": true, "sliding_window": 128,
      "sliding_window_pattern": 2, "layer_types": null, "num_local_experts": 128,
      "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7)");
  family.rotation_defaults = R"("rope_parameters": {"rope_type": "yarn", "factor": 32,
      "truncate": false, "original_max_position_embeddings": 4096})";
  // GGUF has no key for the model's own `truncate`.
  family.gguf_defaults = R"("dtype": "bfloat16", "rope_scaling": {"truncate": false})";
  family.gguf_names = {{MlpNorm, "blk.{0}.post_attention_norm"}};
  for (const Part part : {Gate, Up, Down}) family.parts.erase(part);
  family.parts.merge(stacked_experts());
  family.parts[Router] = "model.layers.{0}.mlp.router";
  family.parts[Sinks] = "model.layers.{0}.self_attn.sinks";
  family.spellings = {{"num_local_experts", "num_experts"}};
  family.biased = {Router, ExpertGateUp, ExpertDown};
  family.experts_interleaved = true;
  return family;
}

Family deepseek_v3() {
  Family family = permuted_in_gguf(like_llama("deepseek_v3", "deepseek2", R"(
      "max_position_embeddings": 4096, "attention_bias": false, "kv_lora_rank": 512,
      "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
      "rope_interleave": true, "num_local_experts": 256, "num_experts_per_tok": 8,
      "moe_intermediate_size": 2048, "n_shared_experts": 1, "n_group": 8, "topk_group": 4,
      "first_k_dense_replace": 3, "norm_topk_prob": true, "routed_scaling_factor": 2.5,
      "num_nextn_predict_layers": 1)"));
  family.gguf_defaults = R"("dtype": "bfloat16", "q_lora_rank": null, "n_shared_experts": 0,
      "n_group": 1, "topk_group": null, "first_k_dense_replace": 0, "routed_scaling_factor": 1,
      "num_nextn_predict_layers": 0)";
  for (const Part part : {Key, Value}) family.parts.erase(part);
  family.parts.insert({{QueryDown, "model.layers.{0}.self_attn.q_a_proj"},
                       {QueryDownNorm, "model.layers.{0}.self_attn.q_a_layernorm"},
                       {QueryUp, "model.layers.{0}.self_attn.q_b_proj"},
                       {Latent, "model.layers.{0}.self_attn.kv_a_proj_with_mqa"},
                       {LatentNorm, "model.layers.{0}.self_attn.kv_a_layernorm"},
                       {KeyValueUp, "model.layers.{0}.self_attn.kv_b_proj"},
                       {ChoiceBias, "model.layers.{0}.mlp.gate.e_score_correction_bias"},
                       {SharedGate, "model.layers.{0}.mlp.shared_experts.gate_proj"},
                       {SharedUp, "model.layers.{0}.mlp.shared_experts.up_proj"},
                       {SharedDown, "model.layers.{0}.mlp.shared_experts.down_proj"}});
  family.spellings = {{"num_local_experts", "n_routed_experts"}};
  return with_experts(std::move(family));
}

Family phi3() {
  Family family = like_llama("phi3", "phi3", R"(
      "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
      "rms_norm_eps": 1e-5, "sliding_window": null, "partial_rotary_factor": 1)");
  for (const Part part : {Query, Key, Value, Gate, Up}) family.parts.erase(part);
  family.parts[QueryKeyValue] = "model.layers.{0}.self_attn.qkv_proj";
  family.parts[GateUp] = "model.layers.{0}.mlp.gate_up_proj";
  return family;
}

Family gpt2() {
  return {.model_type = "gpt2",
          .gguf_architecture = "gpt2",
          .parts = {{Embedding, "transformer.wte"},
                    {Positions, "transformer.wpe"},
                    {AttentionNorm, "transformer.h.{0}.ln_1"},
                    {QueryKeyValue, "transformer.h.{0}.attn.c_attn"},
                    {AttentionOutput, "transformer.h.{0}.attn.c_proj"},
                    {MlpNorm, "transformer.h.{0}.ln_2"},
                    {Up, "transformer.h.{0}.mlp.c_fc"},
                    {Down, "transformer.h.{0}.mlp.c_proj"},
                    {FinalNorm, "transformer.ln_f"},
                    {Head, "lm_head"}},
          .defaults = R"(
              "max_position_embeddings": 1024, "intermediate_size": null, "hidden_act": "gelu_new",
              "rms_norm_eps": 1e-5, "tie_word_embeddings": true, "scale_attn_weights": true,
              "scale_attn_by_inverse_layer_idx": false)",
          .spellings = {{"hidden_size", "n_embd"},
                        {"intermediate_size", "n_inner"},
                        {"num_hidden_layers", "n_layer"},
                        {"num_attention_heads", "n_head"},
                        {"max_position_embeddings", "n_positions"},
                        {"hidden_act", "activation_function"},
                        {"rms_norm_eps", "layer_norm_epsilon"}},
          .prefixes = {{"transformer.", ""}},
          .biased = {AttentionNorm, QueryKeyValue, AttentionOutput, MlpNorm, Up, Down, FinalNorm},
          .centres_norms = true,
          .layers_transposed = true};
}

}  // namespace

const std::vector<Family>& families() {
  static const std::vector<Family> all = {llama(),
                                          mistral(),
                                          mixtral(),
                                          qwen2(),
                                          qwen3(),
                                          qwen3_moe(),
                                          gemma2(),
                                          gemma3_text(),
                                          gemma3(),
                                          gemma4_text(),
                                          holding("gemma4", gemma4_text()),
                                          gemma4_unified_text(),
                                          holding("gemma4_unified", gemma4_unified_text()),
                                          qwen3_next(),
                                          qwen3_5_text(),
                                          holding("qwen3_5", qwen3_5_text()),
                                          qwen3_5_moe_text(),
                                          holding("qwen3_5_moe", qwen3_5_moe_text()),
                                          gpt_oss(),
                                          deepseek_v3(),
                                          phi3(),
                                          gpt2(),
                                          smollm3(),
                                          olmo2(),
                                          granite(),
                                          ministral3(),
                                          mistral3(mistral()),
                                          mistral3(ministral3())};
  return all;
}

}  // namespace snell::models
