"""GPT-2's loss twice over, from the same weights: as a PyTorch module, and as a Snell graph.

Both keep the weights and the residual stream in f32, and take products in bf16, as autocast does.
"""

from dataclasses import dataclass

import snell
import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Config:
    layers: int = 12
    width: int = 768
    heads: int = 12
    length: int = 1024
    batch: int = 8
    #: GPT-2's 50,257, padded as is usual, since cuBLAS is slow on unaligned sizes.
    words: int = 50304


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attend, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.attend(self.attention_norm(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(mixed.transpose(1, 2).flatten(2))
        hidden = functional.gelu(self.up(self.mlp_norm(x)), approximate="tanh")
        return x + self.down(hidden)  # type: ignore[no-any-return]


class Gpt2(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.words = nn.Parameter(torch.empty(config.words, config.width))
        self.positions = nn.Parameter(torch.empty(config.length, config.width))
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.layers)))
        self.norm = nn.LayerNorm(config.width)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(ids.device.type, torch.bfloat16):
            x = self.blocks(functional.embedding(ids, self.words) + self.positions)
            logits = functional.linear(self.norm(x), self.words)
            return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def graph_loss(
    config: Config, weights: dict[str, snell.Tensor], ids: snell.Tensor, targets: snell.Tensor
) -> snell.Tensor:
    def half(x: snell.Tensor) -> snell.Tensor:
        return snell.to(x, snell.DType.BF16)

    def linear(name: str, x: snell.Tensor) -> snell.Tensor:
        return snell.linear(half(x), half(weights[f"{name}.weight"]), half(weights[f"{name}.bias"]))

    def norm(name: str, x: snell.Tensor) -> snell.Tensor:
        weight, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return snell.layer_norm(x, [config.width], weight, bias)

    x = snell.embedding(ids, weights["words"]) + weights["positions"]
    for layer in range(config.layers):
        block = f"blocks.{layer}"
        parts = snell.chunk(linear(f"{block}.attend", norm(f"{block}.attention_norm", x)), 3, -1)
        q, k, v = (snell.transpose(snell.unflatten(p, -1, [config.heads, -1]), 1, 2) for p in parts)
        mixed = snell.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(f"{block}.mix", snell.flatten(snell.transpose(mixed, 1, 2), 2))
        hidden = snell.gelu(linear(f"{block}.up", norm(f"{block}.mlp_norm", x)), "tanh")
        x = x + linear(f"{block}.down", hidden)
    logits = snell.linear(half(norm("norm", x)), half(weights["words"]))
    wide = snell.to(snell.flatten(logits, 0, 1), snell.DType.F32)
    return snell.cross_entropy(wide, snell.flatten(targets))
