"""Ops that make each element from the same element of their arguments."""

import math
from typing import Any

import torch

from snell import _core as s
from snell._core import Dim, DType, Tensor
from snell.aten.table import (
    Lowering,
    Operand,
    Unsupported,
    as_result,
    assume,
    context,
    lowers,
    namesakes,
    overloads,
    widen,
)

aten = torch.ops.aten
FLOATS = (DType.E4M3, DType.E5M2, DType.F16, DType.BF16, DType.F32, DType.F64)
KINDS = ("default", "Tensor", "Scalar", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")


def _aligned(x: Any) -> Any:
    """A tensor with its sizes spelled as the result's, and no narrower than a result in f64."""
    if not isinstance(x, Tensor):
        return x
    shape = context().shape()
    own = zip(x.shape, shape[len(shape) - x.dim() :], strict=True)
    x = assume(x, [1 if size == 1 else wanted for size, wanted in own])
    return as_result(x) if context().dtype() == DType.F64 else x


def elementwise(names: str, *kinds: str) -> Lowering:
    def register(function: Lowering) -> Lowering:
        lowers(*overloads(names, *(kinds or KINDS)))(lambda *args: function(*map(_aligned, args)))
        return function

    return register


for name, function in namesakes(
    "abs neg sign floor ceil trunc frac round exp exp2 expm1 log log2 log10 log1p sqrt rsqrt "
    "reciprocal sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc erfinv lgamma "
    "digamma sigmoid silu gelu relu leaky_relu softplus mish hardsigmoid hardswish isnan isinf "
    "signbit mul div pow maximum minimum fmax fmin copysign atan2 "
    "hypot logaddexp xlogy clamp lerp eq ne lt le gt ge logical_not logical_and logical_or "
    "logical_xor bitwise_not bitwise_and bitwise_or bitwise_xor bitwise_left_shift "
    "bitwise_right_shift"
):
    elementwise(name)(function)

elementwise("true_divide")(s.div)
elementwise("__lshift__")(s.bitwise_left_shift)
elementwise("__rshift__")(s.bitwise_right_shift)
elementwise("hardtanh")(lambda x, low, high: s.clamp(x, *(_own(x, end) for end in (low, high))))
elementwise("where", "self")(lambda condition, a, b: s.where(s.to(condition, DType.BOOL), a, b))


def _own(x: Tensor, number: float) -> float:
    """An integer tensor truncates the numbers that it is given."""
    return number if x.dtype in FLOATS else int(number)


def scaled(x: Operand, alpha: Any) -> Any:
    if not isinstance(alpha, Tensor) and alpha == 1:
        return x
    if not isinstance(x, Tensor):
        return x * alpha
    return widen(as_result(x)) * (bool(alpha) if context().dtype() == DType.BOOL else alpha)


@elementwise("add")
def add(a: Operand, b: Operand, alpha: Operand) -> Tensor:
    return s.add(a, scaled(b, alpha))


@elementwise("sub")
def sub(a: Operand, b: Operand, alpha: Operand) -> Tensor:
    return s.sub(a, scaled(b, alpha))


def _divisor(b: Operand) -> Operand:
    """Eager PyTorch refuses an integer divisor of zero, as Snell does, except on a GPU."""
    call = context()
    if call.dtype() in FLOATS or not call.runs_on("cuda"):
        return b
    if not isinstance(b, Tensor) and not isinstance(b, Dim):
        return b or 1
    if isinstance(b, Dim) and b.min > 0:
        return b
    whole = as_result(b) if isinstance(b, Tensor) else s.full(call.graph, [], b, call.dtype())
    return s.where(whole == 0, 1, whole)


def _divides(function: Lowering) -> Lowering:
    return lambda a, b: function(a, _divisor(b))


for name, function in namesakes("floor_divide remainder fmod"):
    elementwise(name)(_divides(function))


@elementwise("div", "Tensor_mode", "Scalar_mode")
def div(a: Operand, b: Operand, rounding: str | None) -> Tensor:
    if rounding is None:
        return s.div(a, b)
    return s._rounded_div(a, _divisor(b), rounding == "floor")


@elementwise("round", "decimals")
def round_decimals(x: Tensor, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return s.round(widen(x) * scale) / scale if decimals >= 0 else s.round(widen(x) / scale) * scale


@elementwise("elu")
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    return s.where(x > 0, widen(x) * scale, s.expm1(widen(x) * input_scale) * (alpha * scale))


@elementwise("nan_to_num")
def nan_to_num(x: Tensor, nan: float | None, posinf: float | None, neginf: float | None) -> Tensor:
    return s.nan_to_num(x, nan or 0, posinf, neginf)


@elementwise("nextafter")
def nextafter(a: Tensor, b: Tensor) -> Tensor:
    a, b = as_result(a), as_result(b)
    whole = {DType.F32: DType.I32, DType.F64: DType.I64}.get(a.dtype, DType.I16)
    size = s.bitcast(s.abs(a), whole) + s.to(s.where((a == 0) | ((a < b) == (a > 0)), 1, -1), whole)
    moved = s.copysign(s.bitcast(size, a.dtype), s.where(a == 0, b, a))
    return s.where(s.isnan(a) | s.isnan(b), math.nan, s.where(a == b, b, moved))


@lowers(aten.frexp.Tensor)
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    if x.dtype == DType.F64:
        raise Unsupported("it takes f64")
    # No number of a narrower type is subnormal in f64.
    bits = s.bitcast(s.to(x, DType.F64), DType.I64)
    plain = s.isfinite(x) & (x != 0)
    mantissa = s.bitcast(bits & ~(0x7FF << 52) | 1022 << 52, DType.F64)
    return s.where(plain, mantissa, x), s.where(plain, (bits >> 52 & 0x7FF) - 1022, 0)


@lowers(*overloads("clone alias detach _to_copy lift_fresh_copy _conj_physical conj_physical"))
@lowers(torch.ops.prims.convert_element_type.default, torch.ops.prims.device_put.default)
def same(x: Tensor, *_: object) -> Tensor:
    return as_result(x)


@lowers(aten._assert_async.default, aten._assert_async.msg)
def assertion(x: Tensor, message: str = "an assertion on a tensor has failed") -> None:
    x.graph.require(s.to(x, DType.BOOL), message)


@lowers(aten.copy.default)
def copy(x: Tensor, source: Tensor) -> Tensor:
    return s.expand(_aligned(as_result(source)), x.shape)
