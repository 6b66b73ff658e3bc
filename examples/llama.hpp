// The blocks of a Llama, from a checkpoint of transformers. lora.cpp and vlm.cpp share them.
#pragma once

#include <snell/nn.hpp>

/// `layers` is the scope of the numbered layers, such as "model.layers".
inline std::vector<snell::nn::TransformerBlock> llama_blocks(snell::Graph graph,
                                                             const snell::nn::Parameters& layers,
                                                             const snell::nn::Config& config) {
  namespace nn = snell::nn;
  config.expect(R"({"model_type": "llama", "hidden_act": "silu", "attention_bias": false,
                    "mlp_bias": false, "rope_scaling": null})");
  config["rope_parameters"].expect(R"({"rope_type": "default"})");
  const int64_t width = config["hidden_size"].size(), inner = config["intermediate_size"].size();
  const int64_t heads = config["num_attention_heads"].size();
  const int64_t kv_heads = config["num_key_value_heads"].size(heads);
  const int64_t size = config["head_dim"].size(width / heads);
  const double eps = config["rms_norm_eps"].number(1e-6);
  const double base =
      config["rope_parameters"]["rope_theta"].number(config["rope_theta"].number(1e4));
  const nn::RotaryEmbedding rotary{
      graph.constant({nn::rotary_frequencies(size, base), {size / 2}})};

  std::vector<nn::TransformerBlock> blocks;
  for (int64_t i = 0; i < config["num_hidden_layers"].size(); i++) {
    const nn::Parameters p = layers / i;
    blocks.push_back(
        {.attention_norm = nn::RMSNorm(p / "input_layernorm", width, eps),
         .attention = {.query = {p / "self_attn.q_proj", width, heads * size, false},
                       .key = {p / "self_attn.k_proj", width, kv_heads * size, false},
                       .value = {p / "self_attn.v_proj", width, kv_heads * size, false},
                       .output = {p / "self_attn.o_proj", heads * size, width, false},
                       .heads = heads,
                       .rotary = rotary},
         .mlp_norm = nn::RMSNorm(p / "post_attention_layernorm", width, eps),
         .mlp = nn::GatedMLP{{p / "mlp.gate_proj", width, inner, false},
                             {p / "mlp.up_proj", width, inner, false},
                             {p / "mlp.down_proj", inner, width, false}}});
  }
  return blocks;
}
