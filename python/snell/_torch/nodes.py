"""What kind of thing a node of PyTorch's graph is."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import sympy
import torch
from torch._ops import OpOverload
from torch.fx import Node

from snell._torch.sizes import expression

aten = torch.ops.aten
NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)

#: Where a symbol's value is read: a node, and None for its value or else a method and its axis.
Origin = tuple[Node, tuple[str, tuple[int, ...]] | None]


def example(node: Node) -> Any:
    return node.meta.get("val")


def is_item(node: Node) -> bool:
    """Whether it picks one of an op's results."""
    return node.target is operator.getitem


def is_view(node: Node) -> bool:
    if is_item(node):
        return is_view(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload) and node.target.is_view


def is_size_query(node: Node) -> bool:
    queries = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)
    return getattr(node.target, "overloadpacket", node.target) in queries


def is_arithmetic(node: Node) -> bool:
    """Whether it makes a number without reading a tensor's elements."""
    if node.op != "call_function" or not isinstance(example(node), NUMBERS):
        return False
    return is_size_query(node) or all(
        isinstance(example(each), NUMBERS) for each in node.all_input_nodes
    )


def is_mutation(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def is_assertion(node: Node) -> bool:
    """Whether it asserts that a tensor's one element is true."""
    return node.target in (aten._assert_async.default, aten._assert_async.msg)


def is_random(node: Node) -> bool:
    """Whether it draws random numbers. Attention is tagged so even without dropout."""
    op = node.target
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    for position, each in enumerate(op._schema.arguments):
        if each.name == "dropout_p":
            given = node.args[position : position + 1] or [node.kwargs.get(each.name, 0)]
            return bool(given[0] != 0)
    return True


def devices(node: Node) -> list[torch.device]:
    """Those of its results, but for the meta device, which stands in for random seeds'."""
    value = example(node)
    values = value if isinstance(value, tuple | list) else [value]
    return [x.device for x in values if isinstance(x, torch.Tensor) and x.device.type != "meta"]


def main_device(nodes: Iterable[Node]) -> torch.device:
    found = (device for node in nodes for device in devices(node) if device.type != "cpu")
    return next(found, torch.device("cpu"))


def origins(node: Node) -> Iterator[tuple[sympy.Symbol, Origin]]:
    """The symbols that can be read off the node's value."""
    value = example(node)
    places: list[tuple[Any, Origin]] = []
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        places += [(size, (node, ("size", (axis,)))) for axis, size in enumerate(value.shape)]
        places += [(step, (node, ("stride", (axis,)))) for axis, step in enumerate(value.stride())]
        places.append((value.storage_offset(), (node, ("storage_offset", ()))))
    else:
        places.append((value, (node, None)))
    for number, origin in places:
        if isinstance(number, torch.SymInt) and expression(number).is_Symbol:
            yield expression(number), origin
