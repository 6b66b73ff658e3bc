"""Reading and writing at computed indices. PyTorch lets a tensor with no axes stand for a list."""

import math
from collections.abc import Sequence

import torch

from snell import _core as s
from snell._core import DType, Tensor
from snell.aten.elementwise import scaled
from snell.aten.table import (
    LONGEST_SORT,
    Operand,
    Size,
    Unsupported,
    assume,
    bounds,
    context,
    filled,
    lowers,
    overloads,
    widen,
    with_an_axis,
)

aten = torch.ops.aten
Subscripts = Sequence[Tensor | None]
LONG_ROW = 2048
FEW_ROWS = 64

lowers(aten.masked_scatter.default)(s.masked_scatter)


def _shaped(x: Tensor) -> Tensor:
    return s.reshape(x, []) if not context().shape() else x


def _corner(x: Tensor, index: Tensor, free_axis: int | None = None) -> Tensor:
    """As much of `x` as the index covers."""
    shape = index.shape
    if free_axis is not None:
        shape[free_axis] = x.size(free_axis)
    return assume(x, shape)


def _adds_by_sorting(index: Tensor, axis: int) -> bool:
    """A scatter takes each row in one thread. On a GPU, a few long rows are better sorted."""
    length = s._typical(index.size(axis))
    rows = math.prod(map(s._typical, index.shape)) // max(length, 1)
    bounded = bounds(index.size(axis))[1] <= LONGEST_SORT
    return context().example().is_cuda and bounded and length >= LONG_ROW and rows <= FEW_ROWS


@lowers(aten.gather.default)
def gather(x: Tensor, axis: int, index: Tensor, *_: object) -> Tensor:
    if 0 in index.shape:
        return filled(0)
    index = with_an_axis(index)
    return _shaped(s.gather(_corner(with_an_axis(x), index, axis), axis, index))


@lowers(aten.index_select.default)
def index_select(x: Tensor, axis: int, index: Tensor) -> Tensor:
    return _shaped(s.index_select(with_an_axis(x), axis, index))


@lowers(aten.embedding.default)
def embedding(weight: Tensor, ids: Tensor, *_: object) -> Tensor:
    return s.embedding(ids, weight)


@lowers(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, axis: int, index: Tensor, source: Operand, how: str | None, include_self: bool = True
) -> Tensor:
    if 0 in index.shape:
        return x
    base, index = with_an_axis(x), with_an_axis(index)
    if not isinstance(source, Tensor):
        source = s.full(x.graph, index.shape, source, x.dtype)
    source = s.expand(s.to(source, x.dtype), index.shape) if source.dim() == 0 else source
    source = _corner(source, index)
    if how is None:
        return _shaped(s.scatter(base, axis, index, source))
    how = {"add": "sum", "multiply": "prod"}.get(how, how)
    if how == "sum" and include_self and _adds_by_sorting(index, axis):
        return s._add_by_sorting(widen(base), axis % base.dim(), index, widen(source))
    if how == "prod" and _adds_by_sorting(index, axis):
        axis %= base.dim()
        return s._multiply_by_sorting(widen(base), axis, index, widen(source), include_self)
    return _shaped(s.scatter_reduce(base, axis, index, source, how, include_self))


@lowers(*overloads("scatter", "src", "value", "reduce", "value_reduce"))
def scatter(x: Tensor, axis: int, index: Tensor, source: Operand, how: str | None = None) -> Tensor:
    return scatter_reduce(x, axis, index, source, how)


@lowers(aten.scatter_add.default)
def scatter_add(x: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter_reduce(x, axis, index, source, "sum")


@lowers(aten.index_reduce.default)
def index_reduce(
    x: Tensor, axis: int, index: Tensor, source: Tensor, how: str, include_self: bool
) -> Tensor:
    source = with_an_axis(source)
    spread = s._view(with_an_axis(index), source.shape, [s._axes(source.shape)[axis]])
    return scatter_reduce(x, axis, spread, source, how, include_self)


@lowers(aten.index_copy.default)
def index_copy(x: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
    return _shaped(s.index_copy(with_an_axis(x), axis, index, with_an_axis(source)))


def _masks(indices: Subscripts) -> list[Tensor]:
    return [each for each in indices if each is not None and each.dtype in (DType.BOOL, DType.U8)]


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Tensor, indices: Subscripts) -> Tensor:
    if _masks(indices):
        raise Unsupported("the size of its result depends on a mask")
    return s.index(x, indices)


def _add_slices(x: Tensor, axis: int, index: Tensor, values: Tensor) -> Tensor:
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    slices = s.reshape(s.expand(values, [*before, *index.shape, *after]), [*before, -1, *after])
    column = s.reshape(index, [*[1] * len(before), -1, *[1] * len(after)])
    return s._add_by_sorting(x, axis, column, slices)


def _from_start(index: Tensor, size: Size) -> Tensor:
    return s.where(index < 0, index + size, index)


@lowers(aten.index_add.default)
def index_add(x: Tensor, axis: int, index: Tensor, source: Tensor, alpha: Operand) -> Tensor:
    """PyTorch's decomposition would count a negative index from the end, which eager refuses."""
    base, index = widen(with_an_axis(x)), with_an_axis(index)
    axis %= base.dim()
    shape = base.shape
    shape[axis] = index.size(0)
    slices = s.to(scaled(assume(with_an_axis(source), shape), alpha), base.dtype)
    add = _add_slices if _adds_by_sorting(index, 0) else s.index_add
    return _shaped(add(base, axis, index, slices))


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(x: Tensor, indices: Subscripts, values: Tensor, accumulate: bool) -> Tensor:
    values = s.to(values, x.dtype)
    places = [place for place, each in enumerate(indices) if each is not None]
    if not _masks(indices):
        given = indices[places[0]]
        if not accumulate:
            return s.index_put(x, indices, values)
        if len(places) == 1 and given is not None and _adds_by_sorting(s.flatten(given), 0):
            wrapped = _from_start(given, x.size(places[0]))
            return _add_slices(widen(x), places[0], wrapped, widen(values))
        return s.index_put(widen(x), indices, widen(values), True)
    mask = _masks(indices)[0]
    behind = x.dim() - places[0] - mask.dim()
    if len(places) > 1 or any(size != 1 for size in values.shape[: max(values.dim() - behind, 0)]):
        raise Unsupported("the number of its values depends on a mask")
    chosen = s.reshape(s.to(mask, DType.BOOL), [*mask.shape, *[1] * behind])
    values = s.reshape(values, values.shape[max(values.dim() - behind, 0) :])
    return s.where(chosen, x + values if accumulate else values, x)


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Tensor, axis: int, index: Tensor, value: Operand) -> Tensor:
    base = with_an_axis(x)
    return _shaped(s.index_fill(base, axis, _from_start(index, base.size(axis)), value))


@lowers(aten.put.default)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return s.reshape(
        index_put(s.flatten(x), [s.flatten(index)], s.flatten(source), accumulate), x.shape
    )


@lowers(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    table: Tensor,
    values: Operand,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    if not isinstance(values, Tensor):
        values = s.full(table.graph, [], values, DType.F64 if isinstance(values, float) else None)
    if sorter is not None:
        table = s.gather(table, -1, sorter)
    return s.searchsorted(table, values, right or side == "right")


@lowers(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(values: Operand, boundaries: Tensor, out_int32: bool, right: bool) -> Tensor:
    return searchsorted(boundaries, values, out_int32, right)


@lowers(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Tensor, size: Size | None) -> Tensor:
    if size is None:
        raise Unsupported("the size of its result depends on data")
    graph, count = repeats.graph, context().shape()[0]
    graph.require(repeats >= 0, "repeat_interleave: the repeats cannot be negative")
    graph.require(
        s.sum(repeats) == count, "repeat_interleave: output_size must be the repeats' sum"
    )
    places = s.arange(graph, 0, count)
    return s.searchsorted(s.cumsum(repeats, 0), places, True)


@lowers(aten.nonzero_static.default)
def nonzero_static(x: Tensor, size: Size, fill: int) -> Tensor:
    if x.dim() == 0 or 0 in x.shape:
        return filled(fill)
    seen = s.cumsum(s.flatten(x != 0), 0)
    rest = s.searchsorted(seen, s.arange(x.graph, 0, context().shape()[0]), True)
    found = s.unsqueeze(rest < seen.size(0), 1)
    digits = []
    for extent in reversed(x.shape):
        digits.append(rest % extent)
        rest = rest // extent
    return s.where(found, s.stack(digits[::-1], 1), fill)
