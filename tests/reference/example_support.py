"""Runs the examples, and makes the parts of tiny checkpoints for them."""

import json
import os
import subprocess

import pytest
import tokenizers
import torch
from harness import BUILD

WHOLE = os.environ.get("SNELL_TEST_MODELS") == "whole"
slow = pytest.mark.skipif(not WHOLE, reason="many kernels to build: needs SNELL_TEST_MODELS=whole")
published = pytest.mark.skipif(not WHOLE, reason="a download: needs SNELL_TEST_MODELS=whole")


def run(name, *arguments, status=0):
    """The example's stdout and stderr."""
    program = BUILD / f"example_{name}"
    if name in ("diffusion", "resnet", "vlm") and not program.exists():
        pytest.skip(f"{program.name} is built only where libstb-dev is installed")
    environment = {**os.environ, "SNELL_CACHE_DIR": str(BUILD / "test-cache")}
    result = subprocess.run([program, *map(str, arguments)], capture_output=True, env=environment)
    assert result.returncode == status, result.stderr.decode(errors="replace")
    return result.stdout.decode(), result.stderr.decode()


def generated(name, *arguments):
    """The text that an example generates, and its log-probability."""
    text, notes = run(name, *arguments)
    return text.removesuffix("\n"), float(notes.split("log-probability")[-1])


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


@torch.no_grad()
def randomized(model, spread=0.3):
    """The default initialisation is so small or so regular that it would hide mistakes."""
    torch.manual_seed(0)
    for name, value in model.state_dict().items():
        is_scale = value.dim() == 1 and name.endswith(("weight", "running_var"))
        if value.is_floating_point():
            value.uniform_(0.7, 1.3) if is_scale else value.normal_(0, spread)
    return model.eval()


def byte_tokenizer(*special_tokens):
    """Knows printable ASCII, the space and the newline. The special tokens follow."""
    letters = [*map(chr, range(33, 127)), "Ġ", "Ċ"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special_tokens))
    return tokenizer


def greedy_log_probability(result):
    return sum(scores.log_softmax(-1).max().item() for scores in result.scores)
