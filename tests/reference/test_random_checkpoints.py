"""A compiled Llama against transformers: shards, long prompts and number formats."""

import checkpoints
import pytest
import torch
from harness import deviation, reference_logits, snell_logits, whole
from transformers import LlamaForCausalLM

# As in tests/models, so that the kernels are compiled once. head_dim is not hidden_size / heads.
SHAPE = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 96,
    "rms_norm_eps": 1e-5,
}
CONTEXT = SHAPE["max_position_embeddings"]
F32_LIMIT = 2e-5
PROMPTS = checkpoints.random_prompts(SHAPE["vocab_size"], 1, 2, 7, 34, CONTEXT)


def random_model(**settings):
    return checkpoints.random_model("llama", **(SHAPE | settings))


def load(folder, dtype=torch.float32):
    return LlamaForCausalLM.from_pretrained(folder, dtype=dtype)


def test_f32_logits_agree(tmp_path, check_deviation):
    model = random_model()
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    logits = snell_logits(tmp_path, PROMPTS, context=CONTEXT)
    check_deviation(deviation(logits, reference_logits(model, PROMPTS)), F32_LIMIT)


def test_a_prompt_of_several_chunks_agrees(tmp_path, check_deviation):
    model = random_model(max_position_embeddings=1100)
    model.save_pretrained(tmp_path)
    prompts = checkpoints.random_prompts(SHAPE["vocab_size"], 513, 514, 1100)
    logits = snell_logits(tmp_path, prompts, context=1100)
    # A last bit of a rotary frequency counts for more at each position.
    check_deviation(deviation(logits, reference_logits(model, prompts)), 10 * F32_LIMIT)


@pytest.mark.parametrize(
    ("name", "dtype", "stored"),
    [
        pytest.param("bf16", torch.bfloat16, torch.bfloat16, id="bf16"),
        pytest.param("f16", torch.float16, torch.float32, id="f16-cast-at-load"),
    ],
)
def test_half_precision_errs_at_most_twice_as_much_as_pytorch(
    tmp_path, check_deviation, name, dtype, stored
):
    random_model().to(stored).save_pretrained(tmp_path)
    exact = reference_logits(load(tmp_path), PROMPTS)
    pytorch = deviation(reference_logits(load(tmp_path, dtype), PROMPTS), exact)
    logits = snell_logits(tmp_path, PROMPTS, context=CONTEXT, dtype=name)
    check_deviation(deviation(logits, exact), 2 * pytorch)


def through_q8_0(matrix):
    """ggml's quantize_row_q8_0_ref, and back."""
    blocks = matrix.unflatten(1, (-1, 32))
    scales = blocks.abs().amax(2, keepdim=True) / 127
    steps = blocks * (1 / scales)
    return (steps.sign() * (steps.abs() + 0.5).floor() * scales.half().float()).flatten(1)


@pytest.mark.parametrize("tied", [pytest.param(False, marks=whole), True], ids=["untied", "tied"])
def test_q8_0_agrees_with_the_same_rounding_of_the_weights(tmp_path, check_deviation, tied):
    model = random_model(tie_word_embeddings=tied)
    model.save_pretrained(tmp_path)
    unrounded = reference_logits(model, PROMPTS)
    for parameter in model.parameters():
        if parameter.dim() == 2:
            parameter.data = through_q8_0(parameter.data)
    expected = reference_logits(model, PROMPTS)
    logits = snell_logits(tmp_path, PROMPTS, context=CONTEXT, quantize="q8_0")
    # A weight that lies on a tie may round the other way.
    check_deviation(deviation(logits, expected), deviation(unrounded, expected) / 10)
