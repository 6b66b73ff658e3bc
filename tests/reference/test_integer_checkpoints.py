"""AWQ, GPTQ and compressed-tensors: single matrices, whole models, and damaged checkpoints."""

import numpy as np
import pytest
import torch
from checkpoints import random_model, random_prompts
from harness import DEVICE, deviation, execute, reference_logits, snell_logits, whole
from integer_formats import Awq, Compressed, Gptq, quantize_folder, save
from transformers import AutoModelForCausalLM

INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
FP8 = {"type": "float", "num_bits": 8}
BLOCKS = {"strategy": "block", "block_structure": [24, 64]}
UNEVEN = {"symmetric": False}
WRITERS = {
    "awq": Awq(),
    "awq-rows": Awq(group_size=-1),
    **{f"gptq-{bits}": Gptq(bits) for bits in (2, 3, 4, 8)},
    "gptq-v2": Gptq(checkpoint_format="gptq_v2"),
    "gptq-order": Gptq(desc_act=True),
    "gptq-short-last-group": Gptq(group_size=64, desc_act=True),
    "gptq-odd-groups": Gptq(3, group_size=40, desc_act=True),
    "packed": Compressed(weights=INT4),
    "packed-zeros": Compressed(weights=INT4 | UNEVEN | {"group_size": 16}),
    "packed-order": Compressed(weights=INT4 | UNEVEN | {"actorder": "group"}),
    "packed-3": Compressed(weights=INT4 | UNEVEN | {"num_bits": 3}),
    "packed-8-rows": Compressed(weights=UNEVEN | {"strategy": "channel"}),
    "packed-tensor": Compressed(weights=UNEVEN | {"num_bits": 4, "strategy": "tensor"}),
    "bytes-rows": Compressed("int-quantized", {"strategy": "channel"}),
    "bytes-4": Compressed("int-quantized", INT4 | UNEVEN),
    "bytes-blocks": Compressed("int-quantized", BLOCKS | UNEVEN),
    "fp8-groups": Compressed("float-quantized", INT4 | FP8),
    "fp8-blocks": Compressed("float-quantized", FP8 | BLOCKS),
    "mxfp8": Compressed("mxfp8-quantized", INT4 | FP8 | {"scale_dtype": "torch.uint8"}),
}
SHAPE = (32, 96)


def load(folder, config, *layers, shape=SHAPE, device="interpret"):
    """The values of the layers, one below another."""
    tensors = {f"{i}.{key}": x for i, layer in enumerate(layers) for key, x in layer.items()}
    save(folder, tensors, {"quantization_config": config})
    raw = execute("print_weights", folder / "model.safetensors", device, "load", "none", *shape)
    return np.frombuffer(raw, dtype=np.float32).reshape(-1, shape[1])


@pytest.mark.parametrize("case", WRITERS)
def test_two_stacked_matrices_have_exactly_their_values(tmp_path, case):
    layers, values = zip(*(WRITERS[case](SHAPE, seed) for seed in (0, 1)), strict=True)
    np.testing.assert_array_equal(
        load(tmp_path, WRITERS[case].config(), *layers), torch.cat(values)
    )


@whole
@pytest.mark.parametrize("case", ["awq", "gptq-3", "gptq-order", "packed-zeros"])
def test_a_matrix_that_is_converted_in_several_runs_has_its_values(tmp_path, case):
    shape = (8224, 2048)
    layer, values = WRITERS[case](shape, 0)
    found = load(tmp_path, WRITERS[case].config(), layer, shape=shape, device=DEVICE)
    assert np.array_equal(found, values)


def test_a_layer_may_have_any_of_the_schemes_that_the_settings_list(tmp_path):
    overrides = {r"+:.*\.1\..*": {"bits": 8, "group_size": -1}, r"-:.*\.2\..*": {}}
    gptq = Gptq().config() | {"dynamic": overrides}
    mixed = WRITERS["packed-order"].config() | {"format": "mixed-precision"}
    mixed["config_groups"]["1"] = WRITERS["fp8-blocks"].config()["config_groups"]["0"]
    for config, writer in [
        (gptq, Gptq()),
        (gptq, Gptq(8, group_size=-1)),
        (mixed, WRITERS["packed-order"]),
        (mixed, WRITERS["fp8-blocks"]),
    ]:
        layer, values = writer(SHAPE, 0)
        np.testing.assert_array_equal(load(tmp_path, config, layer), values)


def with_first(value):
    return lambda x: torch.cat([x.new_tensor([value]), x[1:]])


@pytest.mark.parametrize(
    ("case", "name", "change", "message"),
    [
        ("awq", "scales", None, "has no tensor '0.scales'"),
        ("awq", "qzeros", None, "has no tensor '0.qzeros'"),
        ("awq", "qweight", torch.t, r"0.qweight' has shape \[4, 96\].* need \[96, 4\]"),
        ("awq", "qweight", torch.Tensor.short, "0.qweight' has dtype i16"),
        ("awq", "scales", lambda x: x[:2], r"0.scales' has shape \[2, 32\].* need \[3, 32\]"),
        ("gptq-4", "qzeros", torch.t, r"0.qzeros' has shape \[4, 3\]"),
        ("gptq-4", "scales", torch.Tensor.int, "scales must be floats"),
        ("gptq-4", "g_idx", with_first(3), "column 0 in group 3, but there are 3 groups"),
        ("gptq-4", "g_idx", with_first(-1), "column 0 in group -1"),
        ("gptq-4", "g_idx", with_first(1), "more than 32 columns in group 1"),
        ("gptq-4", "g_idx", lambda x: x[1:], r"0.g_idx' has shape \[95\]"),
        ("gptq-order", "g_idx", None, "has no tensor '0.g_idx'"),
        ("packed-order", "weight_g_idx", None, "has no tensor '0.weight_g_idx'"),
        ("packed-zeros", "weight_zero_point", None, "has no tensor '0.weight_zero_point'"),
        ("packed-tensor", "weight_zero_point", with_first(-9), "does not fit in 4 bits"),
        ("packed", "weight_shape", with_first(5), r"0.weight_shape' is \[5, 96\]"),
        ("packed", "weight_scale", lambda x: x[:, :1], r"0.weight_scale' has shape \[32, 1\]"),
        ("bytes-rows", "weight_scale", None, "has no tensor '0.weight_scale'"),
        ("bytes-rows", "weight", torch.Tensor.half, "for quantised weights, but they are f16"),
    ],
)
def test_a_damaged_layer_is_refused_with_the_cause(tmp_path, case, name, change, message):
    layer, _ = WRITERS[case](SHAPE, 0)
    tensor = layer.pop(name)
    if change:
        layer[name] = change(tensor)
    with pytest.raises(AssertionError, match=f"model.safetensors.*{message}"):
        load(tmp_path, WRITERS[case].config(), layer)


@pytest.mark.parametrize(
    ("writer", "config", "message"),
    [
        (Gptq(), None, "config.json has no quantization_config"),
        (Gptq(), Awq().config(), "0.qweight' has shape"),
        (Gptq(), Gptq(8).config(), "0.qweight' has shape"),
        (WRITERS["packed"], Gptq().config(), "no compressed-tensors scheme"),
        (
            Gptq(group_size=64),
            Gptq(group_size=64).config() | {"dynamic": {"0": {"group_size": 48}}},
            "fits both the blocks of 1 x 64 and those of 1 x 48",
        ),
    ],
)
def test_tensors_that_the_settings_do_not_explain_are_refused(tmp_path, writer, config, message):
    with pytest.raises(AssertionError, match=message):
        load(tmp_path, config, writer(SHAPE, 0)[0])


SIZES = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
GATED = SIZES | {"intermediate_size": 96, "num_key_value_heads": 1, "pad_token_id": 0}
MODELS = {
    "qwen2": GATED,
    "phi3": GATED,
    "mixtral": GATED | {"num_local_experts": 3},
    "gpt2": SIZES,
}


def quantised_model(folder, family, case):
    """The checkpoint's path, and the model in transformers with the values that it means."""
    random_model(family, **MODELS[family]).save_pretrained(folder / "plain")
    quantize_folder(folder / "plain", folder / "quantised", WRITERS[case])
    return folder / "quantised", AutoModelForCausalLM.from_pretrained(folder / "plain")


@pytest.mark.parametrize(
    ("family", "case", "device", "dtype"),
    [
        ("qwen2", "awq", "interpreter", "f32"),
        ("qwen2", "bytes-rows", "interpreter", "f32"),
        ("phi3", "packed-order", "paged", "f32"),
        ("mixtral", "gptq-order", "interpreter", "f32"),
        ("gpt2", "gptq-3", "interpreter", "f32"),
        *(pytest.param("qwen2", case, DEVICE, "f16", marks=whole) for case in WRITERS),
        pytest.param("mixtral", "gptq-order", DEVICE, "f16", marks=whole),
        pytest.param("mixtral", "gptq-order", DEVICE, "f32", marks=whole),
        pytest.param("phi3", "awq", DEVICE, "f32", marks=whole),
    ],
)
def test_a_models_logits_agree(tmp_path, check_deviation, family, case, device, dtype):
    folder, model = quantised_model(tmp_path, family, case)
    prompts = random_prompts(64, *([1, 40] if device == DEVICE else [3]))
    logits = snell_logits(folder, prompts, context=64, device=device, dtype=dtype)
    limit = 2e-5 if dtype == "f32" else 1e-2
    check_deviation(deviation(logits, reference_logits(model, prompts)), limit)
