"""SNELL_TEST_DEVICE says where the tests run, and SNELL_BUILD_DIR where the command is."""

import os
from pathlib import Path

import pytest
import snell
import torch
from snell._torch.backend import compile_captured
from snell._torch.options import Options
from torch.utils._pytree import tree_leaves, tree_map_only

BUILD = Path(os.environ.get("SNELL_BUILD_DIR", Path(__file__).parents[2] / "build")).resolve()
DEVICE = os.environ.get("SNELL_TEST_DEVICE", "cpu")

needs_cuda = pytest.mark.skipif(DEVICE == "cpu", reason="needs SNELL_TEST_DEVICE=cuda")

# Eager's f32 convolutions are the reference, so they must not be rounded.
torch.backends.cudnn.allow_tf32 = False


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def tensor(values, **options):
    return torch.tensor(values, device=DEVICE, **options)


def strictly(function, **arguments):
    """Compiles all of a function, with nothing left to PyTorch."""
    options = {"fallback": False}
    return torch.compile(function, backend="snell", fullgraph=True, options=options, **arguments)


def interpreted(function, dynamic=False, fallback=False):
    """Runs on the CPU in the reference interpreter, which builds no kernel."""
    options = Options(fallback=fallback, interpret=True)
    return torch.compile(
        function,
        backend=lambda module, inputs: compile_captured(module, inputs, options),
        fullgraph=True,
        dynamic=dynamic,
    )


def quickly(function, **arguments):
    """For tests of what is traced: interpreted on the CPU, and compiled on a GPU."""
    if DEVICE == "cpu":
        return interpreted(function, fallback=True, **arguments)
    return torch.compile(function, backend="snell", fullgraph=True, **arguments)


def assert_same(actual, expected, **tolerances):
    """Values, types and devices, and the strides of the axes that have more than one element."""
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)

    def strides(x):
        return [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1]

    for a, b in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if isinstance(a, torch.Tensor) and a.numel() > 0:
            assert strides(a) == strides(b)


def check(function, *inputs, **tolerances):
    """Compares a function that Snell's kernels compute with eager. Returns the compiled one."""
    compiled = strictly(function)
    before = len(snell.reports())
    assert_same(compiled(*inputs), function(*inputs), **tolerances)
    assert any(report.kernels for report in snell.reports()[before:])
    return compiled


def copies(tree):
    return tree_map_only(
        torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), tree
    )
