"""Lowerings that OpInfo's small samples do not reach."""

from collections.abc import Callable
from typing import Any

import pytest
import snell
import torch
from snell._torch.backend import compile_aten, compile_captured
from snell._torch.options import Options
from snell.aten import indexing
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional


def interpreted(function: Callable[..., Any], dynamic: bool = False) -> Any:
    options = Options(fallback=False, interpret=True)
    return torch.compile(
        function,
        backend=lambda module, inputs: compile_captured(module, inputs, options),
        fullgraph=True,
        dynamic=dynamic,
    )


def test_a_dynamic_sort_is_compiled_again_only_when_it_outgrows_its_bound() -> None:
    def top(x: torch.Tensor) -> Any:
        return x.sort(dim=0, stable=True), x.topk(2, 0)

    compiled, before = interpreted(top, dynamic=True), len(snell.reports())
    for length, graphs in [(5, 1), (64, 1), (3, 1), (140, 2)]:
        x = torch.randn(length)
        torch.testing.assert_close(compiled(x), top(x))
        assert len(snell.reports()) - before == graphs


def test_adding_by_sorting_is_adding(monkeypatch: pytest.MonkeyPatch) -> None:
    asked = []
    monkeypatch.setattr(indexing, "_adds_by_sorting", lambda *given: not asked.append(given))

    def add(x: torch.Tensor, index: torch.Tensor, source: torch.Tensor) -> Any:
        slices = torch.ops.aten.index_put(x, [None, index - 4], source[:1], True)
        return x.scatter_add(1, index, source), slices

    given = torch.randn(3, 9), torch.randint(7, (2, 70)), torch.randn(2, 70)
    torch.testing.assert_close(interpreted(add)(*given), add(*given))
    assert asked
    with pytest.raises(snell.Error, match="out of range"):
        interpreted(add)(given[0], given[1] + 3, given[2])


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_antialiased_resizing(mode: str, align_corners: bool) -> None:
    def resize(x: torch.Tensor) -> Any:
        options: Any = {"mode": mode, "align_corners": align_corners, "antialias": True}
        by_size = functional.interpolate(x, (5, 17), **options)
        return by_size, functional.interpolate(x, scale_factor=0.3, **options)

    x = torch.randn(1, 2, 23, 11)
    torch.testing.assert_close(interpreted(resize)(x), resize(x))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_resizing_that_pytorch_has_not_decomposed(mode: str) -> None:
    def resize(x: torch.Tensor) -> Any:
        by_size = functional.interpolate(x, (5, 22), mode=mode)
        return by_size, functional.interpolate(x, scale_factor=1.7, mode=mode)

    x = torch.randn(1, 2, 23, 11)
    module = make_fx(resize)(x)
    assert "upsample" in module.code
    compiled = compile_aten(module, Options(fallback=False, interpret=True))
    torch.testing.assert_close(compiled(x), resize(x), rtol=1e-5, atol=1e-5)
