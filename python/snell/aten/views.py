"""Ops that rearrange elements.

PyTorch has proved relations between sizes that Snell's bounds cannot, so most are unchecked views
in the shape that it expects.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from snell import _core as s
from snell._core import DType, Tensor
from snell.aten.table import (
    Size,
    Unsupported,
    as_result,
    assume,
    bounds,
    context,
    filled,
    lowers,
    namesakes,
    overloads,
    with_an_axis,
)

aten = torch.ops.aten

#: A choice between parts costs every element of the result. More than these are written in place.
MOST_CHOICES = 8
LARGE_PART = 4096

for name, function in namesakes("permute unsqueeze diagonal tril triu"):
    lowers(*overloads(name))(function)

lowers(aten.repeat.default)(s.tile)


def count(shape: Sequence[Size]) -> Size:
    return math.prod(shape)


@lowers(aten.view.default, aten._unsafe_view.default, aten.squeeze.dims)
def view(x: Tensor, *_: object) -> Tensor:
    shape = context().shape()
    if count(shape) != count(x.shape):
        x = assume(s.flatten(x), [count(shape)])
    return s.reshape(x, shape)


@lowers(aten.view.dtype)
def view_as_type(x: Tensor, dtype: DType) -> Tensor:
    """Along the last axis, narrower elements are the digits of wider ones, the lowest first."""
    old, new = _operand().meta["val"].element_size(), context().example().element_size()
    if old == new:
        return s.bitcast(x, dtype)
    unsigned = {1: DType.U8, 2: DType.U16, 4: DType.U32, 8: DType.U64}
    wide, digits = unsigned[max(old, new)], max(old, new) // min(old, new)
    shifts = s.arange(x.graph, 0, 8 * max(old, new), 8 * min(old, new), wide)
    bits = s.to(s.bitcast(x, unsigned[old]), wide)
    if new < old:
        words = s.flatten(s.unsqueeze(bits, -1) >> shifts, -2)
    else:
        shape = context().shape()
        parts = s.reshape(assume(bits, [*shape[:-1], shape[-1] * digits]), [*shape, digits])
        words = reduce(s.bitwise_or, s.unbind(parts << shifts, -1))
    return s.bitcast(s.to(words, unsigned[new]), dtype)


@lowers(aten.expand.default)
def expand(x: Tensor, *_: object) -> Tensor:
    return broadcast_in_dim(x, None, range(-x.dim(), 0))


@lowers(torch.ops.prims.broadcast_in_dim.default)
def broadcast_in_dim(x: Tensor, _: object, places: Sequence[int]) -> Tensor:
    axes = s._axes(context().shape())
    index = [0 if size == 1 else axes[place] for size, place in zip(x.shape, places, strict=True)]
    return s._view(x, context().shape(), index)


def _from_start(position: Size | None, size: Size) -> Size:
    given = position or 0
    if bounds(given)[0] >= 0:
        return given
    is_negative = s.sym_min(s.sym_max(-given, 0), 1)
    return s.sym_max(given + is_negative * size, 0)


def _operand() -> Any:
    return context().node.args[0]


def _require_inside(axis: int, argument: Any) -> None:
    """Tracing does not always check a position. This guards on it if it is symbolic."""
    position = argument.meta["val"] if isinstance(argument, torch.fx.Node) else argument
    size = _operand().meta["val"].size(axis)
    if not (guard_or_false(position >= -size) and guard_or_false(position < size)):
        raise Unsupported("the position may be out of range")


def _strided(x: Tensor, axis: int, first: Size, step: Size, result: int = 0) -> Tensor:
    index = s._axes(context().shape(result))
    index[axis] = first + index[axis] * step
    return s._view(x, context().shape(result), index)


@lowers(aten.slice.Tensor)
def slice_(x: Tensor, axis: int, start: Size | None, end: object, step: Size) -> Tensor:
    return _strided(x, axis, _from_start(start, x.size(axis)), step)


@lowers(aten.select.int)
def select(x: Tensor, axis: int, position: Size) -> Tensor:
    _require_inside(axis, context().node.args[2])
    index = s._axes(context().shape())
    index.insert(axis % x.dim(), _from_start(position, x.size(axis)))
    return s._view(x, context().shape(), index)


@lowers(aten.split_with_sizes.default)
def split_with_sizes(x: Tensor, sizes: Sequence[Size], axis: int) -> list[Tensor]:
    return [_strided(x, axis, sum(sizes[:part]), 1, part) for part in range(len(sizes))]


@lowers(aten.unfold.default)
def unfold(x: Tensor, axis: int, size: Size, step: Size) -> Tensor:
    *index, within = s._axes(context().shape())
    if index:
        index[axis] = index[axis] * step + within
    return s._view(x, context().shape(), index)


@lowers(aten.unfold_backward.default)
def unfold_backward(grad: Tensor, shape: object, axis: int, size: Size, step: Size) -> Tensor:
    if not context().shape():
        return s.sum(grad)
    *index, within = s._axes(grad.shape)
    index[axis] = index[axis] * step + within
    return s._sum_into(grad, context().shape(), index)


@lowers(aten.flip.default)
def flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    return s.flip(x, axes) if axes else x


@lowers(aten.roll.default)
def roll(x: Tensor, shifts: Sequence[Size], axes: Sequence[int]) -> Tensor:
    rolled = with_an_axis(x) if axes else s.flatten(x)
    for shift, axis in zip(shifts, axes or [0], strict=True):
        rolled = s.roll(rolled, shift, axis)
    return s.reshape(rolled, x.shape)


def _write(x: Tensor, source: Tensor, axis: int, first: Size, step: Size = 1) -> Tensor:
    """Costs only the size of `source`, if nothing else needs `x`."""
    width, shape = source.size(axis), x.shape
    shape[axis] = width
    source = assume(as_result(source), shape)
    is_block = step == 1 and isinstance(width, int) and width > 1
    if is_block and first % width == 0 and x.size(axis) % width == 0:
        # One index for the whole block lets it be stored in vectors.
        axis %= x.dim()
        blocks = s.unflatten(x, axis, [x.size(axis) // width, width])
        return s.reshape(_write(blocks, s.unsqueeze(source, axis), axis, first // width), x.shape)
    start: Tensor | Size = first
    if isinstance(first, int):
        # As data, it lets writes at different places share a kernel.
        start = x.graph.constant(torch.tensor([first], device="cpu"))
    places = s.arange(x.graph, 0, width) * step + start
    if width == 1:
        # A run need not check a clamped index. Several would be written in order, by one thread.
        places = s.minimum(s.to(places, DType.U64), x.size(axis) - 1)
    return s.index_copy(x, axis, places, source)


def _joins_in_place(parts: Sequence[Tensor]) -> bool:
    """It takes a launch for each part, which only a CPU makes up for."""
    result = context().example()
    return (
        len(parts) > MOST_CHOICES
        and result.is_cpu
        and all(part.shape == parts[0].shape for part in parts)
        and s._typical(count(parts[0].shape)) >= LARGE_PART
        and statically_known_true(result.stride(-1) == 1)
    )


@lowers(aten.cat.default)
def cat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    def aligned(x: Tensor) -> Tensor:
        shape = context().shape()
        shape[axis] = x.size(axis)
        return assume(as_result(x), shape)

    parts = [aligned(x) for x in tensors if x.shape != [0]]
    if _joins_in_place(parts):
        joined = filled(0)
        for position, part in enumerate(parts):
            joined = _write(joined, part, axis, position * part.size(axis))
        return joined
    return s.cat(parts, axis) if parts else filled(0)


@lowers(aten.constant_pad_nd.default)
def constant_pad_nd(x: Tensor, widths: Sequence[Size], value: float) -> Tensor:
    return s.pad(x, widths, value=value)


@lowers(*overloads("replication_pad1d replication_pad2d replication_pad3d"))
def replication_pad(x: Tensor, widths: Sequence[Size]) -> Tensor:
    return s.pad(x, widths, "replicate")


@lowers(*overloads("reflection_pad1d reflection_pad2d reflection_pad3d"))
def reflection_pad(x: Tensor, widths: Sequence[Size]) -> Tensor:
    index = s._axes(context().shape())
    for back, before in enumerate(widths[::2], 1):
        at = index[-back] - before
        index[-back] = s.sym_min(s.sym_max(at, -at), 2 * (x.size(-back) - 1) - at)
    return s._view(x, context().shape(), index)


def _overlay(x: Tensor, source: Tensor, index: Sequence[Size], guards: Sequence[Size]) -> Tensor:
    """source[index] where that exists and no guard is negative, and `x` elsewhere."""
    present = s._guarded_view(s.ones(x.graph, source.shape, DType.BOOL), x.shape, index, guards)
    return s.where(present, s._guarded_view(as_result(source), x.shape, index, guards), x)


def _is_among_many_writes() -> bool:
    """Whether the op is in a long chain, in which each writes into the result of the last."""
    writes = aten.slice_scatter.default, aten.select_scatter.default
    links = *writes, aten.slice.Tensor, aten.alias.default
    chain, found = [context().node], 0
    seen = set(chain)
    while chain and found <= MOST_CHOICES:
        node = chain.pop()
        found += node.target in writes
        later = [user for user in node.users if user.target in links and user.args[0] is node]
        for other in [*node.all_input_nodes[:1], *later]:
            if other.target in links and other not in seen:
                seen.add(other)
                chain.append(other)
    return found > MOST_CHOICES


@lowers(aten.slice_scatter.default)
def slice_scatter(
    x: Tensor, source: Tensor, axis: int, start: Size | None, end: object, step: Size
) -> Tensor:
    if source.shape == x.shape:
        return source
    first = _from_start(start, x.size(axis))
    if bounds(x.size(axis))[0] > 0 and _is_among_many_writes():
        return _write(x, source, axis, first, step)
    index = s._axes(x.shape)
    past = index[axis] - first
    index[axis] = past // step
    return _overlay(x, source, index, [-(past % step)])


@lowers(aten.select_scatter.default)
def select_scatter(x: Tensor, source: Tensor, axis: int, position: Size) -> Tensor:
    _require_inside(axis, context().node.args[3])
    return slice_scatter(x, s.unsqueeze(source, axis), axis, position, None, 1)


@lowers(aten.diagonal_scatter.default)
def diagonal_scatter(x: Tensor, source: Tensor, offset: int, axis0: int, axis1: int) -> Tensor:
    axes = s._axes(x.shape)
    away = axes[axis1] - axes[axis0] - offset
    index = [at for axis, at in enumerate(axes) if axis not in (axis0 % x.dim(), axis1 % x.dim())]
    return _overlay(x, source, [*index, axes[axis1 if offset < 0 else axis0]], [away, -away])


def _memory_order(x: Tensor) -> list[int]:
    """The axes of the first operand, from the outermost in PyTorch's memory to the innermost."""
    strides = [context().size(stride) for stride in _operand().meta["val"].stride()]
    order = [axis for axis in range(x.dim()) if x.size(axis) == 1 or count(x.shape) == 0]
    while len(order) < x.dim():
        inner = count([x.size(axis) for axis in order])
        found = [axis for axis in range(x.dim()) if axis not in order and strides[axis] == inner]
        if not found:
            raise Unsupported("the operand has gaps or overlaps in memory")
        order.insert(0, found[0])
    return order


def _relative(offset: Size | None) -> Size:
    return 0 if offset is None else offset - context().size(_operand().meta["val"].storage_offset())


@lowers(aten.as_strided_copy.default)
def as_strided_copy(
    x: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> Tensor:
    return s.as_strided(s.permute(x, _memory_order(x)), shape, strides, _relative(offset))


@lowers(aten.as_strided.default)
def as_strided(
    x: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> Tensor:
    base = _operand()
    while getattr(base.target, "is_view", False):
        base = base.args[0]
    if offset is not None and base.op == "placeholder":
        raise Unsupported("an input's own offset may change from call to call")
    return as_strided_copy(x, shape, strides, offset)


@lowers(aten.as_strided_scatter.default)
def as_strided_scatter(
    x: Tensor, source: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> Tensor:
    order = _memory_order(x)
    memory = s.permute(x, order)
    places = s.as_strided(s.arange(x.graph, 0, count(x.shape)), shape, strides, _relative(offset))
    written = s.index_copy(s.flatten(memory), 0, s.flatten(places), s.flatten(as_result(source)))
    return s.permute(s.reshape(written, memory.shape), [order.index(a) for a in range(x.dim())])
