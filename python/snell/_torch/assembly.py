"""One function that calls a graph's segments, and runs what is left to PyTorch between them."""

import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from snell import _core as s
from snell._torch import nodes
from snell._torch.layout import dense_order
from snell._torch.lowering import Lowering, Port
from snell._torch.nodes import example
from snell._torch.partition import Partition, Stage
from snell._torch.sizes import expression, formula

Runner = Callable[[tuple[int, ...], tuple[torch.Tensor, ...]], list[torch.Tensor]]


def with_strides(x: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Views and segments are made for the strides that tracing predicted."""
    if all(size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), strides, strict=True)):
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


def to_device(
    value: torch.Tensor | float, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        if value.dim() > 0:
            return value.contiguous().to(device)
        value = value.item()
    # Unlike a copy, this does not wait for the stream.
    return torch.full((), value, dtype=dtype, device=device)


class Assembly:
    def __init__(self, partition: Partition, make_runner: Callable[[Lowering], Runner]) -> None:
        self._partition = partition
        self._make_runner = make_runner
        self._graph = fx.Graph()
        self._made: dict[Node, Any] = {}
        self._symbols: dict[sympy.Symbol, Node] = {}

    def build(self, module: GraphModule) -> GraphModule:
        partition = self._partition
        output = module.graph.output_node()
        # From each segment's results, those that something outside it reads.
        readers: list[tuple[Stage | None, list[Node]]] = [
            (None, [output, *partition.epilogue]),
            (partition.stages[-1], partition.updates),
            *[(None, stage.eager) for stage in partition.stages],
            *[(stage, stage.segment) for stage in partition.stages],
        ]
        home = {node: stage for stage in partition.stages for node in stage.segment}
        shared = {
            source
            for stage, group in readers
            for node in group
            for source in partition.sources(node)
            if home.get(source) is not stage
        }
        for stage in partition.stages:
            for node in stage.eager:
                self._run_eagerly(node)
            results = [node for node in stage.segment if node in shared]
            self._call(stage, results, partition.updates if stage is partition.stages[-1] else [])
        for node in [*partition.epilogue, output]:
            map_arg((node.args, node.kwargs), self._get)
        for node in [*partition.epilogue, output]:
            self._graph.node_copy(node, self._get)
        return GraphModule(module, self._graph)

    def _get(self, node: Node) -> Any:
        if node not in self._made:
            value = example(node)
            if node in self._partition.unspecified:
                self._made[node] = self._anything(value)
            elif nodes.is_size_query(node):
                self._made[node] = self._number(value)
            else:
                self._made[node] = self._graph.node_copy(node, self._get)
        return self._made[node]

    def _anything(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return None if value is None else self._number(value)
        shape = tuple(map(self._number, value.shape))
        device = "cpu" if value.device.type == "meta" else value.device
        options: dict[str, Any] = {"dtype": value.dtype, "device": device}
        return self._graph.call_function(torch.empty, (shape,), options)

    def _number(self, number: Any) -> Any:
        expr = expression(number)
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol:
            return self._symbol(expr)
        symbols = sorted(expr.free_symbols, key=str)
        return self._graph.call_function(formula(expr, symbols), tuple(map(self._symbol, symbols)))

    def _symbol(self, symbol: sympy.Symbol) -> Node:
        if symbol not in self._symbols:
            node, query = self._partition.origins[symbol]
            value = self._made[node]
            if query is not None:
                value = self._graph.call_method(query[0], (value, *query[1]))
            self._symbols[symbol] = value
        return self._symbols[symbol]

    def _run_eagerly(self, node: Node) -> None:
        self._made[node] = self._graph.node_copy(node, self._get)
        value = example(node)
        is_strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
        if node.op == "call_function" and is_strided and nodes.devices(node):
            self._restride(node)

    def _restride(self, node: Node) -> None:
        strides = example(node).stride()
        symbols = {symbol for each in strides for symbol in expression(each).free_symbols}
        if symbols <= self._partition.origins.keys():
            arguments = self._made[node], tuple(map(self._number, strides))
            self._made[node] = self._graph.call_function(with_strides, arguments)

    def _call(self, stage: Stage, results: list[Node], updates: list[Node]) -> None:
        lowered = self._partition.lowering()
        for node in stage.segment:
            lowered.add(node)
        if not results and not updates and not s._has_checks(lowered.graph):
            return
        for node in results:
            lowered.output(node)
        for node in updates:
            lowered.update(*node.args[:2])  # type: ignore[arg-type]
        symbols = tuple(map(self._number, lowered.sizes.symbols))
        inputs = tuple(map(self._input, lowered.inputs))
        call = self._graph.call_function(self._make_runner(lowered), (symbols, inputs))
        for position, node in enumerate(results):
            self._made[node] = self._graph.call_function(operator.getitem, (call, position))
            if dense_order(example(node)) is None:
                self._restride(node)

    def _input(self, port: Port) -> Any:
        value, device = example(port.node), self._partition.device
        if isinstance(value, torch.Tensor) and value.device == device:
            return self._get(port.node)
        arguments = self._get(port.node), port.layout.dtype, device
        return self._graph.call_function(to_device, arguments)
