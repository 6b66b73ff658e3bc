"""Writes random matrices as AWQ, GPTQ and compressed-tensors store integers.

Each writer takes a shape and a seed, and gives a layer's tensors and the f32 values that they mean.
"""

import json
from dataclasses import dataclass, field

import numpy as np
import torch
from safetensors.torch import load_file, save_file


def words(numbers, bits):
    """Packs each row into i32, from the low bits up."""
    stream = (numbers.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(numbers), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)])
    packed = np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little"))
    return torch.from_numpy(packed.view(np.int32))


def random_groups(shape, bits, group_size, is_ordered, seed):
    """Codes, zero points and scales, with each column's group, and the values."""
    torch.manual_seed(seed)
    rows, columns = shape
    groups = torch.arange(columns) // (columns if group_size == -1 else group_size)
    grid = (rows, int(groups[-1]) + 1)
    if is_ordered:
        groups = groups[torch.randperm(columns)]
    codes, zeros = torch.randint(1 << bits, shape), torch.randint(1 << bits, grid)
    scales = ((1 + torch.rand(grid)) * 2 / (1 << bits) / columns**0.5).half()
    values = (codes - zeros[:, groups]) * scales[:, groups].float()
    return codes, zeros, scales, groups.int(), values


@dataclass
class Awq:
    group_size: int = 32

    def config(self):
        settings = {"bits": 4, "group_size": self.group_size, "zero_point": True, "version": "gemm"}
        return {"quant_method": "awq"} | settings

    def __call__(self, shape, seed):
        codes, zeros, scales, _, values = random_groups(shape, 4, self.group_size, False, seed)

        def interleaved(x):
            return words(x.T.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1), 4)

        tensors = {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}
        return tensors, values


@dataclass
class Gptq:
    bits: int = 4
    group_size: int = 32
    desc_act: bool = False
    checkpoint_format: str = "gptq"

    def config(self):
        return {"quant_method": "gptq", "sym": False} | vars(self)

    def __call__(self, shape, seed):
        bits = self.bits
        codes, zeros, scales, groups, values = random_groups(
            shape, bits, self.group_size, self.desc_act, seed
        )
        if self.checkpoint_format == "gptq_v2":
            qzeros = words(zeros.T, bits)
        elif bits == 3:
            qzeros = words((zeros.T - 1) % 8, bits)
        else:
            qzeros = words(zeros.T, bits) - words(torch.ones_like(zeros.T), bits)
        tensors = {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T}
        return tensors | {"g_idx": groups}, values


@dataclass
class Compressed:
    """The library itself packs the tensors and gives their values."""

    format: str = "pack-quantized"
    weights: dict = field(default_factory=dict)

    def config(self):
        group = {"targets": ["re:.*_proj$"], "weights": self.weights}
        settings = {"format": self.format, "config_groups": {"0": group}, "ignore": ["lm_head"]}
        return {"quant_method": "compressed-tensors"} | settings

    def __call__(self, shape, seed):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
        from compressed_tensors.quantization.utils import calculate_qparams

        torch.manual_seed(seed)
        matrix = (torch.randn(shape) + 0.2) / shape[1] ** 0.5
        arguments = QuantizationArgs(**self.weights | {"actorder": None})
        tile = {
            "tensor": shape,
            "channel": (1, shape[1]),
            "group": (1, arguments.group_size),
            "block": arguments.block_structure,
        }[arguments.strategy]
        low, high = (
            sign * torch.max_pool2d(sign * matrix[None], tile, ceil_mode=True)[0]
            for sign in (-1, 1)
        )
        scale, zero = calculate_qparams(low, high, arguments)
        if arguments.strategy == "tensor":
            scale, zero = scale.flatten(), zero.flatten()
        scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
        compressor = BaseCompressor.get_value_from_registry(self.format)
        state = {"weight": matrix, "weight_scale": scale, "weight_zero_point": zero}
        tensors = compressor.compress(state, scheme)
        values = compressor.decompress(tensors, scheme)["weight"].float()
        if self.weights.get("actorder") != "group":
            return tensors, values

        # The library wrote such checkpoints once, and no longer does.
        from compressed_tensors.compressors.pack_quantized import helpers

        order = torch.randperm(shape[1])
        codes = helpers.unpack_from_int32(tensors["weight_packed"], arguments.num_bits, shape)
        tensors["weight_packed"] = helpers.pack_to_int32(codes[:, order], arguments.num_bits)
        tensors["weight_g_idx"] = (order // arguments.group_size).int()
        return tensors, values[:, order]


def save(folder, tensors, settings):
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))


def quantize_folder(plain, folder, writer):
    """Replaces the matrices in the layers of `plain` by the values of random quantised ones, and
    saves the model with those in `folder`."""
    tensors = load_file(plain / "model.safetensors")
    settings = json.loads((plain / "config.json").read_text())
    stored = dict(tensors)
    for seed, (name, matrix) in enumerate(tensors.items()):
        if matrix.dim() == 1 or name.count(".") < 3 or name.endswith(".gate.weight"):
            continue
        turned = torch.t if settings["model_type"] == "gpt2" else torch.clone
        own, values = writer(turned(matrix).shape, seed)
        tensors[name] = turned(values)
        del stored[name]
        stored |= {name.removesuffix("weight") + key: x for key, x in own.items()}
    save(plain, tensors, settings)
    folder.mkdir()
    save(folder, stored, settings | {"quantization_config": writer.config()})
