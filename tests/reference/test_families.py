"""Each family's logits against transformers, on tiny random checkpoints. These need no network.

The decoder's graph is interpreted for every case, which is cheap, and compiled for a few.
"""

import json
import math

import gguf
import numpy
import pytest
import torch
from checkpoints import random_model, random_prompts, write_gguf
from harness import DEVICE, deviation, reference_logits, refusal, snell_logits, whole
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

CONTEXT = 64
WINDOW = 5
LIMIT = 5e-5
# The longest gives an expert more than one block of tokens.
LONG_PROMPTS = random_prompts(64, 1, WINDOW + 1, WINDOW + 2, CONTEXT)
SHORT_PROMPTS = random_prompts(64, 2 * WINDOW)

# The older spellings: transformers saves the newer ones.
SHAPE = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "pad_token_id": 0,
    "eos_token_id": 1,
}
WIDE_HEADS = SHAPE | {"head_dim": 8}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [1.5, 3.0, 8.0]}
MINISTRAL = YARN | {"rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 4}
MINISTRAL |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
GEMMA = WIDE_HEADS | {"sliding_window": WINDOW, "query_pre_attn_scalar": 8}
GEMMA3 = GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA4 = WIDE_HEADS | {"sliding_window": WINDOW, "global_head_dim": 16, "num_hidden_layers": 4}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 |= {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 6}
GEMMA4 |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 4.0}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
GEMMA4_EXPERTS |= {"moe_intermediate_size": 12, "hidden_size_per_layer_input": 0}
GEMMA4_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS |= {"num_hidden_layers": 2, "num_kv_shared_layers": 0, "layer_types": None}
DEEPSEEK = SHAPE | {"num_key_value_heads": 4, "kv_lora_rank": 10, "q_lora_rank": 12}
DEEPSEEK |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 5}
DEEPSEEK |= {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
DEEPSEEK |= {"moe_intermediate_size": 12, "n_shared_experts": 2, "first_k_dense_replace": 1}
RECURRENT = WIDE_HEADS | {"layer_types": ["linear_attention", "full_attention"]}
RECURRENT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
RECURRENT |= {"linear_key_head_dim": 5, "linear_value_head_dim": 3, "partial_rotary_factor": 0.5}
SHARED_EXPERT = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
SHARED_EXPERT |= {"shared_expert_intermediate_size": 7}

# What both containers can say.
FAMILIES = {
    "llama": WIDE_HEADS | {"rope_theta": 500.0, "rope_scaling": LLAMA3},
    "mistral": WIDE_HEADS | {"sliding_window": None},
    "mixtral": WIDE_HEADS | {"num_local_experts": 4},
    "qwen2": SHAPE | {"rope_scaling": YARN},
    "qwen3": WIDE_HEADS | {"tie_word_embeddings": True},
    "qwen3_moe": WIDE_HEADS
    | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
    | {"norm_topk_prob": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    "gemma3_text": GEMMA3,
    "phi3": SHAPE
    | {"num_attention_heads": 2, "num_key_value_heads": 1}
    | {"sliding_window": WINDOW, "partial_rotary_factor": 0.75, "rope_scaling": LONGROPE}
    | {"original_max_position_embeddings": WINDOW},
    "gpt2": {"vocab_size": 64, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": CONTEXT},
    "smollm3": SHAPE | {"num_hidden_layers": 4},
    "olmo2": SHAPE,
    "granite": SHAPE
    | {"embedding_multiplier": 3.0, "attention_multiplier": 0.3}
    | {"residual_multiplier": 0.4, "logits_scaling": 2.0},
    "ministral3": WIDE_HEADS | {"rope_parameters": MINISTRAL},
    "qwen3_next": RECURRENT | SHARED_EXPERT,
    "qwen3_5_text": RECURRENT,
    "qwen3_5_moe_text": RECURRENT | SHARED_EXPERT,
    "gemma4_text": GEMMA4,
    "gpt_oss": WIDE_HEADS
    | {"sliding_window": WINDOW, "num_local_experts": 6, "max_position_embeddings": 131072},
    "deepseek_v3": DEEPSEEK | {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW}
VARIATIONS = {
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    "llama-dynamic": {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "hidden_act": "relu"},
    "mistral-window": {"sliding_window": WINDOW},
    "mixtral-window": {"sliding_window": WINDOW, "num_experts_per_tok": 1},
    "qwen2-window": QWEN_WINDOW | {"max_window_layers": 1},
    "qwen2-window-off": {"sliding_window": WINDOW, "max_window_layers": 1},
    "qwen3-layer-types": QWEN_WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    "qwen3-yarn": {
        "rope_theta": 20.0,
        "rope_scaling": YARN
        | {"beta_fast": 2, "beta_slow": 0.5, "truncate": False, "mscale": 2, "mscale_all_dim": 1},
    },
    "qwen3_moe-window": QWEN_WINDOW | {"norm_topk_prob": False, "mlp_only_layers": [1]},
    "qwen3_moe-step": {"decoder_sparse_step": 2, "attention_bias": True},
    "gemma2-scale": {"query_pre_attn_scalar": 5, "tie_word_embeddings": False},
    "gemma3_text-bases": {"num_hidden_layers": 2, "sliding_window_pattern": 2}
    | {"rope_theta": 900.0, "rope_local_base_freq": 30.0, "final_logit_softcapping": 4.0},
    "smollm3-window": QWEN_WINDOW | {"num_hidden_layers": 2, "no_rope_layers": [0, 1]},
    "qwen3_next-interval": {"layer_types": None, "num_hidden_layers": 4, "mlp_only_layers": [1]}
    | {"linear_conv_kernel_dim": 2, "norm_topk_prob": False, "attention_bias": True},
    "gemma4_text-experts": GEMMA4_EXPERTS,
    "gpt_oss-limit": {"swiglu_limit": 0.5, "swiglu_alpha": 1.1, "attention_bias": False}
    | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "deepseek_v3-plain": {"q_lora_rank": None, "rope_interleave": False, "rope_scaling": None}
    | {"norm_topk_prob": False, "attention_bias": True, "rms_norm_eps": 0.1, "topk_group": 4},
    "phi3-plain": {"rope_scaling": None, "partial_rotary_factor": 1.0, "sliding_window": None},
    "gpt2-scale": {"n_inner": 24, "scale_attn_weights": False}
    | {"scale_attn_by_inverse_layer_idx": True},
}
COMPILED = ["qwen3_moe-window", "gemma3_text-bases"]
WHOLE = [*FAMILIES, "mistral-window", "gemma4_text-experts"]


def settings_of(case):
    model_type = case.split("-")[0]
    return {"model_type": model_type} | FAMILIES[model_type] | VARIATIONS.get(case, {})


@pytest.fixture
def check(check_deviation):
    def check(model, *paths, prompts=SHORT_PROMPTS, context=CONTEXT, device="interpreter"):
        expected = reference_logits(model, prompts)
        logits = [snell_logits(path, prompts, context=context, device=device) for path in paths]
        check_deviation(max(deviation(each, expected) for each in logits), LIMIT)

    return check


@pytest.mark.parametrize("case", [*FAMILIES, *VARIATIONS])
def test_a_folder_agrees_in_both_spellings(tmp_path, check, case):
    model = random_model(**settings_of(case))
    for name in ("saved", "terse"):
        model.save_pretrained(tmp_path / name)
    (tmp_path / "terse/config.json").write_text(json.dumps(settings_of(case)))
    check(model, tmp_path / "saved", tmp_path / "terse")
    check(model, tmp_path / "saved", device="paged")


@pytest.mark.parametrize("case", [*FAMILIES, "llama-gguf-biases", "gemma4_text-experts"])
def test_a_gguf_file_agrees(tmp_path, check, case):
    biases = {"attention_bias": True, "mlp_bias": True} if "biases" in case else {}
    model = random_model(**settings_of(case) | biases)
    write_gguf(model, tmp_path / "model.gguf")
    check(model, tmp_path / "model.gguf")


@pytest.mark.parametrize(
    "case",
    [*COMPILED, *(pytest.param(case, marks=whole) for case in WHOLE)],
)
def test_a_compiled_folder_agrees(tmp_path, check, case):
    model = random_model(**settings_of(case))
    model.save_pretrained(tmp_path)
    check(model, tmp_path, prompts=LONG_PROMPTS, device=DEVICE)


@whole
@pytest.mark.parametrize("case", FAMILIES)
def test_a_compiled_gguf_file_agrees(tmp_path, check, case):
    model = random_model(**settings_of(case))
    write_gguf(model, tmp_path / "model.gguf")
    check(model, tmp_path / "model.gguf", prompts=LONG_PROMPTS, device=DEVICE)


@whole
@pytest.mark.parametrize(("dtype", "limit"), [("f32", 1e-3), ("f16", 1e-2)])
def test_quantised_experts_agree_with_the_same_rounding(tmp_path, check_deviation, dtype, limit):
    wide = {"hidden_size": 64, "moe_intermediate_size": 32}
    model = random_model(**settings_of("qwen3_moe") | wide)
    model.save_pretrained(tmp_path)
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 and not name.endswith("mlp.gate.weight"):
            blocks = gguf.quantize(parameter.detach().numpy(), q8_0)
            parameter.data = torch.from_numpy(gguf.dequantize(blocks, q8_0))
    logits = snell_logits(tmp_path, LONG_PROMPTS, context=CONTEXT, dtype=dtype, quantize="q8_0")
    check_deviation(deviation(logits, reference_logits(model, LONG_PROMPTS)), limit)


def test_the_language_model_in_a_multimodal_gemma_3_agrees(tmp_path, check):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    text = settings_of("gemma3_text-bases") | {"final_logit_softcapping": None}
    model = random_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model.save_pretrained(tmp_path / "older")
    model.save_pretrained(tmp_path / "newer", save_original_format=False)
    check(model, tmp_path / "older", tmp_path / "newer")


@pytest.mark.parametrize("kind", ["gemma4", "gemma4_unified"])
def test_the_language_model_in_a_multimodal_gemma_4_agrees(tmp_path, check, kind):
    text = GEMMA4 | {"use_bidirectional_attention": "vision", "attention_k_eq_v": True}
    if kind == "gemma4_unified":
        del text["hidden_size_per_layer_input"]
    model = random_model(kind, AutoModelForImageTextToText, text_config=text)
    model.save_pretrained(tmp_path)
    check(model, tmp_path)


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_the_language_model_in_a_multimodal_qwen_agrees(tmp_path, check, kind):
    vision = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1}
    vision |= {"out_hidden_size": 16, "num_position_embeddings": 4}
    text = settings_of(f"{kind}_text")
    model = random_model(kind, AutoModelForImageTextToText, text_config=text, vision_config=vision)
    model.save_pretrained(tmp_path / "older")
    model.save_pretrained(tmp_path / "newer", save_original_format=False)
    check(model, tmp_path / "older", tmp_path / "newer")


@whole
def test_a_recurrent_state_agrees_over_many_chunks_and_from_a_snapshot(tmp_path, check):
    model = random_model(**settings_of("qwen3_5_text") | {"max_position_embeddings": 640})
    model.save_pretrained(tmp_path)
    (long,) = random_prompts(64, 640)
    # Equal tokens have equal keys, which is hardest on the solution of a chunk.
    prompts = [long[:70] + [7] * 70]
    prompts += [long[:150], long, long[:129], long[:2], long[:1], long[:600] + long[:9]]
    check(model, tmp_path, prompts=prompts, context=640, device=DEVICE)


def test_gpt_oss_agrees_with_its_experts_in_mxfp4(tmp_path, check):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = random_model(**settings_of("gpt_oss") | {"hidden_size": 32, "intermediate_size": 64})
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, parameter in model.named_parameters():
        if parameter.dim() < 3:
            continue
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(122, 125, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {name + "_blocks": blocks, name + "_scales": scales}
        parameter.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, tmp_path / "model.safetensors")
    check(model, tmp_path)


@pytest.mark.parametrize(
    ("case", "change", "cause"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"n_group": 5}, "n_group"),
        ("deepseek_v3", {"topk_group": 1, "num_experts_per_tok": 4}, "topk_group"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "no cache for layer 1"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 3}}}, "single layer"),
        ("gemma4_text", {"per_layer_config": {"9": {"head_dim": 4}}}, "number of a layer"),
        ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 4}}}, "equal heads"),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 2}, "no layer of the type"),
        ("qwen3_5_text", {"linear_num_key_heads": 4}, "linear_num_key_heads"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("gemma4_text", {"vocab_size_per_layer_input": 9}, "less than vocab_size"),
        ("gpt_oss", {"swiglu_limit": None}, "swiglu_limit"),
        ("mixtral", {"swiglu_limit": 7}, "swiglu_limit"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(tmp_path, case, change, cause):
    (tmp_path / "config.json").write_text(json.dumps(settings_of(case) | change))
    assert cause in refusal(tmp_path, context=CONTEXT)


@pytest.mark.parametrize("case", ["mistral", "ministral3"])
def test_the_language_model_in_a_multimodal_mistral_3_agrees(tmp_path, check, case):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    model = random_model(
        "mistral3",
        AutoModelForImageTextToText,
        text_config=settings_of(case),
        vision_config=vision,
        tie_word_embeddings=case == "ministral3",
    )
    model.save_pretrained(tmp_path / "older")
    model.save_pretrained(tmp_path / "newer", save_original_format=False)
    check(model, tmp_path / "older", tmp_path / "newer")


@pytest.mark.parametrize(
    ("case", "device"),
    [
        ("mixtral", "interpreter"),
        ("qwen3_moe-step", "paged"),
        pytest.param("qwen3_moe", DEVICE, marks=whole),
    ],
)
def test_experts_in_one_tensor_agree(tmp_path, check, case, device):
    model = random_model(**settings_of(case))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    check(model, tmp_path, device=device)
    if case in FAMILIES:
        write_gguf(model, tmp_path / "model.gguf", fuses_experts=True)
        check(model, tmp_path / "model.gguf", device=device)


@pytest.mark.parametrize("context", [WINDOW, CONTEXT])
def test_longrope_has_its_short_factors_for_a_short_prompt(tmp_path, check, context):
    model = random_model(**settings_of("phi3"))
    model.save_pretrained(tmp_path)
    write_gguf(model, tmp_path / "model.gguf")
    prompts = random_prompts(64, WINDOW)
    check(model, tmp_path, tmp_path / "model.gguf", prompts=prompts, context=context)


@pytest.mark.parametrize("name", ["attention_factor", "attn_factor"])
@pytest.mark.parametrize("value", [0.878, 1.0, 1.3])
def test_a_gguf_file_has_the_yarn_amplitude_of_its_folder_or_is_refused(
    tmp_path, check, name, value
):
    model = random_model(**settings_of("qwen3") | {"rope_scaling": YARN | {name: value}})
    file = tmp_path / "model.gguf"
    write_gguf(model, file)
    assert f"config.json at {tmp_path}/config.json" in refusal(file, context=CONTEXT)
    (tmp_path / "config.json").write_text(json.dumps({"rope_scaling": {name: value + 1}}))
    assert "yarn_attn_factor" in refusal(file, context=CONTEXT)
    (tmp_path / "config.json").write_text(json.dumps({"rope_scaling": {name: value}}))
    check(model, file)
    model.save_pretrained(tmp_path)
    check(model, tmp_path, file)


def test_the_default_yarn_amplitude_needs_no_folder(tmp_path, check):
    rope = YARN | {"attention_factor": 1 + 0.1 * math.log(YARN["factor"])}
    model = random_model(**settings_of("qwen3") | {"rope_scaling": rope})
    write_gguf(model, tmp_path / "model.gguf")
    check(model, tmp_path / "model.gguf")


def test_a_phi_3_that_calls_longrope_yarn_has_the_amplitude_of_longrope(tmp_path, check):
    model = random_model(**settings_of("phi3") | {"rope_scaling": LONGROPE | {"type": "yarn"}})
    converted = 1 + 0.1 * math.log(CONTEXT / WINDOW)
    write_gguf(model, tmp_path / "model.gguf", lambda w: w.add_rope_scaling_attn_factors(converted))
    check(model, tmp_path / "model.gguf")


@pytest.mark.parametrize(("case", "cause"), [("gpt2", "n_positions"), ("llama-dynamic", "dynamic")])
def test_a_context_that_the_positions_do_not_reach_is_refused(tmp_path, case, cause):
    random_model(**settings_of(case)).save_pretrained(tmp_path)
    message = refusal(tmp_path, context=CONTEXT + 1)
    assert "config.json" in message and cause in message and str(CONTEXT + 1) in message


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: w.add_string("general.architecture", "mamba"), "mamba"),
        (lambda w: w.add_type("adapter"), "is an adapter"),
        (lambda w: w.add_max_alibi_bias(8), "llama.attention.max_alibi_bias"),
        (lambda w: w.add_causal_attention(False), "llama.attention.causal"),
        (lambda w: w.add_attn_logit_softcapping(30), "llama.attn_logit_softcapping"),
        (lambda w: w.add_block_count(1), "blk.1."),
        (lambda w: w.add_block_count(1 << 30), "llama.block_count"),
        (lambda w: w.add_head_count_kv(3), "llama.attention.head_count_kv"),
        (lambda w: w.add_rope_scaling_type(gguf.RopeScalingType.YARN), "llama.rope.scaling.type"),
        (lambda w: w.add_tensor("blk.0.attn_q_norm.weight", numpy.ones(8, "f")), "attn_q_norm"),
    ],
)
def test_what_a_gguf_file_says_is_not_ignored(tmp_path, change, cause):
    write_gguf(random_model(**settings_of("llama")), tmp_path / "model.gguf", change)
    message = refusal(tmp_path / "model.gguf", context=CONTEXT)
    assert "model.gguf" in message and cause in message
