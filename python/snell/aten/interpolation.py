"""Interpolation and its gradient.

"Inputs" and "outputs" are those of the forward op, along one axis. In the gradient, each input sums
a short window of outputs, so nothing is scattered.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce
from typing import Any

from snell import _core as s
from snell._core import DType, Graph, Tensor
from snell.aten.table import Size, assume, bounds, context, lowers, overloads, widen

#: For each op, its mode and whether it antialiases.
RESIZERS = {
    **{f"upsample_nearest{axes}d": ("nearest", False) for axes in (1, 2, 3)},
    **{f"_upsample_nearest_exact{axes}d": ("nearest-exact", False) for axes in (1, 2, 3)},
    "upsample_linear1d": ("linear", False),
    "upsample_bilinear2d": ("linear", False),
    "upsample_trilinear3d": ("linear", False),
    "upsample_bicubic2d": ("cubic", False),
    "_upsample_bilinear2d_aa": ("linear", True),
    "_upsample_bicubic2d_aa": ("cubic", True),
}

#: How many neighbouring inputs an output reads, without antialiasing.
TAPS = {"nearest": 1, "nearest-exact": 1, "linear": 2, "cubic": 4}

#: Positions are right to 1 part in this. Half of the error is for the forward op's arithmetic in
#: f32, and half for the fraction that stands for a scale factor.
ACCURACY = 2**20

#: A window up to this long is summed by separate additions, which is faster than a reduction.
LONGEST_UNROLLED = 16


@dataclass(frozen=True)
class Resize:
    """An interpolation along one axis."""

    mode: str
    antialias: bool
    align_corners: bool
    inputs: Size
    outputs: Size
    #: 0 if the sizes decide it.
    scale: float

    def ratio(self) -> tuple[Size, Size]:
        """Outputs per input, as a numerator and a denominator."""
        if self.align_corners:
            p, q = s.sym_max(self.outputs - 1, 1), s.sym_max(self.inputs - 1, 1)
        elif self.scale > 0:
            near = Fraction(self.scale).limit_denominator(math.ceil(2 * ACCURACY / self.scale))
            return near.as_integer_ratio()
        else:
            p, q = self.outputs, self.inputs
        typical = Fraction(s._typical(p), s._typical(q))
        is_constant = p * typical.denominator == q * typical.numerator
        return typical.as_integer_ratio() if is_constant else (p, q)

    def window(self, at: Size) -> tuple[Size, Size]:
        """The first output that may read the input `at`, and a length that suits every input."""
        p, q = self.ratio()
        # Output j reads input i only if 2 * (q * j - p * i) is within `radius` of `centre`.
        # An output that is clamped to input 0 lies at most half an input before it, so this holds.
        corners = self.align_corners and not self.antialias
        centre = 0 if corners else p if self.mode == "nearest" else p - q
        radius = TAPS[self.mode] * (s.sym_max(p, q) if self.antialias else p)
        radius += 2 * q * self.outputs // ACCURACY
        low, high = (centre - radius + 1) // 2, (centre + radius) // 2

        def first(at: Size) -> Size:
            return (p * at + low + q - 1) // q

        length = (high - low) // q + 1
        if self.scale > 0 and not self.align_corners:
            # There may be more outputs than the scale implies. They all read the last input.
            length = s.sym_max(length, self.outputs - first(self.inputs - 1))
        # The typical length is unrolled, so no window may be shorter.
        return first(at), s.sym_max(length, s._typical(length))

    def weights(self, graph: Graph, dtype: DType) -> Tensor:
        """By input and place in its window, and 0 for a place outside the outputs.

        They are the forward op's results for an identity matrix. Inputs that are `period` apart
        have windows that do not overlap, so they share a row, and the matrix has few rows.
        """
        (p, q), (_, length) = self.ratio(), self.window(0)
        period = s.sym_max((length * q + p - 1) // p, 1)
        row, column = s._axes(shape := [period, self.inputs])
        ones = s._iota(graph, shape, column % period - row, _index_type(period)) == 0
        options = self.mode, self.align_corners, [self.scale], self.antialias
        matrix = s.interpolate(s._as_type(ones, dtype), [self.outputs], *options)
        at, place = s._axes(shape := [self.inputs, length])
        return s._guarded_view(matrix, shape, [at % period, self.window(at)[0] + place], [])

    def copies(self) -> int | None:
        """How often each input is repeated, if that is all. Only a power of two is exact in f32."""
        factor = self.outputs // self.inputs
        if not isinstance(factor, int) or self.outputs != factor * self.inputs:
            return None
        exact = factor.bit_count() == 1 if self.mode.startswith("nearest") else factor == 1
        return factor if exact and self.scale in (0, factor) else None

    def terms(self, grad: Tensor, axis: int, start: int, count: Size) -> Tensor:
        """What `count` places of each window add, from `start` on, along a new `axis + 1`."""
        shape = [*grad.shape[:axis], self.inputs, count, *grad.shape[axis + 1 :]]
        index = s._axes(shape)
        at, place = index[axis : axis + 2]
        weights = s._view(self.weights(grad.graph, grad.dtype), shape, [at, start + place])
        if self.ratio()[1] == 1:
            index[axis : axis + 2] = [self.window(at)[0] + start + place]
            seen = s._guarded_view(grad, shape, index, [])
        else:
            # A gather, unlike a view, lets the divisions be done once for all rows.
            at, place = s._axes(table := [self.inputs, count])
            seen = _take_clamped(grad, axis, table, self.window(at)[0] + start + place)
        return s.where(weights == 0, 0, seen if TAPS[self.mode] == 1 else seen * weights)

    def gradient(self, grad: Tensor, axis: int) -> Tensor:
        if copies := self.copies():
            terms = s.unflatten(grad, axis, [self.inputs, copies])
            return reduce(s.add, (s.select(terms, axis + 1, k) for k in range(copies)))
        length = self.window(0)[1]
        unrolled = s._typical(length) if s._typical(length) <= LONGEST_UNROLLED else 0
        parts = [self.terms(grad, axis, place, 1) for place in range(unrolled)]
        if length != unrolled:
            parts.append(self.terms(grad, axis, unrolled, s.sym_max(length - unrolled, 0)))
        return reduce(s.add, (s.sum(part, axis + 1) for part in parts))


def _index_type(size: Size) -> DType:
    least, most = bounds(size)
    return DType.I32 if max(-least, most) < 2**31 else DType.I64


def _take_clamped(x: Tensor, axis: int, shape: Sequence[Size], index: Size) -> Tensor:
    """The slices of `x` nearest to `index`, which is made of `_axes(shape)`."""
    signed = _index_type(s.sym_max(s.sym_max(index, -index), x.size(axis)))
    places = s.relu(s._iota(x.graph, shape, index, signed))
    # An index that is clamped in this form is not checked at run time.
    unsigned = DType.U32 if signed == DType.I32 else DType.U64
    places = s.minimum(s._as_type(places, unsigned), x.size(axis) - 1)
    return s.unflatten(s.index_select(x, axis, s.flatten(places)), axis, shape)


def _options(mode: str, given: Sequence[Any]) -> tuple[bool, list[float]]:
    """`align_corners` and the scales, from an op's last arguments."""
    align_corners, *scales = (False, *given) if mode.startswith("nearest") else given
    return align_corners, [scale or 0.0 for scale in scales]


def _upsample(mode: str, antialias: bool, x: Tensor, size: Sequence[Size], *rest: Any) -> Tensor:
    return s.interpolate(x, size, mode, *_options(mode, rest), antialias)


def _upsample_vec(mode: str, antialias: bool, x: Tensor, size: object, *rest: Any) -> Tensor:
    """This overload takes either a size or scale factors. An export keeps it whole."""
    *align_corners, scales = rest
    return _upsample(mode, antialias, x, context().shape()[2:], *align_corners, *(scales or ()))


def _upsample_backward(
    mode: str, antialias: bool, grad: Tensor, size: object, shape: Sequence[Size], *rest: Any
) -> Tensor:
    align_corners, scales = _options(mode, rest)
    axes = list(enumerate(scales, 2))
    # The last axis is the slowest to gather along, so it goes where there are the fewest rows.
    if s._typical(shape[-1]) > s._typical(grad.size(-1)):
        axes.reverse()
    result = widen(grad)
    for axis, scale in axes:
        resize = Resize(mode, antialias, align_corners, shape[axis], grad.size(axis), scale)
        result = resize.gradient(result, axis)
    return assume(result, shape)


for name, kind in RESIZERS.items():
    lowers(*overloads(name))(partial(_upsample, *kind))
    lowers(*overloads(name, "vec"))(partial(_upsample_vec, *kind))
    lowers(*overloads(f"{name}_backward"))(partial(_upsample_backward, *kind))
