"""PyTorch's symbolic integers as Snell's dimensions."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import bound_sympy

from snell import _core as s
from snell.aten import Unsupported
from snell.aten.table import Size

#: What a size that depends on data is tuned for.
UNKNOWN_SIZE = 256


def expression(size: Any) -> sympy.Expr:
    if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size.node.expr
    return sympy.sympify(size)


def formula(expr: sympy.Expr, symbols: Sequence[sympy.Symbol]) -> Callable[..., Any]:
    """A function of the symbols' values. Substituting them would take a hundred times as long."""
    text = f"lambda {', '.join(map(str, symbols))}: {PythonPrinter().doprint(expr)}"
    function: Callable[..., Any] = eval(text, {"math": math, "torch": torch, "__name__": __name__})
    function.__name__ = "formula"  # FX calls it by a name.
    return function


def equate_lookalikes(sizes: Iterable[Any]) -> dict[sympy.Expr, Any]:
    """Maps each size to the first that is equal to it now, and has PyTorch guard that it stays so.

    Where it is too late for a guard, this keeps to what PyTorch already knows.
    """
    first: dict[int, Any] = {}
    same = {}
    for size in sizes:
        hint = size if isinstance(size, int) else size.node.hint
        other = first.setdefault(hint, size)
        if hint is None or expression(other) == (spelling := expression(size)):
            continue
        equal = other == size
        if statically_known_true(equal) or (not equal.node.shape_env.frozen and equal):
            same[spelling] = other
    return same


class Sizes:
    """Declares symbols in a graph as they are needed.

    Each of the graph's symbols stands for one of PyTorch's expressions: as a rule a bare symbol,
    but also any part that Snell's dimensions cannot state.
    """

    def __init__(self, graph: s.Graph, known: Mapping[sympy.Symbol, str]) -> None:
        """`known` names the symbols whose values a run will have."""
        self._graph = graph
        self._known = known
        self._dims: dict[sympy.Expr, Size] = {}
        self._environment: ShapeEnv | None = None
        #: What the graph's symbols stand for, in order, and the dimensions that they are.
        self.symbols: dict[sympy.Expr, s.Dim] = {}
        self.typical: list[int] = []

    def value(self, number: int | torch.SymInt) -> Size:
        if not isinstance(number, torch.SymInt):
            return number
        self._environment = number.node.shape_env
        return self._convert(number.node.expr)

    def size(self, number: int | torch.SymInt) -> Size:
        """The same for what PyTorch knows not to be negative."""
        dim = self.value(number)
        return dim if least(dim) >= 0 else s.sym_max(dim, 0)

    def _convert(self, expr: sympy.Expr) -> Size:
        if expr not in self._dims:
            dim = self._translate(expr)
            self._dims[expr] = self._declare(expr) if dim is None else dim
        return self._dims[expr]

    def _translate(self, expr: sympy.Expr) -> Size | None:
        if expr.is_Integer:
            return int(expr)
        rounded = isinstance(expr, functions.CeilToInt | functions.FloorToInt)
        if rounded and isinstance(expr.args[0], functions.IntTrueDiv):
            a, b = map(self._convert, expr.args[0].args)
            if least(b) > 0:
                return (a + b - 1 if isinstance(expr, functions.CeilToInt) else a) // b
        if expr.is_Symbol or not all(part.is_integer for part in expr.args):
            return None
        if isinstance(expr, sympy.Add):
            return sum(map(self._convert, expr.args))
        if isinstance(expr, sympy.Mul):
            return math.prod(map(self._convert, expr.args))
        if isinstance(expr, sympy.Pow | functions.PowByNatural) and expr.args[1].is_Integer:
            return math.prod([self._convert(expr.args[0])] * int(expr.args[1]))
        if isinstance(expr, sympy.Max | functions.Max):
            return reduce(s.sym_max, map(self._convert, expr.args))
        if isinstance(expr, sympy.Min | functions.Min):
            return reduce(s.sym_min, map(self._convert, expr.args))
        if isinstance(expr, functions.FloorDiv | functions.Mod | functions.PythonMod):
            a, b = map(self._convert, expr.args)
            if least(b) > 0:
                return a // b if isinstance(expr, functions.FloorDiv) else a % b
        return None

    def _declare(self, expr: sympy.Expr) -> Size:
        if not all(symbol in self._known for symbol in expr.free_symbols):
            raise Unsupported(f"no input gives the size {expr}")
        assert self._environment is not None
        bounds = bound_sympy(expr, self._environment.var_to_range)
        if bounds.lower >= 0:
            return self._symbol(expr, bounds.lower, bounds.upper)
        above = self._symbol(functions.Max(expr, 0), 0, max(bounds.upper, 0))
        return above - self._symbol(functions.Max(-expr, 0), 0, -bounds.lower)

    def _symbol(self, expr: sympy.Expr, lower: Any, upper: Any) -> Size:
        if expr in self.symbols:
            return self.symbols[expr]
        assert self._environment is not None
        most = int(upper) if upper < 2**62 else None
        hint = expr.xreplace(self._environment.backed_var_to_val)
        typical = max(int(hint) if hint.is_number else UNKNOWN_SIZE, int(lower), 1)
        typical = typical if most is None else min(typical, most)
        dim = self._graph.symbol(self._known.get(expr, str(expr)), int(lower), most, typical)
        if isinstance(dim, s.Dim):
            self.symbols[expr] = dim
            self.typical.append(typical)
        return dim


def least(size: Size) -> int:
    return size if isinstance(size, int) else size.min
