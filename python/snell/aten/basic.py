"""Arithmetic, views, reductions and layers."""

from collections.abc import Sequence
from functools import reduce
from operator import mul

import torch

from snell import _core as s
from snell._core import DType, Tensor
from snell.aten.table import TABLE, Size, Unsupported, assume, context, lowers, widen

aten = torch.ops.aten
Operand = Tensor | Size | float

for name in (
    "abs ceil cos exp exp2 floor isnan log log2 logical_and logical_not logical_or neg reciprocal "
    "relu round rsqrt sigmoid silu sin sqrt tanh bitwise_not maximum minimum clamp gelu amax amin "
    "argmax argmin permute unsqueeze flip index_select tril triu cumsum cumprod"
).split():
    TABLE[getattr(aten, name).default] = getattr(s, name)

for name in "mul div eq ne lt le gt ge remainder fmod bitwise_and bitwise_or bitwise_xor".split():
    lowers(getattr(aten, name).Tensor, getattr(aten, name).Scalar)(getattr(s, name))

lowers(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)(s.pow)
lowers(aten.mm.default, aten.bmm.default)(s.matmul)
lowers(aten.where.self)(s.where)
lowers(aten.transpose.int)(s.transpose)
lowers(aten.floor_divide.default)(s.floor_divide)
lowers(aten.split_with_sizes.default)(s.split_with_sizes)


@lowers(aten.add.Tensor, aten.add.Scalar)
def add(a: Operand, b: Operand, alpha: float) -> Tensor:
    return s.add(a, b if alpha == 1 else b * alpha)  # type: ignore[operator]


@lowers(aten.sub.Tensor, aten.sub.Scalar)
def sub(a: Operand, b: Operand, alpha: float) -> Tensor:
    return s.sub(a, b if alpha == 1 else b * alpha)  # type: ignore[operator]


@lowers(aten.clone.default, aten.alias.default, aten.detach.default, aten._to_copy.default)
@lowers(aten.lift_fresh_copy.default)
def same(x: Tensor, *_: object) -> Tensor:
    return x


@lowers(aten.copy.default)
def copy(x: Tensor, source: Tensor) -> Tensor:
    return s.expand(source, x.shape)


@lowers(aten.full.default, aten.full_like.default)
def full(_: object, value: Operand, dtype: DType | None) -> Tensor:
    return s.full(context().graph, context().shape(), value, context().dtype())


@lowers(aten.scalar_tensor.default)
def scalar_tensor(value: Operand, dtype: DType | None) -> Tensor:
    return full(None, value, dtype)


@lowers(aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default)
def empty(*_: object) -> Tensor:
    return full(None, 0, None)


@lowers(aten.arange.start_step)
def arange(start: Operand, end: Operand, step: Operand, dtype: DType | None) -> Tensor:
    return s.arange(context().graph, 0, context().shape()[0]) * step + start


@lowers(aten.view.default, aten._unsafe_view.default, aten.squeeze.dims)
def view(x: Tensor, _: object) -> Tensor:
    shape = context().shape()
    count = reduce(mul, shape, 1)
    if count != reduce(mul, x.shape, 1):
        x = assume(s.reshape(x, [-1]), [count])
    return s.reshape(x, shape)


@lowers(aten.expand.default)
def expand(x: Tensor, *_: object) -> Tensor:
    return s.expand(x, context().shape())


@lowers(aten.slice.Tensor)
def slice_(x: Tensor, axis: int, start: Size | None, end: Size | None, step: Size) -> Tensor:
    first = start or 0
    if (first if isinstance(first, int) else first.max) < 0:
        first = s.sym_max(first + x.size(axis), 0)
    elif not isinstance(first, int) and first.min < 0:
        raise Unsupported("the start may count from either end")
    index = s._axes(context().shape())
    index[axis] = first + index[axis] * step
    return s._view(x, context().shape(), index)


@lowers(aten.select.int)
def select(x: Tensor, axis: int, index: Size) -> Tensor:
    return s.select(x, axis, index)


@lowers(aten.cat.default)
def cat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    parts = [s.to(x, context().dtype()) for x in tensors if x.shape != [0]]
    return s.cat(parts, axis) if parts else empty()


@lowers(aten.constant_pad_nd.default)
def constant_pad_nd(x: Tensor, widths: Sequence[Size], value: float) -> Tensor:
    return s.pad(x, widths, value)


@lowers(aten.gather.default)
def gather(x: Tensor, axis: int, index: Tensor, sparse_grad: bool) -> Tensor:
    return s.gather(x, axis, index)


@lowers(aten.embedding.default)
def embedding(weight: Tensor, ids: Tensor, *_: object) -> Tensor:
    return s.embedding(ids, weight)


lowers(aten.index_copy.default)(s.index_copy)


@lowers(aten.sum.dim_IntList)
def sum_(x: Tensor, axes: Sequence[int] | None, keepdim: bool, dtype: DType | None) -> Tensor:
    return s.sum(s.to(x, context().dtype()), axes or (), keepdim)


@lowers(aten.mean.dim)
def mean(x: Tensor, axes: Sequence[int] | None, keepdim: bool, dtype: DType | None) -> Tensor:
    return s.mean(s.to(x, context().dtype()), axes or (), keepdim)


lowers(aten.any.dim)(s.any)


@lowers(aten._softmax.default)
def softmax(x: Tensor, axis: int, half_to_float: bool) -> Tensor:
    return s.softmax(s.to(x, context().dtype()), axis)


@lowers(aten._log_softmax.default)
def log_softmax(x: Tensor, axis: int, half_to_float: bool) -> Tensor:
    return s.log_softmax(s.to(x, context().dtype()), axis)


@lowers(aten.addmm.default)
def addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    if beta == 1 and alpha == 1 and bias.shape == [b.size(1)]:
        return s.linear(a, s.transpose(b, 0, 1), bias)
    product = s.matmul(widen(a), widen(b)) * alpha
    return product if beta == 0 else product + widen(bias) * beta


@lowers(aten.native_layer_norm.default)
def native_layer_norm(
    x: Tensor, shape: Sequence[Size], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    axes = range(x.dim() - len(shape), x.dim())
    scale = s.rsqrt(s.var(widen(x), axes, 0, True) + eps)
    return s.layer_norm(x, shape, weight, bias, eps), s.mean(widen(x), axes, True), scale
