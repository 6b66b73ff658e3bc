"""Times the prefill of Llama 3 8B's shapes in Snell and under Inductor, in turns, on one GPU."""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

import torch
import torch.nn.functional as F
from kernels import replayed
from torch import Tensor
from workloads import rms_norm

MODEL = Path(__file__).parent / "llama-3-8b"
CONFIG = json.loads((MODEL / "config.json").read_text())
WIDTH, HIDDEN = CONFIG["hidden_size"], CONFIG["intermediate_size"]
HEAD = WIDTH // CONFIG["num_attention_heads"]
KV_WIDTH = HEAD * CONFIG["num_key_value_heads"]


def random(*shape: int) -> Tensor:
    x: Tensor = torch.randn(shape, device="cuda") * shape[-1] ** -0.5
    return x.bfloat16()


def layer(x: Tensor, angles: Tensor, cache: Tensor, gains: Tensor, weights: list[Tensor]) -> Tensor:
    """The projections that share an input are joined, as they are in tuned PyTorch code."""

    def rotate(heads: Tensor) -> Tensor:
        return heads * angles[0] + heads.roll(HEAD // 2, -1) * angles[1]

    tokens = len(x)
    joined = torch.split(rms_norm(x, gains[0]) @ weights[0].T, [WIDTH, KV_WIDTH, KV_WIDTH], -1)
    q, k, v = (part.reshape(tokens, -1, HEAD).transpose(0, 1)[None] for part in joined)
    cache[0], cache[1] = rotate(k), v
    mixed = F.scaled_dot_product_attention(
        rotate(q), cache[0], cache[1], is_causal=True, enable_gqa=True
    )
    x = x + mixed[0].transpose(0, 1).flatten(1) @ weights[1].T
    gate, up = (rms_norm(x, gains[1]) @ weights[2].T).chunk(2, -1)
    result: Tensor = x + (F.silu(gate) * up) @ weights[3].T
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[1] / "build")
    arguments = parser.parse_args()
    tokens = arguments.tokens

    shapes = [(WIDTH + 2 * KV_WIDTH, WIDTH), (WIDTH, WIDTH), (2 * HIDDEN, WIDTH), (WIDTH, HIDDEN)]
    gains = torch.ones(2, WIDTH, device="cuda").bfloat16()
    layers = [
        (random(2, 1, KV_WIDTH // HEAD, tokens, HEAD), [random(*shape) for shape in shapes])
        for _ in range(CONFIG["num_hidden_layers"])
    ]
    compiled = torch.compile(layer, dynamic=False)

    def model(x: Tensor, angles: Tensor) -> Tensor:
        for cache, weights in layers:
            x = compiled(x, angles, cache, gains, weights)
        return x

    inputs = [random(tokens, WIDTH), (random(2, tokens, HEAD) * HEAD**0.5).cos()]
    model(*inputs)
    peer = replayed(model, [inputs], 1)
    command = [arguments.build / "snell", "bench", MODEL, "--random-weights", "--json"]
    command += [
        "--device",
        "cuda",
        "--no-libraries",
        "--prompt-tokens",
        str(tokens),
        "--max-tokens",
        "1",
    ]
    for _ in range(2):
        theirs = statistics.median(peer() for _ in range(4))
        speed = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        ours = tokens / speed["prefill_tokens_per_second"]
        print(f"Snell {1e3 * ours:.1f} ms, Inductor {1e3 * theirs:.1f} ms: {theirs / ours:.2f}×")


if __name__ == "__main__":
    main()
