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
}
PERMUTED = ["llama", "mistral3", "smollm3", "granite"]


@torch.no_grad()
def random_model(model_type, kind=AutoModelForCausalLM, **settings):
    """The default initialisation is so small that attention would be uniform, and hide mistakes."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    # The other implementations leave out soft-capping.
    model = kind.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        is_gain = parameter.dim() == 1 and name.endswith(".weight")
        parameter.normal_(
            1 if is_gain else 0, 1.2 / math.sqrt(config.get_text_config().hidden_size)
        )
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
    if architecture != "gpt2":
        add_rotary(writer, config, model.model.rotary_emb)

    (code,) = (code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(code, config.num_hidden_layers)
    for name, tensor in converted_tensors(model, architecture, fuses_experts):
        if name.endswith("experts.gate_up_proj.weight"):
            name = f"blk.{name.split('.')[2]}.ffn_gate_up_exps.weight"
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
        if value := getattr(config, name, None):
            add(value)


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


def converted_tensors(model, architecture, fuses_experts):
    for name, tensor in model.named_parameters():
        if architecture in PERMUTED and (".q_proj." in name or ".k_proj." in name):
            halves = tensor.unflatten(0, (-1, 2, len(model.model.rotary_emb.inv_freq)))
            yield name, halves.transpose(1, 2).flatten(0, 2)
        elif architecture.startswith("gemma") and name.endswith("norm.weight"):
            yield name, tensor + 1
        elif architecture == "gpt2" and ".h." in name:
            yield name, tensor.t()
        elif name.endswith("experts.gate_up_proj") and not fuses_experts:
            for part, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                yield name.replace("gate_up", part) + ".weight", half
        elif ".experts." in name:
            yield name + ".weight", tensor
        else:
            yield name, tensor
