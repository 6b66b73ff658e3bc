"""The table from ATen's overloads to functions over Snell's tensors.

A function gets every argument of the op's schema by position, with the defaults filled in, except
for those in `PLACEMENT`. Tensors, sizes and types are Snell's, and a symbolic float is a tensor
with no axes. It gives a tensor, or a sequence in which None stands for a result that nothing
depends on. The caller casts each result to the type that PyTorch expects, and checks its shape.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload

from snell import _core as s
from snell._core import Dim, DType, Graph, Tensor

Size = int | Dim
Operand = Tensor | Size | float
Lowering = Callable[..., Any]
Function = TypeVar("Function", bound=Lowering)

#: Arguments that say where a result lies, and not what it is.
PLACEMENT = {"layout", "device", "pin_memory", "memory_format", "non_blocking"}

DTYPES = {
    torch.bool: DType.BOOL,
    torch.int8: DType.I8,
    torch.uint8: DType.U8,
    torch.int16: DType.I16,
    torch.uint16: DType.U16,
    torch.int32: DType.I32,
    torch.uint32: DType.U32,
    torch.int64: DType.I64,
    torch.uint64: DType.U64,
    torch.float8_e4m3fn: DType.E4M3,
    torch.float8_e5m2: DType.E5M2,
    torch.float16: DType.F16,
    torch.bfloat16: DType.BF16,
    torch.float32: DType.F32,
    torch.float64: DType.F64,
}

#: The most elements along an axis that Snell sorts.
LONGEST_SORT = 2**31

TABLE: dict[OpOverload, Lowering] = {}


class Unsupported(Exception):  # noqa: N818
    """Snell cannot do this op with these arguments. The message says why."""


@dataclass(frozen=True)
class Context:
    """The call that is being lowered, and what PyTorch expects of its results."""

    graph: Graph
    node: torch.fx.Node
    #: Converts one of PyTorch's sizes or strides.
    size: Callable[[int | torch.SymInt], Size]
    #: Whether the graph is being exported, and so may run elsewhere than it was traced.
    for_any_device: bool = False

    def example(self, result: int = 0) -> torch.Tensor:
        value = self.node.meta["val"]
        return value if isinstance(value, torch.Tensor) else value[result]

    def runs_on(self, device_type: str) -> bool:
        """Whether it is sure to run there. Eager's devices differ in some corners."""
        return not self.for_any_device and self.example().device.type == device_type

    def dtype(self, result: int = 0) -> DType:
        return DTYPES[self.example(result).dtype]

    def shape(self, result: int = 0) -> list[Size]:
        return [self.size(size) for size in self.example(result).shape]


_context: ContextVar[Context] = ContextVar("context")


def context() -> Context:
    return _context.get()


def lowers(*ops: OpOverload) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        TABLE.update(dict.fromkeys(ops, function))
        return function

    return register


def overloads(names: str, *kinds: str) -> list[OpOverload]:
    """Those of the kinds that the named ops have in this version of PyTorch."""
    packets = [getattr(torch.ops.aten, name, None) for name in names.split()]
    wanted = kinds or ("default",)
    return [getattr(op, kind) for op in packets if op for kind in wanted if kind in op.overloads()]


def namesakes(names: str) -> list[tuple[str, Lowering]]:
    """Snell's functions that have the names and the arguments of ATen's."""
    return [(name, getattr(s, name)) for name in names.split()]


def lower(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], call: Context) -> Any:
    given = [
        args[position] if position < len(args) else kwargs.get(each.name, each.default_value)
        for position, each in enumerate(op._schema.arguments)
        if each.name not in PLACEMENT
    ]
    token = _context.set(call)
    try:
        return TABLE[op](*given)
    finally:
        _context.reset(token)


def assume(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """`x` with its sizes spelled as in `shape`, where PyTorch has proved them to be the same."""
    return s._view(x, shape, s._axes(shape))


#: A tensor in the type in which PyTorch computes with it.
widen = s.widen


def as_result(x: Tensor) -> Tensor:
    """`x` in the type of the op's first result."""
    return s.to(x, context().dtype())


def filled(value: Operand, result: int = 0) -> Tensor:
    return s.full(context().graph, context().shape(result), value, context().dtype(result))


def with_an_axis(x: Tensor) -> Tensor:
    return s.unsqueeze(x, 0) if x.dim() == 0 else x


def bounds(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size.min, size.max)
