"""The logits of a model with a LoRA adapter, against PEFT."""

import gguf
import pytest
import torch
from checkpoints import random_model
from harness import DEVICE, deviation, reference_logits, refusal, snell_logits
from peft import LoraConfig, get_peft_model
from test_families import CONTEXT, LIMIT, SHORT_PROMPTS, settings_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TIED = {"ensure_weight_tying": True}
# The family, in which qwen3 and gemma2 have tied embeddings; and the adapter's settings.
CASES = {
    "all": ("llama", {"target_modules": "all-linear"}),
    "rslora": ("phi3", {"target_modules": r".*\.(qkv|gate_up)_proj", "use_rslora": True}),
    "patterns": (
        "llama",
        {"rank_pattern": {r"1\.self_attn\.q_proj": 5, "q_proj": 2}}
        | {"alpha_pattern": {"0.self_attn.v_proj": 1.5, "v_proj": 10}},
    ),
    "layers": ("qwen2", {"layers_to_transform": [1], "bias": "all"}),
    "transposed": (
        "gpt2",
        {"target_modules": ["c_attn", "c_proj", "wpe"], "fan_in_fan_out": True}
        | {"modules_to_save": ["c_fc", "ln_2"]},
    ),
    "embedding": ("gemma2", {"target_modules": ["embed_tokens"]}),
    "head": ("qwen3", {"target_modules": ["lm_head"]}),
    "tied": ("qwen3", {"target_modules": ["embed_tokens"]} | TIED),
    "saved head": ("qwen3", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved embedding": ("qwen3", {"modules_to_save": ["embed_tokens"]}),
    "saved and tied": ("qwen3", {"modules_to_save": ["embed_tokens"]} | TIED),
    "shared expert": ("qwen3_next", {"target_modules": ["shared_expert_gate", "in_proj_ba"]}),
    "latent": ("deepseek_v3", {"target_modules": ["kv_b_proj"]}),
    "beside experts": ("qwen3_moe", {}),
}


@torch.no_grad()
def adapted(model, base, **settings):
    model.name_or_path = str(base)
    usual = {"r": 3, "lora_alpha": 7, "target_modules": ["q_proj", "v_proj"]}
    tuned = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **usual | settings))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    return tuned.eval()


def error_of(folder, tuned, **options):
    options = {"device": "interpreter"} | options
    logits = snell_logits(folder, SHORT_PROMPTS, context=CONTEXT, **options)
    return deviation(logits, reference_logits(tuned, SHORT_PROMPTS))


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_agrees(tmp_path, check_deviation, case):
    family, settings = CASES[case]
    model = random_model(**settings_of(family))
    model.save_pretrained(tmp_path / "base")
    tuned = adapted(model, tmp_path / "base", **settings)
    tuned.save_pretrained(tmp_path / "adapter")
    check_deviation(error_of(tmp_path / "adapter", tuned), LIMIT)


def test_an_adapter_may_extend_the_vocabulary(tmp_path, check_deviation):
    model = random_model(**settings_of("llama"))
    model.save_pretrained(tmp_path / "base")
    model.resize_token_embeddings(70)
    tuned = adapted(model, tmp_path / "base", modules_to_save=["embed_tokens", "lm_head"])
    tuned.save_pretrained(tmp_path / "adapter")
    check_deviation(error_of(tmp_path / "adapter", tuned), LIMIT)


def test_quantising_rounds_the_model_and_not_its_adapter(tmp_path, check_deviation):
    wide = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    model = random_model(**settings_of("llama") | wide)
    model.save_pretrained(tmp_path)
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    for parameter in model.parameters():
        if parameter.dim() == 2:
            blocks = gguf.quantize(parameter.detach().numpy(), q4_0)
            parameter.data = torch.from_numpy(gguf.dequantize(blocks, q4_0))
    tuned = adapted(model, tmp_path)
    tuned.save_pretrained(tmp_path)
    check_deviation(error_of(tmp_path, tuned, quantize="q4_0", device=DEVICE), LIMIT)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"use_dora": True}),
        ("llama", {"trainable_token_indices": [1]}),
        ("qwen3_moe", {"target_parameters": ["mlp.experts.down_proj"]}),
    ],
)
def test_other_kinds_of_adapter_are_refused_by_name(tmp_path, family, settings):
    model = random_model(**settings_of(family))
    model.save_pretrained(tmp_path)
    adapted(model, tmp_path, **settings).save_pretrained(tmp_path)
    assert next(iter(settings)) in refusal(tmp_path, context=CONTEXT)
