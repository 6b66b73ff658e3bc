"""The sizes for which an exported graph holds.

A graph checks the bounds of each symbol when it runs, and nothing else about them.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import Max, Min
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from snell._core import Error
from snell._torch.nodes import example
from snell._torch.sizes import expression


def settle_bounds(
    module: GraphModule,
    environment: ShapeEnv,
    names: Mapping[sympy.Symbol, str],
    unstated: Iterable[sympy.Symbol],
) -> None:
    """`unstated` holds the symbols for which the user has not ruled out a size of 1."""
    environment.freeze()
    ranges = environment.var_to_range
    for needed in (environment.replace(guard.expr) for guard in environment.guards):
        if not _raise_bounds_until(needed, environment):
            readable = needed.xreplace({each: sympy.Symbol(name) for each, name in names.items()})
            raise Error(
                f"cannot export the model: it holds only where {readable}. "
                "Say so in dynamic_shapes, as in 2 * torch.export.Dim('half', max=64)"
            )
    # PyTorch traces for sizes from 2 up, and a batch of one is too useful to refuse.
    hints = environment.backed_var_to_val
    for symbol in unstated:
        if ranges[symbol].lower == 2 and _holds_at(module, {**hints, symbol: sympy.S.One}):
            ranges[symbol] = ValueRanges(1, ranges[symbol].upper)


def _simplified(expr: sympy.Basic, ranges: Mapping[sympy.Symbol, ValueRanges[Any]]) -> sympy.Basic:
    """Bounding two sides apart loses what they share, so this compares by their differences."""

    def difference(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr:
        return sympy.factor(a - b)

    if expr.is_Atom:
        return expr
    parts = [_simplified(part, ranges) for part in expr.args]
    if expr.is_Relational:
        return expr.func(difference(*parts), 0)
    if isinstance(expr, Min | Max):
        sign = 1 if isinstance(expr, Max) else -1
        for part in parts:
            margins = (sign * difference(part, other) for other in parts)
            if all(bound_sympy(margin, dict(ranges)).lower >= 0 for margin in margins):
                return part
    return expr.func(*parts)


def _raise_bounds_until(needed: sympy.Expr, environment: ShapeEnv) -> bool:
    """Many conditions only rule out the smallest sizes, such as an image that pools to a pixel."""
    ranges, hints = environment.var_to_range, environment.backed_var_to_val
    for least in (*range(17), 32, 64, 128, 256):
        raised = {
            symbol: ranges[symbol] & ValueRanges(min(least, hints[symbol]), ranges[symbol].upper)
            for symbol in needed.free_symbols
        }
        if bound_sympy(_simplified(needed, raised), raised).lower is sympy.true:
            ranges.update(raised)
            return True
    return False


class _OnMetaDevice(Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return target(*args, **({**kwargs, "device": "meta"} if "device" in kwargs else kwargs))


def _holds_at(module: GraphModule, values: Mapping[sympy.Symbol, sympy.Integer]) -> bool:
    """Whether every op accepts these sizes, and gives the shape that was traced."""

    def shape(node: Node) -> list[Any]:
        return [expression(size).xreplace(values) for size in example(node).shape]

    def stand_in(node: Node) -> Any:
        x = example(node)
        if not isinstance(x, torch.Tensor):
            return x
        return torch.empty(list(map(int, shape(node))), dtype=x.dtype, device="meta")

    interpreter = _OnMetaDevice(module, garbage_collect_values=False)
    try:
        interpreter.run(*map(stand_in, module.graph.find_nodes(op="placeholder")))
    except (RuntimeError, IndexError, ValueError):
        return False
    return all(
        list(value.shape) == shape(node)
        for node, value in interpreter.env.items()
        if isinstance(value, torch.Tensor) and isinstance(example(node), torch.Tensor)
    )
