"""Runs what was built. SNELL_BUILD_DIR says where it is, and SNELL_TEST_DEVICE where it runs."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

BUILD = Path(os.environ.get("SNELL_BUILD_DIR", Path(__file__).parents[2] / "build")).resolve()
DEVICE = os.environ.get("SNELL_TEST_DEVICE", "cpu")

whole = pytest.mark.skipif(
    os.environ.get("SNELL_TEST_MODELS") != "whole", reason="slow: set SNELL_TEST_MODELS=whole"
)


def attempt(program, *arguments, stdin=""):
    # The C++ tests keep their kernels in the same place.
    environment = {**os.environ, "SNELL_CACHE_DIR": str(BUILD / "test-cache")}
    command = [BUILD / program, *map(str, arguments)]
    return subprocess.run(command, input=stdin.encode(), capture_output=True, env=environment)


def execute(program, *arguments, stdin=""):
    result = attempt(program, *arguments, stdin=stdin)
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    return result.stdout


def refusal(model, *, context):
    """The error of a model that must not load."""
    result = attempt("print_logits", model, "interpreter", "f32", "none", context, stdin="0\n")
    assert result.returncode == 1
    return result.stderr.decode()


def snell_json(*arguments, stdin=""):
    return json.loads(execute("snell", *arguments, "--json", stdin=stdin))


def snell_logits(folder, prompts, *, context, dtype="f32", quantize="none", device=DEVICE):
    """The logits that follow each prompt."""
    lines = "".join(" ".join(map(str, prompt)) + "\n" for prompt in prompts)
    raw = execute("print_logits", folder, device, dtype, quantize, context, stdin=lines)
    return torch.frombuffer(bytearray(raw), dtype=torch.float32).reshape(len(prompts), -1)


@torch.no_grad()
def reference_logits(model, prompts):
    return torch.stack([model(torch.tensor([prompt])).logits[0, -1].float() for prompt in prompts])


def deviation(logits, expected):
    """The largest error, as a share of the largest logit."""
    return ((logits - expected).abs().max() / expected.abs().max()).item()
