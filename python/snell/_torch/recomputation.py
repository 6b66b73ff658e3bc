"""The forward values that a backward graph must be given, because it cannot make them again.

A random op would draw other numbers. A float that is computed again may differ in its last bits,
since the two graphs are fused and rounded differently. That is harmless in arithmetic, but not
where the float is compared: the gradient of a maximum goes to the elements that equal the maximum.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._functorch.partitioners import must_recompute
from torch._ops import OpOverload
from torch.fx import Graph, Node

from snell._torch import nodes
from snell._torch.nodes import example

EQUALITIES = {"eq", "ne", "isin"}
ORDERINGS = {"lt", "le", "gt", "ge", "searchsorted", "bucketize"}
#: Ops whose results say which elements won. Other bits could make other elements win.
RANKINGS = {"argmax", "argmin", "max", "min", "topk", "kthvalue", "median", "nanmedian", "mode"}
RANKINGS |= {"sort", "cummax", "cummin"}
#: The namespaces in which every random op is tagged as one.
TAGGED_LIBRARIES = {"aten", "prims", "_c10d_functional", "c10d_functional", "_dtensor"}


def _name(node: Node) -> str:
    return node.target._opname if isinstance(node.target, OpOverload) else ""


def _is_float(node: Node) -> bool:
    return isinstance(example(node), torch.Tensor) and example(node).is_floating_point()


def _upstream(starts: Iterable[Node], passes: Callable[[Node], bool]) -> set[Node]:
    """The nodes that `starts` are made from, looking past only those that `passes` accepts."""
    found: set[Node] = set()
    pending = list(starts)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += node.all_input_nodes if passes(node) else []
    return found


class _Split:
    """A joint graph and the nodes that are saved, from which its backward graph follows."""

    def __init__(self, info: Any, saved: Iterable[Node]) -> None:
        self._info = info
        self._inputs = set(info.inputs)
        self.saved = set(saved)

    def is_forward(self, node: Node) -> bool:
        op = node.all_input_nodes[0] if nodes.is_item(node) else node
        return node in self._inputs or bool(self._info.is_required_fw(op))

    def is_recomputed(self, node: Node) -> bool:
        """For a node that the backward graph needs."""
        return node.op == "call_function" and self.is_forward(node) and node not in self.saved

    def needed_for(self, results: Iterable[Node]) -> set[Node]:
        """What the backward graph computes or is given, to make these."""
        return _upstream(results, lambda node: node not in self.saved)

    def missing(self) -> set[Node]:
        """Nodes that the backward graph would compute again, and must not."""
        needed = self.needed_for(x for x in self._info.required_bw_nodes if x.op != "output")
        found: set[Node] = set()
        for node in needed - self.saved:
            if self.is_recomputed(node) and (_may_be_random(node) or self._ranks_anew(node)):
                found |= {user for user in node.users if nodes.is_item(user)} & needed or {node}
            elif _name(node) in EQUALITIES | ORDERINGS:
                found |= self._compared_anew(node)
        return found - self.saved

    def _sources(self, node: Node) -> set[Node]:
        """The forward floats that its operands are, or are made from in the backward pass alone."""

        def passes(x: Node) -> bool:
            return x not in self.saved and (nodes.is_view(x) or not self.is_forward(x))

        operands = filter(_is_float, node.all_input_nodes)
        return {x for x in _upstream(operands, passes) if _is_float(x) and not passes(x)}

    def _ranks_anew(self, node: Node) -> bool:
        return _name(node) in RANKINGS and any(map(self.is_recomputed, self._sources(node)))

    def _compared_anew(self, comparison: Node) -> set[Node]:
        """What to save so that no recomputed float is compared with one of the forward graph."""
        with_a_number = sum(map(_is_float, comparison.all_input_nodes)) < 2
        if with_a_number and _name(comparison) in ORDERINGS:
            return set()  # As in a ReLU: this can differ only for elements within a rounding of it.
        sources = self._sources(comparison)
        recomputed = set(filter(self.is_recomputed, sources))
        if not recomputed or (not with_a_number and sources & self.saved):
            return recomputed
        # A saved value further up may have been made from a float that is now computed again.
        upstream = set(filter(_is_float, self.needed_for(recomputed)))
        ancestors = _upstream(upstream & self.saved, lambda _: True)
        return recomputed if any(map(self.is_recomputed, upstream & ancestors)) else set()


def _may_be_random(node: Node) -> bool:
    """A custom op does not have to say so. In a checkpoint, PyTorch replays a tagged op's draw."""
    if nodes.is_random(node):
        return not must_recompute(node)
    is_known = isinstance(node.target, OpOverload) and node.target.namespace in TAGGED_LIBRARIES
    return not is_known and not nodes.is_item(node) and bool(nodes.devices(node))


def with_what_cannot_be_recomputed(graph: Graph, info: Any, saved: list[Node]) -> list[Node]:
    """PyTorch drops any of the saved nodes that the backward graph then no longer uses."""
    split = _Split(info, saved)
    while missing := split.missing():
        split.saved |= missing
    added = split.saved - set(saved)
    return saved + [node for node in graph.nodes if node in added]
