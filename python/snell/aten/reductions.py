"""Reductions, scans and sorting."""

import math
from collections.abc import Sequence

import torch

from snell import _core as s
from snell._core import DType, Tensor
from snell.aten.table import (
    Lowering,
    Size,
    Unsupported,
    as_result,
    context,
    lowers,
    namesakes,
    overloads,
    widen,
    with_an_axis,
)

aten = torch.ops.aten
Axes = int | Sequence[int] | None
Pair = tuple[Tensor, Tensor]
MOST_BINS = 512

for name, function in namesakes("amax amin argmax argmin cummax cummin logcumsumexp logsumexp"):
    lowers(*overloads(name))(function)

lowers(aten.max.default)(s.amax)
lowers(aten.min.default)(s.amin)
lowers(aten.max.dim)(s.max)
lowers(aten.min.dim)(s.min)
lowers(aten.cumsum.default)(lambda x, axis, _: s.cumsum(as_result(x), axis))
lowers(aten._softmax.default)(lambda x, axis, _: s.softmax(as_result(x), axis))
lowers(aten._log_softmax.default)(lambda x, axis, _: s.log_softmax(as_result(x), axis))


@lowers(aten.cumprod.default)
def cumprod(x: Tensor, axis: int, _: object) -> Tensor:
    """On the CPU eager multiplies in f64, so a product can leave the range of f32 and return."""
    is_wide = context().dtype() == DType.F32 and context().runs_on("cpu")
    return s.cumprod(as_result(x), axis, DType.F64 if is_wide else None)


@lowers(aten._safe_softmax.default)
def safe_softmax(x: Tensor, axis: int, _: object) -> Tensor:
    """It tests the maximum and not each score, so that the scores need not be stored."""
    wide = widen(as_result(x))
    if 0 in x.shape:
        return wide
    return s.where(s.amax(wide, axis, True) == -math.inf, 0, s.softmax(wide, axis))


def _listed(axes: Axes) -> int | Sequence[int]:
    return () if axes is None else axes


def _accumulates(
    function: Lowering, whole: torch._ops.OpOverload, *along: torch._ops.OpOverload
) -> None:
    lowers(whole)(lambda x, _: function(as_result(x)))
    lowers(*along)(lambda x, axes, keepdim, _: function(as_result(x), _listed(axes), keepdim))


_accumulates(s.sum, aten.sum.default, aten.sum.dim_IntList)
_accumulates(s.prod, aten.prod.default, aten.prod.dim_int)
_accumulates(s.mean, aten.mean.default, aten.mean.dim)


def _tests(function: Lowering) -> Lowering:
    def lowering(x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
        # Here alone, an empty list is no axis.
        return x != 0 if axes == [] else function(x, _listed(axes), keepdim)

    return lowering


lowers(*overloads("any", "default", "dim", "dims"))(_tests(s.any))
lowers(*overloads("all", "default", "dim", "dims"))(_tests(s.all))


def accurate_mean(x: Tensor, axes: int | Sequence[int]) -> Tensor:
    """With the axes kept. Taken about an element, it is the better one where it is far from 0."""
    about_element, variance = s._moments(x, axes)
    return s.where(variance < about_element * about_element, about_element, s.mean(x, axes, True))


@lowers(aten.var.correction)
def var(x: Tensor, axes: Axes, correction: float | None, keepdim: bool) -> Tensor:
    given = 1 if correction is None else correction
    # On a GPU eager's squares overflow as plain ones do, so the pass that scales them is saved.
    function = s._unscaled_var if context().runs_on("cuda") else s.var
    return function(widen(x), _listed(axes), given, keepdim)


@lowers(aten.std.correction)
def std(x: Tensor, axes: Axes, correction: float | None, keepdim: bool) -> Tensor:
    if context().runs_on("cuda"):
        return s.sqrt(var(x, axes, correction, keepdim))
    return s.stddev(widen(x), _listed(axes), 1 if correction is None else correction, keepdim)


def _with_mean(spread: Lowering) -> Lowering:
    def lowering(x: Tensor, axes: Axes, correction: float | None, keepdim: bool) -> Pair:
        result = spread(x, axes, correction, keepdim)
        return result, s.reshape(accurate_mean(widen(x), _listed(axes)), result.shape)

    return lowering


lowers(aten.var_mean.correction)(_with_mean(var))
lowers(aten.std_mean.correction)(_with_mean(std))


@lowers(aten.linalg_vector_norm.default)
def vector_norm(x: Tensor, order: float, axes: Axes, keepdim: bool, _: object) -> Tensor:
    return s.vector_norm(as_result(x), order, _listed(axes), keepdim)


@lowers(aten.sort.default)
def sort(x: Tensor, axis: int, descending: bool) -> Pair:
    return s.sort(x, axis, descending)


lowers(aten.sort.stable)(lambda x, _, axis, descending: sort(x, axis, descending))


@lowers(aten.topk.default)
def topk(x: Tensor, k: Size, axis: int, largest: bool, _: bool) -> Pair:
    return s.topk(x, k, axis, largest)


@lowers(aten.kthvalue.default)
def kthvalue(x: Tensor, k: Size, axis: int, keepdim: bool) -> Pair:
    return s.kthvalue(x, k, axis, keepdim)


@lowers(aten.median.dim)
def median(x: Tensor, axis: int, keepdim: bool) -> Pair:
    return s.median(x, axis, keepdim)


def _picked(ordered: Pair, axis: int, place: Tensor, keepdim: bool) -> Pair:
    values, indices = (s.gather(each, axis, place) for each in ordered)
    return (values, indices) if keepdim else (s.squeeze(values, axis), s.squeeze(indices, axis))


@lowers(aten.nanmedian.dim)
def nanmedian(x: Tensor, axis: int, keepdim: bool) -> Pair:
    rows = with_an_axis(x)
    middle = s.relu(s.sum(rows == rows, axis, True) - 1) // 2
    return _picked(sort(rows, axis, False), axis, middle, keepdim and x.dim() > 0)


def _of_all(function: Lowering) -> Lowering:
    def lowering(x: Tensor) -> Tensor:
        if 0 in x.shape:
            return s.full(x.graph, [], math.nan, x.dtype)
        return function(s.flatten(x), 0, False)[0]  # type: ignore[no-any-return]

    return lowering


lowers(aten.median.default)(_of_all(median))
lowers(aten.nanmedian.default)(_of_all(nanmedian))


@lowers(aten.mode.default)
def mode(x: Tensor, axis: int, keepdim: bool) -> Pair:
    """The end of the first longest run in sorted order."""
    values, indices = sort(with_an_axis(x), axis, False)
    places = s._iota(x.graph, values.shape, s._axes(values.shape)[axis], DType.I64)
    starts = s.cummax(s.where(values != s.roll(values, 1, axis), places, 0), axis)[0]
    end = s.argmax(places - starts, axis, True)
    return _picked((values, indices), axis, end, keepdim and x.dim() > 0)


@lowers(aten.histc.default)
def histc(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    """Each bin looks at every element, which suits the few bins of an expert router."""
    if not isinstance(bins, int) or bins > MOST_BINS or low >= high or widen(x).dtype != x.dtype:
        raise Unsupported("it has many bins, no range, or half-precision elements")
    if x.dtype in (DType.F32, DType.F64):
        flat = s.flatten(x)
        places = s.floor((flat - low) * bins / (high - low))
    else:
        flat, low, high = s.to(s.flatten(x), DType.I64), int(low), int(high)
        places = (flat - low) * bins // (high - low)
    counted = s.where((flat >= low) & (flat <= high), s.minimum(places, bins - 1), -1)
    return s.sum(counted == s.unsqueeze(s.arange(x.graph, 0, bins), 1), 1)
