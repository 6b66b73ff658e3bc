"""Strided tensors as dense arrays and views of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import sympy
import torch
from torch.utils._sympy.functions import Max

from snell import _core as s
from snell._torch.sizes import Sizes, expression
from snell.aten.table import Size


def _nonempty(expr: sympy.Expr) -> sympy.Expr:
    """A stride as it is when no size is 0, which is when it matters."""
    if expr.is_Atom:
        return expr
    guarded = [each for each in expr.atoms(Max) if each.args[0] == 1 and len(each.args) == 2]
    return sympy.expand(expr.xreplace({each: _nonempty(each.args[1]) for each in guarded}))


def dense_order(example: torch.Tensor) -> list[int] | None:
    """The axes from outermost to innermost, if the elements fill their memory exactly once."""
    sizes = [_nonempty(expression(size)) for size in example.shape]
    if 0 in sizes:
        return list(range(len(sizes)))
    places = [axis for axis, size in enumerate(sizes) if size != 1]
    by_stride = {_nonempty(expression(example.stride(axis))): axis for axis in places}
    order = list(range(len(sizes)))
    stride = sympy.S.One
    for place in reversed(places):
        if stride not in by_stride:
            return None
        order[place] = by_stride.pop(stride)
        stride = _nonempty(stride * sizes[order[place]])
    return order


@dataclass(frozen=True)
class Layout:
    """A tensor's sizes and strides, and the dense array that its memory is to Snell."""

    dtype: torch.dtype
    shape: list[Size]
    strides: list[Size]
    #: As from `dense_order`. With none, the array is the flat span from first to last element.
    order: list[int] | None

    @staticmethod
    def of(example: torch.Tensor, sizes: Sizes) -> "Layout":
        shape = [sizes.size(size) for size in example.shape]
        order = dense_order(example)
        if order is not None:
            return Layout.dense(example.dtype, shape, order)
        return Layout(example.dtype, shape, [sizes.size(each) for each in example.stride()], None)

    @staticmethod
    def dense(dtype: torch.dtype, shape: list[Size], order: Sequence[int] = ()) -> "Layout":
        order = list(order or range(len(shape)))
        strides: list[Size] = [0] * len(shape)
        stride: Size = 1
        for axis in reversed(order):
            strides[axis] = stride
            stride = stride * s.sym_max(shape[axis], 1)
        return Layout(dtype, shape, strides, order)

    def array_shape(self) -> list[Size]:
        if self.order is not None:
            return [self.shape[axis] for axis in self.order]
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return [s.sym_max(last + 1, 0)]

    def tensor(self, array: s.Tensor) -> s.Tensor:
        axes = s._axes(self.shape)
        if self.order is not None:
            return s._view(array, self.shape, [axes[axis] for axis in self.order])
        offset = sum(axis * step for axis, step in zip(axes, self.strides, strict=True))
        return s._view(array, self.shape, [offset])

    def array(self, tensor: s.Tensor) -> s.Tensor:
        assert self.order is not None
        return s.permute(tensor, self.order)
