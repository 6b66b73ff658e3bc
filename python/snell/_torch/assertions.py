"""An exported model's assertions on Python numbers, as in `torch._check(x.sum().item() > 0)`.

A graph has no Python numbers, so the condition is computed again on tensors with no axes.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from snell import _core as s
from snell._torch import nodes
from snell._torch.lowering import Lowering
from snell._torch.nodes import example
from snell.aten import Unsupported

aten = torch.ops.aten

OPERATORS = "eq ne lt le gt ge and_ or_ add sub mul floordiv mod neg pow"
FUNCTIONS: dict[Any, Callable[..., s.Tensor]] = {
    **{getattr(operator, name): getattr(operator, name) for name in OPERATORS.split()},
    operator.truediv: lambda a, b: s.to(a, s.DType.F64) / b,
    operator.abs: s.abs,
    torch.sym_not: s.logical_not,
    torch.sym_max: s.maximum,
    torch.sym_min: s.minimum,
    torch.sym_float: lambda x: s.to(x, s.DType.F64),
}


def _dtype(number: Any) -> s.DType:
    if isinstance(number, bool | torch.SymBool):
        return s.DType.BOOL
    return s.DType.F64 if isinstance(number, float | torch.SymFloat) else s.DType.I64


def _as_tensor(lowered: Lowering, number: Any) -> s.Tensor:
    if not isinstance(number, Node):
        return s.full(lowered.graph, [], number, _dtype(number))
    if nodes.is_size_query(number):
        return s.full(lowered.graph, [], lowered.value(number), s.DType.I64)
    if number.target in (aten._local_scalar_dense.default, aten.item.default):
        item = s.reshape(lowered.value(number.all_input_nodes[0]), [])
        return s.to(item, _dtype(example(number)))
    if number.target not in FUNCTIONS:
        raise Unsupported(f"its condition uses {number.target}")
    return FUNCTIONS[number.target](*(_as_tensor(lowered, each) for each in number.args))


def require_number(lowered: Lowering, assertion: Node) -> None:
    condition, message = assertion.args
    lowered.graph.require(s.to(_as_tensor(lowered, condition), s.DType.BOOL), str(message))
