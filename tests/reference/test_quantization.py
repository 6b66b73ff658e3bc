"""Each weight format against the library that defines it."""

import checkpoints
import gguf
import numpy as np
import pytest
import torch
from harness import DEVICE, deviation, execute, reference_logits, snell_logits, whole
from safetensors.torch import save_file

PLAIN = ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "mxfp4"]
GGML = [*PLAIN, "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"]
CODEBOOKS = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
RARER_TYPES = [*CODEBOOKS, "tq1_0", "tq2_0", "nvfp4"]
GGML += RARER_TYPES
DEVICES = ["interpret", pytest.param(DEVICE, marks=whole)]
FP8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def values_of(file, device, *arguments):
    return np.frombuffer(execute("print_weights", file, device, *arguments), dtype=np.float32)


@pytest.fixture
def snell(tmp_path):
    """Saves the tensors, and gives what print_weights makes of them."""

    def run(tensors, *arguments, device="interpret"):
        file = tmp_path / "model.safetensors"
        save_file({name: torch.as_tensor(x).contiguous() for name, x in tensors.items()}, file)
        return values_of(file, device, *arguments)

    return run


def ggml_type(name):
    return gguf.GGMLQuantizationType[name.upper()]


def ggml_values(blocks, name):
    with np.errstate(all="ignore"):
        return gguf.dequantize(blocks, ggml_type(name))


def assert_same_bits(values, expected):
    expected = np.asarray(expected).ravel()
    numbers = ~np.isnan(expected)
    assert np.array_equal(np.isnan(values), ~numbers)
    np.testing.assert_array_equal(
        values.view(np.uint32)[numbers], expected.view(np.uint32)[numbers]
    )


def assert_close(values, expected, roundings):
    np.testing.assert_allclose(values, np.asarray(expected).ravel(), rtol=roundings * 2.0**-24)


def weights(*shape, seed=0):
    """Normal, with a spread of sizes from one run of 16 to the next."""
    random = torch.Generator().manual_seed(seed)
    sizes = 0.5 + torch.rand(*shape[:-1], -(-shape[-1] // 16), generator=random)
    return torch.randn(shape, generator=random) * sizes.repeat_interleave(16, -1)[..., : shape[-1]]


def write_gguf(file, tensors, name):
    writer = gguf.GGUFWriter(file, "llama")
    for key, blocks in tensors.items():
        writer.add_tensor(key, blocks, raw_dtype=ggml_type(name))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def without_sign_bits(blocks, name):
    """The scales of ggml's NVFP4 have seven bits."""
    if name == "nvfp4":
        blocks.reshape(-1, 36)[:, :4] &= 127
    return blocks


def test_every_type_that_gguf_dequantises_is_tested():
    assert {kind.name.lower() for kind in gguf.quants._type_traits} == {*GGML, "bf16"}


@pytest.mark.parametrize("name", GGML)
def test_random_blocks_have_the_values_that_gguf_gives(snell, name):
    count, size = gguf.GGML_QUANT_SIZES[ggml_type(name)]
    blocks = np.random.default_rng(0).integers(256, size=(4096 // count, size), dtype=np.uint8)
    if name == "mxfp4":
        blocks[:, 0] = [
            *range(64),
            *range(192, 256),
        ]  # Subnormal scales, and products that overflow.
    blocks = without_sign_bits(blocks, name).reshape(4, -1)
    assert_same_bits(snell({"weight": blocks}, "read", name), ggml_values(blocks, name))


@pytest.mark.parametrize("name", ["iq1_m", *CODEBOOKS[2:]])
def test_every_entry_of_a_codebook_is_ggmls(snell, name):
    kind = gguf.quants._type_traits[ggml_type(name)]
    entries, width = kind.grid_shape
    codes = np.arange(entries).reshape(-1, 256 // width)
    low, high = codes.astype(np.uint8), codes >> 8

    def packed(bits):
        stream = (high[..., None] >> np.arange(bits) & 1).reshape(len(high), -1)
        return np.packbits(stream, axis=1, bitorder="little")

    fields = {
        "iq1_m": {0: low, 32: packed(4)},
        "iq2_xxs": {2 + 8 * i: low[:, 4 * i : 4 * i + 4] for i in range(8)},
        "iq2_xs": {2: codes.astype(np.uint16).view(np.uint8)},
        "iq2_s": {2: low, 66: packed(2)},
        "iq3_xxs": {2: low},
        "iq3_s": {2: low, 66: packed(1)},
    }[name]
    blocks = np.full((len(codes), kind.type_size), 0x33, np.uint8)
    for at, field in fields.items():
        blocks[:, at : at + field.shape[1]] = field
    expected = ggml_values(blocks, name)
    assert len(np.unique(np.abs(expected).reshape(-1, width), axis=0)) >= entries // 2
    assert_same_bits(snell({"weight": blocks}, "read", name), expected)


@whole
@pytest.mark.parametrize("name", GGML)
def test_every_scale_loads_from_a_gguf_file(tmp_path, name):
    _, size = gguf.GGML_QUANT_SIZES[ggml_type(name)]
    random = np.random.default_rng(0)
    pairs = np.stack([random.permutation(1 << 16) for _ in range(0, size, 2)], 1).astype(np.uint16)
    blocks = pairs.view(np.uint8)[:, :size].reshape(-1, 4 * size)
    blocks = np.concatenate([blocks, blocks[:16]])  # More rows than are converted at once.
    write_gguf(tmp_path / "model.gguf", {"0.weight": without_sign_bits(blocks, name)}, name)
    expected = ggml_values(blocks, name)
    values = values_of(tmp_path / "model.gguf", DEVICE, "load", "none", *expected.shape)
    assert_same_bits(values, expected)


def test_experts_load_from_a_gguf_file_one_after_another_in_their_own_format(tmp_path):
    blocks = np.random.default_rng(0).integers(256, size=(2, 2, 4, 2 * 144), dtype=np.uint8)
    write_gguf(tmp_path / "model.gguf", {"0.weight": blocks[0], "1.weight": blocks[1]}, "q4_k")
    values = values_of(tmp_path / "model.gguf", "interpret", "load", "q4_0", 2, 4, 512)
    assert_same_bits(values, ggml_values(blocks, "q4_k"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", PLAIN)
def test_rounding_is_ggmls(snell, name, device):
    matrix = weights(6 if device == "interpret" else 600, 256).numpy()
    matrix[0, :32] = 0
    matrix[1] = np.round(4 * matrix[1]) / 4  # Ties between codes.
    matrix[2, :64] = np.tile([9, -9, 1, -2], 16) * np.repeat([1, -1], 32)  # Ties for the largest.
    matrix[3] = np.abs(matrix[3]) + 1
    matrix[4] *= 1e-5  # Subnormal scales.
    expected = ggml_values(gguf.quantize(matrix, ggml_type(name)), name)
    assert_close(snell({"weight": matrix}, "round", name, device=device), expected, 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "limit"),
    [("q2_k", 0.36), ("q3_k", 0.19), ("q4_k", 0.09), ("q5_k", 0.045), ("q6_k", 0.023)]
    + [("iq4_nl", 0.092), ("iq4_xs", 0.092)],
)
def test_the_formats_that_llama_cpp_fits_have_the_error_of_their_bits(snell, name, limit, device):
    matrix = weights(4, 512).numpy()
    matrix[0, :288] = 0
    matrix[1, :32] += 4
    error = snell({"weight": matrix}, "round", name, device=device) - matrix.ravel()
    assert not error[:288].any()
    assert limit / 1.5 < np.linalg.norm(error) / np.linalg.norm(matrix) < limit


def tile_scales(matrix, tile, largest):
    """One for each tile, and those spread over the matrix."""
    rows, columns = (side or size for side, size in zip(tile, matrix.shape, strict=True))
    grid = torch.nn.functional.max_pool2d(matrix.abs()[None], (rows, columns), ceil_mode=True)[0]
    grid = grid / largest
    spread = grid.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return grid, spread[: matrix.shape[0], : matrix.shape[1]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "tile"),
    [("fp8_e4m3", ()), ("fp8_e4m3", (0, 0)), ("fp8_e4m3", (4, 16)), ("fp8_e5m2", ())],
)
def test_fp8_rounding_is_pytorchs(snell, name, tile, device):
    matrix = weights(10, 40)
    _, scales = tile_scales(matrix, tile or (1, 0), torch.finfo(FP8[name]).max)
    expected = (matrix / scales).to(FP8[name]).float() * scales
    assert_close(snell({"weight": matrix}, "round", name, *tile, device=device), expected, 0)


PRESETS = {
    "FP8": ((0, 0), "float-quantized"),
    "FP8_DYNAMIC": ((1, 0), "float-quantized"),
    "FP8_BLOCK": ((128, 128), "float-quantized"),
    "MXFP4A16": ((1, 32), "mxfp4-pack-quantized"),
    "NVFP4A16": ((1, 16), "nvfp4-pack-quantized"),
}


def compress(matrix, preset):
    """What compressed-tensors stores, and the values that it means by that, in f32."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    tile, layout = PRESETS[preset]
    largest, _ = tile_scales(matrix, tile, 1)
    overall = generate_gparam(matrix.min(), matrix.max()) if preset == "NVFP4A16" else None
    scale, zero = calculate_qparams(-largest, largest, scheme.weights, overall)
    state = {"weight": matrix, "weight_scale": scale.flatten() if preset == "FP8" else scale}
    if overall is not None:
        state["weight_global_scale"] = overall
    stored = BaseCompressor.get_value_from_registry(layout).compress(state, scheme)
    return stored, fake_quantize(
        matrix, state["weight_scale"], zero, scheme.weights, global_scale=overall
    )


def named(*modules):
    return {f"{i}.{key}": x for i, tensors in enumerate(modules) for key, x in tensors.items()}


@pytest.mark.parametrize("device", ["interpret", DEVICE])
def test_nvfp4_rounding_is_that_of_compressed_tensors(snell, device):
    matrix = weights(8, 128)
    matrix[0, :16] = 0
    matrix[1, :16] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]).repeat(2)  # Ties.
    matrix[1, 8:16] *= -1
    matrix[2, 0] = 6 * 448 / 256  # Makes the tensor's scale a power of two, so those stay ties.
    values = snell({"weight": matrix}, "round", "nvfp4", device=device)
    assert_close(values, compress(matrix, "NVFP4A16")[1], 0)


@pytest.mark.parametrize(
    ("preset", "shape", "roundings"),
    [
        ("FP8", (5, 24), 0),
        ("FP8_DYNAMIC", (5, 24), 0),
        ("FP8_BLOCK", (130, 136), 0),
        ("MXFP4A16", (5, 96), 0),
        ("NVFP4A16", (5, 96), 5),
    ],
)
def test_what_compressed_tensors_stores_loads(snell, preset, shape, roundings):
    stored, expected = zip(
        *(compress(weights(*shape, seed=i), preset) for i in (0, 1)), strict=True
    )
    assert_close(snell(named(*stored), "load", "none", *shape), torch.cat(expected), roundings)


def test_fp8_experts_with_inverse_scales_by_ragged_blocks_load(snell):
    codes = (100 * weights(2, 129, 130)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = weights(2, 2, 2, seed=1).abs().bfloat16()
    spread = scales.float().repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :129, :130]
    values = snell(
        named({"weight": codes, "weight_scale_inv": scales}), "load", "none", 2, 129, 130
    )
    assert_close(values, codes.float() * spread, 0)


def test_modelopts_nvfp4_loads(snell):
    # Its tensors are those of compressed-tensors by other names, but its scale multiplies.
    stored, expected = compress(weights(5, 96), "NVFP4A16")
    stored["weight"] = stored.pop("weight_packed")
    stored["weight_scale_2"] = 1 / stored.pop("weight_global_scale")[0]
    assert_close(snell(named(stored), "load", "none", 5, 96), expected, 5)


def test_gpt_osss_experts_load_as_in_transformers(snell):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks = torch.randint(256, (2, 5, 3, 16), dtype=torch.uint8)
    scales = torch.randint(110, 140, (2, 5, 3), dtype=torch.uint8)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    assert_close(
        snell({"0_blocks": blocks, "0_scales": scales}, "load", "none", 2, 5, 96), expected, 0
    )


@whole
@pytest.mark.parametrize("name", ["q4_0", "nvfp4"])
def test_a_large_matrix_is_quantised_at_load_as_if_whole(snell, name):
    matrix = weights(8200, 2048).bfloat16()
    at_once = snell({"weight": matrix}, "round", name, device=DEVICE)
    assert_close(snell({"0.weight": matrix}, "load", name, 8200, 2048, device=DEVICE), at_once, 0)


@pytest.mark.parametrize(
    ("preset", "quantize", "device"),
    [
        ("FP8_BLOCK", "none", "interpreter"),
        pytest.param("FP8_BLOCK", "none", DEVICE, marks=whole),
        pytest.param("MXFP4A16", "none", DEVICE, marks=whole),
        pytest.param("NVFP4A16", "none", DEVICE, marks=whole),
        pytest.param("NVFP4A16", "nvfp4", DEVICE, marks=whole),
        pytest.param("FP8_DYNAMIC", "fp8", DEVICE, marks=whole),
    ],
)
def test_a_quantised_models_logits_agree(tmp_path, check_deviation, preset, quantize, device):
    """Without `quantize` the checkpoint is quantised, and with it Snell does the same at load."""
    from compressed_tensors.quantization import QuantizationConfig

    sizes = {"hidden_size": 32, "intermediate_size": 160, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    model = checkpoints.random_model("llama", vocab_size=64, **sizes, **heads)
    model.save_pretrained(tmp_path)
    tensors = model.state_dict()
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2:
            stored, parameter.data = compress(tensors.pop(name), preset)
            tensors |= {name.removesuffix("weight") + key: x for key, x in stored.items()}
    if quantize == "none":
        save_file(tensors, tmp_path / "model.safetensors")
        config = QuantizationConfig(config_groups={preset: ["Linear"]}, format=PRESETS[preset][1])
        model.config.quantization_config = config.model_dump(mode="json")
        model.config.save_pretrained(tmp_path)
    prompts = checkpoints.random_prompts(64, 3)
    logits = snell_logits(tmp_path, prompts, context=8, quantize=quantize, device=device)
    check_deviation(deviation(logits, reference_logits(model, prompts)), 2e-5)


@whole
@pytest.mark.parametrize("name", RARER_TYPES)
def test_a_model_of_random_blocks_agrees(tmp_path, check_deviation, name):
    count, size = gguf.GGML_QUANT_SIZES[ggml_type(name)]
    random = np.random.default_rng(0)
    pool = without_sign_bits(random.integers(256, size=(1 << 14, size), dtype=np.uint8), name)
    if name == "nvfp4":
        pool[:, :4] &= 15
    pool = pool[np.abs(ggml_values(pool, name)).max(1) < 0.25]

    def encode(tensor):
        blocks = random.choice(pool, tensor.numel() // count).reshape(*tensor.shape[:-1], -1)
        tensor.data.copy_(torch.from_numpy(ggml_values(blocks, name)))
        return blocks, ggml_type(name)

    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "norm_topk_prob": True}
    model = checkpoints.random_model("qwen3_moe", vocab_size=64, **sizes, **heads, **experts)
    checkpoints.write_gguf(model, tmp_path / "model.gguf", encode=encode)
    prompts = checkpoints.random_prompts(64, 1, 40)
    logits = snell_logits(tmp_path / "model.gguf", prompts, context=64, dtype="f16")
    check_deviation(deviation(logits, reference_logits(model, prompts)), 1e-2)


CODES = torch.zeros(4, 64).to(torch.float8_e4m3fn)
PAIRS = torch.zeros(4, 32, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([{"weight": CODES}], "0.weight_scale"),
        ([{"weight": CODES, "weight_scale": torch.ones(3)}], r"0.weight_scale' has shape \[3\]"),
        ([{"weight": CODES, "weight_scale": PAIRS}], "scales must be floats"),
        ([{"weight": CODES.view(torch.int8)}], "weights must be floats"),
        ([{"weight_packed": PAIRS.int(), "weight_scale": torch.ones(4, 1)}], "has dtype i32"),
        ([{"weight_packed": PAIRS, "weight_scale": CODES[:, :4]}], "0.weight_global_scale"),
        ([{"weight": CODES.float(), "pre_quant_scale": torch.ones(64)}], "pre_quant_scale"),
        ([{"weight": CODES.float()}, {"weight": CODES, "weight_scale": torch.ones(1)}], "same way"),
    ],
)
def test_a_weight_that_cannot_be_read_is_refused_by_name(snell, modules, message):
    with pytest.raises(AssertionError, match=f"model.safetensors.*{message}"):
        snell(named(*modules), "load", "none", 4, 64)
