"""The sizes for which an exported graph holds.

A graph checks the bounds of each symbol when it runs, and nothing else about them.
"""

from collections.abc import Mapping
from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import Max, Min
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from snell._core import Error


def settle_bounds(environment: ShapeEnv, names: Mapping[sympy.Symbol, str]) -> None:
    """Makes the symbols' bounds imply every condition that PyTorch has traced under."""
    environment.freeze()
    for needed in (environment.replace(guard.expr) for guard in environment.guards):
        if not _raise_bounds_until(needed, environment):
            readable = needed.xreplace({each: sympy.Symbol(name) for each, name in names.items()})
            raise Error(
                f"cannot export the model: it holds only where {readable}. "
                "Say so in dynamic_shapes, as in 2 * torch.export.Dim('half', max=64)"
            )


def always_holds(condition: sympy.Basic, ranges: Mapping[sympy.Symbol, ValueRanges[Any]]) -> bool:
    return bound_sympy(_simplified(condition, ranges), dict(ranges)).lower is sympy.true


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
        if always_holds(needed, raised):
            ranges.update(raised)
            return True
    return False
