"""Tiny random models of any family, which transformers makes, and their GGUF files."""

import copy
import math

import gguf
import torch
from transformers import AutoConfig, AutoModelForCausalLM

GGUF_ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "ministral3": "mistral3",
    "gemma4_text": "gemma4",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gpt_oss": "gpt-oss",
    "deepseek_v3": "deepseek2",
}
# Weights that transformers keeps as buffers.
BUFFERS = ("layer_scalar", "e_score_correction_bias")
# Those whose names the gguf package's table lacks, by what follows the layer's number.
GGUF_NAMES = {
    "experts.gate_up_proj.weight": "ffn_gate_up_exps.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
    "linear_attn.in_proj_z.weight": "attn_gate.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "gate.e_score_correction_bias": "exp_probs_b.bias",
}
NORMS_LACK_ONE = ["gemma2", "gemma3", "qwen3next", "qwen35", "qwen35moe"]
PERMUTED = ["llama", "mistral3", "smollm3", "granite"]


def weights_of(model):
    yield from model.named_parameters()
    yield from ((name, x) for name, x in model.named_buffers() if name.endswith(BUFFERS))


@torch.no_grad()
def random_model(model_type, kind=AutoModelForCausalLM, **settings):
    """The default initialisation is so small that attention would be uniform, and hide mistakes."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    # The other implementations leave out soft-capping.
    model = kind.from_config(config, attn_implementation="eager")
    for name, parameter in weights_of(model):
        is_gain = parameter.dim() == 1 and name.endswith((".weight", "scale", "scalar"))
        parameter.normal_(
            1 if is_gain else 0, 1.2 / math.sqrt(config.get_text_config().hidden_size)
        )
        if name.endswith("A_log"):
            parameter.uniform_(-6, 1)  # Some heads remember a whole prompt.
    return model.eval()


def random_prompts(vocabulary, *lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(vocabulary, [n], generator=generator).tolist() for n in lengths]


def write_gguf(model, path, change=lambda writer: None, *, fuses_experts=False, encode=None):
    """In f32, by the conventions of llama.cpp's converter, with no tokenizer.

    With `encode`, a matrix is written as the blocks and the type that it gives."""
    config = model.config
    architecture = GGUF_ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("none")
    add_sizes(writer, config)
    if architecture == "deepseek2":
        add_latent_model(writer, config)
    if hasattr(config, "linear_conv_kernel_dim"):
        add_recurrence(writer, config)
    if architecture == "gemma4":
        add_unequal_layers(writer, model)
    elif architecture != "gpt2":
        add_rotary(writer, config, model.model.rotary_emb)

    (code,) = (code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(code, config.num_hidden_layers)
    for name, tensor in converted_tensors(model, architecture, fuses_experts):
        if own := [new for old, new in GGUF_NAMES.items() if name.endswith(old)]:
            name = f"blk.{name.split('.')[2]}.{own[0]}"
        else:
            name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if encode and tensor.dim() > 1:
            blocks, kind = encode(tensor)
            writer.add_tensor(name, blocks, raw_dtype=kind)
        else:
            writer.add_tensor(name, tensor.detach().contiguous().numpy())
    change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_sizes(writer, config):
    width = config.hidden_size
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(getattr(config, "intermediate_size", 4 * width))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    for name, add in [
        ("num_key_value_heads", writer.add_head_count_kv),
        ("head_dim", writer.add_key_length),
        ("head_dim", writer.add_value_length),
        ("rms_norm_eps", writer.add_layer_norm_rms_eps),
        ("layer_norm_epsilon", writer.add_layer_norm_eps),
        ("sliding_window", writer.add_sliding_window),
        ("attn_logit_softcapping", writer.add_attn_logit_softcapping),
        ("final_logit_softcapping", writer.add_final_logit_softcapping),
        ("embedding_multiplier", writer.add_embedding_scale),
        ("attention_multiplier", writer.add_attention_scale),
        ("residual_multiplier", writer.add_residual_scale),
        ("logits_scaling", writer.add_logit_scale),
        ("num_experts", writer.add_expert_count),
        ("num_experts_per_tok", writer.add_expert_used_count),
        ("moe_intermediate_size", writer.add_expert_feed_forward_length),
    ]:
        if value := config.to_dict().get(name) or getattr(config, name, None):
            add(value)


def add_recurrence(writer, config):
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_value_head_dim * config.linear_num_value_heads)
    writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    if width := getattr(config, "shared_expert_intermediate_size", None):
        writer.add_expert_shared_feed_forward_length(width)


def add_latent_model(writer, config):
    writer.add_head_count_kv(1)
    writer.add_leading_dense_block_count(config.first_k_dense_replace)
    if config.q_lora_rank:
        writer.add_q_lora_rank(config.q_lora_rank)
    writer.add_kv_lora_rank(config.kv_lora_rank)
    writer.add_key_length(config.kv_lora_rank + config.qk_rope_head_dim)
    writer.add_value_length(config.kv_lora_rank)
    writer.add_key_length_mla(config.qk_head_dim)
    writer.add_value_length_mla(config.v_head_dim)
    writer.add_expert_count(config.n_routed_experts)
    writer.add_expert_shared_count(config.n_shared_experts)
    writer.add_expert_group_count(config.n_group)
    writer.add_expert_group_used_count(config.topk_group)
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    writer.add_expert_weights_scale(config.routed_scaling_factor)
    writer.add_expert_weights_norm(config.norm_topk_prob)
    if rate := config.rope_parameters.get("mscale_all_dim"):
        writer.add_rope_scaling_yarn_log_mul(0.1 * rate)


def add_unequal_layers(writer, model):
    config, layers = model.config, model.model.layers
    slides = [kind == "sliding_attention" for kind in config.layer_types]
    local, full = layers[slides.index(True)].self_attn.head_dim, layers[-1].self_attn.head_dim
    writer.add_sliding_window_pattern(slides)
    writer.add_shared_kv_layers(config.num_kv_shared_layers)
    writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input)
    writer.add_feed_forward_length([layer.mlp.intermediate_size for layer in layers])
    groups = [layer.self_attn.num_key_value_groups for layer in layers]
    writer.add_head_count_kv([config.num_attention_heads // group for group in groups])
    for name in ("key_length", "value_length", "rope_dimension_count"):
        getattr(writer, f"add_{name}")(full)
        getattr(writer, f"add_{name}_swa")(local)
    if config.enable_moe_block:
        writer.add_expert_used_count(config.top_k_experts)
    writer.add_rope_freq_base(config.rope_parameters["full_attention"]["rope_theta"])
    writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    turns = model.model.rotary_emb.full_attention_inv_freq > 0
    writer.add_tensor("rope_freqs.weight", torch.where(turns, 1.0, 1e30).numpy())


def add_rotary(writer, config, rotary):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    if local := config.rope_parameters.get("sliding_attention"):
        writer.add_rope_freq_base_swa(local["rope_theta"])
    else:
        writer.add_rope_dimension_count(2 * len(rotary.inv_freq))
    if original := rope.get("original_max_position_embeddings"):
        writer.add_rope_scaling_orig_ctx_len(original)

    if config.model_type == "ministral3":
        writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])
        writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])

    kind = rope["rope_type"]
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
        if amplitude := rope.get("attention_factor", rope.get("attn_factor")):
            writer.add_rope_scaling_yarn_attn_factor(amplitude)
    elif kind == "llama3":
        plain, _ = rotary.compute_default_rope_parameters(config)
        writer.add_tensor("rope_freqs.weight", (plain / rotary.inv_freq).numpy())
    elif kind == "longrope":
        growth = math.log(config.max_position_embeddings / original, original)
        writer.add_rope_scaling_attn_factors(math.sqrt(1 + growth))
        for length in ("short", "long"):
            factors = torch.tensor(rope[f"{length}_factor"])
            writer.add_tensor(f"rope_factors_{length}.weight", factors.numpy())


def converted_interleaved_experts(name, tensor):
    if name.endswith("_bias"):
        name = name.replace("_bias", ".bias")
    else:
        name, tensor = name + ".weight", tensor.transpose(1, 2)
    if "gate_up" not in name:
        yield name, tensor
        return
    for first, part in enumerate(("gate", "up")):
        yield name.replace("gate_up", part), tensor[:, first::2]


def converted_recurrent_part(config, name, tensor):
    heads, group = (
        config.linear_num_key_heads,
        config.linear_num_value_heads // config.linear_num_key_heads,
    )
    keys, values = config.linear_key_head_dim, group * config.linear_value_head_dim
    if name.endswith("qkvz.weight"):
        parts = tensor.unflatten(0, (heads, -1)).split([keys, keys, values, values], 1)
        yield name.replace("qkvz", "qkv"), torch.cat([x.flatten(0, 1) for x in parts[:3]])
        yield name.replace("qkvz", "z"), parts[3].flatten(0, 1)
        return
    tensor = -tensor.exp() if name.endswith("A_log") else tensor.squeeze()
    if config.model_type != "qwen3_next" and not name.endswith("norm.weight"):
        axis = 1 if "out_proj" in name else 0
        kept = 2 * heads * keys if "qkv" in name or "conv1d" in name else 0
        order = torch.arange(tensor.shape[axis])
        order[kept:] = (
            order[kept:].unflatten(0, (heads, group, -1)).transpose(0, 1).flatten().clone()
        )
        tensor = tensor.index_select(axis, order)
    yield name, tensor


def converted_tensors(model, architecture, fuses_experts):
    for name, tensor in weights_of(model):
        if architecture == "gpt-oss" and ".experts." in name:
            yield from converted_interleaved_experts(name, tensor)
        elif ".linear_attn." in name:
            yield from converted_recurrent_part(model.config, name, tensor)
        elif name.endswith("kv_b_proj.weight"):
            sizes = [model.config.qk_nope_head_dim, model.config.v_head_dim]
            keys, values = tensor.unflatten(0, (-1, sum(sizes))).split(sizes, 1)
            yield name.replace("kv_b", "k_b"), keys.transpose(1, 2)
            yield name.replace("kv_b", "v_b"), values
        elif name.endswith(("sinks", "layer_scalar")):
            yield name + ".weight", tensor
        elif architecture in PERMUTED and (".q_proj." in name or ".k_proj." in name):
            halves = tensor.unflatten(0, (-1, 2, len(model.model.rotary_emb.inv_freq)))
            yield name, halves.transpose(1, 2).flatten(0, 2)
        elif architecture in NORMS_LACK_ONE and name.endswith("norm.weight"):
            yield name, tensor + 1
        elif architecture == "gpt2" and ".h." in name:
            yield name, tensor.t()
        elif name.endswith("experts.gate_up_proj") and not (
            fuses_experts or architecture == "gemma4"
        ):
            for part, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                yield name.replace("gate_up", part) + ".weight", half
        elif ".experts." in name:
            yield name + ".weight", tensor
        else:
            yield name, tensor
