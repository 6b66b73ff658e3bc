"""Nodes of PyTorch's graph as tensors of one Snell graph."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import sympy
import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from snell import _core as s
from snell import aten
from snell._torch.labels import label_of
from snell._torch.layout import Layout
from snell._torch.nodes import example, is_item
from snell._torch.sizes import Sizes, equate_lookalikes, expression
from snell.aten import DTYPES, Unsupported
from snell.aten.table import assume


@dataclass(frozen=True)
class Port:
    """A value that crosses between PyTorch and a Snell graph."""

    name: str
    node: Node
    layout: Layout


def dtype_of(dtype: torch.dtype) -> s.DType:
    if dtype not in DTYPES:
        raise Unsupported(f"Snell has no type for {dtype}")
    return DTYPES[dtype]


def require_plain(value: torch.Tensor) -> None:
    dtype_of(value.dtype)
    if value.layout != torch.strided or value.is_neg() or value.is_nested:
        raise Unsupported("a tensor is not a plain strided one")


class Lowering:
    """A graph that grows a node at a time.

    An operand that is among the `floating` nodes is lowered when it is first needed. Any other that
    has not been lowered becomes a constant or an input.
    """

    def __init__(
        self,
        device: torch.device,
        floating: Container[Node],
        constants: Mapping[Node, torch.Tensor],
        symbols: Mapping[sympy.Symbol, str],
        for_any_device: bool = False,
    ) -> None:
        self.device = device
        self._for_any_device = for_any_device
        self.graph = s.Graph()
        self.sizes = Sizes(self.graph, symbols)
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self.updated: list[Port] = []
        self._floating = floating
        self._constants = constants
        self._values: dict[Node, Any] = {}
        self._arrays: dict[Node, tuple[Port, s.Tensor]] = {}

    def add(self, node: Node) -> Any:
        """Raises Unsupported if Snell cannot compute the node."""
        if is_item(node):
            results, position = node.args
            assert isinstance(results, Node)
            self._values[node] = self.value(results)[position]
        else:
            outer = self.graph.label(label_of(node))
            try:
                self._values[node] = self._call(node)
            finally:
                self.graph.label(outer)
        return self._values[node]

    def value(self, node: Node) -> Any:
        if node in self._values:
            return self._values[node]
        value = example(node)
        if isinstance(value, torch.SymInt):
            return self.sizes.value(value)
        if isinstance(value, torch.SymFloat | torch.SymBool):
            dtype = torch.float64 if isinstance(value, torch.SymFloat) else torch.bool
            return self.declare(node, node.name, Layout.dense(dtype, []))
        if node in self._constants:
            self._values[node] = self._constant(self._constants[node])
            return self._values[node]
        if not isinstance(value, torch.Tensor | tuple | list):
            return value
        if node in self._floating:
            return self.add(node)
        if not isinstance(value, torch.Tensor):
            raise Unsupported("an argument is a list that PyTorch made")
        if value.device.type == "meta":
            return None
        require_plain(value)
        if value.device == self.device:
            return self.declare(node, node.name, Layout.of(value, self.sizes))
        return self.declare(node, node.name, self.row_major(value))

    def row_major(self, value: torch.Tensor) -> Layout:
        return Layout.dense(value.dtype, [self.sizes.size(size) for size in value.shape])

    def declare(self, node: Node, name: str, layout: Layout) -> s.Tensor:
        array = self.graph.input(name, layout.array_shape(), dtype_of(layout.dtype))
        self.inputs.append(Port(name, node, layout))
        self._arrays[node] = self.inputs[-1], array
        tensor = self._values[node] = layout.tensor(array)
        return tensor

    def declare_state(self, node: Node, name: str, data: torch.Tensor) -> None:
        require_plain(data)
        self._values[node] = self.graph.state(name, data.detach().cpu().contiguous().clone())

    def output(self, node: Node) -> None:
        """Its strides are PyTorch's, unless those leave gaps."""
        value = example(node)
        layout = Layout.of(value, self.sizes)
        if layout.order is None:
            layout = self.row_major(value)
        else:
            # Those of axes of size 1 are free, and a caller can see them.
            strides = [self.sizes.size(stride) for stride in value.stride()]
            layout = Layout(layout.dtype, layout.shape, strides, layout.order)
        # A program takes its outputs in the order of their names.
        self.outputs.append(Port(f"{len(self.outputs):05}.{node.name}", node, layout))
        self.graph.output(self.outputs[-1].name, layout.array(self.value(node)))

    def update(self, target: Node, source: Node) -> None:
        old = self.value(target)
        port, array = self._arrays[target]
        new = s.expand(s.to(self.value(source), old.dtype), old.shape)
        self.graph.update(array, port.layout.array(new))
        self.updated.append(port)

    def _constant(self, data: torch.Tensor) -> s.Tensor:
        require_plain(data)
        if data.numel() == 1:
            return s.full(self.graph, data.shape, data.item(), dtype_of(data.dtype))
        return self.graph.constant(data.detach().cpu().contiguous())

    def _argument(self, same: Mapping[sympy.Expr, Any], argument: Any) -> Any:
        if isinstance(argument, torch.SymInt):
            return self.sizes.value(argument)
        if not isinstance(argument, Node):
            return dtype_of(argument) if isinstance(argument, torch.dtype) else argument
        value, traced = self.value(argument), example(argument)
        if not isinstance(value, s.Tensor) or not isinstance(traced, torch.Tensor):
            return value
        # PyTorch too may have learnt since then that two of its symbols are the same.
        shape = (
            [same.get(expression(size), size) for size in traced.shape] if same else traced.shape
        )
        return assume(value, list(map(self.sizes.size, shape)))

    def _call(self, node: Node) -> Any:
        """Sizes that have to match may be spelled differently, such as attention's two lengths."""
        operands = [x for x in map(example, node.all_input_nodes) if isinstance(x, torch.Tensor)]
        sizes = [size for x in operands if not x.is_nested for size in x.shape]
        suspects = [[size for size in sizes if not isinstance(size, int)], sizes]
        same: dict[sympy.Expr, Any] = {}
        while True:
            try:
                return self._lower(node, same)
            except s.InternalError:
                raise
            except s.Error as error:
                if not suspects:
                    raise Unsupported(str(error)) from error
                same = equate_lookalikes(suspects.pop(0))
            except TypeError as error:
                # A binding raises it for a symbolic argument where it needs a number.
                raise Unsupported(str(error).splitlines()[0]) from error

    def _lower(self, node: Node, same: Mapping[sympy.Expr, Any]) -> Any:
        if isinstance(node.target, OpOverload) and (
            refusal := aten.overflow_in(node.target, *map_arg((node.args, node.kwargs), example))
        ):
            raise Unsupported(refusal)
        if not isinstance(node.target, OpOverload) or node.target not in aten.TABLE:
            raise Unsupported("Snell lacks it")
        if self.device.type not in ("cpu", "cuda"):
            raise Unsupported(f"Snell does not run on {self.device.type}")
        expected = example(node)
        for value in expected if isinstance(expected, tuple | list) else [expected]:
            if isinstance(value, torch.Tensor):
                require_plain(value)
        args, kwargs = map_aggregate((node.args, node.kwargs), partial(self._argument, same))
        call = aten.Context(self.graph, node, self.sizes.size, self._for_any_device)
        results = aten.lower(node.target, args, kwargs, call)
        if not isinstance(expected, tuple | list):
            return self._as_expected(results, expected)
        used = {user.args[1] for user in node.users if is_item(user)}
        return [
            self._as_expected(result, expected[position]) if position in used else None
            for position, result in enumerate(results)
        ]

    def _as_expected(self, result: s.Tensor | None, value: Any) -> s.Tensor | None:
        if result is None or not isinstance(value, torch.Tensor):
            return None
        shape = [self.sizes.size(size) for size in value.shape]
        if result.shape != shape:
            typical = self.sizes.typical
            if s._evaluate(result.shape, typical) != s._evaluate(shape, typical):
                raise Unsupported(f"Snell's result is {result.shape}, and PyTorch's {shape}")
            result = assume(result, shape)
        return s._as_type(result, dtype_of(value.dtype))
