"""The gradient of interpolation, which sums windows and scatters nothing."""

from pathlib import Path
from typing import Any

import pytest
import snell
import torch
from support import interpreted
from torch.nn import functional


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_the_gradient_is_eagers_at_every_size(mode: str) -> None:
    def resize(x: torch.Tensor) -> Any:
        corners = True if mode.startswith("bi") else None
        return (
            functional.interpolate(x, (13, 4), mode=mode, align_corners=corners),
            functional.interpolate(x, scale_factor=(0.6, 3.0), mode=mode),
        )

    compiled = interpreted(resize, dynamic=True)
    for shape in (5, 7), (23, 2), (4, 19):
        x = torch.randn(1, 1, *shape, requires_grad=True)
        seeds = [torch.randn_like(y) for y in resize(x)]
        ours, eager = (torch.autograd.grad(each(x), x, seeds) for each in (compiled, resize))
        torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)


def test_an_infinite_gradient_reaches_only_the_inputs_that_were_read() -> None:
    x = torch.randn(1, 1, 5, requires_grad=True)
    y = interpreted(lambda x: functional.interpolate(x, 9, mode="linear", align_corners=True))(x)
    y.backward(torch.zeros_like(y).index_fill(2, torch.tensor(4), torch.inf))
    assert x.grad.flatten().tolist() == [0, 0, torch.inf, 0, 0]


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_interpolation_is_exported(mode: str, tmp_path: Path) -> None:
    model, x = torch.nn.Upsample(scale_factor=1.5, mode=mode), torch.randn(1, 2, 5, 4)
    snell.export(model, (x,), tmp_path / "resize.snell")
    program = snell.compile(snell.Graph.load(tmp_path / "resize.snell"))
    torch.testing.assert_close(torch.from_dlpack(program.run({"input": x})["output"]), model(x))
