"""Lowerings that OpInfo's small samples do not reach."""

from typing import Any

import pytest
import snell
import torch
from snell._torch.backend import compile_aten
from snell._torch.options import Options
from snell.aten import indexing, views
from support import interpreted
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional


def test_a_dynamic_sort_is_compiled_again_only_when_it_outgrows_its_bound() -> None:
    def top(x: torch.Tensor) -> Any:
        return x.sort(dim=0, stable=True), x.topk(2, 0)

    compiled, before = interpreted(top, dynamic=True), len(snell.reports())
    for length, graphs in [(5, 1), (64, 1), (3, 1), (140, 2)]:
        x = torch.randn(length)
        torch.testing.assert_close(compiled(x), top(x))
        assert len(snell.reports()) - before == graphs


def test_a_sort_may_be_along_a_product_of_dynamic_sizes() -> None:
    def middle(x: torch.Tensor) -> Any:
        return x.median(), x.flatten().topk(2)

    compiled, before = interpreted(middle, dynamic=True), len(snell.reports())
    for x in torch.randn(3, 2), torch.randn(5, 4):
        torch.testing.assert_close(compiled(x), middle(x))
    assert len(snell.reports()) - before == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_many_parts_are_written_in_place(dynamic: bool, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(views, "MOST_CHOICES", 1)
    monkeypatch.setattr(views, "LARGE_PART", 1)

    def fill(x: torch.Tensor) -> Any:
        y = x.clone()
        y[0] = 1
        y[-1] += y[0]
        y[:, 2:4] = x[:, :2]
        y[:, 1::3] = 7
        y[:, -3:] *= 2
        y[9:] = 5
        return y, torch.cat([x, y, -x], -1), torch.stack([x, y], 1)

    x = torch.randn(4, 8)
    torch.testing.assert_close(interpreted(fill, dynamic)(x), fill(x))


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


@pytest.mark.parametrize("dynamic", [False, True])
def test_windows_are_added_back_with_no_scatter(dynamic: bool) -> None:
    def fold(x: torch.Tensor, rows: torch.Tensor) -> Any:
        image = functional.fold(x, (9, 8), (3, 2), dilation=(2, 1), padding=(1, 2), stride=(2, 3))
        return image, torch.ops.aten.unfold_backward(rows, [rows.shape[0], 11], 1, 4, 2)

    x, rows = torch.randn(3, 5 * 6, 4 * 4), torch.randn(7, 4, 4)
    compiled = torch.compile(fold, backend="snell", dynamic=dynamic, options={"fallback": False})
    torch.testing.assert_close(compiled(x, rows), fold(x, rows))
    assert not any("+=" in kernel.terms for kernel in snell.reports()[-1].kernels)


def test_bits_are_viewed_as_types_of_other_sizes() -> None:
    def views(x: torch.Tensor) -> Any:
        return [x.view(dtype).clone() for dtype in (torch.int8, torch.bfloat16, torch.int64)]

    x = torch.arange(12.0).view(3, 4) - 5.5
    torch.testing.assert_close(interpreted(views)(x), views(x), rtol=0, atol=0)


def test_filling_at_a_negative_index_counts_from_the_end() -> None:
    x, index = torch.zeros(4), torch.tensor([0, -1])
    assert interpreted(lambda x, index: x.index_fill(0, index, 5))(x, index).tolist() == [
        5,
        0,
        0,
        5,
    ]


def test_a_histogram_counts_its_upper_edge_and_nothing_beyond() -> None:
    x = torch.tensor([-1, 0, 0.9, 1, 3.5, 4, 4.1, torch.nan])
    assert interpreted(lambda x: x.histc(4, 0, 4))(x).tolist() == [2, 1, 0, 2]


def test_a_position_out_of_range_is_never_read() -> None:
    compiled = torch.compile(lambda x, at: x.select(0, at) + 1, backend="snell", dynamic=True)
    x = torch.arange(5.0)
    assert compiled(x, 3) == 4
    with pytest.raises((IndexError, RuntimeError), match="out of range"):
        compiled(x, 99)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_8_bit_floats_are_cast_and_multiplied_as_in_eager(dtype: torch.dtype) -> None:
    def product(x: torch.Tensor, weights: torch.Tensor, scale: torch.Tensor) -> Any:
        small = (x / scale).to(dtype)
        result = torch._scaled_mm(small, weights.T, scale, scale * 2, out_dtype=torch.float32)
        return small.float(), small.view(torch.uint8), result

    x = torch.randn(16, 32) * torch.logspace(-6, 0, 32)
    inputs = x, torch.randn(16, 32).to(dtype), torch.tensor(0.02)
    torch.testing.assert_close(interpreted(product)(*inputs), product(*inputs))
