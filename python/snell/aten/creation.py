"""Tensors made from nothing."""

import torch

from snell import _core as s
from snell._core import DType, Tensor
from snell.aten.overflow import exceeds
from snell.aten.table import Operand, Size, context, filled, lowers, overloads

aten = torch.ops.aten


@lowers(aten.full.default, aten.full_like.default, aten.fill.Scalar, aten.fill.Tensor)
def full(_: object, value: Operand, *__: object) -> Tensor:
    """Where eager takes a number that the type cannot hold, it wraps or becomes infinite."""
    dtype = context().example().dtype
    if isinstance(value, int) and dtype == torch.uint8:
        value %= 256
    elif dtype.is_floating_point and exceeds(value, dtype):
        value = s.full(context().graph, [], value, DType.F64)
    return filled(value)


@lowers(aten.scalar_tensor.default)
def scalar_tensor(value: Operand, *_: object) -> Tensor:
    return full(None, value)


@lowers(aten.empty.memory_format, *overloads("empty_strided empty_permuted new_empty_strided"))
@lowers(aten._efficientzerotensor.default)
def zeros(*_: object) -> Tensor:
    return filled(0)


@lowers(aten.arange.start_step)
def arange(start: Operand, end: object, step: Operand, *_: object) -> Tensor:
    graph, shape = context().graph, context().shape()
    if not context().example().is_floating_point():
        start, step = (int(each) if isinstance(each, float) else each for each in (start, step))
    if isinstance(start, Size) and isinstance(step, Size):
        # As an index, the compiler can see what a mask made from it leaves out.
        return s._iota(graph, shape, start + s._axes(shape)[0] * step, context().dtype())
    return s.arange(graph, 0, shape[0], 1, DType.F64) * step + start


@lowers(torch.ops.prims.iota.default)
def iota(length: Size, start: Size, step: Size, *_: object) -> Tensor:
    return arange(start, None, step)
