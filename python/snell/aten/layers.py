"""Products, distances and norms."""

import math
from collections.abc import Sequence

import torch

from snell import _core as s
from snell._core import Tensor
from snell.aten.reductions import accurate_mean
from snell.aten.table import Operand, Size, Unsupported, assume, context, lowers, overloads, widen

aten = torch.ops.aten
Maybe = Tensor | None
Triple = tuple[Tensor, Tensor, Tensor]


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Before it is rounded."""
    shape = b.shape
    shape[max(b.dim() - 2, 0)] = a.size(-1)
    shape[:-2] = a.shape[:-2]
    return s.matmul(widen(a), widen(assume(b, shape)))


def _is(value: Operand, number: int) -> bool:
    return not isinstance(value, Tensor) and value == number


def _combined(bias: Tensor, product: Tensor, beta: Operand, alpha: Operand) -> Tensor:
    if not context().example().is_floating_point():
        beta, alpha = (int(each) if isinstance(each, float) else each for each in (beta, alpha))
    scaled = product if _is(alpha, 1) else product * alpha
    if _is(beta, 0):
        return scaled
    return scaled + (widen(bias) if _is(beta, 1) else widen(bias) * beta)


lowers(*overloads("mm bmm mv dot vdot"))(_product)


@lowers(*overloads("addmm addmv baddbmm"))
def addmm(bias: Tensor, a: Tensor, b: Tensor, beta: Operand, alpha: Operand) -> Tensor:
    return _combined(bias, _product(a, b), beta, alpha)


@lowers(aten.addbmm.default)
def addbmm(bias: Tensor, a: Tensor, b: Tensor, beta: Operand, alpha: Operand) -> Tensor:
    return _combined(bias, s.einsum("bij,bjk->ik", [widen(a), widen(b)]), beta, alpha)


@lowers(aten._int_mm.default)
def int_mm(a: Tensor, b: Tensor) -> Tensor:
    return _product(s.to(a, context().dtype()), s.to(b, context().dtype()))


@lowers(aten._scaled_mm.default)
def scaled_mm(
    a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor, bias: Maybe, of_result: Maybe, *_: object
) -> Tensor:
    by_blocks = any(x.dim() == 2 and x.size(axis) != 1 for x, axis in ((of_a, 1), (of_b, 0)))
    if of_result is not None:
        raise Unsupported("scale_result is not compiled")
    if by_blocks or of_a.dtype != s.DType.F32:
        raise Unsupported("only an operand's scales by tensor or by row are compiled")
    scaled = _product(a, b) * of_a * of_b
    return scaled if bias is None else scaled + widen(bias)


@lowers(aten._cdist_forward.default)
def cdist(a: Tensor, b: Tensor, order: float, *_: object) -> Tensor:
    return s.vector_norm(s.unsqueeze(widen(a), -2) - s.unsqueeze(widen(b), -3), order, -1)


def _statistics(x: Tensor, axes: Sequence[int], eps: float) -> tuple[Tensor, Tensor]:
    """The mean and the reciprocal deviation. A norm of the same axes shares their nodes."""
    mean, variance = s._moments(widen(x), axes)
    return mean, s.rsqrt(variance + eps)


@lowers(aten.native_layer_norm.default)
def layer_norm(x: Tensor, shape: Sequence[Size], weight: Maybe, bias: Maybe, eps: float) -> Triple:
    axes = range(-len(shape), 0)
    return s.layer_norm(x, shape, weight, bias, eps), *_statistics(x, axes, eps)


@lowers(*overloads("_fused_rms_norm"))
def rms_norm(
    x: Tensor, shape: Sequence[Size], weight: Maybe, eps: float | None
) -> tuple[Tensor, Tensor]:
    wide = widen(x)
    if eps is None:
        eps = torch.finfo(torch.promote_types(context().example().dtype, torch.float32)).eps
    scale = s.rsqrt(s.mean(wide * wide, range(-len(shape), 0), True) + eps)
    return s.rms_norm(x, shape, weight, eps), scale


@lowers(aten.native_group_norm.default)
def group_norm(
    x: Tensor, weight: Maybe, bias: Maybe, _: Size, __: Size, ___: Size, groups: int, eps: float
) -> Triple:
    x = assume(x, [x.size(0), x.size(1) // groups * groups, *x.shape[2:]])
    weight, bias = (None if each is None else assume(each, [x.size(1)]) for each in (weight, bias))
    grouped = s.unflatten(widen(x), 1, [groups, x.size(1) // groups])
    mean, scale = _statistics(grouped, range(2, grouped.dim()), eps)
    shape = grouped.shape[:2]
    return (
        s.group_norm(x, groups, weight, bias, eps),
        s.reshape(mean, shape),
        s.reshape(scale, shape),
    )


@lowers(aten._native_batch_norm_legit_no_training.default)
def batch_norm(
    x: Tensor, weight: Maybe, bias: Maybe, mean: Tensor, var: Tensor, _: float, eps: float
) -> Triple:
    # The statistics that are saved are empty on some devices.
    saved = assume(mean, context().shape(1)), assume(s.rsqrt(widen(var) + eps), context().shape(2))
    return s.batch_norm(x, mean, var, weight, bias, eps), *saved


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_of_batch(
    x: Tensor, weight: Maybe, bias: Maybe, training: bool, _: float, eps: float
) -> Triple:
    if not training:
        raise Unsupported("it has no statistics")
    mean, scale = _statistics(x, [0, *range(2, x.dim())], eps)
    return s.batch_norm(x, None, None, weight, bias, eps), s.flatten(mean), s.flatten(scale)


@lowers(aten._native_batch_norm_legit_functional.default)
def batch_norm_with_update(
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    old_mean: Tensor,
    old_variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    if not training:
        kept = batch_norm(x, weight, bias, old_mean, old_variance, momentum, eps)
        return *kept, old_mean, old_variance
    axes = [0, *range(2, x.dim())]
    variance = s._moments(widen(x), axes)[1]
    count = s.full_like(variance, math.prod(x.size(axis) for axis in axes))
    updates = (
        (old_mean, accurate_mean(widen(x), axes)),
        (old_variance, variance * count / (count - 1)),
    )
    return (
        *batch_norm_of_batch(x, weight, bias, training, momentum, eps),
        *(widen(old) * (1 - momentum) + s.flatten(new) * momentum for old, new in updates),
    )
