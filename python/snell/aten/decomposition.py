"""Which of PyTorch's own decompositions run before the table is consulted."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._ops import OperatorBase
from torch.fx.experimental.symbolic_shapes import statically_known_true

from snell.aten.overflow import unless_overflowing
from snell.aten.table import LONGEST_SORT, TABLE

aten = torch.ops.aten

#: Those that PyTorch leaves out of its core set, and that are as good as a lowering would be.
BEYOND_CORE = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update
    _batch_norm_with_update_functional _native_batch_norm_legit _native_batch_norm_legit_functional
    batch_norm_backward dist grid_sampler_2d ldexp narrow_copy native_batch_norm permute_copy
    tril_indices triu_indices unbind_copy view_copy
"""


def _bound(size: Any) -> Any:
    """Leaves a sorting op as it is, under guards that give its axis an upper bound.

    That bound decides how a row is sorted. It is 8 to 16 times the first size, so that few calls
    compile again. Where several symbols make the size, each may grow 4 to 8 times.
    """
    hinted = isinstance(size, torch.SymInt) and size.node.has_hint()
    if hinted and not statically_known_true(size <= LONGEST_SORT):
        environment, symbols = size.node.shape_env, size.node.expr.free_symbols
        room = 8 if len(symbols) == 1 else 4
        for symbol in sorted(symbols, key=str):
            first = int(environment.backed_var_to_val[symbol])
            environment.evaluate_expr(symbol <= room << first.bit_length())
    return NotImplemented


def _bounds_axis(place: int | None) -> Callable[..., Any]:
    """`place` is that of the axis among the arguments after the tensor."""

    def guard(x: torch.Tensor, *args: Any, dim: int = -1, **_: Any) -> Any:
        axis = args[place] if place is not None and place < len(args) else dim
        return _bound(x.size(axis) if x.dim() > 0 else 1)

    return guard


SORTS = {
    aten.sort.default: _bounds_axis(0),
    aten.sort.stable: _bounds_axis(None),
    aten.topk.default: _bounds_axis(1),
    aten.kthvalue.default: _bounds_axis(1),
    aten.median.dim: _bounds_axis(0),
    aten.nanmedian.dim: _bounds_axis(0),
    aten.mode.default: _bounds_axis(0),
    aten.median.default: lambda x: _bound(x.numel()),
    aten.nanmedian.default: lambda x: _bound(x.numel()),
}


def _only_for_floats(function: Callable[..., Any]) -> Callable[..., Any]:
    def decompose(*args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
        if dtype is not None and not dtype.is_floating_point:
            return NotImplemented
        return function(*args, dtype=dtype, **kwargs)

    return decompose


def _checks_places(unpool: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's decomposition lets an index reach into another channel."""

    def decompose(x: torch.Tensor, places: torch.Tensor, size: Sequence[int], *rest: Any) -> Any:
        inside = (places >= 0) & (places < math.prod(size))
        aten._assert_async.msg(inside.all(), "max_unpool: an index is out of range")
        return unpool(x, places, size, *rest)

    return decompose


def _reduced(losses: torch.Tensor, reduction: int) -> torch.Tensor:
    """ATen numbers the reductions: none, mean, sum."""
    return losses if reduction == 0 else losses.mean() if reduction == 1 else losses.sum()


def _binary_cross_entropy(
    x: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None = None, reduction: int = 1
) -> torch.Tensor:
    """PyTorch 2.11's decomposition gives NaN or a wrong loss where eager refuses."""
    inside = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    message = "binary_cross_entropy: all elements of input and target should be between 0 and 1"
    aten._assert_async.msg(inside.all(), message)
    p, t = (each.to(torch.promote_types(x.dtype, torch.float32)) for each in (x, target))
    losses = (t - 1) * (-p).log1p().clamp(min=-100) - t * p.log().clamp(min=-100)
    return _reduced(losses if weight is None else losses * weight, reduction).to(x.dtype)


def multilabel_margin_loss(
    x: torch.Tensor, target: torch.Tensor, reduction: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """PyTorch 2.11's decomposition also counts the labels after the first -1."""
    scores, labels = (each if each.dim() == 2 else each.reshape(1, -1) for each in (x, target))
    classes = scores.size(1)
    inside = (labels >= -1) & (labels < classes)
    aten._assert_async.msg(inside.all(), "multilabel_margin_loss: a target is out of range")
    counts = (labels < 0).cumsum(1) == 0
    named = labels[:, :, None] == torch.arange(classes, device=x.device)
    is_target = (named & counts[:, :, None]).any(1)
    wide = scores.to(torch.promote_types(x.dtype, torch.float32))
    margins = (1 - wide.gather(1, labels * counts)[:, :, None] + wide[:, None, :]).clamp(min=0)
    pairs = counts[:, :, None] & ~is_target[:, None, :]
    losses = (margins.where(pairs, 0).sum((1, 2)) / classes).reshape(x.shape[:-1])
    return _reduced(losses, reduction).to(x.dtype), is_target.to(x.dtype).reshape(target.shape)


def _norm_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    statistics: Sequence[torch.Tensor],
    weight: torch.Tensor | None,
    axes: list[int],
    weight_axes: tuple[int, ...] = (),
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The gradients of x, and of the weight and the bias as summed along `axes` only.

    The statistics (a mean and a reciprocal deviation) are over `axes` and `weight_axes`. The weight
    varies only along the latter. PyTorch's decompositions centre or scale x after summing it, which
    cancels far from 0 and overflows for large values.
    """
    wide = torch.promote_types(x.dtype, torch.float32)
    slopes, centre, scale = (each.to(wide) for each in (grad, *statistics))
    gain = 1 if weight is None else weight.to(wide)
    normed = (x.to(wide) - centre) * scale
    of_gain, of_bias = (slopes * normed).sum(axes, True), slopes.sum(axes, True)
    count = math.prod(x.size(axis) for axis in (*axes, *weight_axes))
    along, level = (
        (each.sum(weight_axes, True) if weight_axes else each) / count
        for each in (of_gain * gain, of_bias * gain)
    )
    return ((slopes * gain - level - normed * along) * scale).to(x.dtype), of_gain, of_bias


def _as_wanted(
    gradients: Sequence[torch.Tensor], weight: torch.Tensor | None, wanted: Sequence[bool]
) -> tuple[torch.Tensor | None, ...]:
    """Those of a norm's input, weight and bias. The last two become vectors."""
    of_x, *others = gradients
    results = (
        of_x,
        *(each.flatten().to((of_x if weight is None else weight).dtype) for each in others),
    )
    return tuple(each if want else None for each, want in zip(results, wanted, strict=True))


def _batch_norm_backward(
    usual: Callable[..., Any], grad: torch.Tensor, x: torch.Tensor, weight: Any, *rest: Any
) -> Any:
    _, _, mean, inverse_deviation, training, _, wanted, *_ = rest
    if not training:
        return usual(grad, x, weight, *rest)
    shape = (x.size(1), *[1] * (x.dim() - 2))
    statistics = mean.reshape(shape), inverse_deviation.reshape(shape)
    gain = None if weight is None else weight.reshape(shape)
    gradients = _norm_backward(grad, x, statistics, gain, [0, *range(2, x.dim())])
    return _as_wanted(gradients, weight, [True, *wanted[1:]])


def _group_norm_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    mean: torch.Tensor,
    inverse_deviation: torch.Tensor,
    weight: torch.Tensor | None,
    batch: Any,
    channels: Any,
    places: Any,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[torch.Tensor | None, ...]:
    shape = (batch, groups, channels // groups, places)
    statistics = [each.reshape(batch, groups, 1, 1) for each in (mean, inverse_deviation)]
    gain = None if weight is None else weight.reshape(groups, channels // groups, 1)
    of_x, *sums = _norm_backward(grad.reshape(shape), x.reshape(shape), statistics, gain, [3], (2,))
    return _as_wanted([of_x.reshape(x.shape), *(each.sum(0) for each in sums)], weight, wanted)


@cache
def decompositions() -> dict[OperatorBase, Callable[..., Any]]:
    packets = [getattr(aten, name) for name in BEYOND_CORE.split()]
    known = _core_aten_decompositions_post_autograd() | get_decompositions(packets)
    # These would truncate to other integers than eager's.
    for op, function in get_decompositions([aten.linspace, aten.logspace]).items():
        known[op] = _only_for_floats(function)
    for op in (aten.max_unpool2d.default, aten.max_unpool3d.default):
        known[op] = _checks_places(known[op])
    known[aten.binary_cross_entropy.default] = _binary_cross_entropy
    known[aten.multilabel_margin_loss_forward.default] = multilabel_margin_loss
    known[aten.native_group_norm_backward.default] = _group_norm_backward
    for op in (aten.native_batch_norm_backward.default, aten.batch_norm_backward.default):
        known[op] = partial(_batch_norm_backward, known[op])
    # This would draw other numbers than eager's, and take any number for a probability.
    known.pop(aten.bernoulli.default, None)
    return {op: unless_overflowing(op, known[op]) for op in known if op not in TABLE} | SORTS
