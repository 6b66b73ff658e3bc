"""Convolution and pooling, and their gradients."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from snell import _core as s
from snell._core import Tensor
from snell.aten.table import Size, assume, context, lowers, overloads, widen

aten = torch.ops.aten
Ints = Sequence[int]


@lowers(aten.convolution.default)
def convolution(*arguments: Any, **named: Any) -> Tensor:
    """On a GPU it follows cuDNN's setting for TF32, and not that of other products."""
    if context().runs_on("cuda"):
        named["tf32"] = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return s.convolution(*arguments, **named)


@lowers(aten.convolution_backward.default)
def convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_shape: object,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: object,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each convolution may give more than is needed, and its first elements are the gradient."""
    if transposed:
        of_x = convolution(grad, weight, None, stride, padding, dilation, groups=groups)
    else:
        extra = [step - 1 for step in stride]
        of_x = convolution(grad, weight, None, stride, padding, dilation, True, extra, groups)
    # For the weights, the batch is summed over as channels are, and the strides dilate.
    image, window = (grad, x) if transposed else (x, grad)
    by_channel = s.flatten(s.transpose(s.unflatten(image, 1, [groups, -1]), 0, 2), 1, 2)
    of_weight = convolution(
        by_channel, s.transpose(window, 0, 1), None, dilation, padding, stride, groups=groups
    )
    of_bias = s.sum(grad, [0, *range(2, grad.dim())])
    return assume(of_x, x.shape), assume(s.transpose(of_weight, 0, 1), weight.shape), of_bias


@lowers(aten.col2im.default)
def col2im(
    x: Tensor, size: object, window: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> Tensor:
    """`F.fold`: the windows are added into a padded image, whose border is then dropped."""
    shape = context().shape()
    outer, image = shape[:-2], shape[-2:]
    padded = [image[i] + 2 * padding[i] for i in (0, 1)]
    counts = [(padded[i] - dilation[i] * (window[i] - 1) - 1) // stride[i] + 1 for i in (0, 1)]
    split = [*outer, *window, *counts]
    *batch, channel, down, across, row, column = s._axes(split)
    tap = (channel * window[0] + down) * window[1] + across
    windows = s._view(x, split, [*batch, tap, row * counts[1] + column])
    place = [row * stride[0] + down * dilation[0], column * stride[1] + across * dilation[1]]
    summed = s._sum_into(windows, [*outer, *padded], [*batch, channel, *place])
    *planes, row, column = s._axes(shape)
    return s._view(summed, shape, [*planes, row + padding[0], column + padding[1]])


def _for_each_axis(axes: int, values: Ints) -> list[int]:
    return list(values) * (axes if len(values) == 1 else 1)


def _pools(function: Any, axes: int, x: Tensor, window: Ints, *options: Any) -> Any:
    return function(x, _for_each_axis(axes, window), *options)


def _max_pool_backward(
    axes: int,
    grad: Tensor,
    x: Tensor,
    window: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
    indices: Tensor,
) -> Tensor:
    """Each element asks the few windows that may cover it whether they chose it."""
    lists = (_for_each_axis(axes, each) for each in (window, stride or window, padding, dilation))
    sweeps = list(zip(*lists, strict=True))
    shape = [*x.shape, *((size - 1) * gap // step + 1 for size, step, _, gap in sweeps)]
    index = s._axes(shape)
    own: Size = 0
    for axis, (_, step, margin, _) in enumerate(sweeps, x.dim() - axes):
        own = own * x.size(axis) + index[axis]
        index[axis] = (index[axis] + margin) // step - index[axis + axes]
    seen, chosen = (s._guarded_view(each, shape, index[:-axes], []) for each in (grad, indices))
    mine = chosen == s._iota(x.graph, shape, own, indices.dtype)
    return s.sum(s.where(mine, seen, 0), range(-axes, 0))


def _adaptive_max_pool_backward(axes: int, grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    planes = s.flatten(s.zeros_like(widen(x)), -axes)
    places, values = s.flatten(indices, -axes), s.flatten(widen(grad), -axes)
    return s.reshape(s.scatter_add(planes, -1, places, values), x.shape)


def _avg_pool_backward(
    axes: int, grad: Tensor, x: Tensor, window: Ints, stride: Ints, padding: Ints, *options: Any
) -> Tensor:
    window = _for_each_axis(axes, window)
    stride = stride or window
    dtype = widen(grad).dtype
    pool = partial(s.avg_pool, s.ones(x.graph, x.shape[-axes:], dtype), window, stride, padding)
    shares = assume(pool(*options) / pool(options[0], True, 1), grad.shape[-axes:])
    planes = s.flatten(s.unsqueeze(widen(grad) * shares, -axes - 1), 0, -axes - 2)
    box = s.ones(x.graph, [1, 1, *window], dtype)
    extra = [step - 1 for step in stride]
    spread = s.convolution(planes, box, None, stride, padding, [1], True, extra)
    return s.reshape(assume(spread, [*planes.shape[:2], *x.shape[-axes:]]), x.shape)


def _window_sizes(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    """How many elements of `sizes` adaptive pooling takes for each in the last axes of `x`."""
    shape = x.shape[-len(sizes) :]
    count: Size = 1
    for at, parts, size in zip(s._axes(shape), shape, sizes, strict=True):
        count *= ((at + 1) * size + parts - 1) // parts - at * size // parts
    return s._iota(x.graph, shape, count, x.dtype)


def _adaptive_avg_pool_backward(axes: int, grad: Tensor, x: Tensor) -> Tensor:
    """An element is in the very windows that pooling the other way round takes for it."""
    wide, sizes = widen(grad), x.shape[-axes:]
    means = s.adaptive_avg_pool(wide / _window_sizes(wide, sizes), sizes)
    return means * _window_sizes(means, grad.shape[-axes:])


for axes in (2, 3):
    for name, function in {
        "max_pool{}d_with_indices": partial(_pools, s.max_pool_with_indices, axes),
        "avg_pool{}d": partial(_pools, s.avg_pool, axes),
        "adaptive_max_pool{}d": s.adaptive_max_pool_with_indices,
        "_adaptive_avg_pool{}d": s.adaptive_avg_pool,
        "max_pool{}d_with_indices_backward": partial(_max_pool_backward, axes),
        "adaptive_max_pool{}d_backward": partial(_adaptive_max_pool_backward, axes),
        "avg_pool{}d_backward": partial(_avg_pool_backward, axes),
        "_adaptive_avg_pool{}d_backward": partial(_adaptive_avg_pool_backward, axes),
    }.items():
        lowers(*overloads(name.format(axes)))(function)  # type: ignore[type-var]
