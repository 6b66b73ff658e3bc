"""Products, distances and norms."""

import math
from collections.abc import Sequence

import torch
from torch._prims_common import is_contiguous_for_memory_format_or_false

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


def _eager_squares_in_f64() -> bool:
    """A batch norm on the CPU does, unless its input is contiguous or channels-last."""
    x = context().node.all_input_nodes[0].meta["val"]
    formats = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
    if context().runs_on("cuda") or x.dtype != torch.float32:
        return False
    return not any(is_contiguous_for_memory_format_or_false(x, memory_format=f) for f in formats)


def _shrunk(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Maybe]:
    """`x` divided by a power of two so that its squares can be summed, and that divisor.

    Finding it takes a pass over `x`, which is saved where eager's sums overflow as plain ones do.
    What is divided stays near 2^44, so that eps is as negligible beside its variance as before.
    """
    if 0 in x.shape or not _eager_squares_in_f64():
        return x, None
    unit = s.maximum(s._unit_of_elements(x, axes), 2.0**44) * 2.0**-44
    return x * s.reciprocal(unit), unit


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_of_batch(
    x: Tensor, weight: Maybe, bias: Maybe, training: bool, _: float, eps: float
) -> Triple:
    if not training:
        raise Unsupported("it has no statistics")
    axes = [0, *range(2, x.dim())]
    x, unit = _shrunk(x, axes)
    mean, scale = _statistics(x, axes, eps)
    if unit is not None:
        # Where there is no variance, the scale comes from eps alone.
        mean, scale = mean * unit, s.where(s._moments(x, axes)[1] == 0, scale, scale / unit)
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
    wide, unit = _shrunk(widen(x), axes)
    variance = s._moments(wide, axes)[1]
    count = s.full_like(variance, math.prod(x.size(axis) for axis in axes))
    mean, variance = accurate_mean(wide, axes) * momentum, variance * count / (count - 1) * momentum
    if unit is not None:
        mean, variance = mean * unit, variance * unit * unit
    updates = (old_mean, mean), (old_variance, variance)
    return (
        *batch_norm_of_batch(x, weight, bias, training, momentum, eps),
        *(widen(old) * (1 - momentum) + s.flatten(new) for old, new in updates),
    )
